"""`Supervisor`: a thread in the caller that hears from the workers in a call, and frees the caller if one fails.

It takes the gentlest way that works:

1. After an interrupt, all ranks stop at the end of one step.
2. A rank that has not ended some time later, or after another's exception, is sent SIGINT, and raises where it is.
3. If one still has not, it is blocked in a collective, or the worker is stuck. The workers are killed, which makes
   gloo's collectives fail, and NCCL is aborted.
"""

import math
import signal
import sys
import threading
import time
import warnings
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
from .channel import LEAVE, Outcome
from .pool import Pool, Worker, WorkerLost
from .stopping import Position, Stopper

_STEP_SECONDS = 3.0  # after an interrupt, for the ranks to end their step
_SAME_ERROR_SECONDS = 0.5  # after an exception on one rank, for the others to meet it too
_UNWIND_SECONDS = 3.0  # after SIGINT, for a rank to end its call
_LEAVE_SECONDS = 30.0  # after a call that ended well, to destroy the process groups
_SIGNAL_EVERY_SECONDS = 0.5


class Supervisor(Stopper):
    """The caller's `Stopper`, with the thread that watches over one call."""

    def __init__(self, pool: Pool, backend: Backend) -> None:
        super().__init__(backend)
        self.store: dist.TCPStore | None = host_store(LOOPBACK, 0)
        self.port = self.store.port
        self.outcomes: dict[int, Outcome] = {}  # by rank, in the order of their arrival
        self.failure = ""  # a worker has died, or the watchdog has given up
        self.was_interrupted = False
        self.has_killed = False
        self.step_is_in_doubt = False
        self._pool = pool
        self._scripts_handler = signal.getsignal(signal.SIGINT)
        self._output = other_ranks()
        self._left: set[int] = set()
        self._has_ended = False  # the caller's own call
        self._is_done = False
        self._own_signals = 0  # that the thread has sent to the main thread, which has not handled them yet
        self._signal_at = math.inf
        self._kill_at = math.inf

    # On the main thread

    def before_batch(self, training: bool) -> None:
        """No worker can get past the end of this step, or of this batch in lockstep, before it has the message."""
        if self.was_interrupted and self.stop_at is None:
            steps, batches = self.position
            self.stop_at = Position(steps + 1, 0) if training else Position(steps, batches + 1)
            self._send_to_all(self.stop_at)

    def must_raise(self, frame: FrameType | None) -> bool:
        """The user's first interrupt waits for the end of the step, and a second does not."""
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
        """Ask the script's own handler, which may ignore the signal, or only note it for a callback."""
        if not callable(self._scripts_handler):
            return self._scripts_handler != signal.SIG_IGN
        try:
            self._scripts_handler(signal.SIGINT, frame)
        except KeyboardInterrupt:
            return True
        return False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Run the thread."""
        thread = threading.Thread(target=self._watch, name="fastai_dist supervisor", daemon=True)
        for worker in self._pool.workers:
            worker.show = None if self._output == "hide" else self._show
        with self.installed():
            thread.start()
            try:
                yield
            finally:
                self._is_done = True
                thread.join()
                self.store = None
                for worker in self._pool.workers:
                    worker.show = None

    def end_call(self, has_failed: bool) -> None:
        """Note that the caller's own call has ended, and wait until the workers' have."""
        self._has_ended = True
        self._kill_at = min(self._kill_at, time.monotonic() + settings.timeout())
        if has_failed:
            self._stop_within(_SAME_ERROR_SECONDS)
        self._wait_for_all(self.outcomes)

    @contextmanager
    def leaving(self) -> Iterator[None]:
        """The workers leave the job while the caller does, in this block."""
        is_orderly = self._signal_at == math.inf
        self._kill_at = time.monotonic() + (_LEAVE_SECONDS if is_orderly else 2 * _UNWIND_SECONDS)
        self._send_to_all(LEAVE)
        yield
        self._wait_for_all(self._left)

    def _wait_for_all(self, ranks: set[int] | dict[int, Outcome]) -> None:
        while len(ranks) < len(self._pool.workers) and not self.has_killed:
            time.sleep(0.002)

    def _send_to_all(self, message: object) -> None:
        for worker in self._pool.workers:
            worker.send(message)

    # On any thread

    def fail(self, text: str) -> None:
        """The watchdog has found that the job cannot go on."""
        if not self._has_ended or len(self.outcomes) < len(self._pool.workers):  # else the ranks are only leaving it
            self.failure = self.failure or text
            self._signal_at = self._kill_at = 0

    def _stop_within(self, seconds: float) -> None:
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
                    self._hear(worker)
            self._escalate(time.monotonic())
        while not self._is_done:  # the caller may yet be blocked as it leaves
            time.sleep(0.002)
            self._escalate(time.monotonic())

    def _hear(self, worker: Worker) -> None:
        worker.read_output()
        if not worker.channel.has_message() and worker.process.poll() is None:
            return
        try:
            message = worker.receive(0)
        except WorkerLost as error:
            self.failure = str(error)  # it says more than the watchdog can
            self._signal_at = self._kill_at = 0
            return
        if message == LEAVE:
            self._left.add(worker.rank)
            return
        self.outcomes[worker.rank] = message
        if message.raised:
            self._stop_within(_SAME_ERROR_SECONDS)

    def _escalate(self, now: float) -> None:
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
        """Whether the device has taken the latest step. One that is still queued would use an aborted all-reduce."""
        deadline = time.monotonic() + 1
        while self.is_step_done and not self.is_step_done():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        return True

    def _show(self, rank: int, stream: str, line: str) -> None:
        label = f"[rank {rank}] " if self._output == "label" else ""
        with suppress(Exception):  # a closed stream must not end this thread
            getattr(sys, stream).write(f"{label}{line}\n")

    # After the call

    @contextmanager
    def passing_on_warnings(self) -> Iterator[None]:
        """After this block, give the workers' warnings that the caller has not given itself."""
        seen = self._pool.warnings_seen
        show = warnings.showwarning

        def note(message: Warning | str, *args: object, **kwargs: object) -> None:
            seen.add(str(message))
            show(message, *args, **kwargs)  # type: ignore[arg-type]

        warnings.showwarning = note
        try:
            yield
        finally:
            warnings.showwarning = show
        for rank, outcome in self.outcomes.items():
            for text in outcome.warnings if self._output != "hide" else ():
                if text not in seen:
                    seen.add(text)
                    warnings.warn(f"rank {rank}: {text}", stacklevel=1)
