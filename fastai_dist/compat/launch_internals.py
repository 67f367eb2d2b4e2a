"""The internals of fastai that `launch(fn)` uses: how `@patch` stores methods, Recorder's pickling, and the bars."""

import sys
import types
from contextlib import AbstractContextManager

import torch
from fastai.callback import progress
from fastai.data.load import DataLoader
from fastai.learner import Learner, Recorder
from fastprogress.fastprogress import ConsoleMasterBar, ConsoleProgressBar, NBMasterBar, NBProgressBar

from .patching import replaced

_ORIGINAL_PREFIX = "_orig_"


def keeping_history() -> AbstractContextManager[None]:
    """Have a pickled Recorder keep its losses. fastai leaves them out, which suits an export but not a plot."""
    return replaced(Recorder, "_stateattrs", ())


def uses_notebook_bars() -> bool:
    """Return whether a fit in this process draws its progress in HTML."""
    return progress.master_bar is NBMasterBar


def switch_to_notebook_bars() -> None:
    """Draw progress in HTML. fastprogress chooses as it is imported, and star imports copy its choice everywhere."""
    bars = {"master_bar": (ConsoleMasterBar, NBMasterBar), "progress_bar": (ConsoleProgressBar, NBProgressBar)}
    for module in list(sys.modules.values()):
        for name, (console, notebook) in bars.items():
            if type(module) is types.ModuleType and vars(module).get(name) is console:
                setattr(module, name, notebook)


def name_to_keep_original(cls: type, name: str) -> str | None:
    """Return the name under which `@patch` would keep the method that it replaces; None if it would keep none."""
    return _ORIGINAL_PREFIX + name if hasattr(cls, name) and not hasattr(cls, _ORIGINAL_PREFIX + name) else None


def is_kept_original(name: str) -> bool:
    """Return whether `name` is one under which `@patch` keeps a method that it has replaced."""
    return name.startswith(_ORIGINAL_PREFIX)


def class_method_parts(value: object) -> list[object]:
    """Return what an older fastcore's `@patch(cls_method=True)` stores, with its function. Empty for other values."""
    return list(vars(value).values()) if type(value).__name__ == "_clsmethod" else []


def leftovers_of(obj: object) -> list[object]:
    """Return what an unfinished epoch may leave on a loader or a Learner, and the next one makes anew."""
    if isinstance(obj, DataLoader | torch.utils.data.DataLoader):
        return [vars(obj).get("it"), vars(obj).get("_iterator")]
    if isinstance(obj, Learner) and isinstance(scaler := vars(obj).get("scaler"), torch.amp.GradScaler):
        return [scaler]
    return []
