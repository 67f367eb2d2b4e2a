"""The changes that importing the package makes to fastai's classes and functions, each with its reason."""

import sys
import types
from collections.abc import Iterable
from functools import partial
from typing import Any

import fastai
import torch
from fastai import learner, torch_core
from fastai.callback.core import Callback, GatherPredsCallback
from fastai.callback.hook import ActivationStats
from fastai.callback.training import GradientAccumulation
from fastai.learner import Learner, Metric
from fastai.optimizer import Optimizer
from fastai.text import learner as text_learner
from fastai.text.models.core import SentenceEncoder
from fastcore.imports import noop

from .. import settings, sharding
from ..checkpoint import matching
from ..checkpoint.callback import checkpoints_for
from ..compat.fastai_internals import has_own_batch_loop, has_own_step, is_fastai_code
from ..compat.loop_hooks import call_through, hook, restore_hooks, subclass_as_written
from ..compat.patching import Function, around, rebind
from ..compat.pytorch.loader_internals import wrap_worker_start
from ..compat.stdlib_internals import fork_by_default
from ..global_batch import adapters, fields
from ..model import embeddings, fused_optimizers
from ..model.optimizers import innermost
from ..process.state import ProcessState, as_one_process, process_state
from ..sharding.meta import recording
from ..step import metrics, predictions
from ..step.callbacks.cancels import CANCELS
from ..step.train_step import TrainStep
from ..throughput.callback import time_stage
from ..training import entry_points, loop
from ..training.session import Session, open_sessions, session_of
from . import outside, saving
from .loader_workers import starting_workers

# The loop. A callback is told of neither an exception nor another callback's cancel, so these two are wrapped.


@hook("_with_events")
def _with_events(original: Function, learn: Learner, *args: Any, **kwargs: Any) -> None:
    time_stage(partial(_run_stage, original), learn, *args, **kwargs)


def _run_stage(
    original: Function, learn: Learner, body: Function, stage: str, cancel: type[Exception], final: Function = noop
) -> None:
    """Run a stage of the loop. A fit that is distributed or has checkpoints opens a session first."""
    session = session_of(learn)
    if session is None and stage == "fit":
        options = entry_points.options_of(learn)
        sharding.check_fit(learn, is_distributed=options is not None)
        make_checkpoints = checkpoints_for(learn)
        outside.record_fit(learn, is_distributed=options is not None)
        if options or make_checkpoints:
            with Session(learn, options, make_checkpoints).open("fit"):
                _run_stage(original, learn, body, stage, cancel, final)
            return
    if session is None:
        original(learn, body, stage, cancel, final)
    else:
        loop.run_stage(session, stage, lambda inner: original(learn, inner, stage, cancel, final), body)


@hook("_call_one")
def _call_one(original: Function, learn: Learner, event: str) -> Any:
    session = session_of(learn)
    if session is None or not hasattr(learner.event, event):
        return original(learn, event)
    return call_through(original, learn, event, partial(loop.call_event, session))


@around(Learner, "add_cbs")
def _add_cbs(original: Function, learn: Learner, cbs: Callback | Iterable[Callback] | None) -> Learner:
    """Put our hooks back around methods that others have replaced. Every fit begins with this call."""
    result = original(learn, cbs)
    if any(type(callback).__module__.startswith("fastai_dist.") for callback in learn.cbs):
        restore_hooks(learn)
    return result


# Evaluations choose their loader and fix its order before any event, and have no `_with_events` around the whole.


for _name in ("validate", "get_preds", "tta"):
    around(Learner, _name)(entry_points.evaluate)
around(Learner, "predict")(entry_points.on_this_rank)  # one item is not worth sharing out
around(Learner, "lr_find")(matching.lr_find)  # a checkpoint is not refused because it suggests another rate
hook("lr_find")(entry_points.lr_find)  # it reads the loader's length before the fit begins


@around(GatherPredsCallback, "all_tensors")
def _all_tensors(original: Function, callback: Callback) -> Any:
    """Free the batches once they are joined, so that `get_preds` has two copies of its result at most, and not four."""
    tensors = original(callback)
    if (session := session_of(callback.learn)) and session.job:
        predictions.release_batches(callback)
    return tensors


# A callback that counts the items of a batch, of which a rank has a slice.


@around(GradientAccumulation, "after_loss")
@around(GradientAccumulation, "before_step")
def _accumulate(original: Function, callback: GradientAccumulation) -> None:
    session = session_of(callback.learn)
    if session and isinstance(step := session.step, TrainStep):
        step.accumulation.run_handler(callback, partial(original, callback))
    else:
        original(callback)


# These use more of a batch than one row at a time.

around(SentenceEncoder, "forward")(adapters.encode_sentences)
around(ActivationStats, "hook")(adapters.record_activation_stats)

# While unknown code runs, a read of `learn.xb` and the like has the ranks gather it.

for _name, _owner in fields.OWNERS.items():
    setattr(_owner, _name, fields.LazyField(_name))


@around(learner, "_maybe_item")
def _read_metric(original: Function, metric: Metric) -> Any:
    """Read a metric's value for the Recorder. One that has seen all the data must not add up the ranks."""
    if any(session.job for session in open_sessions()) and metrics.is_shown_global_batch(metric):
        with as_one_process():
            return original(metric)
    return original(metric)


# fastai's optimizers loop over the parameters in Python.


def _fused_session(original: Function, opt: Optimizer, args: Any, kwargs: Any) -> Session | None:
    """Return the distributed fit that `opt` belongs to, if this is a plain call of fastai's own method."""
    if args or kwargs or original.__module__ != "fastai.optimizer":
        return None
    sessions = (session for session in open_sessions() if session.job and not session.backend.lazy)
    return next((session for session in sessions if opt is innermost(session.learn.opt)), None)


@around(Optimizer, "step")
def _step(original: Function, opt: Optimizer, *args: Any, **kwargs: Any) -> Any:
    if not (_fused_session(original, opt, args, kwargs) and fused_optimizers.step(opt)):
        return original(opt, *args, **kwargs)


@around(Optimizer, "zero_grad")
def _zero_grad(original: Function, opt: Optimizer, *args: Any, **kwargs: Any) -> None:
    session = _fused_session(original, opt, args, kwargs)
    if not (session and fused_optimizers.zero_grad(opt, partial(_may_write_gradients, session, opt))):
        original(opt, *args, **kwargs)
    if original.__module__ == "fastai.optimizer":
        embeddings.record_zeroed(opt)


def _may_write_gradients(session: Session, opt: Optimizer) -> bool:
    """Return whether any code of the user's runs between the all-reduce and `zero_grad`."""
    learn = session.learn
    has_own_methods = has_own_batch_loop(learn) or has_own_step(learn) or not is_fastai_code(opt.step)
    return has_own_methods or learn.opt is not opt or bool(session.callbacks.unknown())


# The Cancel exceptions name a module that lacks them. So cloudpickle sends copies, which no Learner catches.

for _cancel in CANCELS:
    _cancel.__module__ = "fastai.callback.core"


# Hidden collectives, which hang a rank that works alone. `to_detach` gathers whenever WORLD_SIZE is set, and loading
# a model has had a barrier since https://github.com/fastai/fastai/pull/3839.

around(torch_core, "maybe_gather")(lambda original, x, axis=0: x)
around(torch_core, "distrib_barrier")(lambda original: process_state().barrier())
learner.distrib_barrier = text_learner.distrib_barrier = noop


# Files are replaced atomically, and every rank reads the version that rank 0 reads.

around(learner, "save_model")(saving.save_model)
around(learner, "load_model")(saving.load_model)
around(text_learner, "load_model_text")(saving.load_model)
around(Learner, "export")(saving.export)
around(learner, "load_learner")(saving.load_learner)
around(text_learner.TextLearner, "save_encoder")(saving.save_encoder)
around(text_learner.TextLearner, "load_encoder")(saving.load_encoder)
around(text_learner.TextLearner, "load_pretrained")(saving.load_pretrained)

# Ranks above 0 save nothing. These warn if such a rank has trained the model by itself, and so loses it.

around(Learner, "save")(outside.save)
around(Learner, "export")(outside.save)
around(text_learner.TextLearner, "save_encoder")(outside.save)
around(Learner, "load")(outside.load)


@around(Learner, "export")
def _export(original: Function, learn: Learner, *args: Any, **kwargs: Any) -> Any:
    """Export without our hooks, so that the file opens without this package."""
    with subclass_as_written(learn):
        return original(learn, *args, **kwargs)


# Loader workers are to outlast a SIGTERM for as long as a checkpoint takes.

wrap_worker_start(starting_workers)

# Workers that are not forked run the script again. fastai has workers by default, and its scripts have no main guard.

fork_by_default()


# A model that is built on the meta device loses what its constructor computes, unless that is recorded.

recording.start()


def replace_fastai_distributed(names: dict[str, Any]) -> None:
    """Have `fastai.distributed` give our `names`.

    Imported after us, it would overwrite our methods. Imported before us, it has left its own names in other modules.
    """
    if (theirs := sys.modules.get("fastai.distributed")) is not None:
        for name in theirs.__all__:
            rebind(getattr(theirs, name), names[name])
        return
    module = types.ModuleType("fastai.distributed", "The same names as fastai_dist, which has been imported.")
    vars(module).update(names, __all__=list(names))
    sys.modules[module.__name__] = fastai.distributed = module


def follow_device(state: ProcessState) -> None:
    """Keep fastai on the CPU if the ranks train there. It would put loaders and models on any GPU that it sees."""
    on_cpu = (state.world_size > 1 or settings.device()) and state.device.type == "cpu"  # else, leave the driver shut
    if on_cpu and (torch.cuda.device_count() or torch.backends.mps.is_available()):
        torch_core.defaults.use_cuda = False
