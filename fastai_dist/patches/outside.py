"""Warnings about fits outside `distrib_ctx`: every rank does all the work, and only rank 0's model is saved.

`load` and `save` wrap methods of Learner, which they are given as `original`.
"""

import warnings
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from fastai.callback.schedule import LRFinder
from fastai.learner import Learner
from fastai.torch_core import rank_distrib

from ..coordination.alone import suspended_job
from ..process.job import Job
from ..process.state import current_job

_counted_at: WeakKeyDictionary[Job, int] = WeakKeyDictionary()  # `job.sequence_number` at this rank's last fit outside
_trained_separately: WeakSet[Learner] = WeakSet()


def record_fit(learn: Learner, is_distributed: bool) -> None:
    """Record whether the fit that begins now leaves this rank with weights of its own."""
    job = current_job()
    if job and is_distributed:
        _trained_separately.discard(learn)
    elif (job or suspended_job()) and not any(isinstance(cb, LRFinder) for cb in learn.cbs):
        _trained_separately.add(learn)
        if job and _counted_at.get(job) != job.sequence_number:
            _counted_at[job] = job.sequence_number
            _warn_if_all_are_outside(job)


def _warn_if_all_are_outside(job: Job) -> None:
    """Warn on the last rank to begin a fit outside the context since the ranks last talked to each other.

    No rank waits, because one may fit alone.
    """
    if job.store.add(f"ranks that fit outside distrib_ctx after exchange {job.sequence_number}", 1) == job.world_size:
        warnings.warn(
            f"All {job.world_size} ranks are each training alone, on all the data, because the fit is outside "
            "distrib_ctx. Put it inside `with learn.distrib_ctx():`, or, to train one model on each rank, inside "
            "`with run_alone():`.",
            stacklevel=1,
        )


def load(original: Callable[..., Any], learn: Learner, *args: Any, **kwargs: Any) -> Any:
    """Load, and record that the weights are no longer this rank's own, unless this is inside `run_alone`."""
    if current_job():
        _trained_separately.discard(learn)
    return original(learn, *args, **kwargs)


def save(original: Callable[..., Any], learn: Learner, *args: Any, **kwargs: Any) -> Any:
    """Warn of a `save` or an `export` that drops this rank's own weights."""
    if learn in _trained_separately and rank_distrib():
        call = f"{original.__name__}({repr(str(args[0])) if args else ''})"
        warnings.warn(
            f"{call} writes nothing on rank {rank_distrib()}, which has trained this model by itself: only rank 0 "
            "saves. For a model on each rank, fit and save inside `with run_alone():`. For one model, fit inside "
            "`with learn.distrib_ctx():`.",
            stacklevel=3,
        )
    return original(learn, *args, **kwargs)
