"""Reading the state that objects own into a tree of plain data.

A node is None where nothing has changed, and otherwise a tuple. Checkpoints store these, so they must stay readable:

    ("value", value)                             a number or text
    ("value", values, type name, maxlen)         a collection of those
    ("tensor" or "array", name, is_same_object, is_on_host), whose values are stored apart under that name
    ("entries", nodes, type name, maxlen)        any other list, tuple, set, deque or L
    ("dict", nodes by key)
    ("state", node)                              what a generator or an object with `state_dict` gave
    ("object", nodes by attribute, class name, the names of all attributes)
"""

import random
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.learner import Learner
from fastai.losses import BaseLoss
from fastcore.foundation import L
from torch import Tensor, nn

from ...common.snapshot import has_restorable_attributes
from ...common.user_code import is_user_module
from ...compat.fastai_internals import is_fastai_code
from ...compat.pytorch.torch_internals import MODULE_CONTENTS, local_shard
from .. import optimizers

Node = tuple[Any, ...] | None
_SCALARS = (type(None), bool, int, float, str, bytes)
COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "deque": deque, "L": L}
_NO_STATE = (Learner, DataLoaders, DataLoader, torch.utils.data.DataLoader, torch.utils.data.Dataset, type)
_MAX_DEPTH = 48
MISSING: Any = object()


class Slot(NamedTuple):
    """A tensor or a number, and the object or the dict that holds it."""

    value: Any
    owner: Any


@dataclass
class CollectedState:
    """What `OwnedState.collect` has found. The keys are paths, such as "callbacks/EMA 1/shadow/0"."""

    tree: Node = None
    tensors: dict[str, Tensor] = field(default_factory=dict)  # which the tree refers to
    slots: dict[str, Slot] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)  # changed or not; for a tensor, a weak reference


def is_stock(callback: Callback) -> bool:
    """Return whether a callback is one of fastai's or ours, and not a plain `Callback` that was given functions."""
    return type(callback) is not Callback and is_fastai_code(type(callback))


def attributes_of(obj: Any) -> dict[str, Any]:
    """Return an object's attributes, or the cells of a function's closure, by name."""
    if isinstance(obj, FunctionType):
        return dict(zip(obj.__code__.co_freevars, obj.__closure__ or ()))
    if isinstance(obj, CellType):
        with suppress(ValueError):  # not assigned yet
            return {"cell_contents": obj.cell_contents}
        return {}
    if isinstance(obj, partial | MethodType):
        return {name: getattr(obj, name) for name in ("func", "args", "keywords", "__self__") if hasattr(obj, name)}
    if isinstance(obj, nn.Module):
        is_private = ("_",) if type(obj).__module__.startswith("torch.") else ("_forward_", "_backward_", "_is_full")
        names = [name for name in vars(obj) if name in MODULE_CONTENTS or not name.startswith(is_private)]
        return {name: vars(obj)[name] for name in names if name != "training" and not name.endswith("_hooks")}
    return dict(vars(obj))


def state_methods(obj: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    """Return the functions that get and set the state of a generator, an optimizer or the like."""
    if isinstance(obj, torch.Generator | np.random.RandomState):
        return obj.get_state, obj.set_state
    if isinstance(obj, np.random.Generator):
        return lambda: obj.bit_generator.state, partial(setattr, obj.bit_generator, "state")
    if type(obj) is random.Random:
        return obj.getstate, obj.setstate
    if not isinstance(obj, nn.Module) and all(hasattr(type(obj), name) for name in ("state_dict", "load_state_dict")):
        return obj.state_dict, obj.load_state_dict
    return None


def memory_of(tensor: Tensor) -> int:
    """Return a number that is the same for a tensor and its views."""
    tensor = local_shard(tensor)
    has_memory = tensor.layout is torch.strided and tensor.device.type != "xla" and not nn.parameter.is_lazy(tensor)
    return (tensor.untyped_storage().data_ptr() if has_memory else 0) or id(tensor)


def _is_plain_array(array: np.ndarray) -> bool:
    """Return whether a tensor can hold the array, and it is writable and no memory-mapped file."""
    is_number = array.dtype.kind in "biuf" and array.dtype.isnative and array.itemsize <= 8
    return is_number and array.flags.writeable and not isinstance(array, np.memmap)


def stored_elsewhere(learn: Learner) -> set[int]:
    """Return `memory_of` each tensor that a checkpoint already has as the model's or the optimizer's."""
    in_state_dict = [value for value in learn.model.state_dict(keep_vars=True).values() if isinstance(value, Tensor)]
    return set(map(memory_of, [*in_state_dict, *optimizers.all_parameters(learn)]))


class StateReader:
    """Walks objects, and fills in `found`. `baseline` has the `values` of an earlier walk."""

    def __init__(self, learn: Learner, baseline: dict[str, Any]) -> None:
        self.found = CollectedState()
        self._baseline = baseline
        self._learn = learn
        self._parameter_numbers = {id(param): index for index, param in enumerate(optimizers.all_parameters(learn))}
        datasets = [getattr(dl, "dataset", None) for dl in getattr(learn.dls, "loaders", ())]
        self._seen: dict[int, Any] = {id(obj): obj for obj in (learn.opt, optimizers.innermost(learn.opt), *datasets)}

    @cached_property
    def _elsewhere(self) -> set[int]:
        return stored_elsewhere(self._learn)

    def read(self, obj: Any, path: str, owner: Any, depth: int) -> Node:
        """Return the node for an object. `owner` is the object or the module's dict that holds it, if any."""
        obj = obj.item() if issubclass(type(obj), np.generic) else obj
        if type(obj) in _SCALARS:
            if type(obj) in (int, float):
                self.found.slots[path] = Slot(obj, owner)
            return self._value(obj, path)
        if issubclass(type(obj), Tensor | np.ndarray):
            return self._tensor(obj, path, owner)
        if id(obj) in self._seen or depth > _MAX_DEPTH or issubclass(type(obj), _NO_STATE):
            return None
        if type(obj) is not tuple:
            self._seen[id(obj)] = obj
        if issubclass(type(obj), dict):
            return self._dict(obj, path, depth)
        if (kind := type(obj).__name__) in COLLECTIONS:
            if all(type(entry) in _SCALARS for entry in obj):
                return self._value(list(obj), path, kind, getattr(obj, "maxlen", None))
            entries = [self.read(entry, f"{path}/{index}", None, depth + 1) for index, entry in enumerate(obj)]
            return ("entries", entries, kind, getattr(obj, "maxlen", None)) if any(entries) else None
        if methods := state_methods(obj):
            return ("state", self.read(methods[0](), f"{path}/\0", None, depth + 1))  # \0: never in the baseline
        return self._object(obj, path, depth) if self._may_own_state(obj, path, depth) else None

    def _value(self, value: Any, path: str, *collection: Any) -> Node:
        if "\0" not in path:
            self.found.values[path] = value
        before = self._baseline.get(path, MISSING)
        return None if type(before) is type(value) and before == value else ("value", value, *collection)

    def _tensor(self, obj: Any, path: str, owner: Any) -> Node:
        is_array = isinstance(obj, np.ndarray)
        if is_array and not _is_plain_array(obj):
            return None
        if not is_array and (memory_of(obj) in self._elsewhere or obj.is_meta or nn.parameter.is_lazy(obj)):
            return None
        if not is_array and path.startswith("model") and not obj.is_leaf:  # an activation of the last batch
            return None
        name = path.replace("\0", "state")
        self.found.values[path] = weakref.ref(obj)
        self.found.slots[name] = Slot(obj, owner)
        self.found.tensors[name] = (
            torch.from_numpy(obj if obj.flags.c_contiguous else obj.copy()) if is_array else obj.detach()
        )
        before = self._baseline.get(path)
        is_same_object = isinstance(obj, nn.Parameter) or (isinstance(before, weakref.ref) and before() is obj)
        return ("array" if is_array else "tensor", name, is_same_object, is_array or obj.is_cpu)

    def _dict(self, obj: dict[Any, Any], path: str, depth: int) -> Node:
        owner = obj if path.endswith(MODULE_CONTENTS) else None
        entries = {}
        for key, value in list(dict.items(obj)):
            key = key.item() if isinstance(key, np.generic) else key
            if (number := self._parameter_numbers.get(key if type(key) is int else id(key))) is not None:
                key = ("id of parameter" if type(key) is int else "parameter", number)
            if all(type(part) in _SCALARS for part in (key if type(key) is tuple else [key])):
                entries[key] = self.read(value, f"{path}/{key}", owner, depth + 1)
        keys = self._value(list(entries), f"{path}/")
        return ("dict", entries) if keys or any(entries.values()) else None

    def _may_own_state(self, obj: Any, path: str, depth: int) -> bool:
        """Return whether to read the attributes. A library's object without weights may stand for a run or a file."""
        kind = type(obj)
        if kind in (FunctionType, CellType, MethodType, partial):
            return path.startswith("loss")
        if issubclass(kind, Callback):
            return depth == 1 if path.startswith("callbacks") else path.startswith("loss") and not is_stock(obj)
        if issubclass(kind, nn.Module | SimpleNamespace | BaseLoss):
            return not issubclass(kind, torch.jit.ScriptModule)
        if not has_restorable_attributes(obj) or kind.__module__.startswith("fastai_dist."):
            return False
        return is_user_module(kind.__module__) or any(isinstance(value, nn.Module) for value in vars(obj).values())

    def _object(self, obj: Any, path: str, depth: int) -> Node:
        attributes = attributes_of(obj)
        if path.startswith("model") and hasattr(type(obj), "reset"):  # a hidden state is each rank's own
            attributes = {name: attributes[name] for name in MODULE_CONTENTS}
        parts = {name: self.read(value, f"{path}/{name}", obj, depth + 1) for name, value in attributes.items()}
        parts = {name: node for name, node in parts.items() if node}
        return ("object", parts, type(obj).__name__, list(attributes)) if parts else None
