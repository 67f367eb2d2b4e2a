"""Converting values to and from a form that `torch.load(weights_only=True)` reads."""

from typing import Any

import numpy as np
import torch
from fastcore.foundation import L
from torch import Tensor

from ...compat.pytorch.torch_internals import ignoring_subclasses
from ...model.optimizers import is_sharded

_TAG = "fastai_dist type"


def to_plain(value: Any) -> Any:
    """Return a plain copy. Raises TypeError for anything but numbers, text, tensors, arrays and their containers."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    if isinstance(value, Tensor):
        if is_sharded(value):
            raise TypeError("a DTensor cannot be kept in a checkpoint, which has only rank 0's state of a callback")
        return value.detach().as_subclass(Tensor).to("cpu", copy=True)
    if isinstance(value, dict):
        return {to_plain(key): to_plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        return {_TAG: "array", "value": torch.from_numpy(value.copy())}
    if isinstance(value, L):
        return {_TAG: "L", "value": to_plain(list(value))}
    if isinstance(value, list | tuple):
        with ignoring_subclasses():  # the Recorder has a loss for each step
            if isinstance(value, list) and value and all(isinstance(i, Tensor) and i.ndim == 0 for i in value):
                stacked = torch.stack([item if item.is_cpu else item.cpu() for item in value])
                return {_TAG: "scalars", "value": to_plain(stacked)}  # each would be a file of its own in the archive
        items = [to_plain(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    raise TypeError(f"a {type(value).__name__} cannot be kept in a checkpoint")


def from_plain(value: Any) -> Any:
    """Invert `to_plain`. The result shares no memory with `value`, whose tensors may be memory-mapped."""
    if isinstance(value, Tensor):
        return value.clone()
    if isinstance(value, dict) and _TAG in value:
        inner = from_plain(value["value"])
        if value[_TAG] == "array":
            return inner.numpy()
        return L(inner) if value[_TAG] == "L" else [scalar.clone() for scalar in inner]
    if isinstance(value, dict):
        return {key: from_plain(item) for key, item in value.items()}
    return type(value)(map(from_plain, value)) if isinstance(value, list | tuple) else value
