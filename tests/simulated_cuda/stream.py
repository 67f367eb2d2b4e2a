"""The card's queue of work. There is one for the process, so a race between CUDA streams cannot happen here.

Operations usually run at once, and the queue is empty. With lazy NCCL a collective is queued, and so is every operation
on a card until the queue is empty again. A thread works it off in order, so the values come out right.
"""

import os
import queue
import threading
import traceback

import torch
from torch.utils._pytree import tree_map_only

from . import cards
from .counting import record_wait, tensors_in


class WorkQueue:
    """Tasks that a thread runs in order. A position is the number of tasks that had been queued at some time."""

    def __init__(self):
        self.queued = 0
        self.finished = 0
        self._tasks = queue.SimpleQueue()
        self._progress = threading.Condition()

    def put(self, task):
        if not self.queued:
            threading.Thread(target=self._work, name="simulated card", daemon=True).start()
        self.queued += 1
        self._tasks.put(task)

    def is_busy(self):
        return self.finished < self.queued

    def wait(self, position=None):
        """Block until the queue has reached `position`, by default its end."""
        position = self.queued if position is None else position
        if self.finished < position:
            with self._progress:
                self._progress.wait_for(lambda: self.finished >= position)

    def _work(self):
        # The host has done autograd's bookkeeping, version counters included.
        with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C.DisableTorchFunction():
            while True:
                try:
                    self._tasks.get()()
                except Exception:
                    traceback.print_exc()
                    os.abort()  # as after a device-side assertion, or when NCCL's own watchdog gives up
                with self._progress:
                    self.finished += 1
                    self._progress.notify_all()


work_queue = WorkQueue()
os.register_at_fork(after_in_child=work_queue.__init__)


def host_wait(name, position=None):
    """The host waits for the card."""
    if cards.is_observed():
        record_wait(name)
    work_queue.wait(position)


def snapshot(arguments):
    """Arguments for later use: the same memory on a card, in the shape that it has now, and copies of host values."""

    def fixed(tensor):
        return tensor.clone() if cards.location_of(tensor) == cards.HOST else tensor.detach()

    return tree_map_only(torch.Tensor, fixed, arguments)


def run_later(op, args, kwargs):
    """Queue an operation, and return the tensors that it is going to fill. A dry run on zeros gives their shapes."""
    inputs = tensors_in(args, kwargs)
    originals = {}

    def zeros(tensor):
        stand_in = torch.zeros_like(tensor)
        originals[id(stand_in)] = tensor
        return stand_in

    dry_args, dry_kwargs = tree_map_only(torch.Tensor, zeros, (args, kwargs))
    try:
        dry_result = op(*dry_args, **dry_kwargs)
    except RuntimeError:  # zeros will not do, or the real arguments are wrong too
        work_queue.wait()
        return op(*args, **kwargs)
    for stand_in, tensor in zip(tensors_in(dry_args, dry_kwargs), inputs):
        if stand_in.shape != tensor.shape:  # an `out` argument
            tensor.resize_(stand_in.shape)
    result = tree_map_only(torch.Tensor, lambda tensor: originals.get(id(tensor), tensor), dry_result)
    dry_outputs = tensors_in(dry_result)
    new_outputs = {index: t.detach() for index, t in enumerate(dry_outputs) if id(t) not in originals}
    later_args, later_kwargs = snapshot((args, kwargs))
    if op is torch.ops.aten.copy_.default:
        later_args = (args[0].detach(), *later_args[1:])  # its target may be on the host

    def compute():
        outputs = tensors_in(op(*later_args, **later_kwargs))
        for index, output in new_outputs.items():
            output.copy_(outputs[index])

    if torch.Tag.nondeterministic_seeded in op.tags and len(inputs) == 1 and result is inputs[0]:
        work_queue.put(lambda: later_args[0].copy_(dry_result))  # the dry run drew the numbers, at the right time
    else:
        work_queue.put(compute)
    return result
