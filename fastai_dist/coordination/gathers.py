"""Whether `gather_tensors` and `gather_objects` have anything to do. Code that sees the global batch has it all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from ..process.job import Job
from ..process.notices import warn_once

_has_everything: Callable[[], bool | None] | None = None
_global_callbacks: WeakKeyDictionary[Job, str] = WeakKeyDictionary()


@contextmanager
def decided_by(has_everything: Callable[[], bool | None] | None) -> Iterator[None]:
    """In this context, a gather returns what it is given if `has_everything()` is true."""
    global _has_everything
    outer = _has_everything
    _has_everything = has_everything
    try:
        yield
    finally:
        _has_everything = outer


def is_needless() -> bool:
    """Whether the calling code has the global batch."""
    return _has_everything is not None and bool(_has_everything())


def record_global_callback(job: Job, name: str) -> None:
    """Remember that a callback has seen global batches."""
    _global_callbacks[job] = name


def warn_if_counted_twice(job: Job, are_equal: Callable[[], bool]) -> None:
    """Warn once if the script gathers equal values after a fit in which a callback has seen global batches."""
    if _has_everything is None and job in _global_callbacks and job.rank == 0 and are_equal():
        warn_once(
            job,
            f"Every rank gave this gather the same value. If that is what {_global_callbacks[job]} has collected, it "
            "is of the global batches already, and adding it up would count each row once for each rank. Use it as it "
            "is, or set `per_rank = True` on the callback to have it given slices.",
            "gathered equal values",
        )
