"""`Snapshot`: the state of some objects and of all that they hold, which can be put back in place.

A deep copy would not do. A loss function, a hook or a metric often closes over the model, and would go on using the
original; and many models and callbacks cannot be copied at all.
"""

import io
import queue
import random
import socket
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from operator import is_
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from fastai.callback.core import Callback
from fastai.learner import Learner
from torch import Tensor, nn

from .compat.torch_internals import local_shard
from .compat.verification_internals import hidden_from_function_modes

_MOST_DATA_ENTRIES = 256  # a longer list in a dataset is data: its order is kept, and its entries are not looked into
_MOST_DATA_BYTES = 1 << 20  # and a larger array there is not copied
_RESOURCES = (io.IOBase, socket.socket, threading.Thread, threading.Event, queue.Queue)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_STATE = (list, dict, set, deque, Tensor, np.ndarray, nn.Module, FunctionType, type, *_GENERATORS)  # of a global
_ATOMS = (str, bytes, int, float, type(None), ModuleType)


class Snapshot:
    """Follows attributes, containers, closures, and the globals that the user's own code names.

    Tensors are copied to the host, except large ones that only `data` or a global leads to. The global random
    generators are not part of it: see `process.rng`.

    Example:
        snapshot = Snapshot(module, skip=[learn], copy_parameters=False)
        module(x)
        snapshot.restore()
    """

    def __init__(
        self,
        *objects: object,
        data: Iterable[object] = (),  # Datasets and loaders, whose long lists and large arrays are not looked into
        skip: Iterable[object] = (),  # Objects that are neither saved nor followed
        copy_parameters: bool = True,  # If not, a Parameter keeps only its `grad` object and `requires_grad`
    ) -> None:
        self._undo: list[Callable[[], object]] = []
        self._generators: list[Callable[[], object]] = []
        self._globals: list[Any] = []
        self._copy_parameters = copy_parameters
        self._seen: dict[int, Any] = {id(obj): obj for obj in skip}  # holds them, so that no id is reused
        self.add(*objects, data=data)

    @classmethod
    def of_learner(cls, learn: Learner, options: object = None, only_data: bool = False) -> "Snapshot":
        """Take a snapshot of a Learner and of `options`, or of just its loaders."""
        loaders = [vars(learn.dls), vars(learn).get("dl")]
        if only_data:
            return cls(data=loaders, skip=[learn, learn.dls, learn.model])
        snapshot = cls(learn.model, learn.opt, data=loaders, skip=[learn, learn.dls])
        snapshot.add(vars(learn), options)
        return snapshot

    def add(self, *objects: object, data: Iterable[object] = ()) -> None:
        """Save more objects. What has been saved or skipped already stays so."""
        with hidden_from_function_modes():
            self._walk(list(objects), is_data=False)
            self._walk(list(data), is_data=True)
            self._walk(self._globals, is_data=True)

    def restore(self) -> None:
        """Undo every change since the snapshot was taken. May be called any number of times."""
        with hidden_from_function_modes():
            for undo in self._undo:
                undo()

    def host_random_state(self) -> int:
        """A digest of Python's and NumPy's generators: the global ones, and those that the Learner holds."""
        numpy: Any = np.random.get_state()
        return hash((random.getstate(), numpy[1].tobytes(), numpy[2], *(read() for read in self._generators)))

    def _walk(self, roots: list[Any], is_data: bool) -> None:
        pending = roots
        while pending:
            obj = pending.pop()
            if not issubclass(type(obj), _ATOMS) and id(obj) not in self._seen:
                self._seen[id(obj)] = obj
                pending.extend(self._save(obj, is_data))

    def _save(self, obj: Any, is_data: bool) -> Iterable[Any]:
        """Note how to restore one object, and return the objects that it holds."""
        kind = type(obj)
        if issubclass(kind, Tensor | np.ndarray):
            return self._save_array(obj, is_data)
        if issubclass(kind, _GENERATORS):
            self._save_generator(obj)
            return ()
        if issubclass(kind, type):
            if not _is_users(obj.__module__):
                return ()
            return [*obj.__bases__, *(value for name, value in vars(obj).items() if name != "__annotations__")]
        if kind is FunctionType:
            self._save_globals(obj)
            return [*(obj.__closure__ or ()), vars(obj)]
        if kind is MethodType:
            return [obj.__self__, obj.__func__]
        if kind is partial:
            return [obj.func, obj.args, obj.keywords]
        if kind is CellType:
            with suppress(ValueError):  # not assigned yet
                self._undo.append(partial(setattr, obj, "cell_contents", obj.cell_contents))
                return [obj.cell_contents]
            return ()
        entries = self._save_entries(obj)
        if is_data and len(entries) > _MOST_DATA_ENTRIES:
            entries = []
        return [*entries, vars(obj), kind] if _has_restorable_attributes(obj) else entries

    def _save_globals(self, function: FunctionType) -> None:
        """A callback in a notebook often appends to a global list, or counts in a global number."""
        if _is_users(function.__module__):
            scope = function.__globals__
            named = {name: scope[name] for name in function.__code__.co_names if name in scope}
            self._undo.append(partial(scope.update, named))
            self._globals += [
                value for value in named.values() if isinstance(value, _STATE) or _is_users(type(value).__module__)
            ]

    def _save_entries(self, obj: Any) -> list[Any]:
        """A subclass's own methods are bypassed: those of a dataset would load items."""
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
            if array.flags.writeable and not (is_data and array.nbytes > _MOST_DATA_BYTES):
                self._undo.append(partial(_restore_array, array, array.copy()))
            return []
        is_dense = array.layout is torch.strided and not (
            array.is_meta or array.is_nested or local_shard(array) is not array
        )
        if not is_dense or nn.parameter.is_lazy(array) or (is_data and array.nbytes > _MOST_DATA_BYTES):
            return []
        if self._copy_parameters or not isinstance(array, nn.Parameter):
            self._undo.append(partial(_restore_tensor, array, array.data, array.data.to("cpu", copy=True)))
        if not array.is_leaf:
            return []
        self._undo.append(partial(_restore_gradient, array, array.grad, array.requires_grad))
        return [array.grad]

    def _save_generator(self, generator: Any) -> None:
        if isinstance(generator, torch.Generator):
            self._undo.append(partial(generator.set_state, generator.get_state()))
        elif isinstance(generator, np.random.Generator):
            bits = generator.bit_generator
            self._undo.append(partial(setattr, bits, "state", bits.state))
            self._generators.append(lambda: repr(bits.state))
        elif isinstance(generator, np.random.RandomState):
            self._undo.append(partial(generator.set_state, generator.get_state(legacy=False)))
            self._generators.append(lambda: repr(generator.get_state(legacy=False)))
        elif not isinstance(generator, random.SystemRandom):
            self._undo.append(partial(generator.setstate, generator.getstate()))
            self._generators.append(generator.getstate)


@cache
def _is_users(module: str | None) -> bool:
    """Whether the module is neither Python's, nor ours, nor an installed library's."""
    package = str(module).partition(".")[0]
    file = str(getattr(sys.modules.get(package), "__file__", ""))
    is_installed = package != "__main__" and ("site-packages" in file or "dist-packages" in file)
    return not is_installed and package not in sys.stdlib_module_names and package != "fastai_dist"


def _has_restorable_attributes(obj: Any) -> bool:
    """False for what stands for the world outside, such as a logger, a client or the job: that has moved on."""
    kind = type(obj)
    if not kind.__dictoffset__:
        return False
    if issubclass(kind, nn.Module | Callback | SimpleNamespace):
        return True
    module = str(kind.__module__)
    if module.partition(".")[0] in sys.stdlib_module_names or module.startswith("fastai_dist.process"):
        return False
    return not any(issubclass(type(value), _RESOURCES + _LOCKS) for value in vars(obj).values())


def _are_same(now: Iterable[Any], saved: Iterable[Any]) -> bool:
    return all(map(is_, now, saved))


def _restore_dict(base: Any, obj: Any, saved: dict[Any, Any]) -> None:
    if base.__len__(obj) != len(saved) or not (
        _are_same(base.keys(obj), saved) and _are_same(base.values(obj), saved.values())
    ):
        base.clear(obj)
        for key, value in saved.items():
            base.__setitem__(obj, key, value)


def _restore_entries(base: Any, obj: Any, saved: list[Any]) -> None:
    if base.__len__(obj) != len(saved) or not _are_same(base.__iter__(obj), saved):
        base.clear(obj)
        (set.update if base is set else base.extend)(obj, saved)


def _restore_array(array: np.ndarray, saved: np.ndarray) -> None:
    if array.shape == saved.shape and array.tobytes() != saved.tobytes():
        array[...] = saved


def _restore_tensor(tensor: Tensor, data: Tensor, saved: Tensor) -> None:
    """Memory is written to only if it has changed, since it may be shared or read-only."""
    if data.shape != saved.shape:
        data = saved.to(data.device, copy=True)
    elif not torch.allclose(data.cpu(), saved, rtol=0, atol=0, equal_nan=True):
        data.copy_(saved)
    if (tensor.data_ptr(), tensor.shape, tensor.stride()) != (data.data_ptr(), data.shape, data.stride()):
        tensor.data = data


def _restore_gradient(tensor: Tensor, grad: Tensor | None, requires_grad: bool) -> None:
    if tensor.is_leaf:
        tensor.requires_grad_(requires_grad)
        tensor.grad = grad
