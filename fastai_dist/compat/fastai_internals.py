"""The private names of fastai that the package reads or sets."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import MethodType
from typing import Any

import torch
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.learner import Learner, Metric, Recorder
from fastai.optimizer import Lookahead
from fastai.text.models.awdlstm import AWD_LSTM

from .patching import patched_attributes

_BATCH_METHODS = ("all_batches", "one_batch", "_set_device", "_split", "_do_one_batch", "_do_grad_opt", "_backward")


def is_fastai_code(func: object) -> bool:
    """Return whether a function or class was written in fastai, or is our wrapper of one that was."""
    scope = getattr(func, "__globals__", {})  # `functools.wraps` copies `__module__`, but not this
    if scope.get("__name__") == "fastai_dist.compat.patching":
        return is_fastai_code(func.__wrapped__)  # type: ignore[attr-defined]
    return str(scope.get("__name__") or getattr(func, "__module__", "")).startswith(("fastai.", "fastai_dist."))


def has_own_batch_loop(learn: Learner) -> bool:
    """Return whether a subclass or a patch has replaced the methods that run a batch."""
    return not all(is_fastai_code(getattr(learn, name)) for name in _BATCH_METHODS)


def has_own_step(learn: Learner) -> bool:
    """Return whether a subclass or a patch has replaced the method that steps the optimizer."""
    return not is_fastai_code(learn._step)


def handles(callback: Callback, event: str) -> bool:
    """Return whether the callback may do something at `event`.

    Asking the callback itself is slow: what it lacks is looked for in the Learner, and then in the model.
    """
    kind = type(callback)
    usual = kind.__call__ is Callback.__call__ and kind.__getattr__ is Callback.__getattr__ and kind._default == "learn"
    return not usual or event in vars(callback) or hasattr(kind, event)


def all_metrics(recorder: Recorder) -> list[Metric]:
    """Return the Recorder's own metrics and the Learner's, without the smoothed loss."""
    own = [value for name, value in vars(recorder).items() if isinstance(value, Metric) and name != "smooth_loss"]
    return [*own, *recorder.learn.metrics]


def recorded_metrics(recorder: Recorder, training: bool) -> list[Metric]:
    """Return the metrics that the Recorder accumulates; all of them if its `after_batch` is not fastai's."""
    if not is_fastai_code(recorder.after_batch):
        return all_metrics(recorder)
    return list(recorder._train_mets[1:] if training else recorder._valid_mets)


def naming_device(dls: DataLoaders, device: torch.device) -> AbstractContextManager[None]:
    """Have `dls.device` report `device` for a while, without moving the loaders."""
    return patched_attributes(dls, _device=device)


def worker_settings(dl: DataLoader) -> Any:
    """Return the object that holds a loader's `num_workers`, `timeout` and `pin_memory`."""
    return dl.fake_l


def make_slow_weights(opt: Lookahead) -> None:
    """Have Lookahead make its copy of the parameters."""
    opt._copy_weights()


def mixed_loss(func: Callable[..., Any]) -> Callable[..., Any] | None:
    """Return the loss function that MixUp or CutMix has wrapped, if `func` is their wrapper."""
    if getattr(func, "__qualname__", "") == "MixHandler.lf" and is_fastai_code(func):
        return vars(func.__self__)["old_lf"]  # type: ignore[attr-defined]
    return None


def resize_hidden_state(rnn: AWD_LSTM, rows: int) -> None:
    """Cut the hidden state to `rows` rows, or fill it up with zeros, as the model does when the batch size changes."""
    rnn._change_hidden(rows)


def take_over_events(learn: Learner, call: Callable[[str], None]) -> None:
    """Have this one Learner run fastai's own loop, past any session, with `call` to run the callbacks of an event."""
    vars(learn).update(_call_one=call, _with_events=MethodType(inspect.unwrap(Learner._with_events), learn))
