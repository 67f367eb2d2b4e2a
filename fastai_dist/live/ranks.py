"""What `nprocs` means in this process: workers to start, a launcher's ranks, or nothing."""

import os

import torch
import torch.distributed as dist
from fastai.learner import Learner
from fastcore.imports import noop

from ..errors import DistributedError
from ..launchers.local.devices import CPU_RANKS
from ..options import Options
from ..process.rank_info import find_rank_info
from ..process.state import backend, current_job, is_alone
from ..training.announcement import log

_has_mentioned_cards = False


def _launched_ranks() -> int | None:
    """The number of ranks that this process is one of. A lone task of srun or mpirun may well be a notebook."""
    if job := current_job():
        return job.world_size
    info = find_rank_info(os.environ)
    return 1 if info and info.launcher in ("fastai-dist", "torchrun") else None


def ranks_to_start(options: Options) -> int:
    """How many ranks this process must make up with workers; 1 if none. Raises if `nprocs` cannot be met."""
    nprocs = options.nprocs
    if nprocs is None or is_alone():
        return 1
    if launched := _launched_ranks():
        if nprocs not in ("all", launched):
            raise DistributedError(
                f"nprocs={nprocs} was given in a job for which the launcher has started {launched} rank(s). "
                "Use nprocs='all', or leave it out."
            )
        return 1
    kind = backend().device.type
    cards = torch.cuda.device_count()
    ranks = nprocs if isinstance(nprocs, int) else cards if kind == "cuda" else CPU_RANKS
    if ranks == 1:
        return 1
    if options.shard or kind == "xla":
        what = f"shard={options.shard!r}" if options.shard else "XLA"
        raise DistributedError(f"{what} does not work with nprocs: train in a function, and call launch(function).")
    if kind == "cuda" and ranks > cards:
        raise DistributedError(f"nprocs={ranks} needs a GPU for each rank, and torch sees {cards}. Use nprocs='all'.")
    if dist.is_initialized():
        raise DistributedError("nprocs makes a process group of its own. Call destroy_process_group() on yours first.")
    return ranks


def mention_idle_cards(learn: Learner) -> None:
    """In the first fit that logs anything, say if this process trains alone on one of several GPUs."""
    global _has_mentioned_cards
    if _has_mentioned_cards or learn.logger is noop or is_alone() or _launched_ranks():
        return
    if backend().device.type == "cuda" and (cards := torch.cuda.device_count()) > 1:
        _has_mentioned_cards = True
        log(learn, f"fastai_dist: training on 1 of {cards} GPUs. To use them all: learn.distrib_ctx(nprocs='all')")
