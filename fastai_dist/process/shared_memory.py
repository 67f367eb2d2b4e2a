"""All-reduce, reduce and broadcast of host tensors between the ranks of one machine, through shared memory.

gloo sends these over TCP from threads of its own, which on busy cores takes longer than a small model's step. Here
each rank writes to its slot, the ranks pass a barrier, and each adds up all the slots in the same order. That work
grows with the number of ranks, so large jobs are left to gloo.
"""

import mmap
import os
import select
import time
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_MAX_RANKS = 8
_SLOT_BYTES = 1 << 19  # small enough to stay in the cache
_HEADER_BYTES = 4096
_yield_cpu = getattr(os, "sched_yield", lambda: None)


def spin_until(done: Callable[[], Any], seconds: float = 0.002) -> None:
    """Spin for a moment before a blocking wait: to be woken takes longer than a small collective does."""
    deadline = time.perf_counter() + seconds
    while not done() and time.perf_counter() < deadline:
        _yield_cpu()


def _chunks(tensor: Tensor) -> tuple[Tensor, ...]:
    size = _SLOT_BYTES // tensor.element_size()
    return tensor.split(size) if len(tensor) > size else (tensor,)


class _Handles(NamedTuple):
    """The paths by which other processes open a rank's memory file, and the pipe on which it waits."""

    memory: str
    pipe: str
    token: bytes  # the start of the memory file: the process id in these paths may be another's in a container


class SharedMemory:
    """A buffer with a slot for each rank. There are two, used in turn, so that one barrier for each chunk is enough."""

    @classmethod
    def connect(cls, rank: int, world_size: int, all_gather: Callable[[Any], list[Any]]) -> "SharedMemory | None":
        """Connect the ranks. Every rank must call this. All get None if any cannot reach the others."""
        if world_size > _MAX_RANKS or not hasattr(os, "memfd_create"):
            return None
        memory = os.memfd_create("fastai_dist")
        read_end, write_end = os.pipe()
        token = uuid.uuid4().bytes
        os.write(memory, token)
        os.ftruncate(memory, _HEADER_BYTES + 2 * world_size * _SLOT_BYTES)
        folder = f"/proc/{os.getpid()}/fd"
        handles = all_gather(_Handles(f"{folder}/{memory}", f"{folder}/{write_end}", token))
        try:
            connected = cls(rank, read_end, handles)
        except OSError:
            connected = None
        all_connected = all(all_gather(connected is not None))
        os.close(memory)
        if connected and all_connected:
            connected.descriptors += [read_end, write_end]
            return connected
        return None

    def __init__(self, rank: int, read_end: int, handles: list[_Handles]) -> None:
        for handle in handles:
            if not os.readlink(handle.memory).startswith("/memfd:fastai_dist"):
                raise FileNotFoundError(handle.memory)
            with open(handle.memory, "rb") as file:
                if file.read(len(handle.token)) != handle.token:
                    raise FileNotFoundError(handle.memory)
        with open(handles[0].memory, "r+b") as file:
            shared = mmap.mmap(file.fileno(), 0)
        self._rank = rank
        self._read_end = read_end
        self.rounds = 0  # how many barriers this rank has come to
        poller = select.poll()
        poller.register(read_end, select.POLLIN)
        self._is_readable = partial(poller.poll, 0)
        self._pipes = [os.open(other.pipe, os.O_WRONLY) for index, other in enumerate(handles) if index != rank]
        self.descriptors = list(self._pipes)
        self._tags = np.frombuffer(shared, np.int64, 2 * len(handles), 64).reshape(2, -1)
        self._slots = torch.frombuffer(shared, dtype=torch.uint8, offset=_HEADER_BYTES).view(2, -1, _SLOT_BYTES)
        self._views: dict[tuple[torch.dtype, int], list[tuple[Tensor, ...]]] = {}

    def close(self) -> None:
        """Close the pipes. The memory goes with this object."""
        while self.descriptors:
            os.close(self.descriptors.pop())

    def all_reduce(self, tensor: Tensor, factor: float = 1.0, tag: int = 0) -> bool:
        """Replace a flat tensor with the sum over the ranks of `factor` times it. Every rank must call this.

        Returns False, on every rank, if their sizes or tags differ.
        """
        for chunk in _chunks(tensor):
            slots = self._next_slots(chunk)
            torch.mul(chunk, factor, out=slots[self._rank])
            if not self._barrier_with_tag(tag + tensor.nbytes):
                return False
            torch.add(slots[0], slots[1], out=chunk)
            for slot in slots[2:]:
                chunk += slot
        return True

    def reduce(self, tensor: Tensor, factor: float, target: int) -> bool:
        """Like `all_reduce`, but only the rank `target` gets the sum."""
        for chunk in _chunks(tensor):
            slots = self._next_slots(chunk)
            torch.mul(chunk, factor, out=chunk if self._rank == target else slots[self._rank])
            if not self._barrier_with_tag(tensor.nbytes + target + 1):
                return False
            for slot in (*slots[:target], *slots[target + 1 :]) if self._rank == target else ():
                chunk += slot
        return True

    def broadcast(self, tensor: Tensor, source: int) -> bool:
        """Overwrite a flat tensor with that of the rank `source`. Returns False as `all_reduce` does."""
        for chunk in _chunks(tensor):
            slot = self._next_slots(chunk)[source]
            if self._rank == source:
                slot.copy_(chunk)
            if not self._barrier_with_tag(-tensor.nbytes - source):
                return False
            if self._rank != source:
                chunk.copy_(slot)
        return True

    def _barrier_with_tag(self, tag: int) -> bool:
        """Pass this round's barrier, and return whether all ranks gave the same tag."""
        tags = self._tags[self.rounds % 2]
        tags[self._rank] = tag
        self._barrier()
        return len(set(tags.tolist())) == 1

    def _next_slots(self, chunk: Tensor) -> tuple[Tensor, ...]:
        """Begin a round, and return each rank's slot for it."""
        self.rounds += 1
        key = chunk.dtype, len(chunk)
        if key not in self._views:
            with torch.inference_mode(False):  # the views are kept, and written to in training too
                self._views[key] = [slots.unbind() for slots in self._slots.view(chunk.dtype)[..., : len(chunk)]]
        return self._views[key][self.rounds % 2]

    def _barrier(self) -> None:
        """Send each other rank a byte, and read one for each.

        A fast rank's byte for the next barrier may be read here. That is safe: it was sent after all had reached this.
        """
        for pipe in self._pipes:
            try:  # noqa: SIM105 - quicker than suppress
                os.write(pipe, b".")
            except BrokenPipeError:  # that rank has gone, and the watchdog ends the wait below
                pass
        missing = len(self._pipes)
        while missing:
            spin_until(self._is_readable)
            missing -= len(os.read(self._read_end, missing))
