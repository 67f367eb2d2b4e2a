"""Counting what a block of code asks of a GPU, simulated or real."""

import sys
import warnings
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from .cards import WRAPPERS, is_simulated

_SKIPPED_FOLDERS = tuple(str(Path(module).parent) + "/" for module in (__file__, torch.__file__))
_SKIPPED_FILES = ("warnings.py", "contextlib.py")
_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "detach_", "set_"}
_NO_KERNEL |= {"lift_fresh", "_unsafe_view", "_local_scalar_dense", "_has_compatible_shallow_copy_type", "is_same_size"}
_GLOO_METHODS = (
    "allreduce",
    "alltoall_base",
    "allgather",
    "_allgather_base",
    "broadcast",
    "gather",
    "scatter",
    "reduce",
    "barrier",
)


class Entry(NamedTuple):
    """One thing that happened."""

    kind: str  # "wait", "kernel", "collective" or "mark"
    name: str  # the operation, such as "addmm" or "allreduce"
    site: str = ""  # of a wait or a collective: "folder/file.py:line function", the innermost caller outside torch
    bytes: int = 0  # of its tensors, inputs and outputs
    device: str = "cuda"  # "cpu" for a collective on host tensors


@dataclass
class Counts:
    """What happened in a `counting` block, in order."""

    entries: list[Entry] = field(default_factory=list)

    def _of_kind(self, kind):
        return [entry for entry in self.entries if entry.kind == kind]

    @property
    def waits(self):
        """The points at which the host waited for the card."""
        return self._of_kind("wait")

    @property
    def collectives(self):
        """The collectives, on cards and on the host. Shared memory and the store are not seen."""
        return self._of_kind("collective")

    @property
    def kernels(self):
        """The operations that ran on a card. One operation counts as one kernel."""
        return self._of_kind("kernel")

    @property
    def bytes(self):
        """The bytes that the kernels read and wrote, if each passes once over its tensors."""
        return sum(entry.bytes for entry in self.kernels)

    def mark(self, name):
        """Note a point in time, such as one of fastai's events."""
        self.entries.append(Entry("mark", name))

    def between(self, start, stop):
        """A Counts for each stretch from a mark `start` to the next mark `stop`. The two may be the same."""
        stretches = []
        current = None
        for entry in self.entries:
            if current is not None and entry[:2] == ("mark", stop):
                stretches.append(current)
                current = None
            if entry[:2] == ("mark", start):
                current = Counts()
            elif current is not None:
                current.entries.append(entry)
        return stretches


_open: list[Counts] = []


@contextmanager
def counting():
    """Count the host waits, collectives, kernels and bytes of a block.

    with counting() as counts:
        learn.fit(1, cbs=Callback(before_batch=lambda _: counts.mark("batch")))
    assert len(counts.between("batch", "batch")[2].waits) == 3
    """
    counts = Counts()
    with ExitStack() as stack:
        if not _open and not is_simulated():
            stack.enter_context(_watching_real_cards())
        _open.append(counts)
        stack.callback(_open.pop)
        yield counts


def call_site():
    """The innermost caller outside torch and the simulator. GradScaler counts as a caller."""
    frame = sys._getframe(1)
    while frame:
        path = frame.f_code.co_filename
        if path.endswith("grad_scaler.py") or not (path.startswith(_SKIPPED_FOLDERS) or path.endswith(_SKIPPED_FILES)):
            return f"{'/'.join(Path(path).parts[-2:])}:{frame.f_lineno} {frame.f_code.co_name}"
        frame = frame.f_back
    return "?"


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def name_of(op):
    return op._schema.name.partition("::")[2]


def _size(tensors):
    with torch._C.DisableTorchFunction():
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def _record(entry):
    for counts in _open:
        counts.entries.append(entry)


def record_wait(name):
    if _open:
        _record(Entry("wait", name, call_site()))


def record_collective(name, tensors, on_card):
    # A sum in one hop, with a copy for each other rank: count one, as for an all-reduce
    if name.startswith("alltoall_base"):
        tensors = [torch.empty(tensors[0].shape[1:], dtype=tensors[0].dtype, device="meta")]
    if _open:
        _record(Entry("collective", name.strip("_"), call_site(), _size(tensors), "cuda" if on_card else "cpu"))


def record_kernel(op, tensors):
    if _open and not op.is_view and name_of(op) not in _NO_KERNEL:
        _record(Entry("kernel", name_of(op), bytes=_size(tensors)))


def counted_gloo_methods():
    """Counting versions of ProcessGroupGloo's collectives, by name: direct calls do not pass the dispatcher."""

    def counted(name, original):
        def method(group, *args, **kwargs):
            tensors = tensors_in(args, kwargs)
            record_collective(name, tensors, any(tensor.is_cuda for tensor in tensors))
            with _disable_current_modes():  # gloo's threads would inherit them
                return original(group, *args, **kwargs)

        return method

    return {name: counted(name, getattr(dist.ProcessGroupGloo, name)) for name in _GLOO_METHODS}


class _RealOperations(TorchDispatchMode):
    """Records the collectives and kernels on real cards."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind.__name__ in WRAPPERS for kind in types):
            return NotImplemented
        result = op(*args, **(kwargs or {}))
        inputs = tensors_in(args, kwargs)
        on_card = any(tensor.is_cuda for tensor in inputs)
        if op.namespace in ("c10d", "_c10d_functional") and name_of(op) != "wait_tensor":
            record_collective(name_of(op), inputs, on_card)
        elif on_card:
            record_kernel(op, inputs + tensors_in(result))
        return result


@contextmanager
def _watching_real_cards():
    """torch warns of each implicit wait if it is asked to. The explicit ones are wrapped."""
    show = warnings.showwarning

    def show_or_record(message, *args, **kwargs):
        if "called a synchronizing CUDA operation" in str(message):
            record_wait("implicit")
        else:
            show(message, *args, **kwargs)

    def recorded(original):
        def synchronize(*args, **kwargs):
            record_wait("synchronize")
            return original(*args, **kwargs)

        return synchronize

    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("always", ".*synchronizing CUDA operation")
        warnings.showwarning = show_or_record
        for owner in (torch.cuda, torch.cuda.Event):
            stack.enter_context(patch.object(owner, "synchronize", recorded(owner.synchronize)))
        stack.enter_context(patch.multiple(dist.ProcessGroupGloo, **counted_gloo_methods()))
        if torch.cuda.is_available():
            stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            torch.cuda.set_sync_debug_mode("warn")
        stack.enter_context(_RealOperations())
        yield
