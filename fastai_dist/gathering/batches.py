"""Rebuilding the global batch's predictions and targets on every rank, whatever their structure.

The ranks first exchange outlines: their containers, with a placeholder for each tensor. One all-gather then carries
all the tensors. A rank's own rows keep their place in the autograd graph, so the backward pass needs no collective.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..nested import SEQUENCES, plain, rebuild, tensors_in, typed_like
from ..process.collectives import Collectives
from .tensors import TensorSpec, all_gather_tensors

FieldPath = tuple[Any, ...]  # the keys and indices that lead to a field. The first is 0 for the predictions.
_VALUES = (bool, int, float, str, bytes, PurePath, np.generic, np.ndarray, type(None))


class CannotJoin(Exception):
    """The slices cannot be put together. Raised on every rank; the message completes "..., because"."""


class _Placeholder(NamedTuple):
    """Stands for a tensor in an outline."""

    position: int


class _Unsent(NamedTuple):
    """Stands for an object that is not looked into."""

    type_name: str
    value: Any = None  # only of what may be one row's target


@dataclass
class Layouts:
    """What earlier batches have shown of the fields. In a small batch, a size may equal the rows by chance."""

    row_lists: dict[FieldPath, bool] = field(default_factory=dict)  # whether a list has an entry for each row
    row_dims: dict[FieldPath, int | None] = field(default_factory=dict)


class BatchGather:
    """One gathering of `fields`, the predictions and then other parts of the batch. Every rank makes one.

    `rows` is 0 for a dummy batch. `nbytes` is known as soon as this is made; `join` then moves the data.
    """

    def __init__(self, collectives: Collectives, what: str, fields: Sequence[Any], rows: int, layouts: Layouts) -> None:
        self._collectives = collectives
        self._what = what
        self._fields = fields
        self._layouts = layouts
        self._tensors: list[Tensor] = []
        outline = [self._outline(value, rows, index > 0) for index, value in enumerate(fields)] if rows else []
        posts = collectives.all_gather_object(what, (rows, outline, [TensorSpec.of(t) for t in self._tensors]))
        self.rows_by_rank: list[int] = [rows for rows, _, _ in posts]
        self._outlines = [outline for _, outline, _ in posts]
        self._specs = [specs for _, _, specs in posts]
        self._real_ranks = [rank for rank, rows in enumerate(self.rows_by_rank) if rows]
        self._counts = [rows for rows in self.rows_by_rank if rows]
        self.nbytes = sum(spec.nbytes for specs in self._specs for spec in specs)
        # The lengths of the first tensor of predictions. A model or a callback may have made a row of each token.
        self.prediction_lengths: list[int] | None = None
        self.own_in_row_lists: list[Tensor] = []
        self.found_constant = False

    def _outline(self, value: Any, rows: int, is_data: bool, is_row: bool = False) -> Any:
        if isinstance(value, Tensor) and value.layout == torch.strided and not isinstance(value, nn.Parameter):
            self._tensors.append(value)
            return _Placeholder(len(self._tensors) - 1)
        if isinstance(value, Mapping):
            return {key: self._outline(item, rows, is_data, is_row) for key, item in value.items()}
        if isinstance(value, SEQUENCES):
            return [self._outline(item, rows, is_data, is_row or len(value) == rows) for item in value]
        if isinstance(value, _VALUES):
            return value
        return _Unsent(type(value).__name__, value if is_data and is_row else None)

    def join(
        self,
        weigh: Callable[[Tensor], Tensor] | None = None,
        is_from_batch: Callable[[Tensor], bool] | None = None,
        optional_from: int | None = None,
    ) -> list[Any]:
        """The fields of the global batch.

        For a loss, `weigh` is applied to this rank's rows, 0-d tensors stay this rank's, and nothing is joined that
        might be joined wrongly. `is_from_batch` tells predictions from constants that the model returns.
        For a metric, 0-d tensors are averaged. Fields from `optional_from` on stay this rank's if they do not fit.
        """
        self._weigh = weigh
        self._is_from_batch = is_from_batch
        self._received = all_gather_tensors(self._collectives, self._what, self._tensors, self._specs)
        joined = []
        for index, own in enumerate(self._fields):
            try:
                joined.append(self._join(own, [self._outlines[rank][index] for rank in self._real_ranks], (index,)))
            except CannotJoin:
                if optional_from is None or index < optional_from:
                    raise
                joined.append(own)
        return joined

    def _join(self, own: Any, outlines: list[Any], path: FieldPath) -> Any:
        """One field. This rank's own value gives the types of the containers."""
        first = outlines[0]
        if any(type(outline) is not type(first) for outline in outlines):
            raise CannotJoin(f"{_name(path)} has different types on different ranks")
        if isinstance(first, _Placeholder):
            return self._join_tensors(own, outlines, path)
        if isinstance(first, dict):
            if any(outline.keys() != first.keys() for outline in outlines):
                raise CannotJoin(f"{_name(path)} has different keys on different ranks")
            return rebuild(own, {key: self._join(own[key], [o[key] for o in outlines], (*path, key)) for key in first})
        if isinstance(first, list):
            if self._has_entry_for_each_row(outlines, path):
                if self._collectives.rank not in self._real_ranks:
                    self.own_in_row_lists += tensors_in(own)
                like = own[0] if len(own) else None
                rows = [self._fill(row, rank, like) for rank, o in zip(self._real_ranks, outlines) for row in o]
                return rebuild(own, rows)
            return rebuild(own, [self._join(own[i], list(parts), (*path, i)) for i, parts in enumerate(zip(*outlines))])
        if isinstance(first, np.ndarray) and first.ndim and [len(outline) for outline in outlines] == self._counts:
            return np.concatenate(outlines)
        if self._weigh and isinstance(first, _Unsent) and path[0] > 0:
            raise CannotJoin(f"{_name(path)} is a {first.type_name}, whose rows are not known")
        if self._weigh and isinstance(first, _VALUES) and not all(np.array_equal(o, outlines[0]) for o in outlines):
            raise CannotJoin(f"{_name(path)} differs between the ranks, and has no entry for each row")
        return own

    def _has_entry_for_each_row(self, outlines: list[list[Any]], path: FieldPath) -> bool:
        """Tells a ragged list, or a list of dicts, from a list of fields."""
        lengths = [len(outline) for outline in outlines]
        if len(set(lengths)) > 1 or lengths != self._counts:
            answer = self._layouts.row_lists[path] = len(set(lengths)) > 1
            return answer
        if path in self._layouts.row_lists:
            return self._layouts.row_lists[path]
        shapes = [
            self._specs[rank][placeholder.position].shape
            for rank, outline in zip(self._real_ranks, outlines)
            for placeholder in _placeholders(outline)
        ]
        # Beside its rows, a model may return anything.
        telling = shapes[:1] if path[0] == 0 and not isinstance(outlines[0][0], dict) else shapes
        if not shapes or any(shape and shape[0] != lengths[0] for shape in telling):
            self._layouts.row_lists[path] = True
            return True
        return all(isinstance(entry, dict) for entry in outlines[0]) or (path[0] > 0 and not any(shapes))

    def _fill(self, outline: Any, rank: int, like: Any) -> Any:
        """An entry of a list that has one for each row. `like` is one of this rank's, for the types of containers."""
        if isinstance(outline, _Placeholder):
            if rank != self._collectives.rank:
                return typed_like(self._received[rank][outline.position], like)
            own = self._tensors[outline.position]
            self.own_in_row_lists.append(own)
            return typed_like(self._weigh(plain(own)), own) if self._weigh else own
        if isinstance(outline, dict):
            same_kind = isinstance(like, Mapping) and like.keys() == outline.keys()
            items = {key: self._fill(item, rank, like[key] if same_kind else None) for key, item in outline.items()}
            return rebuild(like, items) if same_kind else items
        if isinstance(outline, list):
            likes = like if isinstance(like, SEQUENCES) and len(like) == len(outline) else [None] * len(outline)
            entries = [self._fill(item, rank, item_like) for item, item_like in zip(outline, likes)]
            return rebuild(like, entries) if isinstance(like, SEQUENCES) else entries
        if isinstance(outline, _Unsent) and outline.value is None:
            raise CannotJoin(f"the predictions hold a {outline.type_name} for each row")
        return outline.value if isinstance(outline, _Unsent) else outline

    def _join_tensors(self, own: Tensor, placeholders: list[_Placeholder], path: FieldPath) -> Tensor:
        parts = [self._received[rank][p.position] for rank, p in zip(self._real_ranks, placeholders)]
        if parts[0].ndim == 0:
            if self._weigh or not parts[0].is_floating_point():
                return own
            return torch.stack([part * rows for part, rows in zip(parts, self._counts)]).sum() / sum(self._counts)
        dim = self._row_dim([tuple(part.shape) for part in parts], path)
        could_be_constant = dim is None or (self._is_from_batch is not None and not self._is_from_batch(own))
        if could_be_constant and all(part.shape == parts[0].shape and part.equal(parts[0]) for part in parts[1:]):
            self.found_constant = True
            return own
        if dim is None:
            shapes = " and ".join(dict.fromkeys(str(tuple(part.shape)) for part in parts))
            raise CannotJoin(f"{_name(path)} has the shape {shapes}, in slices of {self._counts} rows")
        if path[0] == 0 and dim == 0 and self.prediction_lengths is None:
            self.prediction_lengths = [len(part) for part in parts]
        return typed_like(concatenate(parts, self._real_ranks, self._collectives.rank, own, dim, self._weigh), own)

    def _row_dim(self, shapes: list[tuple[int, ...]], path: FieldPath) -> int | None:
        """The dimension that holds the rows; None if there is none, or if that is not certain."""
        dims = joinable_dims(shapes)
        exact = [dim for dim in dims if [shape[dim] for shape in shapes] == self._counts]
        lengths = [shape[0] for shape in shapes]
        known = self._layouts.row_dims
        if path in known and (known[path] is None or known[path] in exact):
            return known[path]
        if len(exact) > 1 and exact[0] == 0:
            return 0
        if 0 in exact or (0 in dims and not self._weigh and not exact):
            dim = 0
        elif 0 in dims and (lengths == self.prediction_lengths if path[0] else is_multiple(lengths, self._counts)):
            # Rows of several entries each, or sequence first? Only a metric may take the likelier.
            return 0 if not exact else None if self._weigh else exact[0]
        elif 0 in dims and path[0] == 0 and not exact and len(set(lengths)) > 1:
            return 0
        elif len(exact) == 1:
            dim = exact[0]
        else:  # such as a table of boxes that names each one's row in the slice
            if path[0] and 0 in dims:
                known[path] = None
            return None
        known[path] = dim
        return dim


def joinable_dims(shapes: Sequence[tuple[int, ...]]) -> list[int]:
    """The dimensions along which tensors of these shapes can be concatenated."""
    if len({len(shape) for shape in shapes}) > 1:
        return []
    differing = [dim for dim, sizes in enumerate(zip(*shapes)) if len(set(sizes)) > 1]
    return list(range(len(shapes[0]))) if not differing else differing if len(differing) == 1 else []


def is_multiple(lengths: Sequence[int], counts: Sequence[int]) -> bool:
    """Whether each rank has the same whole number of entries for each of its rows."""
    factor = lengths[0] // counts[0]
    return factor > 0 and all(length == factor * count for length, count in zip(lengths, counts))


def concatenate(
    parts: list[Tensor], ranks: list[int], rank: int, own: Tensor, dim: int, weigh: Callable[[Tensor], Tensor] | None
) -> Tensor:
    """Join the `parts` of `ranks`. With `weigh`, the gradient of this rank's part flows back to `own`."""
    if not (weigh and own.requires_grad and torch.is_grad_enabled()):
        return torch.cat(parts, dim)
    if rank not in ranks:
        return torch.cat(parts, dim) + linked_zero([own])
    return torch.cat([weigh(plain(own)) if other == rank else part for other, part in zip(ranks, parts)], dim)


def linked_zero(tensors: Sequence[Tensor]) -> Tensor:
    """Zero, as a function of `tensors`: a backward pass through it takes part in the collectives that made them."""
    return torch.stack([plain(tensor).flatten()[:0].sum().to(tensors[0].dtype) for tensor in tensors]).sum()


def _placeholders(outline: Any) -> list[_Placeholder]:
    if isinstance(outline, _Placeholder):
        return [outline]
    children = outline.values() if isinstance(outline, dict) else outline if isinstance(outline, list) else ()
    return [placeholder for child in children for placeholder in _placeholders(child)]


def _name(path: FieldPath) -> str:
    keys = "".join(f"[{key!r}]" for key in path[1:])
    return f"pred{keys}" if path[0] == 0 else f"yb[{path[0] - 1}]{keys}"
