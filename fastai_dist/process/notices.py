"""Warnings that a job gives once, however many ranks and steps run into their cause."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from .job import Job

_given: set[str] = set()


def warn_once(job: Job, text: str, key: str = "") -> None:
    """Warn on rank 0, unless it has given this `text`, or another with this `key`. Call it on every rank."""
    if job.rank == 0 and (key or text) not in _given:
        _given.add(key or text)
        warnings.warn(text, stacklevel=2)


@contextmanager
def warnings_suppressed() -> Iterator[None]:
    """Drop all warnings. One that `warn_once` gives in this block can still be given after it."""
    before = set(_given)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        _given.intersection_update(before)
