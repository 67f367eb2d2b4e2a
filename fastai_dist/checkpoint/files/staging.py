"""`Staging`: the copy of the tensors in host memory that is written while training goes on."""

import mmap
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

from .free_memory import free_bytes

T = TypeVar("T")
_SMALL_BYTES = 1 << 20  # below this, a tensor gets new memory each time, and is not worth a thread
_THREADS = 4


def nbytes(tensors: Iterable[Tensor]) -> int:
    """The size of the tensors, each counted once."""
    return sum({id(tensor): tensor.numel() * tensor.element_size() for tensor in tensors}.values())


def bytes_of(tensor: Tensor) -> Tensor:
    """The memory of a tensor that has no gaps, whatever the order of its dimensions."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def is_dense(tensor: Tensor) -> bool:
    """Whether the tensor is neither sparse nor quantized."""
    return tensor.layout is torch.strided and not tensor.is_quantized


def _has_buffer(tensor: Tensor) -> bool:
    return is_dense(tensor) and tensor.nbytes >= _SMALL_BYTES


def map_in_threads(function: Callable[[Tensor], T], tensors: list[Tensor]) -> list[T]:
    """`function` of each tensor, with threads for the large ones in host memory.

    A rank often has a single thread, which cannot use all of the memory's bandwidth. Tensors on a device stay in the
    calling thread, since the current card and stream belong to it.
    """
    with ThreadPoolExecutor(max(1, _THREADS // torch.get_num_threads())) as pool:
        large = {id(t): pool.submit(function, t) for t in tensors if t.is_cpu and _has_buffer(t)}
        return [large[id(t)].result() if id(t) in large else function(t) for t in tensors]


def _new_buffer(like: Tensor) -> Tensor:
    """In a shared mapping. Private memory would be copy-on-write again after each fork of a loader's workers."""
    flat = torch.frombuffer(mmap.mmap(-1, like.nbytes), dtype=like.dtype)
    return flat.as_strided(like.shape, torch.empty_like(like, device="meta").stride())


def _distinct(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Tied weights under their first name only."""
    return dict({id(tensor): (name, tensor) for name, tensor in reversed(tensors.items())}.values())


def outlines(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Meta tensors for those that need a buffer."""
    return {name: torch.empty_like(t, device="meta") for name, t in _distinct(tensors).items() if _has_buffer(t)}


class Staging:
    """Keeps its buffers from one save to the next: touching new memory takes longer than the copy itself.

    `sharers` is how many ranks of this machine make such a copy.
    """

    def __init__(self, sharers: int) -> None:
        self._sharers = sharers
        self._buffers: dict[str, Tensor] = {}

    def has_room(self, tensors: dict[str, Tensor]) -> bool:
        """Whether a copy would leave at least half of the memory that is free now."""
        needed = nbytes(tensors.values()) - nbytes(self._buffers.values())
        return needed <= 0 or 2 * needed * self._sharers < free_bytes()

    def reserve(self, tensors: dict[str, Tensor]) -> None:
        """Make buffers for what `outlines` gave, and touch their pages."""
        for name, tensor in tensors.items():
            buffer = self._buffers[name] = _new_buffer(tensor)
            bytes_of(buffer).numpy().fill(0)

    def copy(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Copies, which are valid until the next call. Buffers that these tensors do not need are given up."""
        distinct = _distinct(tensors)
        self._buffers = {
            name: buffer
            for name, buffer in self._buffers.items()
            if name in distinct and (buffer.shape, buffer.dtype) == (distinct[name].shape, distinct[name].dtype)
        }
        for name, tensor in distinct.items():
            if _has_buffer(tensor) and name not in self._buffers:
                self._buffers[name] = _new_buffer(tensor)
        buffers = {id(distinct[name]): buffer for name, buffer in self._buffers.items()}

        def copy_of(tensor: Tensor) -> Tensor:
            return buffers[id(tensor)].copy_(tensor) if _has_buffer(tensor) else tensor.to("cpu", copy=True)

        originals = list(distinct.values())
        copies = dict(zip(map(id, originals), map_in_threads(copy_of, originals)))
        return {name: copies[id(tensor)] for name, tensor in tensors.items()}
