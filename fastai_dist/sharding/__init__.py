"""Placements in which each rank keeps only its part of the optimizer's state (ZeRO-1), or of the model too (FSDP2)."""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from fastai.learner import Learner
from torch import nn

from ..backends.base import Backend
from ..errors import DistributedError
from ..model.placement import Placement
from ..process.job import Job
from .sharded import sharded_models
from .units import UnitChoice, choose_units
from .zero import ShardedOptimizer

if TYPE_CHECKING:
    from .fsdp import ShardedModel


def placement_of(model: nn.Module) -> "ShardedModel | None":
    """The placement that has the model's weights sharded now, if any. The model may have been wrapped since."""
    modules = model.modules() if sharded_models else ()
    return next((sharded_models[id(module)] for module in modules if id(module) in sharded_models), None)


def unsharded(model: nn.Module) -> AbstractContextManager[None]:
    """A context in which the model is an ordinary one."""
    placement = placement_of(model)
    return placement.unsharded() if placement else nullcontext()


def shard(learn: Learner, job: Job | None, backend: Backend, what: str, units: UnitChoice) -> Placement | None:
    """The placement for `shard=what`; None in a world of one. Refuses what cannot work, before anything changes."""
    if backend.lazy:
        raise DistributedError(f"shard={what!r} does not work on XLA, which FSDP2 does not run on. Leave it out.")
    module_classes = {kind.__name__ for module in learn.model.modules() for kind in type(module).__mro__}
    if "GANModule" in module_classes:
        raise DistributedError(
            f"shard={what!r} does not work with a GAN, which trains other parameters from step to step and runs its "
            "models inside the loss function. Leave it out."
        )
    if what == "optimizer":
        return ShardedOptimizer(learn, job) if job else None
    if "WeightDropout" in module_classes:
        raise DistributedError(
            "shard='model' does not work with AWD-LSTM, which reads its weights outside the forward pass. "
            "Use shard='optimizer'."
        )
    chosen = choose_units(learn.model, units)
    if job is None:
        return None
    _refuse_non_contiguous(learn)
    from .fsdp import ShardedModel  # FSDP2 is slow to import

    return ShardedModel(learn, job, chosen)


def _refuse_non_contiguous(learn: Learner) -> None:
    """FSDP2 shards contiguous parameters only. fastai's ChannelsLast converts them later, when the fit starts."""
    model: nn.Module = learn.model
    converts = any(kind.__name__ == "ChannelsLast" for cb in learn.cbs for kind in type(cb).__mro__)
    for name, param in model.named_parameters():
        if not param.is_contiguous() or (converts and param.ndim == 4):
            raise DistributedError(
                f"shard='model' does not work with channels_last or other weights that are not contiguous, such as "
                f"{name}. Call learn.to_contiguous() (or .contiguous() on that weight), or use shard='optimizer'."
            )
