"""Where the rows of a batch are in a nested value, and how to cut, join and compare such values. No communication.

A `Layout` mirrors the value: a dict for each container that holds rows, and a `Rows`, `EACH` or `MEAN` for each part
that has them. All else, with the layout None, is the same on every rank.
"""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .batching import Shares, rank_slice
from .nested import MAX_DEPTH, SEQUENCES, children, plain, rebuild, typed_like, with_children

DUMMY_ROWS = 2  # where the batch has so many, for layers that refuse a batch of one


class Rows(NamedTuple):
    """A tensor or an array whose dimension `dim` has the same number of consecutive entries for each row."""

    dim: int = 0
    memory_order: tuple[int, ...] | None = None  # dropout draws its mask in this order


class Special(Enum):
    """The layouts of the parts that have no dimension for the rows."""

    EACH = "a list with an entry for each row"
    MEAN = "a number that is a mean over the rows"


EACH, MEAN = Special.EACH, Special.MEAN
PartLayout: TypeAlias = Rows | Special
Layout: TypeAlias = PartLayout | dict[Any, "Layout"] | None


class NotRowWise(Exception):
    """A value, or the code that made it, does not treat rows independently. The message says how."""


class Partition(NamedTuple):
    """How many rows of a global batch each rank has. A rank with none runs a dummy batch, whose weight is zero."""

    counts: tuple[int, ...]
    rank: int
    dummy_rows: int = 0  # of this rank's dummy, if it has one

    @classmethod
    def even(cls, total: int, rank: int, world_size: int, shares: Shares = None) -> "Partition":
        """Split `total` rows as a loader's batch is split."""
        counts = tuple(len(rank_slice(total, other, world_size, shares)) for other in range(world_size))
        return cls(counts, rank, 0 if counts[rank] else min(DUMMY_ROWS, total))

    def first(self, total: int) -> "Partition":
        """Return the partition of the batch's first `total` rows."""
        starts = [self.span(rank).start for rank in range(len(self.counts))]
        counts = tuple(max(0, min(count, total - start)) for count, start in zip(self.counts, starts))
        return Partition(counts, self.rank, 0 if counts[self.rank] else 1)

    @property
    def total(self) -> int:
        return sum(self.counts)

    @property
    def rows(self) -> int:
        return self.counts[self.rank]

    @property
    def local_rows(self) -> int:
        """The rows that this rank holds: its own, or its dummy's."""
        return self.rows or self.dummy_rows

    @property
    def share(self) -> float:
        return self.rows / (self.total or 1)

    def span(self, rank: int | None = None) -> range:
        """Return the positions of a rank's rows in the global batch; by default, of this rank's."""
        rank = self.rank if rank is None else rank
        start = sum(self.counts[:rank])
        return range(start, start + self.counts[rank])


class Sliced(NamedTuple):
    """Describes a value that is this rank's slice of a global one. In its place, None describes a whole value."""

    partition: Partition
    layout: Layout


def _is_column(obj: Any) -> bool:
    """Return whether `obj` is a list with an entry for each row, such as file names, and not one of fields."""
    return isinstance(obj, SEQUENCES) and not any(isinstance(o, (Tensor, np.ndarray, Mapping, *SEQUENCES)) for o in obj)


def count_rows(batch: Any) -> int:
    """Return the size of a batch: that of its first field, as in fastai's `find_bs`."""
    if isinstance(batch, Mapping):
        return count_rows(next(iter(batch.values())))
    if isinstance(batch, SEQUENCES) and not _is_column(batch):
        return count_rows(batch[0])
    shape = getattr(batch, "shape", None)
    if shape is not None:
        return shape[0] if len(shape) else 1
    return len(batch) if isinstance(batch, SEQUENCES) else 1


def map_parts(func: Callable[[Any, PartLayout], Any], value: Any, layout: Layout) -> Any:
    """Replace each part of `value` that has rows with `func(part, its layout)`."""
    if layout is None or value is None:
        return value
    if not isinstance(layout, dict):
        return func(value, layout)
    inner = children(value) or {}
    return with_children(value, {key: map_parts(func, inner[key], layout[key]) for key in layout if key in inner})


def parts_of(value: Any, layout: Layout) -> list[tuple[Any, Any]]:
    """Return each part of `value` that has rows, with its layout, in the order in which `map_parts` visits them."""
    if layout is None or value is None:
        return []
    if not isinstance(layout, dict):
        return [(value, layout)]
    inner = children(value) or {}
    return [part for key in layout if key in inner for part in parts_of(inner[key], layout[key])]


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray)


def _of_children(layouts: dict[Any, Layout]) -> Layout:
    return {key: layout for key, layout in layouts.items() if layout is not None} or None


def _memory_order(array: Tensor | np.ndarray) -> tuple[int, ...] | None:
    if not isinstance(array, Tensor) or array.layout is not torch.strided or array.is_contiguous():
        return None
    return plain(array).dim_order()


def infer_layout(large: Any, rows: int, small: Any, fewer_rows: int, depth: int = MAX_DEPTH) -> Layout:
    """Return the layout of some code's result, given its results for `rows` rows and for `fewer_rows`.

    Raises NotRowWise if the shapes differ in any other way than by their rows.
    """
    if _is_array(large) and _is_array(small) and large.ndim == small.ndim:
        dims = [dim for dim in range(large.ndim) if large.shape[dim] != small.shape[dim]]
        if not dims:
            return None
        per_row, rest = divmod(large.shape[dims[0]], rows)
        if len(dims) == 1 and not rest and small.shape[dims[0]] == per_row * fewer_rows:
            return Rows(dims[0], _memory_order(large))
    elif (
        isinstance(large, SEQUENCES) and isinstance(small, SEQUENCES) and (len(large), len(small)) == (rows, fewer_rows)
    ):
        return EACH
    elif not (_is_array(large) or _is_array(small)):
        inner, other = children(large), children(small)
        if not depth or inner is None or other is None:
            return None
        if inner.keys() == other.keys():
            return _of_children(
                {key: infer_layout(inner[key], rows, other[key], fewer_rows, depth - 1) for key in inner}
            )
    raise NotRowWise("its result's shape depends on the whole batch")


def assume_layout(value: Any, rows: int, dims: Sequence[int] = (0,), depth: int = MAX_DEPTH) -> Layout:
    """Return the layout of a batch as torch and fastai collate one: by the first of `dims` whose size is `rows`.

    With other `dims` than 0 this is only a hypothesis, which the probe has to test.
    """
    if _is_array(value):
        dim = next((dim for dim in dims if dim < value.ndim and value.shape[dim] == rows), None)
        return None if dim is None else Rows(dim)
    if not depth or (inner := children(value)) is None:
        return None
    layouts = {key: assume_layout(child, rows, dims, depth - 1) for key, child in inner.items()}
    is_nested_list = depth < MAX_DEPTH and isinstance(value, SEQUENCES) and len(value) == rows
    return EACH if is_nested_list and None in layouts.values() else _of_children(layouts)


def declared_layout(value: Any, rows: int) -> Layout:
    """Return the layout of what `per_rank` code has made of a slice: rows in dimension 0, and scalars as means."""
    if isinstance(value, Tensor) and value.ndim == 0:
        return MEAN if value.is_floating_point() else None
    if _is_array(value):
        return Rows() if value.ndim and len(value) % max(rows, 1) == 0 else None
    layout = assume_layout(value, rows)
    numbers = {key: declared_layout(child, rows) for key, child in (children(value) or {}).items() if _is_array(child)}
    return _of_children({**layout, **numbers} if isinstance(layout, dict) else numbers)


def fits(value: Any, layout: Layout, rows: int) -> bool:
    """Return whether each part of `value` has exactly `rows` rows where `layout` says."""
    return all(
        len(part) == rows if kind is EACH else _is_array(part) and part.shape[kind.dim : kind.dim + 1] == (rows,)
        for part, kind in parts_of(value, layout)
    )


def take_part(part: Any, kind: PartLayout, span: range, total: int) -> Any:
    """Return the rows `span` of one part that has `total` rows. For a tensor, that is a view."""
    if isinstance(kind, Special):
        return rebuild(part, list(part)[span.start : span.stop]) if kind is EACH else part
    per_row = part.shape[kind.dim] // total
    index = (*[slice(None)] * kind.dim, slice(span.start * per_row, span.stop * per_row))
    return typed_like(plain(part)[index], part) if isinstance(part, Tensor) else part[index]


def take(value: Any, layout: Layout, span: range, total: int) -> Any:
    """Return the rows `span` of a value that has `total` rows."""
    return map_parts(lambda part, kind: take_part(part, kind, span, total), value, layout)


def join_parts(parts: Sequence[Any], kind: PartLayout, counts: Sequence[int]) -> Any:
    """Join the ranks' slices of one part. Raises RuntimeError or ValueError if their shapes differ."""
    real = [(part, count) for part, count in zip(parts, counts) if count]
    first = real[0][0]
    if kind is MEAN:
        return sum(part * (count / sum(counts)) for part, count in real)
    if isinstance(kind, Special):
        return rebuild(first, [entry for part, _ in real for entry in part])
    if not isinstance(first, Tensor):
        return np.concatenate([part for part, _ in real], kind.dim)
    if kind.memory_order is None or len(kind.memory_order) != first.ndim:
        return torch.cat([part for part, _ in real], kind.dim)
    order = kind.memory_order
    joined = torch.cat([part.permute(order) for part, _ in real], order.index(kind.dim))
    return joined.contiguous().permute([order.index(dim) for dim in range(first.ndim)])


def distance(got: Any, expected: Any, depth: int = MAX_DEPTH) -> float:
    """Return the largest relative difference between two nested values; inf if their structures differ."""
    if _is_array(got) and _is_array(expected):
        return _array_distance(got, expected) if got.shape == expected.shape else np.inf
    inner, other = children(got), children(expected)
    if inner is not None and other is not None:
        if inner.keys() != other.keys():
            return np.inf
        return max((distance(inner[key], other[key], depth - 1) for key in inner if depth), default=0.0)
    if isinstance(expected, int | float | str | bytes | np.generic | None):
        return 0.0 if got is expected or (not _is_array(got) and got == expected) else np.inf
    return 0.0 if type(got) is type(expected) else np.inf


def _array_distance(got: Any, expected: Any) -> float:
    if isinstance(got, np.ndarray) or isinstance(expected, np.ndarray):
        if np.asarray(expected).dtype.kind not in "fc":
            return 0.0 if np.array_equal(got, expected) else np.inf
        got, expected = torch.tensor(np.array(got)), torch.tensor(np.array(expected))
    got, expected = plain(got).detach().to_dense(), plain(expected).detach().to_dense()
    if not expected.numel() or torch.equal(got, expected):
        return 0.0
    if not (expected.is_floating_point() or expected.is_complex()):
        return np.inf
    finite = expected.isfinite()
    if not torch.equal(finite, got.isfinite()):
        return np.inf
    size = torch.where(finite, expected, 0).abs().max().item()
    return float(torch.where(finite, got - expected, 0).abs().max().item() / max(size, 1e-30))
