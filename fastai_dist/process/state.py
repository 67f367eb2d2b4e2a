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
from ..backends.base import Backend, DeviceRequest
from ..compat.pytorch.torch_patches import process_group_hidden
from ..compat.stdlib_internals import is_being_spawned
from ..compat.supported import check_can_start_ranks
from .exit_hooks import ExitHooks
from .job import Job
from .rank_info import RankInfo, find_rank_info

# Tells a rank's loader workers, which have no `_job` unless they are forked, the rank's process id and its numbers.
_WORKER_STATE = "_FASTAI_DIST_PLACE"


@dataclass(frozen=True)
class ProcessState:
    """This process's place in its job. Get it from `process_state()`.

    Attributes:
        rank: This process's number in the job, from 0.
        local_rank: Its number among the ranks of its machine.
        node_rank: Its machine's number.
        world_size: The number of ranks.
    """

    rank: int
    local_rank: int
    node_rank: int
    world_size: int
    _job: Job | None = field(default=None, repr=False)

    @property
    def _backend(self) -> Backend:
        return self._job.backend if self._job else backend()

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
        """Wait until every rank has called this."""
        if self._job:
            self._job.all_gather_object("barrier()")

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print on rank 0 only."""
        if self.is_main:
            builtins.print(*args, **kwargs)


_job: Job | None = None
_backend: tuple[str, Backend] | None = None
_alone = 0  # how many `alone` contexts are open


def backend() -> Backend:
    """Return the back end of this process's device, in a job or not."""
    return _job.backend if _job is not None else backends.usable(_chosen_backend())


def _chosen_backend() -> Backend:
    """Return the back end that the settings and the hardware call for, without initialising its device."""
    global _backend
    asked = os.environ.get(settings.DEVICE, "")
    if _backend is None or _backend[0] != asked:  # a notebook may choose its device after the import
        _backend = asked, backends.choose()
        _backend[1].claim(DeviceRequest())
    return _backend[1]


def current_job() -> Job | None:
    """Return this process's job, and join it on the first call. None in a single process, and inside `alone`."""
    if _alone:
        return None
    if _job is None and (info := _rank_to_join()):
        _join(info)
    return joined_job()


def joined_job() -> Job | None:
    """Return the job that this process has joined, even inside `alone`. This never joins one."""
    return _job if _job is not None and _job.pid == os.getpid() else None


def process_state() -> ProcessState:
    """Return this process's place in its job. It works in a single process too.

    Returns:
        A `ProcessState`, with `rank`, `local_rank`, `node_rank`, `world_size`, `device`, `backend`, `is_main`,
        `barrier()` and `print()`.

    Example:
        state = process_state()
        state.print(f"training on {state.world_size} ranks")  # on rank 0 only
    """
    if job := current_job():
        return ProcessState(job.rank, job.local_rank, job.node_rank, job.world_size, job)
    return _state_in_worker() or ProcessState(0, 0, 0, 1)


def _state_in_worker() -> ProcessState | None:
    """In a rank's loader worker, return the rank's state, by which a stream may shard itself. Else None."""
    if not os.environ.get(_WORKER_STATE) or not (torch.utils.data.get_worker_info() or is_being_spawned()):
        return None
    pid, rank, local_rank, node_rank, world_size = map(int, os.environ[_WORKER_STATE].split())
    return ProcessState(rank, local_rank, node_rank, world_size) if pid == os.getppid() else None


def is_alone() -> bool:
    """Return whether this process is inside `alone`."""
    return _alone > 0


@contextmanager
def alone() -> Iterator[None]:
    """Make this rank look like a single process: to this package, to fastai, and to whatever reads RANK."""
    global _alone
    _alone += 1
    try:
        with settings.patched_environ(
            **({"RANK": "0", "WORLD_SIZE": "1", _WORKER_STATE: ""} if "RANK" in os.environ else {})
        ):
            yield
    finally:
        _alone -= 1


@contextmanager
def as_one_process() -> Iterator[None]:
    """Like `alone`, and `dist.is_initialized()` is False too. So no metric adds up ranks, and no stream splits."""
    with alone(), process_group_hidden():
        yield


def _rank_to_join() -> RankInfo | None:
    """Return the rank as which this process should join a job, if any.

    `current_job` keeps asking until there is one: notebook_launcher and mp.spawn make ranks after the import.
    """
    started_inside_alone = settings.JOINED_RANK in os.environ and os.environ.get("WORLD_SIZE") == "1"
    info = None if started_inside_alone else find_rank_info(os.environ, _chosen_backend().rank_variables())
    if dist.is_initialized():
        known = info or RankInfo("init_process_group", 0, 1, os.environ.get("MASTER_ADDR", "127.0.0.1"))
        info = replace(known, rank=dist.get_rank(), world_size=dist.get_world_size())
    if info is None or info.world_size == 1 or os.environ.get(settings.JOINED_RANK) == info.key:
        return None
    return info


def _join(info: RankInfo) -> None:
    global _job
    check_can_start_ranks()
    chosen = _chosen_backend()
    # fastai and its loggers read these two, and MPI and SLURM do not set them.
    os.environ.update(RANK=str(info.rank), WORLD_SIZE=str(info.world_size))
    for name, value in (("MASTER_ADDR", info.address), ("MASTER_PORT", str(info.port))):
        os.environ.setdefault(name, value)
    job = Job(info, chosen)
    os.environ[settings.JOINED_RANK] = info.key
    ExitHooks(job)
    job.start()
    os.environ.setdefault("LOCAL_RANK", str(job.local_rank))
    os.environ[_WORKER_STATE] = _worker_state(job)
    _job = job


def _worker_state(job: Job) -> str:
    return f"{job.pid} {job.rank} {job.local_rank} {job.node_rank} {job.world_size}"


@contextmanager
def using_job(job: Job) -> Iterator[None]:
    """Make `job` the `current_job()` for a while."""
    global _job
    _job = job
    try:
        with settings.patched_environ(**{_WORKER_STATE: _worker_state(job)}):
            yield
    finally:
        _job = None


def setup_distrib(gpu: int | str | None = None) -> int | None:
    """Join the job, as importing the package does. The rank's device is chosen for it.

    Args:
        gpu: In a single process, the index of the GPU to use. A rank ignores it.

    Returns:
        `gpu` as an int, or None.

    Example:
        setup_distrib()  # as in scripts written for fastai.distributed; new ones can leave it out
    """
    if job := current_job():
        job.group.ensure()
    elif gpu is not None and backend().device.type == "cuda":
        torch.cuda.set_device(int(gpu))
    return None if gpu is None else int(gpu)


def teardown_distrib() -> None:
    """Free the process groups now instead of at exit. They are made again if they are needed.

    Example:
        with learn.distrib_ctx():
            learn.fit(1)
        teardown_distrib()
    """
    if job := current_job():
        job.close_groups()
    elif _job is None and dist.is_initialized():
        dist.destroy_process_group()
