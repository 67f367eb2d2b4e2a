"""Which of a Learner's callbacks take part in the check. What a logger or a saver has done could not be undone."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from fastai.callback.core import Callback, FetchPredsCallback, GatherPredsCallback
from fastai.callback.hook import ActivationStats, HookCallback
from fastai.callback.training import ShortEpochCallback
from fastai.learner import Recorder, SkipToEpoch, event
from fastcore.imports import noop

from ..code_search import mentions
from ..compat.fastai_internals import handles
from ..training.callbacks import BATCH_EVENTS, is_fastai_handler

# fastai's callbacks that report, save, schedule or cut a fit short, by their modules and by class.
_BYSTANDER_MODULES = (
    *(f"fastai.callback.{name}" for name in ("progress", "tracker", "schedule", "data")),
    *(f"fastai.callback.{name}" for name in ("wandb", "tensorboard", "comet", "azureml", "neptune", "captum")),
    "fastai_dist.",
)
_BYSTANDERS = (FetchPredsCallback, GatherPredsCallback, ActivationStats, ShortEpochCallback, SkipToEpoch)

_COMPUTING_EVENTS = tuple(name for name in BATCH_EVENTS if name != "after_batch")
_REPORTING_EVENTS = ("after_batch", "after_train", "after_validate", "after_epoch")
_CLOSING_EVENTS = ("after_epoch", "after_fit")
_OUTPUT_NAME = re.compile(  # of a function or an object by which something leaves the process
    r"(write|save(?!d)|dump|log_(metric|param|artifact|image|model)|add_(scalar|image|histogram|text)|to_(csv|json|parquet|pickle)).*"
    r"|open|mkdir|makedirs|unlink|rmtree|export|send|post|requests|logger|logging|wandb|mlflow|neptune|SummaryWriter"
)


def own_handlers(callback: Callback) -> dict[str, Callable[..., Any]]:
    """The callback's handlers that are not fastai's code, by event."""
    names = (name for name in vars(event) if name.startswith(("before_", "after_")) and name != "after_create")
    own = [name for name in names if handles(callback, name) and not is_fastai_handler(callback, name)]
    return {name: getattr(callback, name) for name in own if name in vars(callback) or hasattr(type(callback), name)}


def _writes(callback: Callback, handler: Callable[..., Any]) -> bool:
    """Whether a handler names a way to write or to log, or calls a method of the callback's that does."""
    visited: set[str] = set()

    def is_output(name: str) -> bool:
        if _OUTPUT_NAME.fullmatch(name):
            return True
        if name in visited or name in vars(event):
            return False
        visited.add(name)
        method = getattr(type(callback), name, None)
        return callable(method) and mentions(method, is_output)

    return mentions(handler, is_output)


def takes_part(callback: Callback) -> bool:
    """False for a callback that only looks at results, and for one that may write somewhere before the epoch's end."""
    if isinstance(callback, Recorder):
        return True
    kinds = type(callback).__mro__
    if isinstance(callback, _BYSTANDERS) or any(kind.__module__.startswith(_BYSTANDER_MODULES) for kind in kinds):
        return False
    own = own_handlers(callback)
    if any(_writes(callback, handler) for name, handler in own.items() if name not in _CLOSING_EVENTS):
        return False
    computes = isinstance(callback, HookCallback) or any(handles(callback, name) for name in _COMPUTING_EVENTS)
    return computes or not any(name in own for name in _REPORTING_EVENTS)


def mute_closing_handlers(callbacks: Iterable[Callback]) -> None:
    """The check's epoch is not one to act on. `after_fit` still runs, to clean up, unless it writes."""
    for callback in callbacks:
        for name, handler in own_handlers(callback).items():
            if name == "after_epoch" or (name == "after_fit" and _writes(callback, handler)):
                vars(callback)[name] = noop
