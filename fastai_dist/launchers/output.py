"""Forwarding the ranks' output in whole lines, with rank 0's progress bar live on a terminal."""

import fcntl
import os
import re
import select
import selectors
import shutil
import struct
import termios
import threading
import tty
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_DRAWN_OVER = re.compile(rb"^[^\n]*\r(?=[^\r\n])", re.MULTILINE)  # a progress bar's earlier states


def open_terminal() -> tuple[int, int]:
    """The reading and writing ends of a pseudo-terminal that is as wide as ours, and changes no byte."""
    reader, writer = os.openpty()
    tty.setraw(writer)
    columns, rows = shutil.get_terminal_size((100, 24))
    fcntl.ioctl(writer, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
    return reader, writer


def read_some(descriptor: int) -> bytes:
    """Read what is available. Returns no bytes at the end, which a pseudo-terminal reports as an error."""
    try:
        return os.read(descriptor, 1 << 16)
    except OSError:
        return b""


def write_all(descriptor: int, data: bytes) -> None:
    """Write all of `data`, to a non-blocking descriptor too."""
    with suppress(OSError):  # a reader that has left, as `head` does, is no reason to end the job
        while data:
            try:
                data = data[os.write(descriptor, data) :]
            except BlockingIOError:
                select.select([], [descriptor], [])


@dataclass
class _RankOutput:
    """One rank's stdout or stderr."""

    target: int  # the launcher's descriptor that it goes to
    log: int | None
    live: bool  # its unfinished line is shown
    unfinished: bytes = b""


class OutputForwarder:
    """Forwards one attempt's output. `connect` each rank, `start`, and `finish` once the ranks are dead."""

    def __init__(self, log_dir: Path | None, append: bool) -> None:
        self._log_dir = log_dir
        self._mode = os.O_APPEND if append else os.O_APPEND | os.O_TRUNC
        self._logs: list[int] = []
        self._selector = selectors.DefaultSelector()
        self._on_screen: _RankOutput | None = None  # whose unfinished line the cursor is in
        self._finishing = False
        self._thread = threading.Thread(target=self._run, daemon=True)

    def connect(self, rank: int) -> list[int]:
        """The descriptors for this rank's stdout and stderr. The caller closes them."""
        log = None
        if self._log_dir:
            log = os.open(self._log_dir / f"rank-{rank}.log", os.O_WRONLY | os.O_CREAT | self._mode, 0o666)
            self._logs.append(log)
        ends = []
        for target in (1, 2):
            live = rank == 0 and os.isatty(target)
            reader, writer = open_terminal() if live else os.pipe()
            self._selector.register(reader, selectors.EVENT_READ, _RankOutput(target, log, live))
            ends.append(writer)
        return ends

    def start(self) -> None:
        """Start the forwarding thread."""
        self._thread.start()

    def finish(self, report: str = "") -> None:
        """Pass on what is left, then add `report` to the first rank's log."""
        self._finishing = True
        self._thread.join()
        self._selector.close()
        for log in self._logs[:1]:
            write_all(log, report.encode(errors="replace"))
        for log in self._logs:
            os.close(log)

    def _run(self) -> None:
        while self._selector.get_map():
            finishing = self._finishing
            ready = [key for key, _ in self._selector.select(0.2)]
            for key in ready:
                if data := read_some(key.fd):
                    self._forward(key.data, data)
                else:
                    self._close(key)
            if finishing and not ready:  # something that outlives the ranks holds their pipes open
                for key in list(self._selector.get_map().values()):
                    self._close(key)

    def _close(self, key: selectors.SelectorKey) -> None:
        if key.data.unfinished.strip():  # a bar that has wiped itself leaves only blanks
            self._forward(key.data, b"\n")
        self._selector.unregister(key.fd)
        os.close(key.fd)

    def _forward(self, stream: _RankOutput, data: bytes) -> None:
        shown = stream.unfinished if self._on_screen is stream else b""
        text = stream.unfinished + data
        kept = _DRAWN_OVER.sub(b"", text)
        cut = kept.rfind(b"\n") + 1
        lines = kept[:cut]
        rest = kept[cut:]
        if stream.log is not None:
            write_all(stream.log, lines)
        if stream.live:
            self._erase(unless=stream)
            write_all(stream.target, text[len(shown) :])
            self._on_screen = stream if rest else None
        elif lines:
            covered = self._erase() if os.isatty(stream.target) else None
            write_all(stream.target, lines)
            if covered:
                write_all(covered.target, covered.unfinished)
                self._on_screen = covered
        stream.unfinished = rest

    def _erase(self, unless: _RankOutput | None = None) -> _RankOutput | None:
        """Take the unfinished line off the screen, and return whose it was."""
        stream = self._on_screen
        if stream is None or stream is unless:
            return None
        write_all(stream.target, b"\r" + b" " * len(stream.unfinished.decode(errors="replace").rstrip()) + b"\r")
        self._on_screen = None
        return stream
