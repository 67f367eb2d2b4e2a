"""Tensors inside tuples, lists and dicts: batches, predictions and optimizer state."""

from collections.abc import Callable, Mapping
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
