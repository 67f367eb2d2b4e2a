"""Finding the callbacks whose tensors a checkpoint does not hold, such as an EMA without `state_dict`."""

import warnings
from collections.abc import Mapping
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

from fastai.callback.core import Callback
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.learner import Learner
from torch import Tensor, nn

from ..compat.fastai_internals import is_fastai_code
from ..nested import SEQUENCES

_NO_STATE = (Learner, Callback, DataLoaders, DataLoader, type, ModuleType, FunctionType, MethodType)
_MAX_DEPTH = 3
_MAX_ENTRIES = 64  # of a container, that are looked at


def _holds_tensors(value: Any, kept: set[int], depth: int = 0) -> bool:
    if id(value) in kept or isinstance(value, _NO_STATE) or depth > _MAX_DEPTH:
        return False
    if isinstance(value, Tensor):
        return True
    if isinstance(value, nn.Module):
        return any(id(tensor) not in kept for tensor in (*value.parameters(), *value.buffers()))
    if isinstance(value, SEQUENCES):
        parts = value
    else:
        parts = (value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).values()
    return any(_holds_tensors(part, kept, depth + 1) for part in islice(parts, _MAX_ENTRIES))


def warn_of_unkept(learn: Learner, named: set[str]) -> None:
    """Name those callbacks in one warning, unless they are in `named`. They are added to that."""
    kept = {id(part) for part in (learn.opt, learn.model, *learn.model.parameters(), *learn.model.buffers())}
    found = []
    for callback in learn.cbs:
        kind = type(callback)
        if kind.__name__ in named or hasattr(kind, "state_dict") or (is_fastai_code(kind) and kind is not Callback):
            continue
        if attributes := [name for name, value in vars(callback).items() if _holds_tensors(value, kept)]:
            found.append(f"{kind.__name__} ({', '.join(attributes)})")
            named.add(kind.__name__)
    if found:
        warnings.warn(
            f"Checkpoints do not hold the modules or tensors of {' and '.join(found)}, so a resumed fit begins with "
            "new ones. To keep them, give such a callback state_dict() and load_state_dict(state).",
            stacklevel=1,
        )
