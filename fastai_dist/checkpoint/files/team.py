"""`Team`: the processes that write or read a checkpoint together. That is a job's ranks, or one process."""

from collections.abc import Callable
from typing import Any, TypeVar

from ...errors import PackedError
from ...process.job import Job

T = TypeVar("T")


class Team:
    """The exchanges of a `Job`, which do nothing without one."""

    def __init__(self, job: Job | None) -> None:
        self.job = job
        self.rank = job.rank if job else 0
        self.size = job.world_size if job else 1

    def all_gather(self, what: str, value: T, no_timeout: bool = False) -> list[T]:
        """Every rank's `value`."""
        return self.job.all_gather_object(what, value, no_timeout) if self.job else [value]

    def on_each(self, what: str, func: Callable[[], T], no_timeout: bool = False) -> list[T]:
        """Every rank calls `func`, and gets all the results. If one raises an exception, all do."""
        try:
            result = func()
        except Exception as error:
            self.all_gather(what, PackedError.pack(error, self.rank))
            raise
        results = self.all_gather(what, result, no_timeout)
        for other in results:
            if isinstance(other, PackedError):
                raise other.unpack()
        return results

    def on_first(self, what: str, func: Callable[[], Any], no_timeout: bool = False) -> Any:
        """Rank 0 calls `func`, and every rank gets its result or its exception."""
        return self.on_each(what, func if self.rank == 0 else lambda: None, no_timeout)[0]
