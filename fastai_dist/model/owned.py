"""`Owned`: the state that a Learner has besides the model's state dict and the optimizer.

That is what the loss and the user's callbacks hold, and the plain attributes of the model's modules. All tensors
count. Numbers and text count only once the fit has changed them, so that a resumed run keeps its own settings.

The state is a tree of plain data, whose nodes are tuples that begin with their kind. None stands for no change.
"""

import random
import weakref
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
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

from ..compat.fastai_internals import is_fastai_code
from ..compat.probe_internals import MODULE_CONTENTS
from ..compat.torch_internals import local_shard, uncompiled
from ..snapshot import has_restorable_attributes, is_users
from . import optimizers

Node = tuple[Any, ...] | None
_SCALARS = (type(None), bool, int, float, str, bytes)
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "deque": deque, "L": L}
_NO_STATE = (Learner, DataLoaders, DataLoader, torch.utils.data.DataLoader, torch.utils.data.Dataset, type)
_OF_THE_LOOP = ("pred", "loss", "loss_grad", "smooth_loss", "loss_func")  # fastai's own attributes of a Learner
_MAX_DEPTH = 48
_MISSING: Any = object()


class Slot(NamedTuple):
    """A tensor or a number, and the object or the dict that holds it."""

    value: Any
    holder: Any


@dataclass
class Survey:
    """What `Owned.survey` has found. The keys are paths, such as "callbacks/EMA 1/shadow/0"."""

    tree: Node = None
    tensors: dict[str, Tensor] = field(default_factory=dict)  # which the tree refers to
    slots: dict[str, Slot] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)  # changed or not; for a tensor, a weak reference


def named_callbacks(learn: Learner) -> Iterator[tuple[str, Any]]:
    """Each callback, with its name in a checkpoint."""
    seen: Counter[str] = Counter()
    for callback in learn.cbs:
        seen[type(callback).__name__] += 1
        yield f"{type(callback).__name__} {seen[type(callback).__name__]}", callback


def is_stock(callback: Callback) -> bool:
    """Whether a callback is one of fastai's or ours, and not a plain `Callback` that was given functions."""
    return type(callback) is not Callback and is_fastai_code(type(callback))


class Owned:
    """Takes that state, and puts it back. With `only_per_rank`, that of callbacks with `per_rank = True`."""

    def __init__(self, learn: Learner, only_per_rank: bool = False) -> None:
        self._only_per_rank = only_per_rank
        self._learn = learn
        self._loss_func = learn.loss_func  # MixUp has it replaced during training
        self._at_start: dict[str, Any] = {}

    def note_start(self) -> None:
        """Note the values from which later surveys count changes."""
        self._at_start = self.survey().values

    def _roots(self) -> SimpleNamespace:
        learn = self._learn
        callbacks = {
            name: callback
            for name, callback in named_callbacks(learn)
            if not (is_stock(callback) or hasattr(type(callback), "state_dict"))
        }
        if self._only_per_rank:
            own = {
                name: callback
                for name, callback in callbacks.items()
                if getattr(type(callback), "per_rank", False) or vars(callback).get("per_rank")
            }
            return SimpleNamespace(learner=SimpleNamespace(), callbacks=SimpleNamespace(**own))
        added = {
            name: value
            for name, value in vars(learn).items()
            if isinstance(value, nn.Module | Tensor) and name not in _OF_THE_LOOP and value is not learn.model
        }
        return SimpleNamespace(
            model=uncompiled(learn.model),
            loss=self._loss_func,
            learner=SimpleNamespace(**added),
            callbacks=SimpleNamespace(**callbacks),
        )

    def survey(self) -> Survey:
        """Find the state as it is now. Its tensors are not copied."""
        reader = _Reader(self._learn, self._at_start)
        parts = {name: reader.read(root, name, None, 0) for name, root in vars(self._roots()).items()}
        reader.found.tree = ("object", parts, "", list(parts))
        return reader.found

    def put(self, tree: Node, tensors: dict[str, Tensor]) -> list[str]:
        """Restore what a survey found, and return the paths of the objects with tensors that are not there to fill."""
        writer = _Writer(self._learn, tensors, self._at_start)
        roots = self._roots()
        writer.write(roots, tree, "")
        vars(self._learn).update(vars(roots.learner))
        return writer.lost


def _attributes(obj: Any) -> dict[str, Any]:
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


def _state_methods(obj: Any) -> tuple[Any, Any] | None:
    """The functions that get and set the state of a generator, an optimizer or the like."""
    if isinstance(obj, torch.Generator):
        return obj.get_state, obj.set_state
    if isinstance(obj, np.random.RandomState):
        return obj.get_state, obj.set_state
    if isinstance(obj, np.random.Generator):
        return lambda: obj.bit_generator.state, partial(setattr, obj.bit_generator, "state")
    if type(obj) is random.Random:
        return obj.getstate, obj.setstate
    if not isinstance(obj, nn.Module) and all(hasattr(type(obj), name) for name in ("state_dict", "load_state_dict")):
        return obj.state_dict, obj.load_state_dict
    return None


def _memory(tensor: Tensor) -> int:
    tensor = local_shard(tensor)
    has_memory = tensor.layout is torch.strided and tensor.device.type != "xla" and not nn.parameter.is_lazy(tensor)
    return (tensor.untyped_storage().data_ptr() if has_memory else 0) or id(tensor)


def _is_plain_array(array: np.ndarray) -> bool:
    """False for a file that is mapped, and for what a tensor cannot hold."""
    is_number = array.dtype.kind in "biuf" and array.dtype.isnative and array.itemsize <= 8
    return is_number and array.flags.writeable and not isinstance(array, np.memmap)


def _stored_elsewhere(learn: Learner) -> set[int]:
    """The memory of the tensors that a checkpoint has as the model's or the optimizer's."""
    in_state_dict = [value for value in learn.model.state_dict(keep_vars=True).values() if isinstance(value, Tensor)]
    return set(map(_memory, [*in_state_dict, *optimizers.all_parameters(learn)]))


class _Reader:
    def __init__(self, learn: Learner, at_start: dict[str, Any]) -> None:
        self.found = Survey()
        self._at_start = at_start
        self._learn = learn
        self._parameter_numbers = {id(param): index for index, param in enumerate(optimizers.all_parameters(learn))}
        datasets = [getattr(dl, "dataset", None) for dl in getattr(learn.dls, "loaders", ())]
        self._seen: dict[int, Any] = {id(obj): obj for obj in (learn.opt, optimizers.innermost(learn.opt), *datasets)}

    @cached_property
    def _elsewhere(self) -> set[int]:
        return _stored_elsewhere(self._learn)

    def read(self, obj: Any, path: str, holder: Any, depth: int) -> Node:
        obj = obj.item() if issubclass(type(obj), np.generic) else obj
        if type(obj) in _SCALARS:
            if type(obj) in (int, float):
                self.found.slots[path] = Slot(obj, holder)
            return self._value(obj, path)
        if issubclass(type(obj), Tensor | np.ndarray):
            return self._tensor(obj, path, holder)
        if id(obj) in self._seen or depth > _MAX_DEPTH or issubclass(type(obj), _NO_STATE):
            return None
        if type(obj) is not tuple:
            self._seen[id(obj)] = obj
        if issubclass(type(obj), dict):
            return self._dict(obj, path, depth)
        if (kind := type(obj).__name__) in _COLLECTIONS:
            if all(type(entry) in _SCALARS for entry in obj):
                return self._value(list(obj), path, kind, getattr(obj, "maxlen", None))
            entries = [self.read(entry, f"{path}/{index}", None, depth + 1) for index, entry in enumerate(obj)]
            return ("entries", entries, kind, getattr(obj, "maxlen", None)) if any(entries) else None
        if methods := _state_methods(obj):
            return ("state", self.read(methods[0](), f"{path}/\0", None, depth + 1))  # no such path is noted at start
        return self._object(obj, path, depth) if self._is_looked_into(obj, path, depth) else None

    def _value(self, value: Any, path: str, *collection: Any) -> Node:
        if "\0" not in path:
            self.found.values[path] = value
        before = self._at_start.get(path, _MISSING)
        return None if type(before) is type(value) and before == value else ("value", value, *collection)

    def _tensor(self, obj: Any, path: str, holder: Any) -> Node:
        is_array = isinstance(obj, np.ndarray)
        if is_array and not _is_plain_array(obj):
            return None
        if not is_array and (_memory(obj) in self._elsewhere or obj.is_meta or nn.parameter.is_lazy(obj)):
            return None
        if not is_array and path.startswith("model") and not obj.is_leaf:  # an activation of the last batch
            return None
        name = path.replace("\0", "state")
        self.found.values[path] = weakref.ref(obj)
        self.found.slots[name] = Slot(obj, holder)
        self.found.tensors[name] = (
            torch.from_numpy(obj if obj.flags.c_contiguous else obj.copy()) if is_array else obj.detach()
        )
        before = self._at_start.get(path)
        is_same_object = isinstance(obj, nn.Parameter) or (isinstance(before, weakref.ref) and before() is obj)
        return ("array" if is_array else "tensor", name, is_same_object, is_array or obj.is_cpu)

    def _dict(self, obj: dict[Any, Any], path: str, depth: int) -> Node:
        holder = obj if path.endswith(MODULE_CONTENTS) else None
        entries = {}
        for key, value in list(dict.items(obj)):
            key = key.item() if isinstance(key, np.generic) else key
            if (number := self._parameter_numbers.get(key if type(key) is int else id(key))) is not None:
                key = ("id of parameter" if type(key) is int else "parameter", number)
            if all(type(part) in _SCALARS for part in (key if type(key) is tuple else [key])):
                entries[key] = self.read(value, f"{path}/{key}", holder, depth + 1)
        keys = self._value(list(entries), f"{path}/")
        return ("dict", entries) if keys or any(entries.values()) else None

    def _is_looked_into(self, obj: Any, path: str, depth: int) -> bool:
        """A library's object is left alone unless it holds weights: it may stand for a run, a figure or a file."""
        kind = type(obj)
        if kind in (FunctionType, CellType, MethodType, partial):
            return path.startswith("loss")
        if issubclass(kind, Callback):
            return depth == 1 and path.startswith("callbacks") or path.startswith("loss") and not is_stock(obj)
        if issubclass(kind, nn.Module | SimpleNamespace | BaseLoss):
            return not issubclass(kind, torch.jit.ScriptModule)
        if not has_restorable_attributes(obj) or kind.__module__.startswith("fastai_dist."):
            return False
        return is_users(kind.__module__) or any(isinstance(value, nn.Module) for value in vars(obj).values())

    def _object(self, obj: Any, path: str, depth: int) -> Node:
        attributes = _attributes(obj)
        if path.startswith("model") and hasattr(type(obj), "reset"):  # a hidden state is each rank's own
            attributes = {name: attributes[name] for name in MODULE_CONTENTS}
        parts = {name: self.read(value, f"{path}/{name}", obj, depth + 1) for name, value in attributes.items()}
        parts = {name: node for name, node in parts.items() if node}
        return ("object", parts, type(obj).__name__, list(attributes)) if parts else None


def _has_tensors(node: Any) -> bool:
    if isinstance(node, dict | list):
        return any(map(_has_tensors, node.values() if isinstance(node, dict) else node))
    return (
        isinstance(node, tuple) and node[0] != "value" and (node[0] in ("tensor", "array") or _has_tensors([node[1]]))
    )


class _Writer:
    def __init__(self, learn: Learner, tensors: dict[str, Tensor], at_start: dict[str, Any]) -> None:
        self.lost: list[str] = []
        self._learn = learn
        self._tensors = tensors
        self._at_start = at_start
        self._elsewhere = _stored_elsewhere(learn)
        self._parameters = optimizers.all_parameters(learn)

    def write(self, obj: Any, node: Node, path: str) -> Any:
        """Return what is to stand in the place of `obj`: itself, if it could be changed in place."""
        if node is None:
            return obj
        kind, content, *details = node
        if kind in ("tensor", "array"):
            return self._tensor(obj, kind, self._tensors[content], *details)
        if kind == "value":
            self._at_start.pop(path, None)  # so that the next checkpoint has it too
            return _collection(obj, list(content), *details) if details else content
        if kind == "entries":
            before = list(obj) if type(obj).__name__ == details[0] else []
            before += [_MISSING] * (len(content) - len(before))
            entries = [self.write(old, new, f"{path}/{i}") for i, (old, new) in enumerate(zip(before, content))]
            return obj if any(entry is _MISSING for entry in entries) else _collection(obj, entries, *details)
        if kind == "dict":
            return self._dict(obj if isinstance(obj, dict) else {}, content, path)
        if kind == "state" and (methods := _state_methods(obj)):
            methods[1](self.write(_MISSING, content, path))
            return obj
        if kind == "object" and (obj is None or obj is _MISSING):  # such as an EMA that is made at its first update
            is_alike = (module for module in self._learn.model.modules() if type(module).__name__ == details[0])
            source = next(is_alike, None)
            obj = obj if source is None or any(map(optimizers.is_sharded, source.parameters())) else deepcopy(source)
        if kind == "object" and (hasattr(obj, "__dict__") or isinstance(obj, CellType)):
            self._object(obj, content, details[1], path)
        elif _has_tensors(node):
            self.lost.append(path)
        return obj

    def _tensor(self, obj: Any, kind: str, saved: Tensor, is_same_object: bool, is_on_host: bool) -> Any:
        if kind == "array":
            if is_same_object and isinstance(obj, np.ndarray) and obj.shape == saved.shape:
                if not np.array_equal(obj, saved.numpy()):
                    obj[...] = saved.numpy()
                return obj
            return saved.numpy().copy()
        if is_same_object and isinstance(obj, Tensor) and _memory(obj) not in self._elsewhere:
            if obj.shape != saved.shape:
                obj.data = saved.to(obj.device, copy=True)
            elif not torch.equal(local_shard(obj.data).cpu(), local_shard(saved).cpu()):  # it may be read-only
                obj.data.copy_(saved)
            return obj
        return saved.to("cpu" if is_on_host else self._parameters[0].device, copy=True)

    def _dict(self, obj: dict[Any, Any], content: dict[Any, Node], path: str) -> dict[Any, Any]:
        for key, node in content.items():
            inner = f"{path}/{key}"
            if isinstance(key, tuple) and key[:1] in (("parameter",), ("id of parameter",)):
                key = self._parameters[key[1]] if key[0] == "parameter" else id(self._parameters[key[1]])
            if (value := self.write(obj.get(key, _MISSING), node, inner)) is not _MISSING:
                obj[key] = value
        return obj

    def _object(self, obj: Any, content: dict[str, Node], saved_names: list[str], path: str) -> None:
        attributes = _attributes(obj)
        gone = [name for name in content if name not in attributes]
        added = [name for name in attributes if name not in saved_names]
        renamed = {old: new for old in gone for new in added if _is_renamed(content[old], attributes[new], path)}
        for name, node in content.items():
            if list(renamed.values()).count(renamed.get(name, "")) == 1:
                name = renamed[name]
            before = attributes.get(name, _MISSING)
            value = self.write(before, node, f"{path}/{name}".lstrip("/"))
            if value is not before and isinstance(obj, CellType):
                obj.cell_contents = value
            elif value is not before:
                vars(obj)[name] = value


def _is_renamed(node: Any, value: Any, path: str) -> bool:
    """Whether a new attribute or callback looks like the one that `node` is of."""
    if path == "callbacks":
        own = set(vars(value)) - {"learn", "run"}
        return bool(own) and own <= set(node[3])
    kinds = {"tensor": Tensor, "array": np.ndarray, "dict": dict, "entries": list | tuple | deque | L}
    return type(value).__name__ == node[2] if node[0] == "object" else isinstance(value, kinds.get(node[0], ()))


def _collection(obj: Any, entries: list[Any], kind: str, maxlen: int | None) -> Any:
    """A collection of these entries: `obj` itself if it can be refilled, since other objects may refer to it."""
    if type(obj) is list and kind == "list":
        obj[:] = entries
        return obj
    return deque(entries, maxlen) if kind == "deque" else _COLLECTIONS[kind](entries)
