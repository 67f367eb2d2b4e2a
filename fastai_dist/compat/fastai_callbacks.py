"""What some of fastai's own callbacks need around them on several ranks, or after an exception."""

import io
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stdout
from typing import Any

import torch
from fastai.callback.core import Callback, TrainEvalCallback
from fastai.callback.fp16 import AMPMode, MixedPrecision
from fastai.callback.hook import HookCallback
from fastai.callback.progress import CSVLogger, ProgressCallback, ShowGraphCallback
from fastai.callback.schedule import ParamScheduler
from fastai.callback.training import GradientAccumulation, GradientClip, ShortEpochCallback
from fastai.learner import Learner, Metric, Recorder
from fastcore.foundation import L

from .fastai_internals import all_metrics
from .patching import patched_attributes

ENDLESS = sys.maxsize  # the length of a stream that has none
RANK0_ONLY = (ProgressCallback, ShowGraphCallback, CSVLogger)
# These decide nothing from a batch's loss, so its all-reduce need not be waited for. See `record_late`.
IGNORE_THE_LOSS = (
    *(TrainEvalCallback, Recorder, ProgressCallback, ParamScheduler, HookCallback, ShortEpochCallback),
    *(GradientAccumulation, GradientClip, MixedPrecision),
)


def call_event(callback: Callback, event: str) -> None:
    """Call a callback, and let an exception that has no arguments through as it is.

    fastai turns that into an IndexError: https://github.com/fastai/fastai/issues/4019
    """
    try:
        callback(event)
    except IndexError as error:  # fastai reads args[0] of a callback's exception, and a bare `assert` has none
        hidden = error.__context__
        if hidden is None or hidden.args or error.__traceback__.tb_next.tb_next:  # type: ignore[union-attr]
            raise
        raise hidden from None


@contextmanager
def silenced() -> Iterator[None]:
    """Drop what a callback prints or warns of, on a rank that would only repeat rank 0."""
    with redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def asks_for_fp16(callback: MixedPrecision) -> bool:
    """Return whether the callback was made by `to_fp16`, and not `to_bf16`."""
    return callback.amp_mode is AMPMode.FP16


def set_autocast(callback: MixedPrecision, autocast: AbstractContextManager[Any]) -> None:
    """Set the callback up with `autocast` and no loss scaling, in place of its CUDA-only `before_fit`."""
    callback.learn.scaler = torch.amp.GradScaler("cpu", enabled=False)
    vars(callback).update(autocast=autocast, scales=L())


def drop_endless_total(callback: ProgressCallback) -> None:
    """Have the bar over a stream without a length show no total."""
    if getattr(vars(callback).get("pbar"), "total", 0) == ENDLESS:
        callback.pbar.total = None


def start_master_bar(learn: Learner) -> None:
    """Start the master bar's clock for a fit that resumes in a later epoch. The bar does so only in epoch 0."""
    for callback in learn.cbs:
        if isinstance(callback, ProgressCallback) and (bar := vars(callback).get("mbar")):
            bar.update(0)


@contextmanager
def metrics_disabled(recorder: Recorder) -> Iterator[list[Metric]]:
    """Have the Recorder keep only the smoothed loss and the learning rate. Yields the metrics that it called."""
    asked: list[Metric] = []
    with ExitStack() as stack:
        for metric in all_metrics(recorder):
            stack.enter_context(patched_attributes(metric, accumulate=lambda _, metric=metric: asked.append(metric)))
        yield asked


def record_late(recorder: Recorder, loss: torch.Tensor, lr: float) -> None:
    """Add the loss and the learning rate of an earlier training batch to the Recorder."""
    with patched_attributes(recorder.learn, loss=loss, yb=(None,)), metrics_disabled(recorder):
        recorder.after_batch()
    recorder.lrs[-1] = lr


@contextmanager
def counting_global_batch(callback: GradientAccumulation, batch_size: int, items_per_step: int) -> Iterator[None]:
    """Have GradientAccumulation count as in one process. It reads the batch's size from the first target's shape."""
    with (
        patched_attributes(callback.learn, yb=(_Shaped(batch_size),)),
        patched_attributes(callback, n_acc=items_per_step),
    ):
        yield


class _Shaped:
    """A placeholder for a tensor of which only the length is read."""

    def __init__(self, length: int) -> None:
        self.shape = (length,)


def clean_up(learn: Learner) -> None:
    """Do the clean-up of fastai's callbacks that `after_fit` would have done, had there been no exception."""
    for callback in learn.cbs:
        attributes = vars(callback)
        if isinstance(callback, CSVLogger) and "file" in attributes:
            attributes["file"].close()
        elif isinstance(callback, HookCallback) and attributes.get("hooks") is not None:
            attributes["hooks"].remove()
        elif isinstance(callback, ProgressCallback):
            attributes.pop("mbar", None)
        elif isinstance(callback, MixedPrecision) and (autocast := attributes.get("autocast")) is not None:
            if hasattr(autocast, "prev") and torch.is_autocast_enabled(autocast.device):
                autocast.__exit__(None, None, None)
            attributes["autocast"] = None
        if "run" in attributes:
            attributes["run"] = True
