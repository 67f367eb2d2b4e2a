"""Giving a model its values once, ahead of its first run: `weights=` is loaded, and meta tensors are materialized."""

import os
import warnings
from collections.abc import Mapping

import torch
from fastai.learner import Learner
from torch import nn

from ...errors import DistributedError
from ...process.job import Job
from ..allocator import releasing_freed_memory
from .values import ModelValues
from .weight_files import WeightsChoice


class PendingWeights:
    """The `weights` option. It is loaded once, however many fits follow."""

    def __init__(self, weights: WeightsChoice | None = None) -> None:
        if weights is not None and not isinstance(weights, str | os.PathLike | Mapping):
            raise TypeError(f"weights must be a path or a state dict, not a {type(weights).__name__}.")
        self.weights = weights


def materialize(learn: Learner, job: Job | None, weights: WeightsChoice | None, units: list[nn.Module] | None) -> None:
    """Give the model its values, and with `units` shard it for good. Every rank must call this.

    If one rank fails, all raise, and the model is unchanged.
    """
    with torch.random.fork_rng(devices=[], enabled=weights is not None):  # loading takes no random numbers
        seed = int(torch.randint(1 << 31, 1 << 32, (), device="cpu"))
    if job is None:
        values = ModelValues(learn.model, weights, seed, None, torch.device("cpu"))
        values.apply(learn)
    else:
        job.ensure_group("the model's weights")
        with releasing_freed_memory():
            values = _materialize_on_all_ranks(
                learn, job, weights, job.broadcast_object("the model's weights", seed), units
            )
    for notice in values.notices if job is None or job.rank == 0 else ():
        warnings.warn(notice, stacklevel=1)


def _materialize_on_all_ranks(
    learn: Learner, job: Job, weights: WeightsChoice | None, seed: int, units: list[nn.Module] | None
) -> ModelValues:
    mesh = None
    if units is not None:
        from ..fsdp import mesh_of  # FSDP2 is slow to import
        from ..persistent import PersistentShardedModel

        mesh = mesh_of(job)
    try:
        values = ModelValues(learn.model, weights, seed, mesh, job.backend.device)
    except Exception as error:
        job.all_gather_object("the reading of the weights", (str(error), None), no_timeout=True)
        raise
    errors, digests = zip(
        *job.all_gather_object("the reading of the weights", (None, values.digest()), no_timeout=True)
    )
    for rank, (message, digest) in enumerate(zip(errors, digests)):
        if message is not None:
            raise DistributedError(f"On rank {rank}: {message}")
        if digest != digests[0]:
            raise DistributedError(
                f"Ranks 0 and {rank} have read different weights. Give every machine the same files."
            )
    values.apply(learn)
    if units is not None:
        PersistentShardedModel(learn, job, units).shard()
    return values
