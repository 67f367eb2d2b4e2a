"""A rank's excepthook and exit handler: it leaves its job with one report if it failed, and in silence if not."""

import atexit
import multiprocessing.util
import os
import re
import sys
import time
import traceback
from types import TracebackType

from ..errors import PeerError, RemoteTraceback
from ..watchdog.cleanup import remove_worker_folders_at_exit
from ..watchdog.runs import is_lost_connection
from ..watchdog.stacks import format_error
from ..watchdog.stalls import ended_early
from .files import is_serving, stop_serving
from .job import Job

SHM_ADVICE = (
    "Loader workers hand batches over through /dev/shm. Give it more room: `docker run --shm-size=8g`, or in "
    "Kubernetes an emptyDir with `medium: Memory` mounted there. Or build the DataLoaders with num_workers=0."
)
_OUT_OF_SHM = re.compile(r"(allocate|out of|insufficient) shared memory|unable to write to file </torch_")


class ExitHooks:
    """The excepthook and exit handler of a rank. The constructor installs both."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._has_left = False
        self._failed = False
        self._previous_hook = sys.excepthook
        sys.excepthook = self._on_error
        atexit.register(self.leave)
        multiprocessing.util.Finalize(None, self._leave_child, exitpriority=-100)

    def _on_error(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if os.getpid() != self.job.pid or self._has_left:
            self._previous_hook(kind, error, trace)
            return
        self.report(error)
        hook = self._previous_hook
        if hook is not sys.__excepthook__ and not hook.__module__.startswith(("torch.", "fastai_dist.")):
            hook(kind, error, trace)  # the user's own

    def report(self, error: BaseException) -> None:
        """Report an uncaught exception as the reason for the job's end, unless another rank's failure caused it."""
        monitor = self.job.monitor
        rank = self.job.rank
        self._failed = True
        text = f"rank {rank} failed:\n{format_error(error)}"
        if isinstance(error, KeyboardInterrupt):
            text = f"rank {rank} was interrupted."
        elif is_lost_connection(error) or isinstance(error.__cause__, RemoteTraceback):
            if monitor.failure_reported.wait(1.5):
                time.sleep(5)  # the watchdog is ending this process
            if monitor.ended and not isinstance(error, PeerError) and error.__cause__ is None:
                text = ended_early(min(monitor.ended), rank, monitor.status.activity)
        if _OUT_OF_SHM.search(str(error)):
            text += f"\n{SHM_ADVICE}"
        monitor.fail(text, "".join(traceback.format_exception_only(error)).strip())

    def _leave_child(self) -> None:
        """Leave from a rank that multiprocessing started, which runs no atexit handlers."""
        if multiprocessing.parent_process() is not None:
            self.leave()

    def _can_destroy_groups(self) -> bool:
        """Return whether the groups can be destroyed at once. NCCL's destroy waits for ranks that are in a run."""
        if self.job.backend.name != "nccl":
            return True
        monitor = self.job.monitor
        if monitor.status.failed_run:  # the last heartbeats may be from before that run began
            time.sleep(1)
        monitor.poll(lambda: not monitor.others_in_run(), 2)  # the last heartbeats may be from before the run ended
        return not monitor.others_in_run()

    def leave(self) -> None:
        """Leave the job. Rank 0 stays for as long as the others need its store or its files."""
        if self._has_left or os.getpid() != self.job.pid:
            return
        self._has_left = True
        job = self.job
        monitor = job.monitor
        monitor.sampler.count_calls = dict  # a thread that is in torch as the interpreter ends aborts the process
        error = getattr(sys, "last_value", None)
        if not self._failed and error is not None and sys.excepthook != self._on_error and not hasattr(sys, "ps1"):
            self.report(error)  # the script put an excepthook of its own in place of ours
        if not self._failed:
            monitor.announce_exit()
            if self._can_destroy_groups():
                job.close_groups()
            if job.hosts_store or is_serving(job):
                job.poll(lambda: len(monitor.ended - {0}) == job.world_size - 1 or monitor.failure_reported.is_set())
            monitor.close()
        elif job.hosts_store:
            time.sleep(0.2)  # for the others to hear of the failure before they find the store gone
        stop_serving()
        remove_worker_folders_at_exit()
        # A gloo thread that lets go of its last tensor needs the GIL for that, and aborts the process if it asks
        # once the interpreter is shutting down. Let it have its turn first.
        # https://github.com/pytorch/pytorch/pull/179291
        time.sleep(0.02)
