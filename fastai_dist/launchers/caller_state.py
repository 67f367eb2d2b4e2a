"""Copying a function, and the calling session's changes to the libraries, into the workers of `launch(fn)`.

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
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import matplotlib
import numpy as np
import torch
from fastcore.basics import defaults
from plum import Function

from ..compat import launch_internals
from ..errors import DistributedError
from ..process import pickling
from .drift import differences, is_small_constant, snapshot

_PATCHED_BY_IMPORTS = ("fastai", "fastcore", "fasttransform", "torch")
_NOT_FOR_WORKERS = ("__main__", "__mp_main__", "IPython", "ipykernel", "sys", "builtins")
_NOT_STYLE = ("backend", "backend_fallback", "interactive")  # of Matplotlib's rcParams
_CUDNN = ("benchmark", "deterministic", "enabled")
# The holders of torch's `fp32_precision` switches, under `torch`. Each comes before those that inherit from it.
_PRECISION_HOLDERS = (
    "backends",
    "backends.cudnn",
    "backends.cudnn.conv",
    "backends.cudnn.rnn",
    "backends.cuda.matmul",
    "backends.mkldnn.conv",
    "backends.mkldnn.rnn",
    "backends.mkldnn.matmul",
)


@dataclass
class Change:
    """An attribute that a cell has set on a class or a module, or a function that it has added to a dispatcher."""

    owner: Any
    name: str
    value: Any
    dispatched: bool = False

    def apply(self) -> None:
        """Make the same change in this process."""
        owner = self.owner
        name = self.name
        if not self.dispatched:
            if isinstance(owner, type):
                launch_internals.keep_original(owner, name)
            setattr(owner, name, self.value)
        elif isinstance(dispatcher := getattr(owner, name, None), Function):
            dispatcher.dispatch(self.value)
        else:
            setattr(owner, name, Function(self.value).dispatch(self.value))


def pack(call: tuple[Any, ...]) -> tuple[list[str], bytes]:
    """Return the modules that a worker must import first, and a pickle of the call with all else that it needs."""
    imports, changes = _find_changes()
    defined: list[Any] = []  # filled while the rest is pickled, so it comes last

    def note(obj: Any) -> bool:
        if getattr(sys.modules["__main__"], obj.__qualname__, None) is obj:
            defined.append(obj)
        return False

    changes = [change for change in changes if _can_be_sent(change)]
    try:
        return imports, pickling.dumps((changes, call, _settings(), snapshot(), _cell_sources(), defined), note)
    except Exception as error:
        raise DistributedError(
            f"launch: the function cannot be sent to the workers ({type(error).__name__}: {error}). It, or an "
            f"argument, uses something that cannot be pickled{_unpicklable_globals(call[0])}. "
            "Make that inside the function."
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
    _apply_settings(settings)
    return tuple(call)


def _find_changes() -> tuple[list[str], list[Change]]:
    """Find the modules whose import patches a library, and the changes that cells have made."""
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
                if source == "__main__" and not launch_internals.is_kept_original(name):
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
        parts = launch_internals.class_method_parts(value)
    return [function for part in parts for function in _functions_in(part, depth - 1)] if depth else []


def _can_be_sent(change: Change) -> bool:
    """Whether the change can be pickled. Warns if not."""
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


def _unpicklable_globals(function: Any) -> str:
    """For an error message: the function's global variables that cannot be pickled, in brackets."""
    names = []
    for name in getattr(getattr(function, "__code__", None), "co_names", ()):
        try:
            pickling.dumps(function.__globals__.get(name), lambda _: False)
        except Exception:
            names.append(name)
    return f" ({', '.join(names)})" if names else ""


def _cell_sources() -> dict[str, Any]:
    """The source of the session's cells, which are on no disk, so that a worker's traceback shows their lines."""
    return {name: entry for name, entry in linecache.cache.items() if len(entry) == 4 and entry[1] is None}


def get_random_state() -> tuple[Any, ...]:
    """The state of the host's generators. Reading a device's would make this process take the device."""
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def set_random_state(state: tuple[Any, ...]) -> None:
    """Restore what `get_random_state` gave."""
    python, numpy, host = state
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(host)


def _settings() -> dict[str, Any]:
    """The session's random state, its warning filters, and its settings of torch, fastai and Matplotlib."""
    return {
        "seed": torch.initial_seed(),
        "random": get_random_state(),
        "filters": _warning_filters(),
        "cudnn": {name: getattr(torch.backends.cudnn, name) for name in _CUDNN},
        "dtype": torch.get_default_dtype(),
        "precision": _float32_precision(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "style": {name: matplotlib.rcParams[name] for name in matplotlib.rcParams if name not in _NOT_STYLE},
        "defaults": {
            name: value for name, value in vars(defaults).items() if is_small_constant(value) or _is_code(value)
        },
    }


def _warning_filters() -> list[tuple[Any, ...]]:
    """The filters, with each category by name: to unpickle the class would import a library that may not be needed."""

    def text(pattern: Any) -> str:
        return getattr(pattern, "pattern", pattern) or ""

    return [
        (action, text(message), category.__module__, category.__name__, text(module), line)
        for action, message, category, module, line in warnings.filters
        if isinstance(category, type)
    ]


def _set_warning_filters(filters: list[tuple[Any, ...]]) -> None:
    for action, message, home, name, module, line in reversed(filters):
        if category := getattr(sys.modules.get(home), name, None):
            warnings.filterwarnings(action, message, category, module, line)


def _float32_precision() -> dict[str, Any]:
    """torch's TF32 switches, old and new. It refuses to read an old one once a new one disagrees with it."""
    switches = {name: attrgetter(name)(torch).fp32_precision for name in _PRECISION_HOLDERS}
    with suppress(RuntimeError):
        switches["matmul_precision"] = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        switches["cudnn_allow_tf32"] = torch.backends.cudnn.allow_tf32
    return switches


def _set_float32_precision(switches: dict[str, Any]) -> None:
    """Set only the switches that differ, so that old and new are mixed only if the caller mixed them."""
    own = _float32_precision()
    if switches.get("matmul_precision") not in (None, own.get("matmul_precision")):
        torch.set_float32_matmul_precision(switches["matmul_precision"])
    if switches.get("cudnn_allow_tf32") not in (None, own.get("cudnn_allow_tf32")):
        torch.backends.cudnn.allow_tf32 = switches["cudnn_allow_tf32"]
    for name in _PRECISION_HOLDERS:
        holder = attrgetter(name)(torch)
        if holder.fp32_precision != switches[name]:
            holder.fp32_precision = switches[name]


def _is_code(value: Any) -> bool:
    return isinstance(value, type) or (isinstance(value, list) and all(isinstance(item, type) for item in value))


def _apply_settings(settings: dict[str, Any]) -> None:
    for name, value in settings["cudnn"].items():
        setattr(torch.backends.cudnn, name, value)
    torch.set_default_dtype(settings["dtype"])
    _set_float32_precision(settings["precision"])
    if settings["deterministic"]:
        torch.use_deterministic_algorithms(True)
    vars(defaults).update(settings["defaults"])
    matplotlib.rcParams.update({k: v for k, v in settings["style"].items() if matplotlib.rcParams.get(k, v) != v})
    _set_warning_filters(settings["filters"])
    torch.manual_seed(settings["seed"])  # for the devices
    set_random_state(settings["random"])
