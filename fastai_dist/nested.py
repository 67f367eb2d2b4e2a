"""Tensors inside tuples, lists and dicts: batches, predictions and optimizer state."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np
import torch
from fastcore.foundation import L
from torch import Tensor

SEQUENCES = (list, tuple, L)


def rebuild(old: Any, parts: Any) -> Any:
    """A container of the type of `old`, holding `parts`."""
    if isinstance(old, Mapping):
        if type(old) is dict or not hasattr(old, "__setitem__"):
            return parts
        new: Any = copy(old)
        for key, value in parts.items():
            new[key] = value
        return new
    return type(old)(*parts) if hasattr(type(old), "_fields") else type(old)(parts)


def plain(tensor: Tensor) -> Tensor:
    """The tensor without its subclass. fastai's make every operation slow, and some refuse to be mixed."""
    return tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)


def typed_like(tensor: Tensor, like: Any) -> Tensor:
    """A plain tensor as the subclass that `like` is, with what that carries, such as a box's image size."""
    if not isinstance(like, Tensor) or type(like) in (Tensor, torch.nn.Parameter):
        return tensor
    typed = tensor.as_subclass(type(like))
    vars(typed).update(vars(like))
    return typed


def map_tensors(func: Callable[[Tensor], Any], obj: Any) -> Any:
    """A copy of the containers in `obj`, with `func` applied to each tensor."""
    if isinstance(obj, Tensor):
        return func(obj)
    if isinstance(obj, Mapping):
        return rebuild(obj, {key: map_tensors(func, value) for key, value in obj.items()})
    if isinstance(obj, SEQUENCES):
        return rebuild(obj, [map_tensors(func, value) for value in obj])
    return obj


def tensors_in(obj: Any) -> list[Tensor]:
    """All the tensors in `obj`."""
    if isinstance(obj, Tensor):
        return [obj]
    children = obj.values() if isinstance(obj, Mapping) else obj if isinstance(obj, SEQUENCES) else ()
    return [tensor for child in children for tensor in tensors_in(child)]


def to_host(obj: Any) -> Any:
    """`obj` with its tensors detached and on the CPU."""
    return map_tensors(lambda tensor: tensor.detach().cpu(), obj)


def _is_column(obj: Any) -> bool:
    """A list with an entry for each row (file names, say), as opposed to a list of a batch's fields."""
    return isinstance(obj, SEQUENCES) and not any(isinstance(o, (Tensor, np.ndarray, Mapping, *SEQUENCES)) for o in obj)


def count_rows(batch: Any) -> int:
    """The size of a batch: that of its first field, as fastai reckons it."""
    if isinstance(batch, Mapping):
        return count_rows(next(iter(batch.values())))
    if isinstance(batch, SEQUENCES) and not _is_column(batch):
        return count_rows(batch[0])
    shape = getattr(batch, "shape", None)
    return (shape[0] if len(shape) else 1) if shape is not None else len(batch) if isinstance(batch, SEQUENCES) else 1


def has_rows(batch: Any, count: int) -> bool:
    """Whether every tensor of the batch has `count` rows, except those that are a single number."""
    return all(len(tensor) == count for tensor in tensors_in(batch) if tensor.ndim)


def take_rows(batch: Any, rows: range, count: int) -> Any:
    """Some of a batch's `count` rows. A field of another length is taken to belong to the batch as a whole."""
    if isinstance(batch, Mapping):
        return rebuild(batch, {key: take_rows(value, rows, count) for key, value in batch.items()})
    if isinstance(batch, SEQUENCES) and not _is_column(batch):
        return rebuild(batch, [take_rows(value, rows, count) for value in batch])
    if isinstance(batch, SEQUENCES) or len(getattr(batch, "shape", ())) > 0:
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
        return rebuild(first, {key: join_rows([part[key] for part in parts], counts, other_dim) for key in first})
    if isinstance(first, SEQUENCES):
        if [len(part) for part in parts] != [len(first)] * len(parts) or (
            _is_column(first) and len(first) == counts[0]
        ):
            return rebuild(first, [row for part in parts for row in part])
        return rebuild(first, [join_rows(field, counts, other_dim) for field in zip(*parts)])
    return first
