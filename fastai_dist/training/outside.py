"""Noticing a job whose ranks all train outside `distrib_ctx`, and so each do all the work."""

import warnings
from weakref import WeakSet

from fastai.learner import Learner

from ..process.job import Job
from ..process.state import current_job

_settled: WeakSet[Job] = WeakSet()  # jobs in which this rank has made its first fit


def note_fit(learn: Learner, is_distributed: bool) -> None:
    """Warn on the last of the ranks to begin its first fit outside the context. No rank waits: one may fit alone."""
    job = current_job()
    if job is None or job in _settled or (hasattr(learn, "lr_finder") and not is_distributed):
        return
    _settled.add(job)
    if not is_distributed and job.store.add("ranks that fit outside distrib_ctx", 1) == job.world_size:
        warnings.warn(
            f"All {job.world_size} ranks are each training alone, on all the data, because the fit is outside "
            "distrib_ctx. Put it inside `with learn.distrib_ctx():`, or, to train one model on each rank, inside "
            "`with run_alone():`.",
            stacklevel=1,
        )
