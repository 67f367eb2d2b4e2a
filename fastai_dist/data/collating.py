"""Runs the user's collate function: on the slice's items if it is row-wise, and otherwise on the global batch's.

It is probed where it runs, which may be in a worker, on the items that have been loaded anyway.
"""

import io
import pickle
import sys
from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import Tensor

from ..common.nested import plain
from ..common.rows import Layout, NotRowWise, distance, infer_layout, take
from ..common.snapshot import Snapshot
from ..process import rng

_PROBED_CALLS = (0, 1, 2, 64, 512, 4096)  # a few slices of equally long texts prove little
_TOLERANCE = 1e-6


class Collated(NamedTuple):
    """A slice that has been collated, or else its `items`, packed for the other ranks."""

    batch: Any = None
    layout: Layout = None
    items: bytes | None = None


class Collator:
    """Wraps `collate`. With `is_declared` it is taken to be row-wise, and without `divides` not; else it is probed."""

    def __init__(self, collate: Callable[[list[Any]], Any], is_declared: bool, divides: bool) -> None:
        self._collate = collate
        self._is_declared = is_declared and divides
        self._calls = 0
        self._layout: Layout = None
        self._is_row_wise = divides

    def __call__(self, items: list[Any]) -> Collated:
        if self._is_declared:
            return Collated(self._collate(items))
        if self._is_row_wise and len(items) > 1:
            if self._calls in _PROBED_CALLS:
                self._probe(items)
            self._calls += 1
        if self._is_row_wise and self._layout is not None:
            return Collated(self._collate(items), self._layout)
        return Collated(items=pack(items))

    def _probe(self, items: list[Any]) -> None:
        """Check that each half of the items gives its rows of the whole, with no random draw and no change of state."""
        state = Snapshot(data=[self._collate])
        before = rng.get_state()
        halves = range(len(items) // 2), range(len(items) // 2, len(items))
        try:
            packed = pack(items)  # it may change the items that it is given
            whole = deepcopy(self._collate(unpack(packed)))
            for span in halves:
                part = self._collate(unpack(packed)[span.start : span.stop])
                self._layout = infer_layout(whole, len(items), part, len(span))
                if distance(part, take(whole, self._layout, span, len(items))) > _TOLERANCE:
                    raise NotRowWise
        except Exception:  # if that is a fault, the call on the global batch will raise it
            self._is_row_wise = False
        if state.restore() or rng.get_state() != before:
            self._is_row_wise = False
            rng.set_state(before)


class _ItemPickler(cloudpickle.Pickler):
    """Pickles tensors as raw bytes. torch is slow for small ones, and stores all the memory that a view is of."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Tensor) and obj.is_cpu and obj.layout is torch.strided:
            data = plain(obj).detach().contiguous().view(-1).view(torch.uint8).numpy()
            return _tensor, (bytearray(data.data), obj.dtype, tuple(obj.shape), type(obj), vars(obj))
        if isinstance(obj, type) and getattr(sys.modules["__main__"], obj.__qualname__, None) is obj:
            return NotImplemented  # by name, so that `isinstance` holds on every rank
        return super().reducer_override(obj)


def _tensor(
    data: bytearray, dtype: torch.dtype, shape: tuple[int, ...], kind: type, attributes: dict[str, Any]
) -> Tensor:
    tensor = (torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)).view(shape)
    if kind is not Tensor:
        tensor = tensor.as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor


def pack(items: Any) -> bytes:
    """Pickle items of a dataset, for another rank."""
    buffer = io.BytesIO()
    _ItemPickler(buffer, pickle.HIGHEST_PROTOCOL).dump(items)
    return buffer.getvalue()


def unpack(data: bytes) -> Any:
    """Unpickle the items that `pack` was given."""
    return pickle.loads(data)
