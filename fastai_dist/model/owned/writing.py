"""Writing a tree that `reading` made back into the objects of another run."""

from collections import deque
from copy import deepcopy
from types import CellType
from typing import Any

import numpy as np
import torch
from fastai.learner import Learner
from fastcore.foundation import L
from torch import Tensor

from ...compat.pytorch.torch_internals import local_shard
from .. import optimizers
from .reading import COLLECTIONS, MISSING, Node, attributes_of, memory_of, state_methods, stored_elsewhere


def _has_tensors(node: Any) -> bool:
    if isinstance(node, dict | list):
        return any(map(_has_tensors, node.values() if isinstance(node, dict) else node))
    if not isinstance(node, tuple) or node[0] == "value":
        return False
    return node[0] in ("tensor", "array") or _has_tensors(node[1])


class StateWriter:
    """Fills objects from a tree, and lists in `lost` the paths at which there was none to fill."""

    def __init__(self, learn: Learner, tensors: dict[str, Tensor], baseline: dict[str, Any]) -> None:
        self.lost: list[str] = []
        self._learn = learn
        self._tensors = tensors
        self._baseline = baseline
        self._elsewhere = stored_elsewhere(learn)
        self._parameters = optimizers.all_parameters(learn)

    def write(self, obj: Any, node: Node, path: str) -> Any:
        """Apply a node to `obj`, and return the object to use from now on: `obj`, if it was changed in place."""
        if node is None:
            return obj
        kind, content, *details = node
        if kind in ("tensor", "array"):
            return self._tensor(obj, kind, self._tensors[content], *details)
        if kind == "value":
            self._baseline.pop(path, None)  # so that the next checkpoint has it too
            return _collection(obj, list(content), *details) if details else content
        if kind == "entries":
            before = list(obj) if type(obj).__name__ == details[0] else []
            before += [MISSING] * (len(content) - len(before))
            entries = [self.write(old, new, f"{path}/{i}") for i, (old, new) in enumerate(zip(before, content))]
            return obj if any(entry is MISSING for entry in entries) else _collection(obj, entries, *details)
        if kind == "dict":
            return self._dict(obj if isinstance(obj, dict) else {}, content, path)
        if kind == "state" and (methods := state_methods(obj)):
            methods[1](self.write(MISSING, content, path))
            return obj
        if kind == "object" and (obj is None or obj is MISSING):  # such as an EMA that is made at its first update
            alike = (module for module in self._learn.model.modules() if type(module).__name__ == details[0])
            template = next(alike, None)
            if template is not None and not any(map(optimizers.is_sharded, template.parameters())):
                obj = deepcopy(template)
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
        if is_same_object and isinstance(obj, Tensor) and memory_of(obj) not in self._elsewhere:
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
            if (value := self.write(obj.get(key, MISSING), node, inner)) is not MISSING:
                obj[key] = value
        return obj

    def _object(self, obj: Any, content: dict[str, Node], saved_names: list[str], path: str) -> None:
        attributes = attributes_of(obj)
        gone = [name for name in content if name not in attributes]
        added = [name for name in attributes if name not in saved_names]
        renamed = {old: new for old in gone for new in added if _is_renamed(content[old], attributes[new], path)}
        for name, node in content.items():
            if list(renamed.values()).count(renamed.get(name, "")) == 1:
                name = renamed[name]
            before = attributes.get(name, MISSING)
            value = self.write(before, node, f"{path}/{name}".lstrip("/"))
            if value is not before and isinstance(obj, CellType):
                obj.cell_contents = value
            elif value is not before:
                vars(obj)[name] = value


def _is_renamed(node: Any, value: Any, path: str) -> bool:
    """Return whether a new attribute or callback looks like the one that `node` was read from."""
    if path == "callbacks":
        own = set(vars(value)) - {"learn", "run"}
        return bool(own) and own <= set(node[3])
    kinds = {"tensor": Tensor, "array": np.ndarray, "dict": dict, "entries": list | tuple | deque | L}
    return type(value).__name__ == node[2] if node[0] == "object" else isinstance(value, kinds.get(node[0], ()))


def _collection(obj: Any, entries: list[Any], kind: str, maxlen: int | None) -> Any:
    """Return a collection of these entries: `obj` itself if it can be refilled, since other objects may refer to it."""
    if type(obj) is list and kind == "list":
        obj[:] = entries
        return obj
    return deque(entries, maxlen) if kind == "deque" else COLLECTIONS[kind](entries)
