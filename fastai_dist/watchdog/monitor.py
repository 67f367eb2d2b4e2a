"""The watchdog: a thread in each rank that ends the job when a rank fails, dies or is stuck, and says why.

Each rank has a TCP connection to rank 0. The kernel closes it when a process dies and fails it when a machine is lost,
so a rank that is only busy is never taken for dead. The store is not used: its host may be the rank that is stuck.
"""

import math
import os
import selectors
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

from .. import settings
from ..errors import DistributedError
from ..network.signing import BadSignature
from . import cleanup, stacks
from .connection import Connection, lost_after
from .stalls import Stall, StallDetector, describe, warn_after
from .status import DeviceWork, Status, StatusSampler, Wait

_HEARTBEAT_SECONDS = 0.25
_LONGEST_TICK = 1.0  # a longer gap between two heartbeats is a suspension, and does not count as waiting
_SILENCE_SECONDS = 1.5  # without a heartbeat for this long, a rank's last status is no longer believed
_SAMPLE_SECONDS = 2.0  # between samples of a rank's stack, and without progress before the first


def _write_stderr(text: str) -> None:
    """Write to the real stderr, past any redirection or lock that the main thread holds."""
    with suppress(OSError):
        os.write(2, f"fastai_dist: {text}\n".encode(errors="replace"))


class Monitor:
    """One rank's watchdog thread: it exchanges heartbeats, looks for stalls, and exits the process on a failure.

    A process that is to outlive its job gives `on_failure`, which is then called with the reason instead.
    """

    def __init__(
        self,
        rank: int,
        connections: dict[int, socket.socket],
        timeout: float,
        on_failure: Callable[[str], None] | None = None,
    ) -> None:
        self.rank = rank
        self.timeout = timeout
        self.status = Status()  # the main thread keeps this up to date
        self.device_work: DeviceWork | None = None  # and this
        self.sampler = StatusSampler()
        self.local_processes: dict[int, stacks.ProcessHandle] = {}  # the ranks on this machine
        self.ended: set[int] = set()  # the ranks that have finished their script
        self.failed_runs: set[int] = set()  # the runs that those ranks left with an exception
        self.failure_reported = threading.Event()
        self.is_exiting = False  # by itself, with its own exit code
        self.is_group_destroyed: Callable[[], bool] = lambda: False  # if so, a killed rank is no failure

        self._connections = {peer: Connection(own, rank, peer, timeout) for peer, own in connections.items()}
        self._lost_after = lost_after(timeout)
        self._peers = {peer: Status() for peer in connections}
        self._in_run: dict[int, list[int]] = {}  # by peer: the ranks that it knows to be in a run
        self._clock = 0.0  # seconds for which this thread has been running
        self._last_heard = dict.fromkeys(connections, self._clock)
        self._detector = StallDetector()
        self._warned = False
        self._lock = threading.RLock()
        self._closed = False
        self._on_failure = on_failure

        os.register_at_fork(after_in_child=self._close_connections)
        threading.Thread(target=self._watch, name="fastai_dist watchdog", daemon=True).start()

    def fail(self, text: str, summary: str) -> None:
        """Have rank 0 report this rank's uncaught exception, and end the job."""
        self.is_exiting = True
        if self.rank == 0:
            self._report_to_all(text)
            return
        self._send({"failed": text})
        if 0 in self.ended or not self.failure_reported.wait(2):
            self._report(text)
        elif settings.REPORT_FILE not in os.environ:
            _write_stderr(f"rank {self.rank} failed with {summary}")

    def announce_exit(self) -> None:
        """Tell the others that this rank has finished, so that they do not take its exit for a crash."""
        self.is_exiting = True
        self.status.ended = True
        self._send(self._heartbeat(replace(self.status)))

    def poll(self, done: Callable[[], object], seconds: float = math.inf) -> None:
        """Wait until `done()` is true, for at most `seconds`, or until the watchdog ends this process."""
        start = time.monotonic()
        while not done() and time.monotonic() - start <= seconds:
            time.sleep(min(0.02, 1e-4 + (time.monotonic() - start) / 20))
            if self.failure_reported.is_set() and not self.is_exiting:
                time.sleep(10)  # the watchdog is ending this process, and a call on a dead store would fill stderr

    def others_in_run(self) -> bool:
        """Return whether, by the last heartbeats, another rank is in a fit or an evaluation."""
        return any(rank != self.rank for ranks in list(self._in_run.values()) for rank in ranks)

    def close(self) -> None:
        """Stop watching, and shut the connections."""
        with self._lock:
            self._closed = True
            for connection in self._connections.values():
                with suppress(OSError):
                    connection.socket.shutdown(socket.SHUT_WR)

    def _close_connections(self) -> None:
        """Close the connections. A forked child must: a loader's worker that kept them would hide a death."""
        for connection in self._connections.values():
            connection.socket.close()

    def _watch(self) -> None:
        last_tick = time.monotonic() - _HEARTBEAT_SECONDS
        with selectors.DefaultSelector() as selector:
            for peer, connection in self._connections.items():
                selector.register(connection.socket, selectors.EVENT_READ, peer)
            while not self._closed:  # even with no connection left: this rank may wait for one that has ended
                try:
                    for key, _ in selector.select(max(0.0, last_tick + _HEARTBEAT_SECONDS - time.monotonic())):
                        if not self._receive(key.data):
                            selector.unregister(key.fileobj)
                    elapsed = time.monotonic() - last_tick
                    if elapsed >= _HEARTBEAT_SECONDS and not self._closed:
                        last_tick += elapsed
                        self._clock += min(elapsed, _LONGEST_TICK)
                        self._tick()
                except Exception:
                    # Without this thread, the job could hang for good. The next round starts from fresh statuses.
                    time.sleep(_HEARTBEAT_SECONDS)
        if self._on_failure:
            self._close_connections()

    def _tick(self) -> None:
        """Send a heartbeat, and look for a stall."""
        interval = min(_SAMPLE_SECONDS, warn_after(self.timeout) / 2)  # so that the first warning has a stack
        if self.status.failed_run and self.others_in_run():  # fatal in a moment, unless it is in a post-mortem
            interval = _HEARTBEAT_SECONDS
        status = self.sampler.observe(self.status, self.device_work, self._clock, interval)
        heartbeat = self._heartbeat(status)
        for connection in self._connections.values():
            connection.send_heartbeat(heartbeat)
        self._check_for_stall(status)

    def _receive(self, peer: int) -> bool:
        """Handle what `peer` has sent. Return False if its connection has closed."""
        try:
            messages = self._connections[peer].receive()
        except BadSignature:
            self._abort(f"rank {peer} is refused: its {settings.SECRET} is not that of rank {self.rank}.")
        if messages is None:
            if self.is_group_destroyed():
                self._peers[peer].ended = True
                self.ended.add(peer)
            elif peer not in self.ended and not self._closed:
                self._abort(self._describe_loss(peer))
            return False
        self._last_heard[peer] = self._clock
        for message in messages:
            if "failed" in message:
                self._abort(message["failed"])
            elif "abort" in message:
                self._abort(message["abort"], relayed=True)
            elif message["status"]["ended"] or peer not in self.ended:  # else it was overtaken by `announce_exit`
                self._peers[peer] = Status.from_json(message["status"])
                self._in_run[peer] = message["in_run"]
                self.failed_runs.update(message["failed_runs"])
                self.ended.update(message["ended"])
        return True

    def _describe_loss(self, peer: int) -> str:
        connection = self._connections[peer]
        if connection.is_unreachable:
            return (
                f"rank {peer} is lost: its machine, {connection.address}, has not answered for {self._lost_after} s "
                "(it is off, or the network is down)."
            )
        return f"rank {peer} died without a word (killed, out of memory, or a crash in native code)."

    def _send(self, message: dict[str, Any]) -> None:
        for connection in self._connections.values():
            connection.send(message)

    def _heartbeat(self, status: Status) -> dict[str, Any]:
        """Build a heartbeat: this rank's status and, from rank 0, what the others must know of one another."""
        known = {**self._peers, 0: status} if self.rank == 0 else {self.rank: status}
        return {
            "status": vars(status),
            "in_run": [rank for rank, other in known.items() if other.open_runs and not other.ended],
            "ended": [rank for rank, other in known.items() if other.ended],
            "failed_runs": [*{other.failed_run for other in known.values() if other.ended and other.failed_run}],
        }

    def _check_for_stall(self, own: Status) -> None:
        """Warn of a stall, or end the job if it has lasted too long."""
        for peer, status in self._peers.items():
            status.silent = not status.ended and self._clock - self._last_heard[peer] > _SILENCE_SECONDS
            status.stopped = status.silent and peer in self.local_processes and self.local_processes[peer].is_stopped()
        if self.rank != 0 and not (self._peers[0].silent or self._peers[0].ended):
            self._detector.reset()
            return  # rank 0 decides, for as long as it can
        if own.ended:  # rank 0 is only staying for the others' sake
            if any(status.stopped for status in self._peers.values()):
                own = replace(own, ended=False, wait=Wait("the end of the job", no_timeout=True))
            else:
                own.wait = None

        statuses = {**self._peers, self.rank: own}
        stall = self._detector.update(statuses, self._clock)
        if stall is None:
            self._warned = False
            return
        warning_limit, limit = stall.limits(self.timeout)
        if self.rank > 1:
            limit += 1  # if rank 0 is silent, rank 1 reports first
        if stall.fatal:
            self._abort(stall.fatal)
        elif stall.seconds > limit:
            report = self._describe(stall, statuses)
            self._abort(f"{report}\nThe job is ended. If that wait is normal, raise {settings.TIMEOUT}.", stall=stall)
        elif stall.seconds < warning_limit:
            self._warned = False
        elif not self._warned and self.rank < 2:
            _write_stderr(f"warning: {self._describe(stall, statuses)}")
            self._warned = True

    def _describe(self, stall: Stall, statuses: dict[int, Status]) -> str:
        for rank in stall.awaited[:3]:
            status = statuses[rank]
            if status.silent and not status.stopped and rank in self.local_processes:
                status.stack = self.local_processes[rank].stack() or status.stack
        return describe(stall, statuses)

    def _report(self, text: str, relayed: bool = False) -> None:
        """Print the reason for the failure, once. A `relayed` one has been printed by the rank that sent it."""
        with self._lock:
            if (
                not self.failure_reported.is_set()
                and not settings.write_failure_report(f"fastai_dist: {text}\n")
                and not relayed
            ):
                _write_stderr(text)
            self.failure_reported.set()

    def _report_to_all(self, text: str) -> None:
        self._report(text)
        self._send({"abort": text})

    def _abort(self, text: str, relayed: bool = False, stall: Stall | None = None) -> NoReturn:
        """Report `text` as the reason for the job's end, and exit this process whatever its main thread is in."""
        if self._on_failure:
            self._closed = True
            self._on_failure(text)
            raise DistributedError(text)  # which ends this thread's round
        if relayed:
            self._report(text, relayed)
        else:
            self._report_to_all(text)
        if stall:
            for rank in stall.awaited:
                if rank in self.local_processes and rank in self._peers and self._peers[rank].silent:
                    self.local_processes[rank].kill()  # it cannot read the abort message
        cleanup.flush_output()
        # Launchers blame the rank that exits first, so the healthy ones are slower. One that is leaving by itself
        # gets the time to run its exit handlers.
        time.sleep(3 if self.is_exiting else 0.4)
        under_our_launcher = settings.REPORT_FILE in os.environ
        cleanup.exit_now(settings.FOLLOWER_EXIT_CODE if under_our_launcher and not self.is_exiting else 1)
