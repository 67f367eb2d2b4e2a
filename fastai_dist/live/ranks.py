"""Working out from `nprocs` how many ranks to start, if a launcher has not started them already."""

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

_has_logged_idle_gpus = False


def _launched_ranks() -> int | None:
    """Return the size of the job that a launcher has put this process in, or None.

    A lone task of srun or mpirun does not count, since it may well be a notebook.
    """
    if job := current_job():
        return job.world_size
    info = find_rank_info(os.environ)
    return 1 if info and info.launcher in ("fastai-dist", "torchrun") else None


def ranks_to_start(options: Options) -> int:
    """Return how many ranks this process and its workers are to be; 1 for none. Raises if `nprocs` cannot be met."""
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
    gpus = torch.cuda.device_count()
    ranks = nprocs if isinstance(nprocs, int) else gpus if kind == "cuda" else CPU_RANKS
    if ranks == 1:
        return 1
    if options.shard or kind == "xla":
        what = f"shard={options.shard!r}" if options.shard else "XLA"
        raise DistributedError(f"{what} does not work with nprocs: train in a function, and call launch(function).")
    if kind == "cuda" and ranks > gpus:
        raise DistributedError(f"nprocs={ranks} needs a GPU for each rank, and torch sees {gpus}. Use nprocs='all'.")
    if dist.is_initialized():
        raise DistributedError("nprocs makes a process group of its own. Call destroy_process_group() on yours first.")
    return ranks


def log_idle_gpus(learn: Learner) -> None:
    """In the first fit that logs anything, say if this process trains alone on one of several GPUs."""
    global _has_logged_idle_gpus
    if _has_logged_idle_gpus or learn.logger is noop or is_alone() or _launched_ranks():
        return
    if backend().device.type == "cuda" and (gpus := torch.cuda.device_count()) > 1:
        _has_logged_idle_gpus = True
        log(learn, f"fastai_dist: training on 1 of {gpus} GPUs. To use them all: learn.distrib_ctx(nprocs='all')")
