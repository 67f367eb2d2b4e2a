"""What happens to a model once, ahead of its first run: `weights=` is loaded, and what is on meta gets its values."""

import os
import warnings
from collections.abc import Mapping

import torch
from fastai.learner import Learner
from torch import nn

from ..errors import DistributedError
from ..process.job import Job
from .allocator import releasing_freed_memory
from .filling import Filling
from .weight_files import WeightsChoice


class PendingWeights:
    """The `weights` option. It is loaded once, however many fits follow."""

    def __init__(self, weights: WeightsChoice | None = None) -> None:
        if weights is not None and not isinstance(weights, str | os.PathLike | Mapping):
            raise TypeError(f"weights must be a path or a state dict, not a {type(weights).__name__}.")
        self.weights = weights


def fill(learn: Learner, job: Job | None, weights: WeightsChoice | None, units: list[nn.Module] | None) -> None:
    """Give the model its values. With `units` it is sharded, for good. If one rank fails, all do, with no change."""
    with torch.random.fork_rng(devices=[], enabled=weights is not None):  # loading takes no random numbers
        seed = int(torch.randint(1 << 31, 1 << 32, (), device="cpu"))
    if job is None:
        filling = Filling(learn.model, weights, seed, None, torch.device("cpu"))
        filling.apply(learn)
    else:
        job.ensure_group("the model's weights")
        with releasing_freed_memory():
            filling = _fill_on_every_rank(learn, job, weights, job.broadcast_object("the model's weights", seed), units)
    for notice in filling.notices if job is None or job.rank == 0 else ():
        warnings.warn(notice, stacklevel=1)


def _fill_on_every_rank(
    learn: Learner, job: Job, weights: WeightsChoice | None, seed: int, units: list[nn.Module] | None
) -> Filling:
    mesh = None
    if units is not None:
        from .never_whole import NeverWhole, mesh_of  # FSDP2 is slow to import

        mesh = mesh_of(job)
    try:
        filling = Filling(learn.model, weights, seed, mesh, job.backend.device)
    except Exception as error:
        job.all_gather_object("the reading of the weights", (str(error), None), no_timeout=True)
        raise
    errors, digests = zip(
        *job.all_gather_object("the reading of the weights", (None, filling.digest()), no_timeout=True)
    )
    for rank, (message, digest) in enumerate(zip(errors, digests)):
        if message is not None:
            raise DistributedError(f"On rank {rank}: {message}")
        if digest != digests[0]:
            raise DistributedError(
                f"Ranks 0 and {rank} have read different weights. Give every machine the same files."
            )
    filling.apply(learn)
    if units is not None:
        NeverWhole(learn, job, units).shard()
    return filling
