"""Padding a slice as the global batch would be padded.

A collate function pads to the longest item that it is shown, so slices come out shorter than the one batch of one
process. How it pads is found by comparing what it makes of single items with what it makes of them together.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..nested import SEQUENCES, map_tensors, plain

FieldPath = tuple[Any, ...]  # the keys and indices that lead to a tensor in a batch
Shapes = dict[FieldPath, tuple[int, ...]]


class Padding(NamedTuple):
    """How a collate function pads one field."""

    value: float
    at_start: bool


def _fields(batch: Any, rows: int, path: FieldPath = ()) -> Iterator[tuple[FieldPath, Tensor]]:
    """The tensors that have a row for each item. A list with an entry for each item is not padded."""
    if isinstance(batch, Tensor):
        if batch.ndim > 1 and len(batch) == rows:
            yield path, batch
    elif isinstance(batch, Mapping):
        for key, value in batch.items():
            yield from _fields(value, rows, (*path, key))
    elif isinstance(batch, SEQUENCES) and not (path and len(batch) == rows):
        for index, value in enumerate(batch):
            yield from _fields(value, rows, (*path, index))


def row_shapes(batch: Any, rows: int) -> Shapes:
    """The shape of one row, for each field that could be padded."""
    return {path: tuple(tensor.shape[1:]) for path, tensor in _fields(batch, rows)}


def widest_shapes(shapes_by_rank: list[Shapes]) -> Shapes:
    """For each field whose shape differs between the slices, the shape that it has in the global batch."""
    widest = {}
    for path in shapes_by_rank[0]:
        shapes = [shapes[path] for shapes in shapes_by_rank if path in shapes]
        if len(shapes) == len(shapes_by_rank) and len(set(shapes)) > 1 and len(set(map(len, shapes))) == 1:
            widest[path] = tuple(map(max, zip(*shapes)))
    return widest


def find_padding(
    collate: Callable[[list[Any]], Any], items: list[Any], paths: Iterable[FieldPath]
) -> dict[FieldPath, Padding]:
    """How `collate` pads these fields. Leaves out those that it does not pad with a constant, at one end."""
    together = dict(_fields(collate(items), len(items)))
    pairs = defaultdict(list)
    for index, item in enumerate(items):
        alone = dict(_fields(collate([item]), 1))
        for path in paths:
            if path in alone and path in together and alone[path].shape[1:] != together[path].shape[1:]:
                pairs[path].append((plain(alone[path])[0], plain(together[path])[index]))

    # A collate function may also mask tokens at random, so one field that is unchanged decides the end for all.
    for at_start in (False, True):
        found = {path: _compare(rows, at_start) for path, rows in pairs.items()}
        if any(value is not None and unchanged for value, unchanged in found.values()):
            return {path: Padding(value, at_start) for path, (value, _) in found.items() if value is not None}
    return {}


def _compare(pairs: list[tuple[Tensor, Tensor]], at_start: bool) -> tuple[float | None, bool]:
    """The one value that was added to the short rows at that end, if any, and whether the rest is unchanged."""
    added = []
    unchanged = True
    for short, padded in pairs:
        if short.ndim != padded.ndim or any(a > b for a, b in zip(short.shape, padded.shape)):
            return None, False
        inside = tuple(slice(b - a, b) if at_start else slice(a) for a, b in zip(short.shape, padded.shape))
        outside = torch.ones_like(padded, dtype=torch.bool)
        outside[inside] = False
        added.append(padded[outside].double())
        unchanged &= torch.allclose(padded[inside].double(), short.double(), equal_nan=True)
    values = torch.cat(added)
    is_constant = len(values) > 0 and torch.allclose(values, values[:1], rtol=0, atol=0, equal_nan=True)
    return (values[0].item() if is_constant else None), unchanged


def pad(batch: Any, rows: int, shapes: Shapes, paddings: dict[FieldPath, Padding]) -> Any:
    """Pad the fields of a slice to `shapes`."""
    padded = {}
    for path, tensor in _fields(batch, rows):
        if path in shapes and path in paddings:
            value, at_start = paddings[path]
            missing = [wanted - size for wanted, size in zip(shapes[path], tensor.shape[1:])]
            amounts = [side for count in reversed(missing) for side in ((count, 0) if at_start else (0, count))]
            padded[id(tensor)] = F.pad(tensor, amounts, value=value)
    return map_tensors(lambda tensor: padded.get(id(tensor), tensor), batch)
