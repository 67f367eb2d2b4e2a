"""Sums of host tensors between the ranks of one machine, through memory that they share.

gloo sends these over TCP from threads of its own, which on busy cores takes longer than a small model's step. Here
each rank writes to its slot, the ranks meet, and each adds up all the slots in the same order. That work grows with
the number of ranks, so large jobs are left to gloo.
"""

import mmap
import os
import select
import time
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import OutOfStepError

_MOST_RANKS = 8
_SLOT = 1 << 19  # bytes: small enough to stay in the cache
_HEADER = 4096
_give_way = getattr(os, "sched_yield", lambda: None)


def stay_awake(done: Callable[[], Any], seconds: float = 0.002) -> None:
    """Spin for a moment before a blocking wait: to be woken takes longer than a small collective does."""
    deadline = time.perf_counter() + seconds
    while not done() and time.perf_counter() < deadline:
        _give_way()


class SharedMemory:
    """There are two sets of slots, used in turn, so that one meeting for each chunk is enough."""

    @classmethod
    def connect(cls, rank: int, world_size: int, exchange: Callable[[Any], list[Any]]) -> "SharedMemory | None":
        """None, on every rank, if any cannot reach the others: they may be in containers of their own."""
        if world_size > _MOST_RANKS or not hasattr(os, "memfd_create"):
            return None
        memory, (inbox, door), token = os.memfd_create("fastai_dist"), os.pipe(), uuid.uuid4().bytes
        os.write(memory, token)
        os.ftruncate(memory, _HEADER + 2 * world_size * _SLOT)
        posts = exchange((f"/proc/{os.getpid()}/fd", memory, door, token))
        try:
            found = cls(rank, inbox, posts)
        except OSError:
            found = None
        connected = all(exchange(found is not None))
        os.close(memory)
        return found if connected else None

    def __init__(self, rank: int, inbox: int, posts: list[tuple[str, int, int, bytes]]) -> None:
        for folder, memory, _, token in posts:  # that process id may be another's here
            if not os.readlink(f"{folder}/{memory}").startswith("/memfd:fastai_dist"):
                raise FileNotFoundError(folder)
            with open(f"{folder}/{memory}", "rb") as file:
                if file.read(len(token)) != token:
                    raise FileNotFoundError(folder)
        with open(f"{posts[0][0]}/{posts[0][1]}", "r+b") as file:
            shared = mmap.mmap(file.fileno(), 0)
        self._rank, self._inbox, self._turn = rank, inbox, 0
        poller = select.poll()
        poller.register(inbox, select.POLLIN)
        self._has_mail = partial(poller.poll, 0)
        self._doors = [os.open(f"{post[0]}/{post[2]}", os.O_WRONLY) for r, post in enumerate(posts) if r != rank]
        self._sizes = np.frombuffer(shared, np.int64, 2 * len(posts), 64).reshape(2, -1)
        self._slots = torch.frombuffer(shared, dtype=torch.uint8, offset=_HEADER).view(2, len(posts), _SLOT)
        self._views: dict[tuple[torch.dtype, int], Any] = {}

    def all_reduce(self, tensor: Tensor, factor: float = 1.0) -> None:
        """Replace a flat tensor with the sum over the ranks of `factor` times it."""
        most = _SLOT // tensor.element_size()
        for chunk in tensor.split(most) if len(tensor) > most else (tensor,):
            self._turn ^= 1
            slots = self._slots_for(chunk)[self._turn]
            torch.mul(chunk, factor, out=slots[self._rank])
            self._meet(tensor.nbytes)
            torch.add(slots[0], slots[1], out=chunk)
            for slot in slots[2:]:
                chunk += slot

    def _slots_for(self, chunk: Tensor) -> Any:
        key = chunk.dtype, len(chunk)
        if key not in self._views:
            self._views[key] = [slots.unbind() for slots in self._slots.view(chunk.dtype)[..., : len(chunk)]]
        return self._views[key]

    def _meet(self, size: int) -> None:
        """A byte from a rank's next meeting may be counted for this one: it is sent only once all have come here."""
        sizes = self._sizes[self._turn]
        sizes[self._rank] = size
        for door in self._doors:
            os.write(door, b".")
        missing = len(self._doors)
        while missing:
            stay_awake(self._has_mail)
            missing -= len(os.read(self._inbox, missing))
        if len(set(sizes.tolist())) > 1:
            raise OutOfStepError(
                "The ranks are summing tensors of different sizes. Each must run the same batch-norm layers in a step, "
                "or else pass sync_bn=False."
            )
