"""The collectives of a step: all-reduce and all-gather of tensors, on the host or on the rank's device.

Tensors on a device go through the default process group, where NCCL queues the work and returns. Host tensors go
through shared memory if the job has it, and otherwise through a gloo group of our own.
"""

import pickle
import zlib
from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..common.batching import Shares
from ..compat.pytorch.torch_internals import all_gather_flat
from ..errors import OutOfStepError
from ..network.signed_store import forged
from ..network.signing import BadSignature
from .job import Job
from .shared_memory import spin_until

# gloo aborts the process, or returns garbage, if the ranks reduce tensors of different sizes. So the first message of
# a host sum always has this many float64s, and one of them is a tag that names the call.
_FRAME = 1032  # enough for the statistics of a batch norm of 512 channels
# Up to these limits each rank sends its whole tensor to every other. That is one hop, where gloo's ring takes several.
_MOST_RANKS_ALL_TO_ALL = 8
_MOST_BYTES_ALL_TO_ALL = 2 << 20  # sent by a rank
_WORD_BYTES = 6  # of a pickle, in each float64: whole numbers are exact up to 2**53
_SPIN_SECONDS = 0.01  # a rank that sleeps through a small all-reduce on busy cores wakes about a millisecond late

OUT_OF_STEP = (
    "The ranks are out of step: they have reached different collectives within one batch. Every rank must run the "
    "same batch-norm layers (or pass sync_bn=False) and call gather_tensors as often as the others. To cancel on one "
    "rank only, raise the Cancel exception in a callback."
)


class Collectives:
    """A job's collectives of tensors. Every rank must call them in the same order.

    `what` names a call, for the watchdog and for error messages.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self.rank = job.rank
        self.world_size = job.world_size
        self.shares: Shares = None  # set by a session: the ranks' shares of the rows that a step divides
        self.in_dummy_batch = False
        # Set by the gradient reducer during a backward pass, to keep its all-reduces in one order with these.
        self.before_device_collective: Callable[[], None] | None = None
        # NCCL compares nothing. So the next host sum's tag covers the names and sizes of the device's collectives.
        self._queued_crc = 0

    def all_reduce(self, what: str, tensor: Tensor) -> Tensor:
        """All-reduce (sum) a small flat tensor in place, and return it. On a GPU the host does not wait."""
        if not tensor.is_cpu:
            self._on_device(what, self.job.backend.all_reduce, tensor)
            return tensor
        tag = zlib.crc32(f"{what} {len(tensor)}".encode(), self._queued_crc)
        self._queued_crc = 0
        with self.job.waiting(what, mismatch=OUT_OF_STEP):
            if self.job.memory:
                in_step = self.job.memory.all_reduce(tensor, tag=tag)
            else:
                in_step = self._all_reduce_over_gloo(tensor, tag)
        if not in_step:
            raise OutOfStepError(f"{OUT_OF_STEP} Rank {self.rank} had come for {what}.")
        return tensor

    def _all_reduce_over_gloo(self, tensor: Tensor, tag: int) -> bool:
        """All-reduce in place. Return False, on every rank, if the ranks' tags differ."""
        head = tensor[: _FRAME - 1]
        frame = torch.zeros(_FRAME, dtype=torch.float64)
        frame[0] = tag
        frame[1 : 1 + len(head)] = head
        self._start_gloo_sum(self.job.host_group(), frame)()
        if frame[0].item() != tag * self.world_size:
            return False
        head.copy_(frame[1 : 1 + len(head)])
        if len(tensor) > len(head):
            self._start_gloo_sum(self.job.host_group(), tensor[len(head) :])()
        return True

    def _start_gloo_sum(self, group: Any, tensor: Tensor) -> Callable[[], object]:
        """Start to all-reduce a flat host tensor in place. Return a function that waits for the result."""
        size = self.world_size
        if size > _MOST_RANKS_ALL_TO_ALL or tensor.nbytes * (size - 1) > _MOST_BYTES_ALL_TO_ALL:
            return group.allreduce([tensor]).wait
        copies = tensor.expand(size - 1, -1).contiguous()
        received = torch.empty_like(copies)
        splits = [int(rank != self.rank) for rank in range(size)]
        work = group.alltoall_base(received, copies, splits, splits)
        parts = list(received.unbind())
        parts.insert(self.rank, tensor)

        def complete() -> None:
            _wait_for(work)
            torch.add(reduce(torch.add, parts[:-1]), parts[-1], out=tensor)  # in one order on every rank

        return complete

    def start_all_reduce(self, tensor: Tensor, factor: float, only_for: int | None = None) -> Callable[[], object]:
        """Start to replace a large flat tensor with `factor` times its sum. Return a function that waits for that.

        If the sum is `only_for` one rank, the others may be left with anything, and half as many bytes may travel.
        """
        if tensor.is_cpu and (memory := self.job.memory):

            def through_memory() -> None:
                reducing = memory.all_reduce if only_for is None else partial(memory.reduce, target=only_for)
                if not reducing(tensor, factor):
                    raise OutOfStepError(OUT_OF_STEP)

            return through_memory
        if factor != 1:
            tensor.mul_(factor)
        if only_for is not None and (tensor.is_cpu or self.job.backend.group == "nccl"):
            return dist.reduce(tensor, only_for, async_op=True).wait  # type: ignore[union-attr]
        if tensor.is_cpu:
            return self._start_gloo_sum(dist.group.WORLD, tensor)
        return dist.all_reduce(tensor, async_op=True).wait

    def all_gather(self, what: str, tensor: Tensor) -> Tensor:
        """All-gather flat tensors of equal length. Return a tensor with a row for each rank."""
        backend = self.job.backend
        if backend.lazy and not tensor.is_cpu:
            backend.flush()
            return self.all_gather(what, tensor.cpu()).to(tensor.device)
        table = tensor.new_empty(self.world_size, len(tensor))
        if not tensor.is_cpu:
            self._on_device(what, all_gather_flat, table.view(-1), tensor)
            return table
        with self.job.waiting(what):
            _wait_for(self.job.host_group().allgather([list(table)], [tensor]))
        return table

    def all_gather_object(self, what: str, value: Any) -> list[Any]:
        """All-gather a small, picklable `value`. Unlike `Job.all_gather_object`, it is quick enough for each step."""
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        if self.job.memory:  # which only this user's processes can reach
            return [pickle.loads(message) for message in self._all_gather_bytes(what, data)]
        signer = self.job.signer
        context = f"{self.job.sequence_number}/{what}"
        messages = self._all_gather_bytes(what, signer.sign(data, f"{context}/{self.rank}"))
        try:
            bodies = [signer.verified(message, f"{context}/{rank}") for rank, message in enumerate(messages)]
        except BadSignature:
            raise forged("between the job's ranks") from None
        return [pickle.loads(body) for body in bodies]

    def _all_gather_bytes(self, what: str, data: bytes) -> list[bytes]:
        """All-gather bytes by an all-reduce: each rank writes its length and its data to its row of a zero table."""
        padded = data + bytes(-len(data) % _WORD_BYTES)
        digits = np.zeros((len(padded) // _WORD_BYTES, 8), np.uint8)
        digits[:, :_WORD_BYTES] = np.frombuffer(padded, np.uint8).reshape(-1, _WORD_BYTES)
        words = digits.view("<i8")[:, 0]
        width = max(2, (_FRAME - 1) // self.world_size)
        while True:  # a second round only if some rank's value did not fit
            table = np.zeros((self.world_size, width))
            table[self.rank, 0] = len(data)
            table[self.rank, 1 : 1 + len(words)] = words[: width - 1]
            self.all_reduce(what, torch.from_numpy(table.reshape(-1)))
            sizes = [int(size) for size in table[:, 0].tolist()]
            needed = 1 + -(-max(sizes) // _WORD_BYTES)
            if needed <= width:
                rows = table[:, 1:needed].astype("<i8").view(np.uint8).reshape(self.world_size, -1, 8)
                return [row[:, :_WORD_BYTES].tobytes()[:size] for row, size in zip(rows, sizes)]
            width = needed

    def _on_device(self, what: str, collective: Callable[..., object], *tensors: Tensor) -> None:
        if self.before_device_collective:
            self.before_device_collective()
        self._queued_crc = zlib.crc32(f"{what} {len(tensors[-1])}".encode(), self._queued_crc)
        with self.job.waiting(what, computing=True):
            collective(*tensors)
        self.job.watch_device(what)


@cache
def collectives_of(job: Job) -> Collectives:
    """Return the job's one `Collectives`."""
    return Collectives(job)


def _wait_for(work: dist.Work) -> None:
    """Wait for a gloo collective, spinning at first."""
    spin_until(work.is_completed, _SPIN_SECONDS)
    work.wait()
