"""Tensors inside tuples, lists and dicts: batches, predictions and optimizer state."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np
import torch
from fastcore.foundation import L
from torch import Tensor

_LISTS = (list, tuple, L)


def _like(old: Any, parts: Any) -> Any:
    """A container of the type of `old`."""
    if isinstance(old, Mapping):
        if type(old) is dict or not hasattr(old, "__setitem__"):
            return parts
        new: Any = copy(old)
        for key, value in parts.items():
            new[key] = value
        return new
    return type(old)(*parts) if hasattr(type(old), "_fields") else type(old)(parts)


def map_tensors(func: Callable[[Tensor], Any], obj: Any) -> Any:
    if isinstance(obj, Tensor):
        return func(obj)
    if isinstance(obj, Mapping):
        return _like(obj, {key: map_tensors(func, value) for key, value in obj.items()})
    if isinstance(obj, _LISTS):
        return _like(obj, [map_tensors(func, value) for value in obj])
    return obj


def tensors_in(obj: Any) -> list[Tensor]:
    if isinstance(obj, Tensor):
        return [obj]
    children = obj.values() if isinstance(obj, Mapping) else obj if isinstance(obj, _LISTS) else ()
    return [tensor for child in children for tensor in tensors_in(child)]


def to_host(obj: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().cpu(), obj)


def _is_column(obj: Any) -> bool:
    """A list with an entry for each row (file names, say), as opposed to a list of a batch's fields."""
    return isinstance(obj, _LISTS) and not any(isinstance(o, (Tensor, np.ndarray, Mapping, *_LISTS)) for o in obj)


def count_rows(batch: Any) -> int:
    """The size of a batch: that of its first field, as fastai reckons it."""
    if isinstance(batch, Mapping):
        return count_rows(next(iter(batch.values())))
    if isinstance(batch, _LISTS) and not _is_column(batch):
        return count_rows(batch[0])
    shape = getattr(batch, "shape", None)
    return (shape[0] if len(shape) else 1) if shape is not None else len(batch) if isinstance(batch, _LISTS) else 1


def take_rows(batch: Any, rows: range, count: int) -> Any:
    """Some of a batch's `count` rows. A field of another length is taken to belong to the batch as a whole."""
    if isinstance(batch, Mapping):
        return _like(batch, {key: take_rows(value, rows, count) for key, value in batch.items()})
    if isinstance(batch, _LISTS) and not _is_column(batch):
        return _like(batch, [take_rows(value, rows, count) for value in batch])
    if isinstance(batch, _LISTS) or len(getattr(batch, "shape", ())) > 0:
        return batch[rows.start : rows.stop] if len(batch) == count else batch
    return batch


def join_rows(parts: Sequence[Any], counts: Sequence[int], other_dim: int = 0) -> Any:
    """One batch from slices of `counts` rows. Rows are in dimension 0, or failing that in `other_dim`.

    Raises RuntimeError if the slices were padded to different lengths.
    """
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, Tensor):
        if first.ndim == 0:
            return sum(part * count for part, count in zip(parts, counts)) / sum(counts)
        dims = [d for d in (0, other_dim) if d < first.ndim and [p.shape[d] for p in parts] == list(counts)]
        return torch.cat(list(parts), dims[0] if dims else 0)
    if isinstance(first, np.ndarray):
        return np.concatenate(parts)
    if isinstance(first, Mapping):
        return _like(first, {key: join_rows([part[key] for part in parts], counts, other_dim) for key in first})
    if isinstance(first, _LISTS):
        if [len(part) for part in parts] != [len(first)] * len(parts) or (
            _is_column(first) and len(first) == counts[0]
        ):
            return _like(first, [row for part in parts for row in part])
        return _like(first, [join_rows(field, counts, other_dim) for field in zip(*parts)])
    return first
