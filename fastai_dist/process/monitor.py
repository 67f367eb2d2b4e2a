"""The watchdog: a thread in each rank that ends the job when a rank fails, dies or is stuck, and says why.

Each rank has a TCP connection to rank 0. The kernel closes it when a process dies, so a death is known at once, and a
rank that is only busy is never taken for dead. The store is not used: its host may be the rank that is stuck.
"""

import json
import os
import select
import selectors
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

from .. import settings
from . import stacks
from .stalls import Stall, StallDetector, Status, Wait, describe, warn_after

_HEARTBEAT_SECONDS = 0.25
_SILENCE_SECONDS = 1.5  # without a heartbeat for this long, a rank's last status is no longer believed
_SAMPLE_SECONDS = 2.0  # between samples of a rank's stack, and without progress before the first


def say(text: str) -> None:
    """Write to the real stderr, past any redirection or lock that the main thread holds."""
    with suppress(OSError):
        os.write(2, f"fastai_dist: {text}\n".encode(errors="replace"))


class DeviceWork(NamedTuple):
    """The latest collective that was queued on the device."""

    what: str
    is_done: Callable[[], bool]


class Monitor:
    """One rank's watchdog thread: it exchanges heartbeats, looks for stalls, and exits the process on a failure."""

    def __init__(self, rank: int, connections: dict[int, socket.socket], timeout: float) -> None:
        self.rank = rank
        self.timeout = timeout
        self.status = Status()  # the main thread keeps this up to date
        self.device_work: DeviceWork | None = None  # and this
        self.neighbours: dict[int, stacks.ProcessHandle] = {}  # the ranks on this machine
        self.ended: set[int] = set()  # the ranks that have finished their script
        self.over = threading.Event()  # the reason for a failure has been given
        self.leaving = False  # the process is on its way out, with an exit code of its own

        self._connections = connections
        self._peers = {peer: Status() for peer in connections}
        self._in_run: dict[int, list[int]] = {}  # by peer: the ranks that it knows to be in a run
        self._last_heard = dict.fromkeys(connections, time.monotonic())
        self._unread = dict.fromkeys(connections, b"")
        self._detector = StallDetector()
        self._warned = False
        self._lock = threading.RLock()
        self._closed = False

        self._main_thread = threading.get_ident()
        self._position = (-1, "")  # the main thread's wait count and activity, at the last heartbeat
        self._sample = stacks.Sample()
        self._sample_due = 0.0

        for connection in connections.values():
            connection.settimeout(None)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            _enable_keepalive(connection)
        os.register_at_fork(after_in_child=self._close_in_child)
        threading.Thread(target=self._watch, name="fastai_dist watchdog", daemon=True).start()

    def fail(self, text: str, summary: str) -> None:
        """Have rank 0 report this rank's uncaught exception, and end the job."""
        self.leaving = True
        if self.rank == 0:
            self._announce(text)
            return
        self._send({"failed": text})
        if 0 in self.ended or not self.over.wait(2):
            self._report(text)
        elif settings.REPORT_FILE not in os.environ:
            say(f"rank {self.rank} failed with {summary}")

    def announce_exit(self) -> None:
        """Tell the others that this rank has finished, so that they do not take its exit for a crash."""
        self.leaving = True
        self.status.ended = True
        self._send_heartbeat(replace(self.status))

    def others_in_run(self) -> bool:
        """Whether, by the last heartbeats, another rank is in a fit or an evaluation."""
        return any(rank != self.rank for ranks in list(self._in_run.values()) for rank in ranks)

    def close(self) -> None:
        """Stop watching, and shut the connections."""
        with self._lock:
            self._closed = True
            for connection in self._connections.values():
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_WR)

    def _close_in_child(self) -> None:
        """Close a forked child's copies of the connections: a loader's worker that kept them would hide a death."""
        for connection in self._connections.values():
            connection.close()

    def _watch(self) -> None:
        heartbeat_due = 0.0
        with selectors.DefaultSelector() as selector:
            for peer, connection in self._connections.items():
                selector.register(connection, selectors.EVENT_READ, peer)
            while not self._closed:  # even with no connection left: this rank may wait for one that has ended
                try:
                    for key, _ in selector.select(max(0.0, heartbeat_due - time.monotonic())):
                        if not self._receive(key.data):
                            selector.unregister(key.fileobj)
                    if time.monotonic() >= heartbeat_due and not self._closed:
                        heartbeat_due = time.monotonic() + _HEARTBEAT_SECONDS
                        status = self._own_status()
                        self._send_heartbeat(status)
                        self._check_for_stall(status)
                except Exception:
                    # Without this thread, the job could hang for good. The next round starts from fresh statuses.
                    time.sleep(_HEARTBEAT_SECONDS)

    def _receive(self, peer: int) -> bool:
        """Handle what `peer` has sent. Returns False when its connection has closed."""
        try:
            data = self._connections[peer].recv(1 << 20)
        except OSError:
            data = b""
        if not data:
            if peer not in self.ended and not self._closed:
                self._abort(f"rank {peer} died without a word (killed, out of memory, or a crash in native code).")
            return False
        self._last_heard[peer] = time.monotonic()
        *messages, self._unread[peer] = (self._unread[peer] + data).split(b"\n")
        for message in map(json.loads, messages):
            if "failed" in message:
                self._abort(message["failed"])
            elif "abort" in message:
                self._abort(message["abort"], relayed=True)
            else:
                self._peers[peer] = Status.from_json(message["status"])
                self._in_run[peer] = message["in_run"]
                self.ended.update(message["ended"])
        return True

    def _send(self, message: dict[str, Any]) -> None:
        data = json.dumps(message).encode() + b"\n"
        with self._lock:
            for connection in self._connections.values():
                with suppress(OSError, ValueError):
                    if _is_writable(connection):  # a stopped rank reads nothing, and must not block this thread
                        connection.sendall(data)

    def _send_heartbeat(self, status: Status) -> None:
        known = {**self._peers, 0: status} if self.rank == 0 else {self.rank: status}
        in_run = [rank for rank, other in known.items() if other.run and not other.ended]
        ended = [*self.ended, self.rank] if status.ended else [*self.ended]
        self._send({"status": vars(status), "ended": ended, "in_run": in_run})

    def _own_status(self) -> Status:
        """A copy of this rank's status. If the rank makes no progress, it also says where the rank really is."""
        status = replace(self.status)
        now = time.monotonic()
        interval = min(_SAMPLE_SECONDS, warn_after(self.timeout) / 2)  # so that the first warning has a stack
        position = (status.wait_count, status.doing)
        if position != self._position:
            self._position = position
            self._sample = stacks.Sample()
            self._sample_due = now + interval
            return status

        if now >= self._sample_due:
            self._sample_due = now + interval
            # Walking the frames of a running thread can fail: https://github.com/python/cpython/issues/106883
            with suppress(Exception):
                self._sample = stacks.sample(self._main_thread)
        status.stack = self._sample.stack
        if not status.ended and (device_wait := self._device_wait()):
            status.wait = device_wait
        elif status.wait and status.wait.computing and self._sample.in_user_code:
            status.wait = None  # it is held up in a hook of the user's, and not by another rank
        return status

    def _device_wait(self) -> Wait | None:
        work = self.device_work
        with suppress(Exception):  # after a CUDA error every query raises, and the main thread reports that
            if work and not work.is_done():
                return Wait(work.what, on_device=True)
        return None

    def _check_for_stall(self, own: Status) -> None:
        now = time.monotonic()
        for peer, status in self._peers.items():
            status.silent = not status.ended and now - self._last_heard[peer] > _SILENCE_SECONDS
            status.stopped = status.silent and peer in self.neighbours and self.neighbours[peer].is_stopped()
        if self.rank != 0 and not (self._peers[0].silent or self._peers[0].ended):
            self._detector.reset()
            return  # rank 0 decides, for as long as it can
        if own.ended:  # rank 0 is only staying for the others' sake
            if any(status.stopped for status in self._peers.values()):
                own = replace(own, ended=False, wait=Wait("the end of the job", no_timeout=True))
            else:
                own.wait = None

        statuses = {**self._peers, self.rank: own}
        stall = self._detector.update(statuses, now)
        if stall is None:
            self._warned = False
            return
        limit = self.timeout if self.rank < 2 else self.timeout + 1  # if rank 0 is silent, rank 1 reports first
        if stall.fatal:
            self._abort(stall.fatal)
        elif stall.seconds > limit:
            report = self._describe(stall, statuses)
            self._abort(f"{report}\nThe job is ended. If that wait is normal, raise {settings.TIMEOUT}.", stall=stall)
        elif stall.seconds < warn_after(self.timeout, has_advice=bool(stall.advice)):
            self._warned = False
        elif not self._warned and self.rank < 2:
            say(f"warning: {self._describe(stall, statuses)}")
            self._warned = True

    def _describe(self, stall: Stall, statuses: dict[int, Status]) -> str:
        for rank in stall.awaited[:3]:
            status = statuses[rank]
            if status.silent and not status.stopped and rank in self.neighbours:
                status.stack = self.neighbours[rank].stack() or status.stack
        return describe(stall, statuses)

    def _report(self, text: str, relayed: bool = False) -> None:
        """Give the reason for the failure, once. A `relayed` one has been printed by the rank that sent it."""
        with self._lock:
            if not self.over.is_set() and not settings.leave_report(f"fastai_dist: {text}\n") and not relayed:
                say(text)
            self.over.set()

    def _announce(self, text: str) -> None:
        self._report(text)
        self._send({"abort": text})

    def _abort(self, text: str, relayed: bool = False, stall: Stall | None = None) -> NoReturn:
        """Exit this process, whatever its main thread is in."""
        if relayed:
            self._report(text, relayed)
        else:
            self._announce(text)
        if stall:
            for rank in stall.awaited:
                if rank in self.neighbours and rank in self._peers and self._peers[rank].silent:
                    self.neighbours[rank].kill()  # it cannot read the abort message
        with suppress(RuntimeError):  # no thread can start while the interpreter shuts down
            threading.Thread(target=_flush, daemon=True).start()
        # Launchers blame the rank that exits first, so the healthy ones are slower. One that is leaving by itself
        # gets the time to run its exit handlers.
        time.sleep(3 if self.leaving else 0.4)
        under_our_launcher = settings.REPORT_FILE in os.environ
        os._exit(settings.FOLLOWER_EXIT_CODE if under_our_launcher and not self.leaving else 1)


def _is_writable(connection: socket.socket) -> bool:
    poller = select.poll()
    poller.register(connection, select.POLLOUT)
    return bool(poller.poll(0))


def _flush() -> None:
    with suppress(Exception):
        sys.stdout.flush()
        sys.stderr.flush()


def _enable_keepalive(connection: socket.socket) -> None:
    """Have the kernel probe an idle connection: a machine that loses power closes nothing."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 6)):
        if hasattr(socket, option):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
