"""`gather_objects`, and whether a gather has anything to do: code that sees the global batch has it all already."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar
from weakref import WeakKeyDictionary

from ..common.rows import distance
from ..process.job import Job
from ..process.notices import warn_once
from ..process.state import current_job

T = TypeVar("T")

_has_global_batch: Callable[[], bool | None] | None = None
_global_callbacks: WeakKeyDictionary[Job, str] = WeakKeyDictionary()


@contextmanager
def decided_by(has_global_batch: Callable[[], bool | None] | None) -> Iterator[None]:
    """In this block, have a gather return just what it is given whenever `has_global_batch()` is true."""
    global _has_global_batch
    outer = _has_global_batch
    _has_global_batch = has_global_batch
    try:
        yield
    finally:
        _has_global_batch = outer


def is_needless() -> bool:
    """Return whether the calling code has the global batch, so that there is nothing to gather."""
    return _has_global_batch is not None and bool(_has_global_batch())


def record_global_callback(job: Job, name: str) -> None:
    """Record that a callback has seen global batches, for `warn_if_counted_twice`."""
    _global_callbacks[job] = name


def warn_if_counted_twice(job: Job, are_equal: Callable[[], bool]) -> None:
    """Warn once if the script gathers equal values after a fit in which a callback has seen global batches."""
    if _has_global_batch is None and job in _global_callbacks and job.rank == 0 and are_equal():
        warn_once(
            job,
            f"Every rank gave this gather the same value. If that is what {_global_callbacks[job]} has collected, it "
            "is of the global batches already, and adding it up would count each row once for each rank. Use it as it "
            "is, or set `per_rank = True` on the callback to have it given slices.",
            "gathered equal values",
        )


def gather_objects(obj: T) -> list[T]:
    """All-gather a Python object. Every rank must call this.

    Args:
        obj: This rank's object. It must be picklable, and may hold lambdas or tensors on a GPU.

    Returns:
        Every rank's `obj`, in a list by rank. In a callback that has seen global batches there is nothing left to
        gather, and the list is `[obj]`.

    Example:
        gather_objects(process_state().rank)  # [0, 1] on both of two ranks
    """
    job = current_job()
    if job is None or is_needless():
        return [obj]
    everyone = job.all_gather_user_object("gather_objects", obj)
    warn_if_counted_twice(job, lambda: all(distance(other, obj) == 0 for other in everyone))
    return everyone
