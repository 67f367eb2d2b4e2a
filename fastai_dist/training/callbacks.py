"""Calling a Learner's callbacks during a run, with what some of fastai's own need around them."""

import io
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from fastai.callback.core import Callback, TrainEvalCallback
from fastai.callback.fp16 import AMPMode, MixedPrecision
from fastai.callback.hook import HookCallback
from fastai.callback.progress import CSVLogger, ProgressCallback, ShowGraphCallback
from fastai.callback.schedule import LRFinder
from fastai.callback.tracker import TrackerCallback
from fastai.learner import Recorder
from fastcore.foundation import L

from ..model import optimizers
from ..process.state import alone
from .cancels import Call

if TYPE_CHECKING:
    from .run import Run

ENDLESS = sys.maxsize  # the length of a stream that has none
_RANK0_ONLY = (ProgressCallback, ShowGraphCallback, CSVLogger)


def is_stock(callback: Any, event: str) -> bool:
    """Whether it is fastai's code that handles the event. That decides only on what all ranks have alike."""
    handler = getattr(type(callback), event, None)
    return event not in vars(callback) and getattr(handler, "__module__", "").startswith(("fastai.", "fastai_dist."))


def _listens(callback: Any, event: str) -> bool:
    """Asking the callback itself is slow: what it lacks is looked for in the Learner, and then in the model."""
    kind = type(callback)
    usual = kind.__call__ is Callback.__call__ and kind.__getattr__ is Callback.__getattr__ and kind._default == "learn"
    return not usual or event in vars(callback) or hasattr(kind, event)


@contextmanager
def holding(obj: Any, **values: Any) -> Iterator[None]:
    """Give an object other attributes for a while, past any property or `__setattr__`."""
    before = {name: vars(obj)[name] for name in values if name in vars(obj)}
    vars(obj).update(values)
    try:
        yield
    finally:
        for name in values:
            vars(obj).pop(name, None)
        vars(obj).update(before)


@contextmanager
def _no_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@contextmanager
def _training_on(learn: Any, device: torch.device) -> Iterator[None]:
    """fastai moves the model to the loaders' device, which may be none or another rank's, and the optimizer nowhere."""
    with holding(learn.dls, _device=device):
        yield
    optimizers.state_to_device(learn.opt)


class Callbacks:
    def __init__(self, run: "Run") -> None:
        self.run = run
        self._known: list[Any] = []
        self._calls: dict[str, list[tuple[Any, Call]]] = {}

    def forget(self) -> None:
        """A callback may have changed its order, or its handlers."""
        self._calls = {}

    def of(self, event: str) -> list[tuple[Any, Call]]:
        """Those that handle `event`, in order, each with the function that calls it."""
        present = self.run.learn.cbs.items
        if present != self._known:
            self._known, self._calls = list(present), {}
        if event not in self._calls:
            self._calls[event] = [
                (callback, self._caller(callback, event))
                for callback in sorted(present, key=lambda callback: callback.order)
                if (event == "after_fit" or _listens(callback, event))  # after_fit also switches a callback on again
                and not (self.run.quiet and isinstance(callback, _RANK0_ONLY))
            ]
        return self._calls[event]

    def call(self, event: str) -> None:
        for _, call in self.of(event):
            call()

    def _caller(self, callback: Any, event: str) -> Call:
        call = partial(_call, callback, event)
        if isinstance(callback, Recorder) and event == "after_batch":
            return partial(self._record, callback, call)
        if event.endswith(("_fit", "_epoch", "_train", "_validate")):
            return partial(self._call_outer, callback, event, call)
        return call

    def _record(self, recorder: Any, call: Call) -> None:
        """The pass takes the metrics. The Recorder keeps the smoothed loss, which comes from the global one."""
        current = self.run.current
        if current is None or not current.measure(recorder):
            call()
        elif current.training or not is_stock(recorder, "after_batch"):
            with holding(recorder, train_metrics=False, valid_metrics=False):
                call()

    def _call_outer(self, callback: Any, event: str, call: Call) -> None:
        run = self.run
        if isinstance(callback, MixedPrecision) and event == "before_fit" and run.placement.device is not None:
            autocast = run.backend.autocast(callback.amp_mode is AMPMode.FP16)  # fastai's is CUDA's
            run.learn.scaler = torch.amp.GradScaler("cpu", enabled=False)
            return vars(callback).update(autocast=autocast, scales=L())
        setting: AbstractContextManager[Any] = nullcontext()
        if isinstance(callback, LRFinder):  # each rank saves to a temporary folder of its own, and reads that back
            setting = alone()
        elif isinstance(callback, TrackerCallback) and run.quiet and is_stock(callback, event):
            setting = redirect_stdout(io.StringIO())
        elif isinstance(callback, MixedPrecision) and run.quiet and event == "before_fit":
            setting = _no_warnings()  # that there is no GPU: rank 0 says so
        elif isinstance(callback, TrainEvalCallback) and event == "before_fit" and run.device is not None:
            setting = _training_on(run.learn, run.device)
        with setting:
            call()
        if isinstance(callback, ProgressCallback) and getattr(vars(callback).get("pbar"), "total", 0) == ENDLESS:
            callback.pbar.total = None

    def clean_up(self) -> None:
        """What `after_fit` would have put right, had there been no exception."""
        for callback in self.run.learn.cbs:
            held = vars(callback)
            if isinstance(callback, CSVLogger) and "file" in held:
                held["file"].close()
            elif isinstance(callback, HookCallback) and held.get("hooks") is not None:
                held["hooks"].remove()
            elif isinstance(callback, ProgressCallback):
                held.pop("mbar", None)
            elif isinstance(callback, MixedPrecision) and held.get("autocast") is not None:
                if hasattr(held["autocast"], "prev") and torch.is_autocast_enabled(held["autocast"].device):
                    held["autocast"].__exit__(None, None, None)
                held["autocast"] = None
            if "run" in held:
                held["run"] = True


def _call(callback: Any, event: str) -> None:
    try:
        callback(event)
    except IndexError as error:  # fastai reads args[0] of a callback's exception, and a bare `assert` has none
        hidden = error.__context__
        if hidden is None or hidden.args or error.__traceback__.tb_next.tb_next:  # type: ignore[union-attr]
            raise
        raise hidden from None
