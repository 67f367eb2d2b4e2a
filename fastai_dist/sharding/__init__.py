"""Placements in which each rank keeps only its part of the optimizer's state, or of the model too."""

from typing import Any

from ..backends.base import Backend
from ..errors import DistributedError
from ..model.placement import Placement
from ..process.job import Job
from .optimizer import ShardedOptimizer
from .units import choose_units


def shard(learn: Any, job: Job | None, backend: Backend, what: str, units: Any) -> Placement | None:
    """The placement for `shard=what`; None in a world of one. Refuses what cannot work, before anything changes."""
    kinds = {kind.__name__ for module in learn.model.modules() for kind in type(module).__mro__}
    if backend.lazy:
        raise DistributedError(f"shard={what!r} does not work on XLA, which FSDP2 does not run on. Leave it out.")
    if "GANModule" in kinds:
        raise DistributedError(
            f"shard={what!r} does not work with a GAN, which trains other parameters from step to step and runs its "
            "models inside the loss function. Leave it out."
        )
    if what == "optimizer":
        return ShardedOptimizer(learn, job) if job else None
    if "WeightDropout" in kinds:
        raise DistributedError(
            "shard='model' does not work with AWD-LSTM, which reads its weights outside the forward pass. "
            "Use shard='optimizer'."
        )
    chosen = choose_units(learn.model, units)
    if job is None:
        return None
    from .model import ShardedModel  # FSDP2 is slow to import

    return ShardedModel(learn, job, chosen)
