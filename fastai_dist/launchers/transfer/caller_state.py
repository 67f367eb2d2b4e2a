"""Copying a call, and the calling session's changes to the libraries, into the workers of `launch(fn)` or `nprocs`.

Pickling takes along what the function refers to. It misses what cells have done to other objects: methods added by
`@patch`, `encodes` added to a transform, imports that patch, and settings. Those are found here and done again.
"""

import functools
import importlib
import io
import linecache
import pickle
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from fastai.learner import Learner
from plum import Function

from ...common import pickling
from ...compat import launch_internals
from ...compat.stdlib_internals import send_to_spawned_children
from ...errors import PackedError
from ...watchdog.stacks import format_error
from . import drift, unsendable
from .caller_settings import get_settings, import_path, set_settings

_PATCHED_BY_IMPORTS = ("fastai", "fastcore", "fasttransform", "torch")
_NOT_FOR_WORKERS = ("__main__", "__mp_main__", "IPython", "ipykernel", "sys", "builtins")
# Most attributes are of these types. With `nprocs`, all attributes are looked at in every call.
_HOLD_NO_FUNCTION = {str, int, float, bool, tuple, list, dict, type(None), type, types.ModuleType}
_HOLD_NO_FUNCTION |= {types.BuiltinFunctionType, types.GetSetDescriptorType, types.MethodDescriptorType}


@dataclass
class SessionPatch:
    """An attribute that a cell has set on a class or a module, or a function that it has added to a dispatcher."""

    owner: Any
    name: str
    value: Any
    dispatched: bool = False

    def apply(self, undo: ExitStack) -> None:
        """Make the same change in this process. `undo` takes it back, unless it is a dispatcher's."""
        owner = self.owner
        name = self.name
        if not self.dispatched:
            if isinstance(owner, type) and (kept := launch_internals.name_to_keep_original(owner, name)):
                _assign(owner, kept, getattr(owner, name), undo)
            _assign(owner, name, self.value, undo)
        elif isinstance(dispatcher := getattr(owner, name, None), Function):
            dispatcher.dispatch(self.value)
        else:
            setattr(owner, name, Function(self.value).dispatch(self.value))


def _assign(owner: Any, name: str, value: Any, undo: ExitStack) -> None:
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)


class CallerState(NamedTuple):
    """A call, and all that a worker needs of the caller's session to make it."""

    changes: list[SessionPatch]
    call: tuple[Any, ...]
    settings: dict[str, Any]
    modules: drift.ModuleDescriptions
    sources: dict[str, Any]
    # These two are filled while the rest is pickled, so they come last.
    defined: list[Any]  # the functions and classes of `__main__`
    learners: list[tuple[str, Learner]]  # with what a message calls each


def _define(changes: list[SessionPatch], defined: list[Any], undo: ExitStack) -> None:
    for obj in defined:
        _assign(sys.modules["__main__"], obj.__qualname__, obj, undo)
    for change in changes:
        change.apply(undo)


class PickledCall(NamedTuple):
    """A pickled `CallerState`, with what a worker needs to unpickle it."""

    import_path: list[str]
    imports: list[str]  # the modules whose import patches a library
    data: bytes

    def load(self, device: torch.device, undo: ExitStack, buffers: Iterable[np.ndarray] = ()) -> CallerState:
        """In a worker: unpickle the call onto `device`, and apply the caller's imports, patches and settings.

        `undo` takes the definitions and the patches back. `buffers` are those that were pickled out of band.
        """
        sys.path[:] = self.import_path
        importlib.invalidate_caches()
        for name in self.imports:
            importlib.import_module(name)
        state: CallerState = pickling.loads(self.data, device, buffers)
        linecache.cache.update(state.sources)
        _define(state.changes, state.defined, undo)
        send_to_spawned_children(_ForLoaderWorkers(state, device))
        undo.callback(send_to_spawned_children, None)
        set_settings(state.settings)
        return state


class PackResult(NamedTuple):
    """A pickled call, and what could not be put in it."""

    pickled: PickledCall
    left_out: list[unsendable.UnsendablePart]  # of the call
    unsent_changes: list[tuple[SessionPatch, str]]  # each with the reason


def pack(
    call: tuple[Any, ...],
    placeholders: Mapping[int, str] | None = None,
    buffer_callback: Callable[[pickle.PickleBuffer], Any] | None = None,
) -> PackResult:
    """Pickle a call with the session's state. The other arguments are those of `unsendable.PartialPickler`."""
    imports, changes = _find_changes()
    unsent = [(change, parts[0].reason) for change in changes if (parts := unsendable.parts_of(change, placeholders))]
    changes = [change for change in changes if all(change is not other for other, _ in unsent)]
    state = CallerState(changes, call, get_settings(), drift.snapshot(), _cell_sources(), [], [])
    variables = vars(sys.modules["__main__"])

    def record(obj: Any) -> None:
        if isinstance(obj, Learner):
            names = [name for name, value in variables.items() if value is obj and not name.startswith("_")]
            state.learners.append((f"`{names[0]}`" if names else "one of your Learners", obj))
        is_of_main = isinstance(obj, type | types.FunctionType) and obj.__module__ == "__main__"
        if is_of_main and variables.get(obj.__qualname__) is obj:
            state.defined.append(obj)

    file = io.BytesIO()
    pickler = unsendable.PartialPickler(
        file, placeholders, record, receiver_has=lambda _: False, buffer_callback=buffer_callback
    )
    pickler.dump(state)
    return PackResult(PickledCall(import_path(), imports, file.getvalue()), pickler.left_out, unsent)


def pack_error(error: BaseException, rank: int) -> PackedError:
    """In a worker: pack an exception for the caller, with a traceback that leaves this package's frames out."""
    return replace(PackedError.pack(error, rank, pickling.dumps), text=format_error(error))


def _find_changes() -> tuple[list[str], list[SessionPatch]]:
    """Find the modules whose import patches a library, and the changes that cells have made."""
    patchers: set[str] = set()
    changes: list[SessionPatch] = []
    dispatchers: dict[int, Any] = {}
    for owner, home in _owners():
        for name, value in list(vars(owner).items()):
            if type(value) in _HOLD_NO_FUNCTION:
                continue
            dispatcher = type(value) is Function
            if dispatcher and dispatchers.setdefault(id(value), owner) is not owner:
                continue  # star imports put one dispatcher in many modules
            for function in [m.implementation for m in value.methods] if dispatcher else _functions_in(value):
                source = getattr(function, "__globals__", {}).get("__name__") or ""
                if source == "__main__" and not launch_internals.is_kept_original(name):
                    changes.append(SessionPatch(owner, name, function if dispatcher else value, dispatcher))
                elif source != home and _patches_on_import(source, home, isinstance(owner, type) or dispatcher):
                    patchers.add(source)
    return [name for name in list(sys.modules) if name in patchers], changes


def _patches_on_import(source: str, home: str, is_method: bool) -> bool:
    """Return whether a function from the module `source`, found in a library's module `home`, is a patch."""
    if not is_method or home.partition(".")[0] not in _PATCHED_BY_IMPORTS:
        return False
    package = source.partition(".")[0]
    foreign = package not in sys.stdlib_module_names and package not in ("torch", *_NOT_FOR_WORKERS)
    importable = getattr(sys.modules.get(source), "__spec__", None) is not None
    return foreign and importable


def _owners() -> Iterator[tuple[Any, str]]:
    """Yield each loaded module and each class that one defines, with the module's name."""
    for name, module in list(sys.modules.items()):
        if type(module) is not types.ModuleType or name.partition(".")[0] in _NOT_FOR_WORKERS:
            continue
        yield module, name
        for value in list(vars(module).values()):
            if issubclass(type(value), type) and vars(value).get("__module__") == name:
                yield value, name


def _functions_in(value: Any, depth: int = 3) -> list[types.FunctionType]:
    """Return the functions that an attribute is or wraps. Only types are examined: lazy objects load if touched."""
    kind = type(value)
    if kind is types.FunctionType:
        inner = vars(value).get("__wrapped__")
        wraps_a_cell = type(inner) is types.FunctionType and inner.__globals__.get("__name__") == "__main__"
        return [inner if wraps_a_cell else value]
    if kind is property:
        parts = [value.fget, value.fset]
    elif kind in (staticmethod, classmethod):
        parts = [value.__func__]
    elif kind in (functools.partial, functools.partialmethod):
        parts = [value.func]
    else:
        parts = launch_internals.class_method_parts(value)
    return [function for part in parts for function in _functions_in(part, depth - 1)] if depth else []


def _cell_sources() -> dict[str, Any]:
    """Return linecache's entries for the session's cells, so that a worker's traceback shows their lines."""
    return {name: entry for name, entry in linecache.cache.items() if len(entry) == 4 and entry[1] is None}


class _ForLoaderWorkers:
    """Unpickling this gives a loader's worker the caller's definitions and changes, which only a fork inherits."""

    def __init__(self, state: CallerState, device: torch.device) -> None:
        self._parts = state.changes, state.defined
        self._device = device

    def __reduce__(self) -> tuple[Any, ...]:
        file = io.BytesIO()
        unsendable.ForgivingPickler(file, receiver_has=lambda _: False).dump(self._parts)
        return _define_in_loader_worker, (file.getvalue(), self._device)


def _define_in_loader_worker(data: bytes, device: torch.device) -> None:
    changes, defined = pickling.loads(data, device)
    _define(changes, defined, ExitStack())
