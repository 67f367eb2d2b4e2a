"""`run_alone`: each rank works by itself for a while, as a plain process would."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from ..compat.patching import patched_attributes
from ..process import rng
from ..process.job import Job
from ..process.state import as_one_process, backend, current_job

_suspended: Job | None = None


@contextmanager
def run_alone() -> Iterator[None]:
    """Make this rank a single process on its own device, in which fits, saves and callbacks work as in plain fastai.

    It waits for no other rank. Each may enter it any number of times, and stay for as long as it likes. The random
    generators are put back afterwards, so the ranks still agree; call `set_seed` inside for runs that are to differ.

    Example:
        for lr in split_between_processes([1e-3, 1e-2, 1e-1]):
            with run_alone():
                learn = make_learner()
                learn.fit(1, lr)
                learn.save(f"lr_{lr}")
    """
    job = current_job()
    with rng.forked(backend()), _suspend(job) if job else nullcontext():
        yield


@contextmanager
def _suspend(job: Job) -> Iterator[None]:
    global _suspended
    _suspended = job
    try:
        with patched_attributes(job.monitor.status, alone=True), as_one_process():
            yield
    finally:
        _suspended = None


def suspended_job() -> Job | None:
    """Inside `run_alone`, return the job that this rank has left for a while. Otherwise return None."""
    return _suspended if _suspended is not None and _suspended.pid == os.getpid() else None


def warn_if_shared(path: Path) -> None:
    """Inside `run_alone`, warn if another rank has written `path` too since the last collective."""
    if (job := suspended_job()) is None:
        return
    first = int(job.store.compare_set(f"written/{job.sequence_number}/{path.resolve()}", "", str(job.rank)))
    if first != job.rank:
        warnings.warn(
            f"Ranks {first} and {job.rank} both write {path} in run_alone(), so one's model replaces the other's. "
            "Give each run a file name of its own (SaveModelCallback's fname), or each Learner its own model_dir.",
            stacklevel=1,
        )
