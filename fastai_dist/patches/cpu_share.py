"""Giving each rank its share of the machine's cores.

fastai gives each loader a worker for each core, and torch takes a thread for each. Neither knows of the machine's other
ranks, nor of a container's CPU quota.
"""

import os
from collections.abc import Callable
from typing import Any

import torch
from fastai.data.core import TfmdDL
from fastai.data.load import DataLoader
from fastcore.basics import defaults, num_cpus

from ..common.cgroups import usable_cores, visible_cores
from ..compat.fastai_internals import worker_settings
from ..compat.patching import around
from ..process.state import current_job


def share_cores() -> None:
    """Set the default number of loader workers and, under a quota, of threads. Every rank must call this.

    A number that the user has set is left alone.
    """
    job = current_job()
    if job is None:
        return
    own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
    here = [cores for node, cores in zip(job.nodes, job.all_gather_object("the cores", own)) if node == job.node_rank]
    has_quota = usable_cores() < visible_cores()
    share = visible_cores() // sum(bool(cores & own) for cores in here)  # a scheduler may give each rank its own
    share = max(1, min(share, usable_cores() // len(here)) if has_quota else share)
    if defaults.cpus == num_cpus():
        defaults.cpus = share
    if has_quota and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(share, torch.get_num_threads()))


@around(TfmdDL, "__init__")
def _mark_default_workers(original: Callable[..., None], dl: TfmdDL, *args: Any, **kwargs: Any) -> None:
    """Mark a loader that has the default number of workers, so that a job which starts later may lower it."""
    original(dl, *args, **kwargs)
    given = args[3] if len(args) > 3 else kwargs.get("num_workers")
    if given is None and defaults.cpus == num_cpus() and current_job() is None:
        worker_settings(dl).workers_by_default = worker_settings(dl).num_workers


@around(DataLoader, "new")
def _keep_default_workers(original: Callable[..., DataLoader], dl: DataLoader, *args: Any, **kwargs: Any) -> DataLoader:
    new = original(dl, *args, **kwargs)
    if "num_workers" not in kwargs and hasattr(worker_settings(dl), "workers_by_default"):
        worker_settings(new).workers_by_default = worker_settings(dl).workers_by_default
    return new
