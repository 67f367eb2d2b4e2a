"""The changes that importing the package makes to fastai's classes and functions, each with its reason."""

import sys
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from typing import Any

import fastai
import torch
from fastai import learner, torch_core
from fastai.callback.core import Callback, GatherPredsCallback
from fastai.callback.mixup import MixUp
from fastai.callback.training import GradientAccumulation
from fastai.learner import Learner, Metric
from fastai.optimizer import Optimizer
from fastai.text import learner as text_learner
from fastcore.basics import patch
from fastcore.imports import noop
from fastcore.meta import delegates

from .. import saving, settings, sharding
from ..checkpoint import identity
from ..checkpoint.callback import checkpoints_for
from ..checkpoint.loading import load_checkpoint
from ..evaluation import metrics, predictions
from ..model import fused_optimizers
from ..model.optimizers import innermost
from ..process.hiding import as_one_process
from ..process.state import ProcessState, backend, current_job, process_state
from ..sharding import recording
from ..throughput.callback import time_stage
from ..training import entry_points, outside
from ..training.cancels import CANCELS
from ..training.session import Session, open_sessions, session_of
from ..training.train_step import TrainStep
from ..training.trainer import DistributedTrainer, ParallelTrainer
from ..verification.verify import verify
from .loop_hooks import call_through, hook, restore_hooks, subclass_as_written
from .patching import rebind

Function = Callable[..., Any]


def _around(owner: Any, name: str) -> Callable[[Function], Function]:
    """Put a function in place of `owner.name`. It is given fastai's own as its first argument."""

    def install(ours: Function) -> Function:
        original = getattr(owner, name)

        @wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return ours(original, *args, **kwargs)

        if isinstance(owner, type):
            setattr(owner, name, replacement)
        else:
            rebind(original, replacement)  # star imports have copied it into many modules
        return ours

    return install


# The methods that users call.


@patch
@delegates(DistributedTrainer)
def to_distributed(
    self: Learner,
    sync_bn: bool = True,  # Batch norm uses the statistics of the global batch
    **kwargs: Any,
) -> Learner:
    """Add a `DistributedTrainer` with these options, in place of any that the Learner has.

    Example:
        learn.to_distributed().fit(1)
    """
    trainer = DistributedTrainer(sync_bn, **kwargs)
    options = trainer.distrib_options
    sharding.prepare(self, current_job(), backend(), options.shard, options.shard_units, options.weights)
    return self.detach_distributed().add_cbs([trainer])


@patch
def detach_distributed(self: Learner) -> Learner:
    """Remove the `DistributedTrainer`.

    Example:
        learn.to_distributed().fit(1)
        learn.detach_distributed().validate()  # on each rank by itself
    """
    return self.remove_cb(DistributedTrainer)


@patch
@contextmanager
@delegates(DistributedTrainer)
def distrib_ctx(
    self: Learner,
    sync_bn: bool = True,  # Batch norm uses the statistics of the global batch
    in_notebook: bool = False,  # Not needed: ranks that a notebook starts join by themselves
    **kwargs: Any,
) -> Iterator[Learner]:
    """Train and evaluate on all the ranks inside this context, with the result that one process would give.

    Example:
        with learn.distrib_ctx():
            learn.fit(1)
    """
    outer = [cb for cb in self.cbs if isinstance(cb, DistributedTrainer)]
    self.to_distributed(sync_bn, **kwargs)
    try:
        with sharding.advising(self.model):
            yield self
    finally:
        self.detach_distributed().add_cbs(outer)


@patch
def unsharded(self: Learner) -> AbstractContextManager[None]:
    """A context in which a sharded model is an ordinary one, with all its weights. Enter it on every rank.

    Changes to the weights' values are kept. It does nothing if the model is not sharded.

    Example:
        with learn.distrib_ctx(shard="model"):
            learn.fit(1)
            with learn.unsharded():
                weights = deepcopy(learn.model.state_dict())
    """
    return sharding.unsharded(self.model)


@patch
def verify_distributed(
    self: Learner,
    **options: Any,  # Those of `distrib_ctx`. With none, those of the context that the Learner is in
) -> None:
    """Run a few small batches on the ranks and as one process, print how they compare, and raise if they differ.

    The error names the first thing that differs, and the fix. The Learner and the random state are left as they were.
    Every rank must call this.

    Example:
        learn.verify_distributed()
        with learn.distrib_ctx():
            learn.fit(1)
    """
    verify(self, options)


@patch
def to_parallel(self: Learner, device_ids: list[int] | None = None) -> Learner:
    """Add a `ParallelTrainer`.

    Example:
        learn.to_parallel().fit(1)
    """
    return self.add_cb(ParallelTrainer(device_ids))


@patch
def detach_parallel(self: Learner) -> Learner:
    """Remove the `ParallelTrainer`, and its wrapper if an exception has left that on the model.

    Example:
        learn.to_parallel().fit(1)
        learn.detach_parallel()
    """
    for trainer in [cb for cb in self.cbs if isinstance(cb, ParallelTrainer)]:
        trainer.after_fit()
    return self.remove_cb(ParallelTrainer)


@patch
@contextmanager
def parallel_ctx(self: Learner, device_ids: list[int] | None = None) -> Iterator[Learner]:
    """Train on several GPUs from one process inside this context.

    Example:
        with learn.parallel_ctx():
            learn.fit(1)
    """
    try:
        yield self.to_parallel(device_ids)
    finally:
        self.detach_parallel()


Learner.load_checkpoint = load_checkpoint


# The loop. A callback is told of neither an exception nor another callback's cancel, so these two are wrapped.


@hook("_with_events")
def _with_events(original: Function, learn: Learner, *args: Any, **kwargs: Any) -> None:
    time_stage(partial(_run_stage, original), learn, *args, **kwargs)


def _run_stage(original: Function, learn: Learner, body: Function, stage: str, cancel: Any, final: Any = noop) -> None:
    session = session_of(learn)
    if session is None and stage == "fit":
        options = entry_points.options_of(learn)
        sharding.check_fit(learn, is_distributed=options is not None)
        make_checkpoints = checkpoints_for(learn)
        outside.note_fit(learn, is_distributed=options is not None)
        if options or make_checkpoints:
            with Session(learn, options, make_checkpoints).open("fit"):
                _run_stage(original, learn, body, stage, cancel, final)
            return
    if session is None:
        original(learn, body, stage, cancel, final)
    else:
        session.run_stage(stage, lambda inner: original(learn, inner, stage, cancel, final), body)


@hook("_call_one")
def _call_one(original: Function, learn: Learner, event: str) -> Any:
    session = session_of(learn)
    if session is None or not hasattr(learner.event, event):
        return original(learn, event)
    return call_through(original, learn, event, session.call)


@_around(Learner, "add_cbs")
def _add_cbs(original: Function, learn: Learner, cbs: Any) -> Any:
    """Every fit begins with this call, even with no callbacks to add."""
    result = original(learn, cbs)
    if any(type(callback).__module__.startswith("fastai_dist.") for callback in learn.cbs):
        restore_hooks(learn)
    return result


# Evaluations choose their loader and fix its order before any event, and have no `_with_events` around the whole.


for _name in ("validate", "get_preds", "tta"):
    _around(Learner, _name)(entry_points.evaluate)
_around(Learner, "predict")(entry_points.on_this_rank)  # one item is not worth sharing out
_around(Learner, "lr_find")(identity.lr_find)  # a checkpoint is not refused because it suggests another rate
hook("lr_find")(entry_points.lr_find)  # it reads the loader's length before the fit begins


@_around(GatherPredsCallback, "all_tensors")
def _all_tensors(original: Function, callback: Callback) -> Any:
    """So that get_preds has two copies of its result at the peak, and not four."""
    tensors = original(callback)
    if (session := session_of(callback.learn)) and session.job:
        predictions.release_batches(callback)
    return tensors


# Callbacks that count or mix the items of a batch, of which a rank has a slice.


def _train_step(callback: Callback) -> TrainStep | None:
    session = session_of(callback.learn)
    return session.step if session and isinstance(session.step, TrainStep) else None


@_around(GradientAccumulation, "after_loss")
@_around(GradientAccumulation, "before_step")
def _accumulate(original: Function, callback: GradientAccumulation) -> None:
    if step := _train_step(callback):
        step.run_accumulation(callback, partial(original, callback))
    else:
        original(callback)


@_around(MixUp, "before_batch")
def _mix(original: Function, callback: Callback) -> None:
    """MixUp fails on a single row, which has nothing to be mixed with."""
    if _train_step(callback) and callback.y.size(0) == 1:
        callback.lam = torch.ones(1, device=callback.x.device)
        callback.yb1 = callback.yb
    else:
        original(callback)


@_around(learner, "_maybe_item")
def _read_metric(original: Function, metric: Metric) -> Any:
    """The Recorder reads each metric's value through this. One that has seen all the data must not add up the ranks."""
    if any(session.job for session in open_sessions()) and metrics.is_shown_global_batch(metric):
        with as_one_process():
            return original(metric)
    return original(metric)


# fastai's optimizers loop over the parameters in Python.


def _fast(shortcut: Callable[[Any], bool], original: Function, opt: Any, *args: Any, **kwargs: Any) -> Any:
    wanted = any(
        opt is innermost(session.learn.opt) and session.job and not session.backend.lazy for session in open_sessions()
    )
    if not (wanted and not args and not kwargs and original.__module__ == "fastai.optimizer" and shortcut(opt)):
        return original(opt, *args, **kwargs)


_around(Optimizer, "step")(partial(_fast, fused_optimizers.step))
_around(Optimizer, "zero_grad")(partial(_fast, fused_optimizers.zero_grad))


# The Cancel exceptions name a module that lacks them. So cloudpickle sends copies, which no Learner catches.

for _cancel in CANCELS:
    _cancel.__module__ = "fastai.callback.core"


# Hidden collectives, which hang a rank that works alone. `to_detach` gathers whenever WORLD_SIZE is set.

_around(torch_core, "maybe_gather")(lambda original, x, axis=0: x)
_around(torch_core, "distrib_barrier")(lambda original: process_state().barrier())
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

# Ranks above 0 save nothing, even a model that they have trained by themselves. They are to say so.

_around(Learner, "save")(outside.save)
_around(Learner, "export")(outside.save)
_around(text_learner.TextLearner, "save_encoder")(outside.save)
_around(Learner, "load")(outside.load)


@_around(Learner, "export")
def _export(original: Function, learn: Learner, *args: Any, **kwargs: Any) -> Any:
    """An exported Learner must open without this package."""
    with subclass_as_written(learn):
        return original(learn, *args, **kwargs)


# A model that is built on the meta device loses what its constructor computes, unless that is recorded.

recording.start()


def stand_in_for_fastai_distributed(names: dict[str, Any]) -> None:
    """Imported after us, `fastai.distributed` would overwrite our methods; before us, it leaves its own names about."""
    if (theirs := sys.modules.get("fastai.distributed")) is not None:
        for name in theirs.__all__:
            rebind(getattr(theirs, name), names[name])
        return
    module = types.ModuleType("fastai.distributed", "The same names as fastai_dist, which has been imported.")
    vars(module).update(names, __all__=list(names))
    sys.modules[module.__name__] = fastai.distributed = module


def follow_device(state: ProcessState) -> None:
    """fastai puts loaders and models on any GPU that it sees, even if the ranks are to train on the CPU."""
    on_cpu = state.device.type == "cpu" and (state.world_size > 1 or settings.device())
    if on_cpu and (torch.cuda.device_count() or torch.backends.mps.is_available()):
        torch_core.defaults.use_cuda = False
