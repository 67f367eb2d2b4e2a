"""Forwarding the ranks' output in whole lines, with rank 0's progress bar live on a terminal."""

import os
import re
import select
import selectors
import shutil
import struct
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from .console import other_ranks

_DRAWN_OVER = re.compile(rb"^[^\n]*\r(?=[^\r\n])", re.MULTILINE)  # a progress bar's earlier states
_LINE = re.compile(rb"[^\n]*\n")
_ERROR = re.compile(r"error|exception|assert|what\(\)", re.IGNORECASE)
_NOT_A_CAUSE = ("fastai_dist:", "frame #", "Exception raised from", "Fatal Python error", "File ")
_TAIL_BYTES = 1 << 16  # of a rank's stderr, in which its last error is looked for
_LONGEST_BAR = 2048  # bytes; a longer unfinished line is not erased and drawn again
_POLL_SECONDS = 0.2
_PATIENCE_POLLS = 15  # that a write may take after a signal

stopping = threading.Event()  # the launcher has had a signal


def open_terminal() -> tuple[int, int]:
    """Return the reading and writing ends of a raw pseudo-terminal that is as wide as ours."""
    import fcntl  # Windows has none of these, and imports this module too
    import termios
    import tty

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


def write_all(descriptor: int, data: bytes) -> OSError | None:
    """Write all of `data`, to a non-blocking descriptor too. An error is returned, since it must not end a job."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
        except OSError as error:
            return error
    return None


class LineBuffer:
    """Cuts a stream into whole lines, in linear time. Of a line that is redrawn, only the last state is kept."""

    def __init__(self) -> None:
        self.unfinished = bytearray()

    def feed(self, data: bytes) -> bytes:
        """Add `data`, and return the lines that it completes."""
        if self.unfinished.endswith(b"\r"):  # only the next byte tells a redraw from a line end
            self.unfinished.pop()
            data = b"\r" + data
        if _DRAWN_OVER.match(data):
            self.unfinished.clear()
        complete, newline, rest = _DRAWN_OVER.sub(b"", data).rpartition(b"\n")
        if not newline:
            self.unfinished += rest
            return b""
        lines = b"".join((self.unfinished, complete, newline))
        self.unfinished = bytearray(rest)
        return lines


def format_lines(lines: bytes, rank: int, mode: str) -> bytes:
    """Return a rank's whole lines as `--other-ranks MODE` shows them: as they are, labelled, or not at all."""
    if mode == "label":
        return b"".join(b"[rank %d] %s" % (rank, line) for line in _LINE.findall(lines))
    return b"" if mode == "hide" else lines


class _Destination:
    """The launcher's stdout or stderr, or a log file. After a failed write it says so once, and drops the rest.

    A write waits for the reader, and so holds the ranks up. Once the launcher is `stopping`, what nobody reads is
    dropped, so that the ranks can save and the launcher can end. A blocked write cannot be cancelled, hence the thread.
    """

    def __init__(self, name: str, descriptor: int) -> None:
        self.descriptor = descriptor
        self._name = name
        self._failed = False
        self._thread = ThreadPoolExecutor(1)
        self._unread: Future[OSError | None] | None = None  # the last write that was not waited for to the end

    def write(self, data: bytes) -> None:
        if not data or self._failed or (self._unread and not self._unread.done()):
            return
        written = self._thread.submit(write_all, self.descriptor, data)
        polls_left = _PATIENCE_POLLS
        while not wait([written], _POLL_SECONDS).done:
            polls_left -= stopping.is_set()
            if not polls_left:
                self._unread = written
                say(f"fastai_dist: nobody reads {self._name}. What it does not take is dropped.\n")
                return
        if error := written.result():
            self._failed = True
            _say_unwritable(self._name, error)


_stderr = _Destination("standard error", 2)


def say(text: str) -> None:
    """Write to the launcher's stderr. After a signal, this does not wait for a reader that is stuck."""
    _stderr.write(text.encode(errors="replace"))


def _say_unwritable(name: str, error: OSError) -> None:
    say(f"fastai_dist: cannot write to {name} ({error.strerror}). The job goes on without it.\n")


@dataclass
class _RankOutput:
    """One rank's stdout or stderr."""

    target: _Destination
    log: _Destination | None
    live: bool  # its unfinished line is shown
    rank: int
    mode: str  # of `format_lines`
    buffer: LineBuffer = field(default_factory=LineBuffer)
    erased: bool = False  # its unfinished line has been taken off the screen
    tail: bytes = b""  # its last lines
    closed: threading.Event = field(default_factory=threading.Event)


class OutputForwarder:
    """Forwards one attempt's output. `connect` each rank, `start`, and `finish` once the ranks are dead."""

    def __init__(self, log_dir: Path | None, append: bool) -> None:
        self._log_dir = log_dir
        self._mode = os.O_APPEND if append else os.O_APPEND | os.O_TRUNC
        self._targets = [_Destination("standard output", 1), _stderr]
        self._logs: list[_Destination] = []
        self._stderr_of: dict[int, _RankOutput] = {}
        self._selector = selectors.DefaultSelector()
        self._on_screen: _RankOutput | None = None  # whose unfinished line the cursor is in
        self._finishing = False
        self._thread = threading.Thread(target=self._run, daemon=True)

    def connect(self, rank: int) -> list[int]:
        """Return the descriptors for this rank's stdout and stderr. The caller closes them."""
        log = self._open_log(rank)
        mode = other_ranks() if rank else "show"
        ends = []
        for target in self._targets:
            live = rank == 0 and os.isatty(target.descriptor)
            reader, writer = open_terminal() if live else os.pipe()
            stream = _RankOutput(target, log, live, rank, mode)
            self._selector.register(reader, selectors.EVENT_READ, stream)
            ends.append(writer)
        self._stderr_of[rank] = stream
        return ends

    def start(self) -> None:
        """Start the forwarding thread."""
        self._thread.start()

    def last_error(self, rank: int) -> str:
        """Return the last line on a dead rank's stderr that reads as an error, or ""."""
        stream = self._stderr_of[rank]
        stream.closed.wait(2)
        lines = [line.strip() for line in stream.tail.decode(errors="replace").splitlines()]
        errors = [line for line in lines if _ERROR.search(line) and not line.startswith(_NOT_A_CAUSE)]
        return errors[-1][:300] if errors else ""

    def finish(self, report: str = "") -> None:
        """Pass on what is left, then add `report` to the first rank's log."""
        self._finishing = True
        self._thread.join()
        self._selector.close()
        for log in self._logs[:1]:
            log.write(report.encode(errors="replace"))
        for log in self._logs:
            with suppress(OSError):  # a network file system repeats a write's error here
                os.close(log.descriptor)

    def _open_log(self, rank: int) -> _Destination | None:
        if self._log_dir is None:
            return None
        path = str(self._log_dir / f"rank-{rank}.log")
        try:
            self._logs.append(_Destination(path, os.open(path, os.O_WRONLY | os.O_CREAT | self._mode, 0o666)))
        except OSError as error:
            _say_unwritable(path, error)
            return None
        return self._logs[-1]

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
        if key.data.buffer.unfinished.strip():  # a bar that has wiped itself leaves only blanks
            self._forward(key.data, b"\n")
        self._selector.unregister(key.fd)
        os.close(key.fd)
        key.data.closed.set()

    def _forward(self, stream: _RankOutput, data: bytes) -> None:
        if stream.live:
            if self._on_screen is not stream:
                self._erase()
                self._redraw(stream)
            stream.target.write(data)
        lines = stream.buffer.feed(data)
        if stream.target is _stderr:
            stream.tail = (stream.tail + lines)[-_TAIL_BYTES:]
        if stream.log:
            stream.log.write(lines)
        if stream.live:
            self._on_screen = stream if stream.buffer.unfinished else None
        elif lines := format_lines(lines, stream.rank, stream.mode):
            covered = self._erase() if os.isatty(stream.target.descriptor) else None
            stream.target.write(lines)
            if covered:
                self._redraw(covered)

    def _erase(self) -> _RankOutput | None:
        """Take the unfinished line off the screen, and return the stream that it belongs to."""
        stream = self._on_screen
        if stream is None:
            return None
        line = stream.buffer.unfinished
        stream.erased = len(line) <= _LONGEST_BAR
        if stream.erased:
            stream.target.write(b"\r" + b" " * len(line.decode(errors="replace").rstrip()) + b"\r")
        else:
            stream.target.write(b"\n")
        self._on_screen = None
        return stream

    def _redraw(self, stream: _RankOutput) -> None:
        if stream.erased:
            stream.target.write(bytes(stream.buffer.unfinished))
            stream.erased = False
            self._on_screen = stream
