"""Every change to fastai's own objects, each with its reason."""

import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import fastai
import torch
from fastai import learner, torch_core
from fastai.callback.core import CancelBatchException, GatherPredsCallback
from fastai.callback.mixup import MixUp
from fastai.callback.training import GradientAccumulation
from fastai.learner import Learner
from fastai.optimizer import Optimizer
from fastai.text import learner as text_learner
from fastcore.basics import patch
from fastcore.imports import noop

from . import saving, settings
from .checkpoint.callback import keeper_for
from .compat.patching import rebind
from .evaluation import predictions
from .model import fused
from .process.state import ProcessState, current_job, process_state
from .training import entries
from .training.cancels import CANCELS
from .training.run import Run, active_runs, run_of
from .training.stepping import TrainingPass
from .training.trainer import DistributedTrainer, ParallelTrainer

Function = Callable[..., Any]


def _around(owner: Any, name: str) -> Callable[[Function], Function]:
    """Put a function in place of `owner.name`. It is given fastai's own as its first argument."""

    def install(ours: Function) -> Function:
        stock = getattr(owner, name)

        @wraps(stock)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return ours(stock, *args, **kwargs)

        if isinstance(owner, type):
            setattr(owner, name, replacement)
        else:
            rebind(stock, replacement)  # star imports have copied it into many modules
        return ours

    return install


# The methods that users call.


@patch
def to_distributed(self: Learner, sync_bn: bool = True, **kwargs: Any) -> Learner:
    """Add a `DistributedTrainer` with these options, in place of any that the Learner has."""
    trainer = DistributedTrainer(sync_bn, **kwargs)
    return self.detach_distributed().add_cb(trainer)


@patch
def detach_distributed(self: Learner) -> Learner:
    """Remove the `DistributedTrainer`."""
    return self.remove_cb(DistributedTrainer)


@patch
@contextmanager
def distrib_ctx(self: Learner, sync_bn: bool = True, in_notebook: bool = False, **kwargs: Any) -> Iterator[Learner]:
    """Train and evaluate on all the ranks inside this context. Takes the options of `DistributedTrainer`.

    `in_notebook` is accepted and not needed: ranks that a notebook starts join by themselves.
    """
    outer = [cb for cb in self.cbs if isinstance(cb, DistributedTrainer)]
    self.to_distributed(sync_bn, **kwargs)
    try:
        current_job()
        yield self
    finally:
        self.detach_distributed().add_cbs(outer)


@patch
def to_parallel(self: Learner, device_ids: list[int] | None = None) -> Learner:
    """Add a `ParallelTrainer`."""
    return self.add_cb(ParallelTrainer(device_ids))


@patch
def detach_parallel(self: Learner) -> Learner:
    """Remove the `ParallelTrainer`, and its wrapper if an exception has left that on the model."""
    for trainer in self._grab_cbs(ParallelTrainer):
        trainer.after_fit()
    return self.remove_cb(ParallelTrainer)


@patch
@contextmanager
def parallel_ctx(self: Learner, device_ids: list[int] | None = None) -> Iterator[Learner]:
    """Train on several GPUs from one process inside this context."""
    try:
        yield self.to_parallel(device_ids)
    finally:
        self.detach_parallel()


# The loop. A callback is told of neither an exception nor another callback's cancel, so these two are wrapped.


@_around(Learner, "_with_events")
def _with_events(stock: Function, learn: Learner, body: Function, stage: str, cancel: Any, final: Any = noop) -> None:
    run = run_of(learn)
    if run is None and stage == "fit":
        options, keeper = entries.options_of(learn), keeper_for(learn)
        if options or keeper:
            with Run(learn, options, keeper).open("fit"):
                return _with_events(stock, learn, body, stage, cancel, final)
    if run is None or not run.steers:
        return stock(learn, body, stage, cancel, final)
    run.around(stage, lambda inner: stock(learn, inner, stage, cancel, final), body)


@_around(Learner, "_call_one")
def _call_one(stock: Function, learn: Learner, event: str) -> Any:
    run = run_of(learn)
    return run.call(event) if run and hasattr(learner.event, event) else stock(learn, event)


# Evaluations choose their loader and fix its order before any event, and have no `_with_events` around the whole.


for _name in ("validate", "get_preds", "tta"):
    _around(Learner, _name)(entries.evaluate)
_around(Learner, "predict")(entries.locally)  # one item is not worth sharing out, and one rank may ask for it alone
_around(Learner, "lr_find")(entries.lr_find)  # it reads the loader's length before the fit begins


@_around(GatherPredsCallback, "all_tensors")
def _all_tensors(stock: Function, callback: Any) -> Any:
    """So that get_preds has two copies of its result at the peak, and not four."""
    tensors = stock(callback)
    if (run := run_of(callback.learn)) and run.job:
        predictions.let_go(callback)
    return tensors


# Callbacks that count or mix the items of a batch, of which a rank has a slice.


def _training_pass(callback: Any) -> TrainingPass | None:
    run = run_of(callback.learn)
    return run.current if run and isinstance(run.current, TrainingPass) else None


@_around(GradientAccumulation, "after_loss")
def _scale_loss(stock: Function, callback: Any) -> Any:
    current = _training_pass(callback)
    return current.scale_for_accumulation(callback) if current else stock(callback)


@_around(GradientAccumulation, "before_step")
def _count_items(stock: Function, callback: Any) -> None:
    if (current := _training_pass(callback)) is None:
        stock(callback)
    elif not current.has_accumulated(callback):
        raise CancelBatchException


@_around(MixUp, "before_batch")
def _mix(stock: Function, callback: Any) -> None:
    """MixUp fails on a single row, which has nothing to be mixed with."""
    if _training_pass(callback) and callback.y.size(0) == 1:
        callback.lam, callback.yb1 = torch.ones(1, device=callback.x.device), callback.yb
    else:
        stock(callback)


# fastai's optimizers loop over the parameters in Python.


def _fast(shortcut: Callable[[Any], bool], stock: Function, opt: Any, *args: Any, **kwargs: Any) -> Any:
    wanted = any(run.job and not run.backend.lazy for run in active_runs())
    if not (wanted and not args and not kwargs and stock.__module__ == "fastai.optimizer" and shortcut(opt)):
        return stock(opt, *args, **kwargs)


_around(Optimizer, "step")(partial(_fast, fused.step))
_around(Optimizer, "zero_grad")(partial(_fast, fused.zero_grad))


# The Cancel exceptions name a module that lacks them. So cloudpickle sends copies, which no Learner catches.

for _cancel in CANCELS:
    _cancel.__module__ = "fastai.callback.core"


# Hidden collectives, which hang a rank that works alone. `to_detach` gathers whenever WORLD_SIZE is set.

_around(torch_core, "maybe_gather")(lambda stock, x, axis=0: x)
_around(torch_core, "distrib_barrier")(lambda stock: process_state().barrier())
learner.distrib_barrier = text_learner.distrib_barrier = noop


# Files are replaced atomically, and every rank reads the version that rank 0 reads.

_around(learner, "save_model")(saving.save_model)
_around(learner, "load_model")(saving.load_model)
_around(text_learner, "load_model_text")(saving.load_model)
_around(Learner, "export")(saving.export)
_around(learner, "load_learner")(saving.load_learner)
_around(text_learner.TextLearner, "save_encoder")(saving.save_encoder)
_around(text_learner.TextLearner, "load_encoder")(saving.load_encoder)
_around(text_learner.TextLearner, "load_pretrained")(saving.load_pretrained)


def stand_in_for_fastai_distributed(names: dict[str, Any]) -> None:
    """Imported after us, `fastai.distributed` would overwrite our methods; before us, it leaves its own names about."""
    if (stock := sys.modules.get("fastai.distributed")) is not None:
        for name in stock.__all__:
            rebind(getattr(stock, name), names[name])
        return
    module = types.ModuleType("fastai.distributed", "The same names as fastai_dist, which has been imported.")
    vars(module).update(names, __all__=list(names))
    sys.modules[module.__name__] = fastai.distributed = module


def follow_device(state: ProcessState) -> None:
    """fastai puts loaders and models on any GPU that it sees, even if the ranks are to train on the CPU."""
    on_cpu = state.device.type == "cpu" and (state.world_size > 1 or settings.device())
    if on_cpu and (torch.cuda.device_count() or torch.backends.mps.is_available()):
        torch_core.defaults.use_cuda = False
