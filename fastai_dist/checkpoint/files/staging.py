"""Copying tensors to host buffers, which are written in the background while training goes on."""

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
    """Return the total size of the tensors, counting each object once."""
    return sum({id(tensor): tensor.numel() * tensor.element_size() for tensor in tensors}.values())


def bytes_of(tensor: Tensor) -> Tensor:
    """Return a uint8 view of a tensor's memory, which must have no gaps. Its dimensions may be in any order."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def is_dense(tensor: Tensor) -> bool:
    """Return whether the tensor is neither sparse nor quantized."""
    return tensor.layout is torch.strided and not tensor.is_quantized


def _has_buffer(tensor: Tensor) -> bool:
    return is_dense(tensor) and tensor.nbytes >= _SMALL_BYTES


def map_in_threads(function: Callable[[Tensor], T], tensors: list[Tensor]) -> list[T]:
    """Return `function` of each tensor, computed in threads for the large ones in host memory.

    A rank often has a single thread, which cannot use all of the memory's bandwidth. Tensors on a GPU stay in the
    calling thread, since the current device and stream belong to it.
    """
    with ThreadPoolExecutor(max(1, _THREADS // torch.get_num_threads())) as pool:
        large = {id(t): pool.submit(function, t) for t in tensors if t.is_cpu and _has_buffer(t)}
        return [large[id(t)].result() if id(t) in large else function(t) for t in tensors]


def _new_buffer(like: Tensor) -> Tensor:
    """Allocate in a shared mapping: private memory is copy-on-write again after each fork of a loader's workers."""
    flat = torch.frombuffer(mmap.mmap(-1, like.nbytes), dtype=like.dtype)
    return flat.as_strided(like.shape, torch.empty_like(like, device="meta").stride())


def _distinct(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors with each tied weight under its first name only."""
    return dict({id(tensor): (name, tensor) for name, tensor in reversed(tensors.items())}.values())


def buffer_specs(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return a meta tensor for each of the tensors that needs a buffer."""
    return {name: torch.empty_like(t, device="meta") for name, t in _distinct(tensors).items() if _has_buffer(t)}


class StagingBuffers:
    """Host buffers that are reused from one save to the next: touching new pages takes longer than the copy.

    `sharers` is how many ranks of this machine make such a copy.
    """

    def __init__(self, sharers: int) -> None:
        self._sharers = sharers
        self._buffers: dict[str, Tensor] = {}

    def has_room(self, tensors: dict[str, Tensor]) -> bool:
        """Return whether a copy would leave at least half of the memory that is free now."""
        needed = nbytes(tensors.values()) - nbytes(self._buffers.values())
        return needed <= 0 or 2 * needed * self._sharers < free_bytes()

    def reserve(self, tensors: dict[str, Tensor]) -> None:
        """Allocate buffers for what `buffer_specs` returned, and touch their pages."""
        for name, tensor in tensors.items():
            buffer = self._buffers[name] = _new_buffer(tensor)
            bytes_of(buffer).numpy().fill(0)

    def copy(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return copies of the tensors, which are valid until the next call. Unneeded buffers are freed."""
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
