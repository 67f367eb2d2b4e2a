"""Warnings that a job gives once, however many ranks and steps meet their cause."""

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
    """Drop all warnings, and use up none: each is given when its cause is next met."""
    before = set(_given)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        _given.intersection_update(before)
