"""Sharded training: each rank keeps only its part of the optimizer's state (ZeRO-1), or of the model too (FSDP2).

This module chooses the placement, and refuses what cannot be sharded.

sharded       the base class of the sharded placements
zero          `shard="optimizer"`
fsdp          `shard="model"`, with its `units`, and hooks for `outputs` and for `direct_use` of submodules
persistent    a model that was built on the meta device, and stays sharded between runs
meta/         gives such a model its values, and loads `weights=`
dtensors      shards a tensor by rows, and gathers it
state_dicts   `learn.save` and `learn.load` while the model is sharded
allocator     returns freed host memory to the system

May import `global_batch` and all below it.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, cast

from fastai.learner import Learner
from torch import nn

from ..backends.base import Backend
from ..errors import DistributedError
from ..model.placement import Placement
from ..process.job import Job
from .meta.materialize import PendingWeights, materialize
from .meta.values import is_on_meta
from .sharded import add_advice, sharded_models
from .units import UnitChoice, choose_units
from .zero import ShardedOptimizer

if TYPE_CHECKING:
    from .fsdp import ShardedModel


def placement_of(model: nn.Module) -> "ShardedModel | None":
    """Return the placement that has the model's weights sharded now, if any. The model may have been wrapped since."""
    modules = model.modules() if sharded_models else ()
    found = (sharded_models[id(module)] for module in modules if id(module) in sharded_models)
    return cast("ShardedModel | None", next(found, None))


def unsharded(model: nn.Module) -> AbstractContextManager[None]:
    """Return a context in which the model has its whole weights. Every rank must enter it."""
    placement = placement_of(model)
    return placement.unsharded() if placement else nullcontext()


def prepare(
    learn: Learner, job: Job | None, backend: Backend, what: str | None, units: UnitChoice, pending: PendingWeights
) -> None:
    """Load the pending weights, and materialize meta tensors: as shards, if `what` is "model".

    Every rank must call this.
    """
    on_meta = is_on_meta(learn.model)
    if pending.weights is None and not on_meta:
        return
    chosen = _checked_units(learn, backend, what, units) if what and on_meta else None
    if job and chosen is not None:
        _refuse_non_contiguous(learn)
    materialize(learn, job, pending.weights, chosen)
    pending.weights = None


@contextmanager
def explaining_errors(model: nn.Module) -> Iterator[None]:
    """Add a hint to any error of torch's about the model's DTensors that leaves the block."""
    try:
        yield
    except Exception as error:
        if placement_of(model):
            add_advice(error)
        raise


def check_fit(learn: Learner, is_distributed: bool) -> None:
    """Refuse a fit that cannot train a model that is still sharded."""
    placement = placement_of(learn.model)
    if placement and placement.is_unsharded:
        raise DistributedError("A Learner cannot train inside learn.unsharded(). Leave that block first.")
    if placement and not is_distributed:
        raise DistributedError(
            "This model is still sharded, as one that was built on the meta device stays. Train it inside "
            "learn.distrib_ctx(shard='model'), on every rank, or load what learn.save writes into an ordinary model."
        )


def shard(learn: Learner, job: Job | None, backend: Backend, what: str | None, units: UnitChoice) -> Placement | None:
    """Return the placement for `shard=what`, or the one in which the model has stayed. None if nothing is sharded."""
    if kept := placement_of(learn.model):
        if job is None or kept.is_unsharded:
            return None
        _refuse_non_contiguous(learn)
        kept.learn = learn
        return kept
    if what is None:
        return None
    chosen = _checked_units(learn, backend, what, units)
    if job is None:
        return None
    if chosen is None:
        return ShardedOptimizer(learn, job)
    _refuse_non_contiguous(learn)
    from .fsdp import ShardedModel  # FSDP2 is slow to import

    return ShardedModel(learn, job, chosen)


def _checked_units(learn: Learner, backend: Backend, what: str, units: UnitChoice) -> list[nn.Module] | None:
    """Return FSDP2's units, or None if only the optimizer is sharded. Raises for a model that cannot be."""
    if backend.lazy:
        raise DistributedError(f"shard={what!r} does not work on XLA, which FSDP2 does not run on. Leave it out.")
    module_classes = {kind.__name__ for module in learn.model.modules() for kind in type(module).__mro__}
    if "GANModule" in module_classes:
        raise DistributedError(
            f"shard={what!r} does not work with a GAN, which trains other parameters from step to step and runs its "
            "models inside the loss function. Leave it out."
        )
    if what == "optimizer":
        return None
    if "WeightDropout" in module_classes:
        raise DistributedError(
            "shard='model' does not work with AWD-LSTM, which reads its weights outside the forward pass. "
            "Use shard='optimizer'."
        )
    return choose_units(learn.model, units)


def _refuse_non_contiguous(learn: Learner) -> None:
    """Raise if a parameter is not contiguous, as FSDP2 needs, or if ChannelsLast is going to convert it."""
    model: nn.Module = learn.model
    converts = any(kind.__name__ == "ChannelsLast" for cb in learn.cbs for kind in type(cb).__mro__)
    for name, param in model.named_parameters():
        if not param.is_contiguous() or (converts and param.ndim == 4):
            raise DistributedError(
                f"shard='model' does not work with channels_last or other weights that are not contiguous, such as "
                f"{name}. Call learn.to_contiguous() (or .contiguous() on that weight), or use shard='optimizer'."
            )
