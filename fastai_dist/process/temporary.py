"""`TemporaryJob`: a job that its processes outlive, and that leaves nothing behind in them."""

from collections.abc import Callable
from contextlib import ExitStack

from .. import settings
from ..backends.base import Backend
from ..compat.pytorch import c10d_internals
from ..watchdog.stacks import ProcessHandle
from . import files, state
from .collectives import collectives_of
from .job import Job
from .rank_info import RankInfo

# By default, each of these has one of torch's threads end the whole process when NCCL fails or hangs.
_NCCL_SPARES_THE_PROCESS = dict.fromkeys(
    (
        "TORCH_NCCL_ASYNC_ERROR_HANDLING",
        "TORCH_NCCL_ENABLE_MONITORING",
        "TORCH_NCCL_RETHROW_CUDA_ERRORS",
        "TORCH_NCCL_DUMP_ON_TIMEOUT",
    ),
    "0",
)


class TemporaryJob:
    """One rank's membership of a temporary job.

    Where the watchdog would end the process, it calls `on_failure` with the reason instead.
    """

    def __init__(self, info: RankInfo, backend: Backend, on_failure: Callable[[str], None]) -> None:
        self.info = info
        self.has_joined = False
        self._backend = backend
        self._on_failure = on_failure
        self._undo = ExitStack()

    def join(self) -> Job:
        """Wait for all ranks, and make the job the `current_job()`. Call `leave` afterwards, even if this raises."""
        info = self.info
        undo = self._undo
        variables = {
            "RANK": str(info.rank),
            "LOCAL_RANK": str(info.rank),
            "WORLD_SIZE": str(info.world_size),
            "MASTER_ADDR": info.address,
            "MASTER_PORT": str(info.port),
            settings.JOINED_RANK: info.key,
        }
        undo.enter_context(settings.patched_environ(**variables, **_NCCL_SPARES_THE_PROCESS))
        undo.enter_context(c10d_internals.patches_undone())
        undo.callback(ProcessHandle.release)
        job = Job(info, self._backend, self._on_failure)
        undo.callback(job.close)
        undo.callback(files.stop_serving)
        undo.callback(collectives_of.cache_clear)
        job.start()
        undo.enter_context(state.using_job(job))
        self.has_joined = True
        return job

    def leave(self) -> None:
        """Leave the job. With NCCL every rank must call this, unless its group has been aborted."""
        self._undo.close()
