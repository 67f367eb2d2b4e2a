"""Small summaries of tensors, so that a run's gradients and activations take little memory.

A sketch folds each row onto a fixed number of columns, by adding. Every element counts, and the distance between two
sketches is about that between the tensors.
"""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..nested import SEQUENCES, plain, tensors_in

_COLUMNS = 509  # a prime, so that folding lines up with no dimension


class Sketch(NamedTuple):
    """A tensor's rows, folded."""

    row_shape: tuple[int, ...]
    values: np.ndarray  # a line for each row

    def take(self, rows: range) -> "Sketch":
        """The sketch of some of the rows."""
        return Sketch(self.row_shape, self.values[rows.start : rows.stop])


RowSketches = dict[tuple[Any, ...], Sketch]  # by a tensor's place in its containers, and the dimension taken for rows


def sketch(tensor: Tensor) -> Sketch:
    """A whole tensor, as a single row."""
    return _fold((tensor if tensor.layout is torch.strided else tensor.to_dense())[None])


def sketch_rows(obj: Any, rows: int) -> RowSketches:
    """The tensors and lists in `obj` that have an entry for each row, in any dimension.

    A dimension may have that length by chance. It will not in both a slice and the whole batch, so only the keys that
    both have are to be compared.
    """
    return dict(_find_rows(obj, rows, ())) if rows else {}


def _find_rows(obj: Any, rows: int, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Sketch]]:
    if isinstance(obj, Tensor):
        if obj.layout is torch.strided and not obj.is_nested:
            for dim in (dim for dim, size in enumerate(obj.shape) if size == rows):
                yield (*path, dim), _fold(obj.movedim(dim, 0))
    elif isinstance(obj, Mapping):
        for key, value in obj.items():
            yield from _find_rows(value, rows, (*path, key))
    elif isinstance(obj, SEQUENCES):
        if len(obj) == rows:
            yield (*path, "entries"), Sketch((), np.array([[_digest(entry)] for entry in obj]))
        for index, value in enumerate(obj):
            yield from _find_rows(value, rows, (*path, (index, len(obj))))


def _digest(entry: Any) -> float:
    if isinstance(entry, str):
        return zlib.crc32(entry.encode(errors="replace")) / 2**32
    return float(sum(np.abs(sketch(tensor).values).sum() for tensor in tensors_in(entry) if not tensor.is_nested))


def _fold(tensor: Tensor) -> Sketch:
    row_shape = tuple(tensor.shape[1:])
    tensor = plain(tensor.detach())
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    rows = len(tensor)
    flat = tensor.reshape(rows, tensor.numel() // rows).float().nan_to_num(0.0, 0.0, 0.0)
    folds, rest = divmod(flat.shape[1], _COLUMNS)
    if folds:
        tail = flat[:, folds * _COLUMNS :]
        flat = flat[:, : folds * _COLUMNS].reshape(rows, folds, _COLUMNS).sum(1).nan_to_num(0.0, 0.0, 0.0)
        flat[:, :rest] += tail
    return Sketch(row_shape, flat.cpu().numpy().astype(np.float64))


def norm(one: Sketch) -> float:
    """The size of a sketch."""
    return float(np.linalg.norm(one.values))


def distance(one: Sketch, other: Sketch) -> float:
    """The size of the difference. It is infinite between tensors of different shapes."""
    if one.row_shape != other.row_shape or one.values.shape != other.values.shape:
        return np.inf
    return float(np.linalg.norm(one.values - other.values))


def relative_distance(whole: RowSketches, part: RowSketches, rows: range) -> float | None:
    """How far a slice is from its `rows` of the whole, relative to their size. None if they share no key."""
    pairs = [(whole[key].take(rows), part[key]) for key in whole if key in part]
    distances = [distance(one, other) / (max(norm(one), norm(other)) or 1.0) for one, other in pairs]
    return max(distances, default=None)
