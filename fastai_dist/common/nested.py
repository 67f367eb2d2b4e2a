"""The one walk over nested values: batches, predictions, arguments and optimizer state.

`children` takes one level apart, and `with_children` builds it again. They know every type in torch's pytree registry,
and also enter what pytree takes for a leaf though batches are often made of it: `L`, any mapping, subclasses of tuple
and list, and the attributes of objects. Registering those types would change what torch and other libraries do with
them. `tree_map` is not used, since it copies every container and is several times slower. Children come in the
container's own order, on which stored checkpoints depend.
"""

import sys
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import is_dataclass
from enum import Enum
from functools import lru_cache
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from fastcore.foundation import L
from torch import Tensor, nn

from ..compat.pytorch.pytree_internals import pytree_children, pytree_rebuild

SEQUENCES = (list, tuple, L)
MAX_DEPTH = 8  # of a walk that enters objects, which may refer to each other
_OPAQUE = (Tensor, str, int, float, type(None), nn.Module, type, FunctionType, ModuleType, Enum)

IsLeaf = Callable[[Any], bool] | None  # says which values a walk must not enter


def children(value: Any) -> Mapping[Any, Any] | None:
    """Return the entries of a container or the attributes of an object, by key. None for a tensor or a plain value."""
    if type(value) is dict:
        return value
    if type(value) in SEQUENCES:
        return dict(enumerate(value))
    if isinstance(value, _OPAQUE):
        return None
    if isinstance(value, Mapping):
        return value
    if isinstance(value, SEQUENCES):
        return dict(enumerate(value))
    if attributes := _attributes(value):
        return attributes
    entries = pytree_children(value)
    return None if entries is None else dict(enumerate(entries))


def with_children(value: Any, new: Mapping[Any, Any]) -> Any:
    """Return a shallow copy of a container or an object, with the children in `new` replaced."""
    if isinstance(value, Mapping):
        return rebuild(value, {**value, **new})
    if isinstance(value, SEQUENCES) or not _attributes(value):
        return rebuild(value, [new.get(index, old) for index, old in (children(value) or {}).items()])
    changed = copy(value)
    slots = _slots(type(value))  # type: ignore[arg-type]
    for name, child in new.items():  # not by setattr, which a frozen dataclass refuses
        if name in slots:
            slots[name].__set__(changed, child)
        else:
            vars(changed)[name] = child
    return changed


def rebuild(old: Any, entries: Any) -> Any:
    """Return a container of the type of `old` that holds `entries`: a dict for a mapping, and otherwise a list."""
    if type(old) is dict:
        return entries
    if type(old) in SEQUENCES:
        return type(old)(entries)
    if not isinstance(old, Mapping):
        rebuilt = pytree_rebuild(old, entries)
        return type(old)(entries) if rebuilt is None else rebuilt
    if not hasattr(old, "__setitem__"):
        return entries
    new: Any = copy(old)  # pytree would drop its attributes, such as a state dict's `_metadata`
    for key, entry in entries.items():
        new[key] = entry
    return new


def _attributes(value: object) -> dict[str, Any]:
    attributes = getattr(value, "__dict__", None) or {}
    if slots := _slots(type(value)):  # type: ignore[arg-type]
        return {**attributes, **{name: getattr(value, name) for name in slots if hasattr(value, name)}}
    return attributes


@lru_cache(maxsize=256)
def _slots(kind: type) -> dict[str, MemberDescriptorType]:
    """Return the slots of a class, but for the standard library's: a `Path` keeps its caches in slots."""
    return {
        name: member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        if is_dataclass(base) or base.__module__.partition(".")[0] not in sys.stdlib_module_names
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    }


# Walks that enter containers and objects


def leaves(value: Any, is_leaf: IsLeaf = None, depth: int = MAX_DEPTH) -> list[Any]:
    """Return the tensors and plain values in `value`."""
    if not depth or (is_leaf and is_leaf(value)) or (inner := children(value)) is None:
        return [value]
    found = []
    for child in inner.values():
        if isinstance(child, Tensor):
            found.append(child)
        else:
            found += leaves(child, is_leaf, depth - 1)
    return found


def tensor_leaves(value: Any) -> list[Tensor]:
    """Return the tensors in `value`, including those that are attributes of objects."""
    if isinstance(value, Tensor):
        return [value]
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def map_leaves(func: Callable[[Any], Any], value: Any, is_leaf: IsLeaf = None, depth: int = MAX_DEPTH) -> Any:
    """Apply `func` to each of the `leaves`. Only the containers and objects in which a leaf changes are copied."""
    if isinstance(value, Tensor) or not depth or (is_leaf and is_leaf(value)) or (inner := children(value)) is None:
        return func(value)
    new = {key: map_leaves(func, child, is_leaf, depth - 1) for key, child in inner.items()}
    changed = {key: child for key, child in new.items() if child is not inner[key]}
    return with_children(value, changed) if changed else value


# Walks that enter containers only


def tensors_in(value: Any) -> list[Tensor]:
    """Return the tensors in the sequences and mappings of `value`, at any depth."""
    if isinstance(value, Tensor):
        return [value]
    inner = value if isinstance(value, SEQUENCES) else value.values() if isinstance(value, Mapping) else ()
    return [tensor for child in inner for tensor in tensors_in(child)]


def map_tensors(func: Callable[[Tensor], Any], value: Any) -> Any:
    """Return a copy of all the sequences and mappings in `value`, with `func` applied to each tensor."""
    if isinstance(value, Tensor):
        return func(value)
    if isinstance(value, SEQUENCES):
        return rebuild(value, [map_tensors(func, child) for child in value])
    if isinstance(value, Mapping):
        return rebuild(value, {key: map_tensors(func, child) for key, child in value.items()})
    return value


def to_host(value: Any) -> Any:
    """Return `value` with its tensors detached and on the CPU."""
    return map_tensors(lambda tensor: tensor.detach().cpu(), value)


# Tensor subclasses


def plain(tensor: Tensor) -> Tensor:
    """Return the tensor without its subclass. fastai's make every operation slow, and some refuse to be mixed."""
    return tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)


def typed_like(tensor: Tensor, like: object) -> Tensor:
    """Return a plain tensor as the subclass that `like` is, with its attributes, such as a box's image size."""
    if not isinstance(like, Tensor) or type(like) in (Tensor, nn.Parameter):
        return tensor
    typed = tensor.as_subclass(type(like))
    vars(typed).update(vars(like))
    return typed
