"""Object collectives for the processes that write or read a checkpoint together, which may be just one."""

from collections.abc import Callable
from typing import Any, TypeVar

from ...errors import PackedError
from ...process.job import Job

T = TypeVar("T")


class RankGroup:
    """The ranks of `job`, or this process alone if that is None. Every rank must make each call."""

    def __init__(self, job: Job | None) -> None:
        self.job = job
        self.rank = job.rank if job else 0
        self.size = job.world_size if job else 1

    def all_gather(self, what: str, value: T, no_timeout: bool = False) -> list[T]:
        """Return every rank's `value`, by rank."""
        return self.job.all_gather_object(what, value, no_timeout) if self.job else [value]

    def run_on_all(self, what: str, func: Callable[[], T], no_timeout: bool = False) -> list[T]:
        """Call `func` on every rank, and all-gather the results. If it raises on one rank, all raise."""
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

    def run_on_rank0(self, what: str, func: Callable[[], Any], no_timeout: bool = False) -> Any:
        """Call `func` on rank 0, and broadcast its result or its exception."""
        return self.run_on_all(what, func if self.rank == 0 else lambda: None, no_timeout)[0]
