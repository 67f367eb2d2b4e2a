"""Carrying a function, and what the caller's session has done to the libraries, into new processes.

Pickling takes along what the function refers to. It misses what cells have done to other objects: methods added by
`@patch`, `encodes` added to a transform, imports that patch, and settings. Those are found here and done again.
"""

import functools
import linecache
import random
import sys
import types
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from fastai.learner import Recorder
from fastcore.basics import defaults
from plum import Function

from ..errors import DistributedError
from ..process import pickling
from .drift import differences, is_plain, snapshot

_PATCHED_BY_IMPORTS = ("fastai", "fastcore", "fasttransform", "torch")
_NOT_FOR_WORKERS = ("__main__", "__mp_main__", "IPython", "ipykernel", "sys", "builtins")
_CUDNN = ("benchmark", "deterministic", "enabled")


@dataclass
class Change:
    """An attribute that a cell has set on a class or a module, or a function that it has added to a dispatcher."""

    owner: Any
    name: str
    value: Any
    dispatched: bool = False

    def apply(self) -> None:
        owner, name = self.owner, self.name
        if not self.dispatched:
            if isinstance(owner, type) and hasattr(owner, name) and not hasattr(owner, f"_orig_{name}"):
                setattr(owner, f"_orig_{name}", getattr(owner, name))  # as @patch does
            setattr(owner, name, self.value)
        elif isinstance(dispatcher := getattr(owner, name, None), Function):
            dispatcher.dispatch(self.value)
        else:
            setattr(owner, name, Function(self.value).dispatch(self.value))


def pack(call: tuple[Any, ...]) -> tuple[list[str], bytes]:
    """The modules that a worker must import first, and all else that it needs."""
    imports, changes = _survey()
    defined: list[Any] = []  # filled while the rest is pickled, so it comes last

    def note(obj: Any) -> bool:
        if getattr(sys.modules["__main__"], obj.__qualname__, None) is obj:
            defined.append(obj)
        return False

    changes = [change for change in changes if _can_go(change)]
    try:
        return imports, pickling.dumps((changes, call, _settings(), snapshot(), _cell_sources(), defined), note)
    except Exception as error:
        raise DistributedError(
            f"launch: the function cannot be sent to the workers ({type(error).__name__}: {error}). It, or an "
            f"argument, uses something that cannot be pickled{_culprits(call[0])}. Make that inside the function."
        ) from error


def unpack(data: bytes, device: torch.device, warn: bool) -> tuple[Any, ...]:
    """Make this process like the caller's, and return the call."""
    changes, call, settings, theirs, sources, defined = pickling.loads(data, device)
    linecache.cache.update(sources)
    for obj in defined:
        setattr(sys.modules["__main__"], obj.__qualname__, obj)
    for change in changes:
        change.apply()
    if warn and (names := differences(theirs)):
        text = (
            f"launch: {', '.join(names)} changed in the calling session (or on disk) after the import, so the "
            "workers have another value. Make the change inside the function, or restart the kernel."
        )
        warnings.warn_explicit(text, UserWarning, "fastai_dist", 0)
    _adopt(settings)
    return tuple(call)


@contextmanager
def keeping_history() -> Iterator[None]:
    """A pickled Recorder leaves out its losses, which suits an export but not a Learner that is to be plotted."""
    left_out, Recorder._stateattrs = Recorder._stateattrs, ()
    try:
        yield
    finally:
        Recorder._stateattrs = left_out


def _survey() -> tuple[list[str], list[Change]]:
    patchers: set[str] = set()
    changes: list[Change] = []
    dispatchers: dict[int, Any] = {}
    for owner, home in _owners():
        for name, value in list(vars(owner).items()):
            dispatcher = type(value) is Function
            if dispatcher and dispatchers.setdefault(id(value), owner) is not owner:
                continue  # star imports put one dispatcher in many modules
            for function in [m.implementation for m in value.methods] if dispatcher else _functions_in(value):
                source = getattr(function, "__globals__", {}).get("__name__") or ""
                if source == "__main__" and not name.startswith("_orig_"):
                    changes.append(Change(owner, name, function if dispatcher else value, dispatcher))
                elif source != home and _patches_on_import(source, home, isinstance(owner, type) or dispatcher):
                    patchers.add(source)
    return [name for name in list(sys.modules) if name in patchers], changes


def _patches_on_import(source: str, home: str, is_method: bool) -> bool:
    package = source.partition(".")[0]
    foreign = package not in sys.stdlib_module_names and package not in ("torch", *_NOT_FOR_WORKERS)
    importable = getattr(sys.modules.get(source), "__spec__", None) is not None
    return is_method and foreign and importable and home.partition(".")[0] in _PATCHED_BY_IMPORTS


def _owners() -> Iterator[tuple[Any, str]]:
    """Each loaded module and each class that one defines, with the module's name."""
    for name, module in list(sys.modules.items()):
        if type(module) is not types.ModuleType or name.partition(".")[0] in _NOT_FOR_WORKERS:
            continue
        yield module, name
        for value in list(vars(module).values()):
            if issubclass(type(value), type) and vars(value).get("__module__") == name:
                yield value, name


def _functions_in(value: Any, depth: int = 3) -> list[types.FunctionType]:
    """The function that an attribute is or wraps. It asks only types: lazy objects load when they are touched."""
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
        parts = list(vars(value).values()) if kind.__name__ == "_clsmethod" else []  # @patch(cls_method=True)
    return [function for part in parts for function in _functions_in(part, depth - 1)] if depth else []


def _can_go(change: Change) -> bool:
    try:
        pickling.dumps(change, lambda _: False)
    except Exception as error:
        warnings.warn(
            f"launch: the workers will not have your {change.owner.__name__}.{change.name} "
            f"({type(error).__name__}: {error}). Define it inside the function.",
            stacklevel=5,
        )
        return False
    return True


def _culprits(function: Any) -> str:
    names = []
    for name in getattr(getattr(function, "__code__", None), "co_names", ()):
        try:
            pickling.dumps(function.__globals__.get(name), lambda _: False)
        except Exception:
            names.append(name)
    return f" ({', '.join(names)})" if names else ""


def _cell_sources() -> dict[str, Any]:
    """Cells are on no disk; with these, a worker's traceback shows their lines."""
    return {name: entry for name, entry in linecache.cache.items() if len(entry) == 4 and entry[1] is None}


def _settings() -> dict[str, Any]:
    return {
        "random": (random.getstate(), np.random.get_state(), torch.get_rng_state(), torch.initial_seed()),
        "cudnn": {name: getattr(torch.backends.cudnn, name) for name in _CUDNN},
        "dtype": torch.get_default_dtype(),
        "matmul": torch.get_float32_matmul_precision(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "defaults": {name: value for name, value in vars(defaults).items() if is_plain(value) or _is_code(value)},
    }


def _is_code(value: Any) -> bool:
    return isinstance(value, type) or (isinstance(value, list) and all(isinstance(item, type) for item in value))


def _adopt(settings: dict[str, Any]) -> None:
    for name, value in settings["cudnn"].items():
        setattr(torch.backends.cudnn, name, value)
    torch.set_default_dtype(settings["dtype"])
    if settings["matmul"] != torch.get_float32_matmul_precision():
        torch.set_float32_matmul_precision(settings["matmul"])
    if settings["deterministic"]:
        torch.use_deterministic_algorithms(True)
    vars(defaults).update(settings["defaults"])
    python, numpy, host, seed = settings["random"]
    torch.manual_seed(seed)  # for the devices
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(host)
