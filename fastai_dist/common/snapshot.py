"""Saving the state of some objects and of all that they hold, to restore it in place after running them on trial.

A deep copy would not do. A loss function, a hook or a metric often closes over the model, and would go on using the
original; and many models and callbacks cannot be copied at all.
"""

import io
import random
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from operator import is_
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from fastai.callback.core import Callback
from fastai.learner import Learner
from torch import Tensor, nn

from ..compat.pytorch.torch_internals import hidden_from_function_modes, local_shard, tensor_hooks
from .generators import Generator, generator_state, seed_generator, set_generator_state
from .user_code import is_user_module

_MAX_DATA_ENTRIES = 256  # a longer list in a dataset is data: its order is kept, and its entries are not looked into
_MAX_DATA_BYTES = 1 << 20  # and a larger array there is not copied
# An object that holds something of these modules is shared with other threads, which may change it at any time.
# An executor is no such sign: its holder hands work out, and may well keep a counter that a trial must not advance.
_CONCURRENT = {"threading", "_thread", "queue", "_queue", "socket"}
_CONTAINERS = (list, dict, set, deque, tuple, SimpleNamespace)
_STATE = (*_CONTAINERS, Tensor, np.ndarray, nn.Module, FunctionType, type, Generator)  # globals to follow
_ATOMS = (str, bytes, int, float, type(None), ModuleType)
# Objects of these packages follow the job, or keep caches that stay valid.
_NOT_RESTORED = (
    *("fastai_dist.process", "fastai_dist.watchdog", "fastai_dist.coordination", "fastai_dist.network"),
    *("fastai_dist.global_batch", "fastai_dist.model", "fastai_dist.sharding"),
    *("torch.distributed", "torch._dynamo"),
)

Changes = dict[tuple[int, Any], Any]  # new values, by the id of the dict or other object that has changed, and the key


class Snapshot:
    """The saved state of some objects. It follows attributes, containers, closures and the globals of the user's code.

    Tensors are copied to the host, except large ones that only `data` or a global leads to. The global random
    generators are not part of it: see `process.rng`. As a context manager, it calls `restore` at the end.

    Example:
        with Snapshot(module, skip=[learn], copy_parameters=False):
            module(x)
    """

    def __init__(
        self,
        *objects: object,
        data: Iterable[object] = (),  # Datasets and loaders, whose long lists and large arrays are not looked into
        skip: Iterable[object] = (),  # Objects that are neither saved nor followed
        copy_parameters: bool = True,  # If not, changes in place to a Parameter's values are not undone
    ) -> None:
        self.generators: list[Generator] = []  # the random generators that the objects hold
        self._undo: list[Callable[[], Changes | None]] = []
        self._globals: list[Any] = []
        self._copy_parameters = copy_parameters
        self._seen: dict[int, Any] = {id(obj): obj for obj in skip}  # holds them, so that no id is reused
        self.add(*objects, data=data)

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *exception: object) -> None:
        self.restore()

    @classmethod
    def of_learner(cls, learn: Learner, options: object = None) -> "Snapshot":
        """Take a snapshot of a Learner and of `options`."""
        loaders = [vars(learn.dls), vars(learn).get("dl")]
        snapshot = cls(learn.model, learn.opt, data=loaders, skip=[learn, learn.dls])
        snapshot.add(vars(learn), options)
        return snapshot

    def add(self, *objects: object, data: Iterable[object] = ()) -> None:
        """Save more objects. What has been saved or skipped already stays so."""
        with hidden_from_function_modes():
            self._walk(list(objects), is_data=False)
            self._walk(list(data), is_data=True)
            self._walk(self._globals, is_data=True)

    def restore(self) -> Changes:
        """Undo every change since the snapshot was taken, and return those. May be called any number of times."""
        changes: Changes = {}
        with hidden_from_function_modes():
            for undo in self._undo:
                changes.update(undo() or ())
        return changes

    def seed_generators(self, seed: int) -> None:
        """Seed the random generators that the objects hold. `restore` undoes that."""
        for generator in self.generators:
            seed_generator(generator, seed)

    def _walk(self, roots: list[Any], is_data: bool) -> None:
        pending = roots
        while pending:
            obj = pending.pop()
            if not issubclass(type(obj), _ATOMS) and id(obj) not in self._seen:
                self._seen[id(obj)] = obj
                pending.extend(self._save(obj, is_data))

    def _save(self, obj: Any, is_data: bool) -> Iterable[Any]:
        """Record how to restore one object, and return the objects that it holds."""
        kind = type(obj)
        if issubclass(kind, Tensor | np.ndarray):
            return self._save_array(obj, is_data)
        if issubclass(kind, Generator):
            if not isinstance(obj, random.SystemRandom):
                self.generators.append(obj)
                self._undo.append(partial(_restore_generator, obj, generator_state(obj)))
            return ()
        if issubclass(kind, type):
            if not is_user_module(obj.__module__):
                return ()
            self._undo.append(partial(_restore_class, obj, dict(vars(obj))))
            return [*obj.__bases__, *(value for name, value in vars(obj).items() if name != "__annotations__")]
        if kind is FunctionType:
            self._save_globals(obj)
            return [*(obj.__closure__ or ()), vars(obj), obj.__defaults__]
        if kind is MethodType:
            return [obj.__self__, obj.__func__]
        if kind is partial:
            return [obj.func, obj.args, obj.keywords]
        if kind is CellType:
            with suppress(ValueError):  # not assigned yet
                self._undo.append(partial(_restore_cell, obj, obj.cell_contents))
                return [obj.cell_contents]
            return ()
        entries = self._save_entries(obj)
        is_long = len(entries) > _MAX_DATA_ENTRIES
        if is_long and (is_data or all(issubclass(found, _ATOMS) for found in set(map(type, entries)))):
            entries = []
        return [*entries, vars(obj), kind] if has_restorable_attributes(obj) else entries

    def _save_globals(self, function: FunctionType) -> None:
        """Save the globals that a user's function names. A callback in a notebook often appends to a global list."""
        if not is_user_module(function.__module__):
            return
        names = _global_names(function.__code__)
        scopes = [function.__globals__]
        for scope in scopes:  # grows by the user's own modules, as for `config.steps += 1`
            named = {name: scope[name] for name in names if name in scope}
            self._undo.append(partial(_restore_globals, scope, named))
            for value in named.values():
                if type(value) is ModuleType:
                    is_new = all(vars(value) is not known for known in scopes)
                    if is_new and is_user_module(value.__name__):
                        scopes.append(vars(value))
                elif isinstance(value, _STATE) or is_user_module(type(value).__module__):
                    self._globals.append(value)

    def _save_entries(self, obj: Any) -> list[Any]:
        """Save and return a container's entries. A subclass's methods are bypassed: a dataset's would load items."""
        kind = type(obj)
        if issubclass(kind, dict):
            base: Any = next(base for base in kind.__mro__ if base.__module__ in ("builtins", "collections"))
            saved = dict(base.items(obj))
            self._undo.append(partial(_restore_dict, base, obj, saved))
            return list(saved.values())
        for base in (list, deque, set, tuple):
            if issubclass(kind, base):
                entries = list(base.__iter__(obj))
                if base is not tuple:
                    self._undo.append(partial(_restore_entries, base, obj, entries))
                return entries
        return []

    def _save_array(self, array: Tensor | np.ndarray, is_data: bool) -> list[Any]:
        if isinstance(array, np.ndarray):
            if array.flags.writeable and not (is_data and array.nbytes > _MAX_DATA_BYTES):
                self._undo.append(partial(_restore_array, array, array.copy()))
            return []
        is_dense = array.layout is torch.strided and not (
            array.is_meta or array.is_nested or local_shard(array) is not array
        )
        if not is_dense or nn.parameter.is_lazy(array):
            return []
        is_large_data = is_data and array.nbytes > _MAX_DATA_BYTES
        if is_large_data or (isinstance(array, nn.Parameter) and not self._copy_parameters):
            self._undo.append(partial(_point_at, array, array.data))
        else:
            self._undo.append(partial(_restore_tensor, array, array.data, array.data.to("cpu", copy=True)))
        if not array.is_leaf:
            return []
        self._undo.append(partial(_restore_gradient, array, array.grad, array.requires_grad))
        self._undo.append(partial(_restore_hooks, array, [(hooks, dict(hooks)) for hooks in tensor_hooks(array)]))
        return [array.grad]


class _WithoutArrays(Snapshot):
    def _save_array(self, array: Tensor | np.ndarray, is_data: bool) -> list[Any]:
        return []


def generators_in(*objects: object, data: Iterable[object] = (), skip: Iterable[object] = ()) -> list[Generator]:
    """Return the random generators that these objects hold, found as `Snapshot` finds them."""
    return _WithoutArrays(*objects, data=data, skip=skip).generators


def has_restorable_attributes(obj: Any) -> bool:
    """Return whether `vars(obj)` may be rolled back. Not so for a logger, a client, the job or a shared object."""
    kind = type(obj)
    if not kind.__dictoffset__ or not hasattr(obj, "__dict__"):  # a compiled class may hide it
        return False
    if issubclass(kind, nn.Module | Callback | SimpleNamespace):
        return True
    module = str(kind.__module__)
    if module.partition(".")[0] in sys.stdlib_module_names or module.startswith(_NOT_RESTORED):
        return False
    return not any(map(_is_resource, set(map(type, vars(obj).values()))))


@cache
def _is_resource(kind: type) -> bool:
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    return issubclass(kind, io.IOBase) or not (packages.isdisjoint(_CONCURRENT) or issubclass(kind, threading.local))


def _global_names(code: CodeType) -> set[str]:
    inner = (_global_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


def _restore_class(kind: type, saved: dict[str, Any]) -> Changes:
    changes = {}
    for name in vars(kind).keys() - saved.keys():
        if not name.startswith("_"):  # Python and its libraries keep caches there
            changes[id(kind), name] = vars(kind)[name]
            delattr(kind, name)
    for name, value in saved.items():
        if vars(kind).get(name) is not value:
            changes[id(kind), name] = vars(kind).get(name)
            setattr(kind, name, value)
    return changes


def _are_same(now: Iterable[Any], saved: Iterable[Any]) -> bool:
    return all(map(is_, now, saved))


def _restore_dict(base: Any, obj: Any, saved: dict[Any, Any]) -> Changes | None:
    is_intact = base.__len__(obj) == len(saved) and _are_same(base.keys(obj), saved)
    if is_intact and _are_same(base.values(obj), saved.values()):
        return None
    changes = {(id(obj), key): value for key, value in base.items(obj) if key not in saved or saved[key] is not value}
    base.clear(obj)
    for key, value in saved.items():
        base.__setitem__(obj, key, value)
    return changes


def _restore_globals(scope: dict[str, Any], saved: dict[str, Any]) -> Changes:
    changes = {(id(scope), name): scope.get(name) for name, value in saved.items() if scope.get(name) is not value}
    scope.update(saved)
    return changes


def _restore_cell(cell: CellType, saved: Any) -> Changes | None:
    found = None
    with suppress(ValueError):  # the variable has been deleted
        found = cell.cell_contents
    cell.cell_contents = saved
    return None if found is saved else {(id(cell), None): found}


def _restore_entries(base: Any, obj: Any, saved: list[Any]) -> Changes | None:
    if base.__len__(obj) == len(saved) and _are_same(base.__iter__(obj), saved):
        return None
    found = list(base.__iter__(obj))
    base.clear(obj)
    (set.update if base is set else base.extend)(obj, saved)
    return {(id(obj), None): found}


def _restore_generator(generator: Generator, saved: bytes) -> Changes | None:
    found = generator_state(generator)
    set_generator_state(generator, saved)
    return None if found == saved else {(id(generator), None): found}


def _restore_array(array: np.ndarray, saved: np.ndarray) -> Changes | None:
    if array.shape != saved.shape or array.tobytes() == saved.tobytes():
        return None
    found = array.copy()
    array[...] = saved
    return {(id(array), None): found}


def _restore_tensor(tensor: Tensor, data: Tensor, saved: Tensor) -> Changes | None:
    """Restore a tensor's storage and values. Memory may be shared or read-only, so it is written only if changed."""
    replaced = _point_at(tensor, data)
    if data.shape == saved.shape and _is_equal(data.cpu(), saved):
        return replaced
    found = data.to("cpu", copy=True)
    if data.shape == saved.shape:
        data.copy_(saved)
    else:
        tensor.data = saved.to(data.device, copy=True)
    return replaced or {(id(tensor), None): found}


def _point_at(tensor: Tensor, data: Tensor) -> Changes | None:
    if (tensor.data_ptr(), tensor.shape, tensor.stride()) == (data.data_ptr(), data.shape, data.stride()):
        return None
    found = tensor.data
    tensor.data = data
    return {(id(tensor), None): found}


def _restore_hooks(tensor: Tensor, saved: list[tuple[dict[int, Any], dict[int, Any]]]) -> None:
    for hooks in tensor_hooks(tensor):
        hooks.clear()
    for hooks, entries in saved:
        hooks.update(entries)


def _is_equal(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one, other) or torch.allclose(one, other, rtol=0, atol=0, equal_nan=True)


def _restore_gradient(tensor: Tensor, grad: Tensor | None, requires_grad: bool) -> None:
    if tensor.is_leaf:
        tensor.requires_grad_(requires_grad)
        tensor.grad = grad
