"""The private names of fastai that the package reads or sets."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.learner import Learner, Metric, Recorder
from fastai.optimizer import Lookahead

from .patching import holding

_BATCH_METHODS = ("one_batch", "_do_one_batch", "_do_grad_opt", "_backward")


def is_fastai_code(func: object) -> bool:
    """Whether a function or class was written in fastai, or is our wrapper of one that was."""
    return str(getattr(func, "__module__", "")).startswith(("fastai.", "fastai_dist."))


def has_own_batch_loop(learn: Learner) -> bool:
    """Whether a subclass or a patch has replaced the methods that run a batch."""
    return not all(is_fastai_code(getattr(learn, name)) for name in _BATCH_METHODS)


def handles(callback: Callback, event: str) -> bool:
    """Whether the callback may do something at `event`.

    Asking the callback itself is slow: what it lacks is looked for in the Learner, and then in the model.
    """
    kind = type(callback)
    usual = kind.__call__ is Callback.__call__ and kind.__getattr__ is Callback.__getattr__ and kind._default == "learn"
    return not usual or event in vars(callback) or hasattr(kind, event)


def all_metrics(recorder: Recorder) -> list[Metric]:
    """The Recorder's own metrics and the Learner's, without the smoothed loss."""
    own = [value for name, value in vars(recorder).items() if isinstance(value, Metric) and name != "smooth_loss"]
    return [*own, *recorder.learn.metrics]


def recorded_metrics(recorder: Recorder, training: bool) -> list[Metric]:
    """The metrics that the Recorder accumulates in a pass. If its `after_batch` is not fastai's, any may be."""
    if not is_fastai_code(recorder.after_batch):
        return all_metrics(recorder)
    return list(recorder._train_mets[1:] if training else recorder._valid_mets)


def naming_device(dls: DataLoaders, device: torch.device) -> AbstractContextManager[None]:
    """Have `dls.device` be another for a while, without moving the loaders."""
    return holding(dls, _device=device)


def worker_settings(dl: DataLoader) -> Any:
    """The object that holds a loader's `num_workers`, `timeout` and `pin_memory`."""
    return dl.fake_l


def make_slow_weights(opt: Lookahead) -> None:
    """Have Lookahead make its copy of the parameters."""
    opt._copy_weights()


def mixed_loss(func: Callable[..., Any]) -> Callable[..., Any] | None:
    """The loss function that MixUp or CutMix has wrapped, if `func` is their wrapper."""
    if getattr(func, "__qualname__", "") == "MixHandler.lf" and is_fastai_code(func):
        return vars(func.__self__)["old_lf"]  # type: ignore[attr-defined]
    return None


def gan_loss_parts(func: Callable[..., Any]) -> list[Callable[..., Any]] | None:
    """The loss functions that one of fastai's GAN losses is a weighted sum of, if `func` is one.

    The two that WGAN uses are plain means, and so have no parts.
    """
    if type(func).__name__ == "GANLoss" and is_fastai_code(type(func)):
        return [func.gen_loss_func, func.crit_loss_func]  # type: ignore[attr-defined]
    name = getattr(func, "__name__", "") if getattr(func, "__module__", "") == "fastai.vision.gan" else ""
    if name in ("_tk_mean", "_tk_diff"):
        return []
    if name in ("_loss_G", "_loss_C"):
        return [cell.cell_contents for cell in func.__closure__ or ()]
    if type(func).__name__ == "AdaptiveLoss" and is_fastai_code(type(func)):
        return [func.crit]  # type: ignore[attr-defined]
    return None
