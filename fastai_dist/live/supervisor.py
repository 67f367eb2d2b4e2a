"""Watching the workers during a call, from a thread in the caller, and ending the call if one fails.

The supervisor escalates in three steps:

1. After an interrupt, all ranks stop at the end of one step.
2. A rank that has not ended some time later, or after another's exception, is sent SIGINT, and raises where it is.
3. If one still has not, it is blocked in a collective, or the worker is stuck. The workers are killed, which makes
   gloo's collectives fail, and NCCL is aborted.
"""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from types import FrameType

import torch.distributed as dist

from .. import settings
from ..backends.base import Backend
from ..launchers.ranks.console import other_ranks
from ..network.addresses import host_store
from ..process.rank_info import LOOPBACK
from .channel import LEAVE, CallOutcome
from .pool import Pool, Worker, WorkerLost
from .stopping import Position, Stopper

_STEP_SECONDS = 3.0  # after an interrupt, for the ranks to end their step
_SAME_ERROR_SECONDS = 0.5  # after an exception on one rank, for the others to raise it too
_UNWIND_SECONDS = 3.0  # after SIGINT, for a rank to end its call
_LEAVE_SECONDS = 30.0  # after a call that ended well, to destroy the process groups
_SIGNAL_EVERY_SECONDS = 0.5


class Supervisor(Stopper):
    """The caller's `Stopper`, with the thread that watches over one call."""

    def __init__(self, pool: Pool, backend: Backend) -> None:
        super().__init__(backend)
        self.store: dist.TCPStore | None = host_store(LOOPBACK, 0)
        self.port = self.store.port
        self.outcomes: dict[int, CallOutcome] = {}  # by rank, in the order of their arrival
        self.failure = ""  # a worker has died, or the watchdog has given up
        self.was_interrupted = False
        self.has_killed = False
        self.step_is_in_doubt = False
        self._pool = pool
        self._scripts_handler = signal.getsignal(signal.SIGINT)
        self._output_mode = other_ranks()
        self._left: set[int] = set()
        self._has_ended = False  # the caller's own call
        self._is_done = False
        self._own_signals = 0  # that the thread has sent to the main thread, which has not handled them yet
        self._signal_at = math.inf
        self._kill_at = math.inf

    # On the main thread

    def before_batch(self, training: bool) -> None:
        """After an interrupt, tell all ranks to stop at the end of this step, or of this batch in validation.

        The message is in time, since no worker can get further without this rank.
        """
        if self.was_interrupted and self.stop_at is None:
            steps, batches = self.position
            self.stop_at = Position(steps + 1, 0) if training else Position(steps, batches + 1)
            self._send_to_all(self.stop_at)

    def must_raise(self, frame: FrameType | None) -> bool:
        """Return whether this SIGINT raises now. The user's first waits for the end of the step; a second does not."""
        if self._own_signals:
            self._own_signals = 0
            return super().must_raise(frame)
        if not self._is_interrupt(frame):
            return False
        is_second = self.was_interrupted
        self.was_interrupted = True
        self._stop_within(0 if is_second else _STEP_SECONDS)
        return is_second

    def _is_interrupt(self, frame: FrameType | None) -> bool:
        """Call the script's own SIGINT handler, and return whether it wants a KeyboardInterrupt."""
        if not callable(self._scripts_handler):
            return self._scripts_handler != signal.SIG_IGN
        try:
            self._scripts_handler(signal.SIGINT, frame)
        except KeyboardInterrupt:
            return True
        return False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Run the supervisor's thread, handle SIGINT and show the workers' output, during the block."""
        thread = threading.Thread(target=self._watch, name="fastai_dist supervisor", daemon=True)
        for worker in self._pool.workers:
            worker.output.mode = self._output_mode
        with self.installed():
            thread.start()
            try:
                yield
            finally:
                self._is_done = True
                thread.join()
                self.store = None
                for worker in self._pool.workers:
                    worker.output.mode = "hide"

    def end_call(self, has_failed: bool) -> None:
        """Record that the caller's own call has ended, and wait until the workers' have."""
        self._has_ended = True
        self._kill_at = min(self._kill_at, time.monotonic() + settings.timeout())
        if has_failed:
            self._stop_within(_SAME_ERROR_SECONDS)
        self._wait_for_all(self.outcomes)

    @contextmanager
    def leaving(self) -> Iterator[None]:
        """Tell the workers to leave the job, which the caller does in the block. Then wait until they have."""
        is_orderly = self._signal_at == math.inf
        self._kill_at = time.monotonic() + (_LEAVE_SECONDS if is_orderly else 2 * _UNWIND_SECONDS)
        self._send_to_all(LEAVE)
        yield
        self._wait_for_all(self._left)

    def _wait_for_all(self, ranks: set[int] | dict[int, CallOutcome]) -> None:
        while len(ranks) < len(self._pool.workers) and not self.has_killed:
            time.sleep(0.002)

    def _send_to_all(self, message: object) -> None:
        for worker in self._pool.workers:
            worker.send(message)

    # On any thread

    def fail(self, text: str) -> None:
        """End the call at once, because the watchdog has found that the job cannot go on."""
        if not self._has_ended or len(self.outcomes) < len(self._pool.workers):  # else the ranks are only leaving it
            self.failure = self.failure or text
            self._kill_now()

    def _kill_now(self) -> None:
        self._signal_at = 0
        self._kill_at = 0

    def _stop_within(self, seconds: float) -> None:
        """Schedule SIGINT for the ranks that have not ended after `seconds`, and the kill for soon after that."""
        self._signal_at = min(self._signal_at, time.monotonic() + seconds)
        self._kill_at = min(self._kill_at, self._signal_at + _UNWIND_SECONDS)

    # On the thread

    def _watch(self) -> None:
        workers = self._pool.workers
        while not self._is_done and len(self._left) < len(workers):
            if self.has_killed:
                time.sleep(0.05)
            else:
                wait([source for worker in workers for source in worker.sources], 0.1)
                for worker in workers:
                    self._poll_worker(worker)
            self._escalate(time.monotonic())
        while not self._is_done:  # the caller may yet be blocked as it leaves
            time.sleep(0.002)
            self._escalate(time.monotonic())

    def _poll_worker(self, worker: Worker) -> None:
        worker.output.read()
        if not worker.channel.has_message() and worker.process.poll() is None:
            return
        try:
            message = worker.receive(0)
        except WorkerLost as error:
            self.failure = str(error)  # it says more than the watchdog can
            self._kill_now()
            return
        if message == LEAVE:
            self._left.add(worker.rank)
            return
        self.outcomes[worker.rank] = message
        if message.raised:
            self._stop_within(_SAME_ERROR_SECONDS)

    def _escalate(self, now: float) -> None:
        """Send SIGINT, or kill the workers, if the time for that has come."""
        if now > self._kill_at:
            self._kill_at = now + _UNWIND_SECONDS
            if self.has_killed:
                self.store = None  # a rank that makes a process group waits in the store, and not for a socket
            else:
                self._kill()
        if now > self._signal_at:
            self._signal_at = now + _SIGNAL_EVERY_SECONDS
            for worker in self._pool.workers:
                if worker.rank not in self.outcomes:
                    worker.process.send_signal(signal.SIGINT)
            if not self._has_ended:
                self._own_signals += 1
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _kill(self) -> None:
        """Kill the workers and abort NCCL, which frees the caller from a collective."""
        self.may_step = False
        if self.failure:
            time.sleep(0.1)  # a dead process closes its sockets a moment before its exit code can be read
        for worker in self._pool.workers:
            if self.failure and worker.process.poll() is not None:
                self.failure = worker.describe_death()
            worker.kill()
        if self.backend.group == "nccl" and (group := dist.group.WORLD) is not None:
            self._pool.has_aborted_nccl = True
            with suppress(Exception):  # after an error on the device, every query raises
                self.step_is_in_doubt = not self._has_finished_step()
            with suppress(Exception):
                group.abort()
        self.has_killed = True

    def _has_finished_step(self) -> bool:
        """Return whether the GPU has run the latest step. One still queued would use an aborted all-reduce."""
        deadline = time.monotonic() + 1
        while self.is_step_done and not self.is_step_done():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        return True
