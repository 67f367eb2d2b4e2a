"""The one place that knows whether this process is a rank, and joins the job if it is."""

import builtins
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist

from .. import backends, settings
from ..backends.base import Backend, Claim
from .ending import Ending
from .job import Job
from .seat import Seat, find_seat


@dataclass(frozen=True)
class ProcessState:
    """Where this process stands in its job. Get it from `process_state()`."""

    rank: int
    local_rank: int
    node_rank: int
    world_size: int
    _backend: Backend = field(repr=False)
    _job: Job | None = field(default=None, repr=False)

    @property
    def device(self) -> torch.device:
        """The device on which this rank trains."""
        return self._backend.device

    @property
    def backend(self) -> str:
        """'gloo', 'nccl' or 'xla'."""
        return self._backend.name

    @property
    def is_main(self) -> bool:
        """True on rank 0."""
        return self.rank == 0

    def barrier(self) -> None:
        """Wait until every rank has come here."""
        if self._job:
            self._job.all_gather("barrier()")

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print on rank 0 only."""
        if self.is_main:
            builtins.print(*args, **kwargs)


_job: Job | None = None
_backend: tuple[str, Backend] | None = None
_alone = 0


def backend() -> Backend:
    global _backend
    if _job is not None:
        return _job.backend
    asked = os.environ.get(settings.DEVICE, "")
    if _backend is None or _backend[0] != asked:  # a notebook may choose its device after the import
        _backend = asked, backends.choose()
        _backend[1].claim(Claim())
    return _backend[1]


def current_job() -> Job | None:
    """The job that this process works in now, joined on first sight; None in a world of one."""
    if _alone:
        return None
    if _job is None and (seat := _open_seat()):
        _join(seat)
    return _job if _job is not None and _job.pid == os.getpid() else None


def process_state() -> ProcessState:
    """This process's `rank`, `local_rank`, `node_rank`, `world_size`, `device` and `backend`."""
    job = current_job()
    # A loader's worker takes no part in the job, but a stream that shards itself needs its rank's numbers.
    known = job or (_job if not _alone and torch.utils.data.get_worker_info() else None)
    if known is None:
        return ProcessState(0, 0, 0, 1, backend())
    return ProcessState(known.rank, known.local_rank, known.node_rank, known.world_size, known.backend, job)


def is_alone() -> bool:
    return _alone > 0


@contextmanager
def alone() -> Iterator[None]:
    """Be a world of one, to fastai and to other libraries that read RANK as well."""
    global _alone
    _alone += 1
    try:
        with settings.variables(**({"RANK": "0", "WORLD_SIZE": "1"} if "RANK" in os.environ else {})):
            yield
    finally:
        _alone -= 1


def _open_seat() -> Seat | None:
    """Asked again and again while alone: notebook_launcher and mp.spawn make ranks after the import."""
    seat = find_seat({**backend().runtime_seat(), **os.environ})
    if dist.is_initialized():
        known = seat or Seat("init_process_group", 0, 1, os.environ.get("MASTER_ADDR", "127.0.0.1"))
        seat = replace(known, rank=dist.get_rank(), world_size=dist.get_world_size())
    if seat is None or seat.world_size == 1 or os.environ.get(settings.TAKEN_SEAT) == seat.key:
        return None
    return seat


def _join(seat: Seat) -> None:
    global _job
    chosen = backend()
    # fastai and its loggers read these two, and MPI and SLURM do not set them.
    os.environ.update(RANK=str(seat.rank), WORLD_SIZE=str(seat.world_size))
    for name, value in (("MASTER_ADDR", seat.address), ("MASTER_PORT", str(seat.port))):
        os.environ.setdefault(name, value)
    job = Job(seat, chosen)
    os.environ[settings.TAKEN_SEAT] = seat.key
    Ending(job)
    job.start()
    os.environ.setdefault("LOCAL_RANK", str(job.local_rank))
    _job = job


def setup_distrib(gpu: int | str | None = None) -> int | None:
    """Join the job, as importing the package does, and return `gpu`. The rank's device is chosen for it."""
    if job := current_job():
        job.group.ensure()
    elif gpu is not None and backend().device.type == "cuda":
        torch.cuda.set_device(int(gpu))
    return None if gpu is None else int(gpu)


def teardown_distrib() -> None:
    """Free the process groups now instead of at exit. They are made again if they are needed."""
    if job := current_job():
        job.close_groups()
    elif _job is None and dist.is_initialized():
        dist.destroy_process_group()
