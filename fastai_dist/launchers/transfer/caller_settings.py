"""Reading the calling session's random state and library settings, and applying them in a worker."""

import multiprocessing
import os
import sys
import warnings
from typing import Any

import matplotlib
import torch
from fastcore.basics import defaults

from ...compat.pytorch.float32_precision import get_float32_precision, set_float32_precision
from ...process import rng
from .drift import is_small_constant

_NOT_STYLE = ("backend", "backend_fallback", "interactive")  # of Matplotlib's rcParams
_CUDNN = ("benchmark", "deterministic", "enabled")


def import_path() -> list[str]:
    """Return `sys.path` with absolute entries."""
    return [os.path.abspath(str(entry)) for entry in sys.path]


def worker_environment() -> dict[str, str]:
    """Return the environment for a worker. PYTHONPATH cannot hold every folder, so send `import_path` too."""
    folders = [*filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    folders += [entry for entry in import_path() if os.pathsep not in entry]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(dict.fromkeys(folders))}
    env["PYTHONIOENCODING"] = "utf-8:backslashreplace"  # what the caller reads, in any locale
    if "inline" in env.get("MPLBACKEND", ""):  # it needs a kernel
        env["MPLBACKEND"] = "agg"
    return env


def get_settings() -> dict[str, Any]:
    """Return the session's random state, its warning filters, and its settings of the libraries."""
    return {
        "seed": torch.initial_seed(),
        "random": rng.get_state(),
        "filters": _warning_filters(),
        "cudnn": {name: getattr(torch.backends.cudnn, name) for name in _CUDNN},
        "dtype": torch.get_default_dtype(),
        "precision": get_float32_precision(),
        "deterministic": _determinism(),
        "start method": multiprocessing.get_start_method(allow_none=True),
        "style": {name: matplotlib.rcParams[name] for name in matplotlib.rcParams if name not in _NOT_STYLE},
        "defaults": {
            name: value
            for name, value in vars(defaults).items()
            if is_small_constant(value) or _is_class_or_list_of_classes(value)
        },
    }


def _determinism() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


def _warning_filters() -> list[tuple[Any, ...]]:
    """Return the filters with each category by name: unpickling the class might import an unneeded library."""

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


def _is_class_or_list_of_classes(value: Any) -> bool:
    return isinstance(value, type) or (isinstance(value, list) and all(isinstance(item, type) for item in value))


def set_settings(settings: dict[str, Any]) -> None:
    """Make this process's settings those that `get_settings` gave."""
    for name, value in settings["cudnn"].items():
        setattr(torch.backends.cudnn, name, value)
    torch.set_default_dtype(settings["dtype"])
    set_float32_precision(settings["precision"])
    if settings["deterministic"] != _determinism():  # the call imports the compiler, which takes seconds
        torch.use_deterministic_algorithms(settings["deterministic"][0], warn_only=settings["deterministic"][1])
    if settings["start method"]:
        multiprocessing.set_start_method(settings["start method"], force=True)
    vars(defaults).update(settings["defaults"])
    matplotlib.rcParams.update({k: v for k, v in settings["style"].items() if matplotlib.rcParams.get(k, v) != v})
    _set_warning_filters(settings["filters"])
    torch.manual_seed(settings["seed"])  # for the devices
    rng.set_state(settings["random"])
