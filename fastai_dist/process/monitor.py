"""The watchdog: a thread in each rank that sees to it that the job ends, and says why.

Each rank has a TCP line to rank 0. The kernel closes it when a process dies, so a death is known at once, and a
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
from .verdict import Judge, Stall, Status, Wait, describe, warn_after

_BEAT = 0.25
_SILENCE = 1.5  # without a heartbeat for this long, a rank's last status is no longer believed


def say(text: str) -> None:
    """Write to the real stderr, past any redirection or lock that the main thread holds."""
    with suppress(OSError):
        os.write(2, f"fastai_dist: {text}\n".encode(errors="replace"))


class DeviceWork(NamedTuple):
    """The latest collective that was queued on the device."""

    what: str
    is_done: Callable[[], bool]


class Monitor:
    def __init__(self, rank: int, lines: dict[int, socket.socket], timeout: float) -> None:
        self.rank, self.timeout = rank, timeout
        self.status = Status()  # the main thread keeps this up to date
        self.device_work: DeviceWork | None = None
        self.neighbours: dict[int, stacks.Handle] = {}  # the ranks on this machine
        self.ended: set[int] = set()
        self.over = threading.Event()  # the reason for a failure has been given
        self.leaving = False  # the process is on its way out, with an exit code of its own
        self._lines = lines
        self._in_run: dict[int, list[int]] = {}  # by peer: the ranks that it knows to be in a run
        self._peers = {peer: Status() for peer in lines}
        self._heard = dict.fromkeys(lines, time.monotonic())
        self._unread = dict.fromkeys(lines, b"")
        self._judge, self._warned, self._last = Judge(), False, (0, "")
        self._lock, self._closed = threading.RLock(), False
        self._main = threading.get_ident()
        for line in lines.values():
            line.settimeout(None)
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            _notice_dead_machine(line)
        os.register_at_fork(after_in_child=self._forget)
        threading.Thread(target=self._watch, name="fastai_dist watchdog", daemon=True).start()

    def _forget(self) -> None:
        """A loader's worker that kept the lines open would hide its rank's death."""
        for line in self._lines.values():
            line.close()

    def fail(self, text: str, summary: str) -> None:
        """This rank has an uncaught exception. Have rank 0 report it and end the job."""
        self.leaving = True
        if self.rank == 0:
            self._announce(text)
            return
        self._send({"failed": text})
        if 0 in self.ended or not self.over.wait(2):
            self._report(text)
        elif settings.REPORT_FILE not in os.environ:
            say(f"rank {self.rank} failed with {summary}")

    def goodbye(self) -> None:
        """Tell the others that this rank has finished, so that its going is no death."""
        self.leaving = self.status.ended = True
        self._beat()

    def others_in_run(self) -> bool:
        """Whether, by the last heartbeats, another rank is in a fit or an evaluation."""
        return any(rank != self.rank for ranks in list(self._in_run.values()) for rank in ranks)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for line in self._lines.values():
                with suppress(OSError):
                    line.shutdown(socket.SHUT_WR)

    def _watch(self) -> None:
        due = 0.0
        with selectors.DefaultSelector() as selector:
            for peer, line in self._lines.items():
                selector.register(line, selectors.EVENT_READ, peer)
            while not self._closed and selector.get_map():
                for key, _ in selector.select(max(0.0, due - time.monotonic())):
                    if not self._listen(key.data):
                        selector.unregister(key.fileobj)
                if time.monotonic() >= due and not self._closed:
                    due = time.monotonic() + _BEAT
                    self._look(self._beat())

    def _listen(self, peer: int) -> bool:
        """Take in what `peer` has sent. False when its line has closed."""
        try:
            data = self._lines[peer].recv(1 << 20)
        except OSError:
            data = b""
        if not data:
            if peer not in self.ended and not self._closed:
                self._end(f"rank {peer} died without a word (killed, out of memory, or a crash in native code).")
            return False
        self._heard[peer] = time.monotonic()
        *messages, self._unread[peer] = (self._unread[peer] + data).split(b"\n")
        for message in map(json.loads, messages):
            if "failed" in message:
                self._end(message["failed"])
            elif "abort" in message:
                self._end(message["abort"], told=True)
            else:
                status = Status(**message["status"])
                status.wait = Wait(*status.wait) if status.wait else None  # JSON has made it a list
                self._peers[peer] = status
                self._in_run[peer] = message["in_run"]
                self.ended.update(message["ended"])
        return True

    def _send(self, message: dict[str, Any]) -> None:
        data = json.dumps(message).encode() + b"\n"
        with self._lock:
            for line in self._lines.values():
                with suppress(OSError, ValueError):
                    if _has_room(line):  # a stopped rank reads nothing, and must not block this thread
                        line.sendall(data)

    def _beat(self) -> Status:
        status = replace(self.status)
        moved, self._last = self._last != (status.call, status.doing), (status.call, status.doing)
        if not moved:
            status.stack = stacks.stack_of(self._main)
            work = self.device_work
            if work and not status.ended and not work.is_done():
                status.wait = Wait(work.what, on_device=True)
            elif status.wait and stacks.in_user_code(self._main):
                status.wait = None
        known = {**self._peers, self.rank: status} if self.rank == 0 else {self.rank: status}
        in_run = [rank for rank, other in known.items() if other.run and not other.ended]
        ended = [*self.ended, *([self.rank] if status.ended else [])]
        self._send({"status": vars(status), "ended": ended, "in_run": in_run})
        return status

    def _look(self, own: Status) -> None:
        now = time.monotonic()
        for peer, status in self._peers.items():
            status.silent = not status.ended and now - self._heard[peer] > _SILENCE
            status.stopped = status.silent and peer in self.neighbours and self.neighbours[peer].is_stopped()
        if self.rank != 0 and not (self._peers[0].silent or self._peers[0].ended):
            self._judge.look({}, now)
            return  # rank 0 judges, for as long as it can
        if own.ended:  # rank 0 is only staying for the others' sake
            if not any(status.stopped for status in self._peers.values()):
                own.wait = None
            else:
                own = replace(own, ended=False, wait=Wait("the end of the job", no_timeout=True))
        statuses = {**self._peers, self.rank: own}
        stall = self._judge.look(statuses, now)
        if stall is None or stall.seconds < warn_after(self.timeout):
            self._warned = False
        if stall is None:
            return
        if stall.hopeless:
            self._end(stall.hopeless)
        elif stall.seconds > self.timeout + (self.rank > 1):
            report = self._describe(stall, statuses)
            self._end(f"{report}\nThe job is ended. If that wait is normal, raise {settings.TIMEOUT}.", stall=stall)
        elif stall.seconds >= warn_after(self.timeout) and not self._warned and self.rank < 2:
            self._warned = True
            say(f"warning: {self._describe(stall, statuses)}")

    def _describe(self, stall: Stall, statuses: dict[int, Status]) -> str:
        for rank in stall.awaited[:3]:
            status = statuses[rank]
            if status.silent and not status.stopped and rank in self.neighbours:
                status.stack = self.neighbours[rank].stack() or status.stack
        return describe(stall, statuses)

    def _report(self, text: str, told: bool = False) -> None:
        with self._lock:
            if not self.over.is_set() and not settings.leave_report(f"fastai_dist: {text}\n") and not told:
                say(text)
            self.over.set()

    def _announce(self, text: str, told: bool = False) -> None:
        self._report(text, told)
        self._send({"abort": text})

    def _end(self, text: str, told: bool = False, stall: Stall | None = None) -> NoReturn:
        """End this process, whatever its main thread is in."""
        if told:
            self._report(text, told)
        else:
            self._announce(text)
        for rank in stall.awaited if stall else ():
            if rank in self.neighbours and rank in self._peers and self._peers[rank].silent:
                self.neighbours[rank].kill()  # it cannot hear us
        threading.Thread(target=_flush, daemon=True).start()
        # Launchers blame the rank that exits first, so the sound ones are slower. One that is leaving by itself
        # gets the time to run its exit handlers.
        time.sleep(3 if self.leaving else 0.4)
        ours = settings.REPORT_FILE in os.environ
        os._exit(settings.FOLLOWER_EXIT_CODE if ours and not self.leaving else 1)


def _has_room(line: socket.socket) -> bool:
    poller = select.poll()
    poller.register(line, select.POLLOUT)
    return bool(poller.poll(0))


def _flush() -> None:
    with suppress(Exception):
        sys.stdout.flush()
        sys.stderr.flush()


def _notice_dead_machine(line: socket.socket) -> None:
    """A machine that loses power closes nothing; with keep-alive probes, the kernel gives up on it."""
    line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 6)):
        if hasattr(socket, option):
            line.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
