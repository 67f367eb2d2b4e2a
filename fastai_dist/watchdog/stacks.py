"""Stack traces for reports: of an exception, of this rank's main thread, and of another rank on this machine."""

import faulthandler
import linecache
import os
import re
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import IO, NamedTuple

import psutil

from ..common.user_code import STANDARD_LIBRARY, is_user_file
from ..errors import DistributedError

_DUMP_SIGNAL = getattr(signal, "SIGRTMAX", None)  # Linux only, and of no use to anyone else
_WAITING_PACKAGES = ("torch", "torch_xla", "fastai_dist", "contextlib", "threading")
_PACKAGE = f"{Path(__file__).parent.parent}{os.sep}"
_COLLECTIVE = re.compile("all_|barrier|broadcast|gather|reduce|scatter")
_source_reader: threading.Thread | None = None
_dump: IO[bytes] | None = None  # the file to which faulthandler writes this process's stack


def _is_ours(frame: traceback.FrameSummary) -> bool:
    return frame.filename.startswith(_PACKAGE)


def _without_ours(frames: Sequence[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    """Drop this package's frames, which would double a stack's length. Those at its end stay: it happened there."""
    last = max((index for index, frame in enumerate(frames) if not _is_ours(frame)), default=0)
    return [frame for index, frame in enumerate(frames) if index > last or not _is_ours(frame)]


def shorten_traceback(error: BaseException) -> BaseException:
    """Drop this package's frames from an exception that is raised again. A notebook would show each at length."""
    entries = []
    entry = error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    frames = traceback.extract_tb(error.__traceback__, limit=len(entries))
    is_deliberate = isinstance(error, DistributedError | KeyboardInterrupt)
    kept = {id(frame) for frame in _without_ours(frames) if not (is_deliberate and _is_ours(frame))}
    shortened = None
    for entry, frame in reversed(list(zip(entries, frames))):
        if id(frame) in kept:
            shortened = TracebackType(shortened, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return error.with_traceback(shortened)


def _is_in_script(frame: traceback.FrameSummary) -> bool:
    return is_user_file(frame.filename) and not frame.filename.startswith("<")


def format_error(error: BaseException) -> str:
    """Format an exception with its traceback; for this package's own errors, with only the script's line."""
    if isinstance(error, DistributedError):
        frames = traceback.extract_tb(error.__traceback__)
        where = "".join(traceback.format_list([frame for frame in frames if _is_in_script(frame)][-1:]))
        return f"{where}{type(error).__name__}: {error}"
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = _without_ours(report.stack)
    return "".join(report.format()).rstrip()


class StackSample(NamedTuple):
    """Where a thread was at one moment."""

    stack: str = ""
    in_user_code: bool = False  # its innermost frame is not in a package that waits for other ranks
    collective: str = ""  # the function of torch.distributed that it is blocked in
    at_prompt: bool = False  # of pdb, on a terminal. Without one, nobody may be there to continue.


def sample(thread: int) -> StackSample:
    """Sample the stack of another thread of this process."""
    frame = sys._current_frames().get(thread)  # noqa: SLF001
    if frame is None:
        return StackSample()
    module = frame.f_globals.get("__name__", "")
    name = frame.f_code.co_name
    is_collective = module == "torch.distributed.distributed_c10d" and _COLLECTIVE.match(name)
    walked = [(outer.f_code.co_filename, line, outer.f_code.co_name) for outer, line in traceback.walk_stack(frame)]
    frames = [traceback.FrameSummary(*place, lookup_line=False) for place in reversed(walked)]
    return StackSample(
        stack=_format_stack([*(outer for outer in frames[:-1] if not _is_ours(outer)), frames[-1]][-12:]),
        in_user_code=module.partition(".")[0] not in _WAITING_PACKAGES,
        collective=name if is_collective else "",
        at_prompt=any(map(_is_pdb_prompt, frames)) and os.isatty(0),
    )


def _is_pdb_prompt(frame: traceback.FrameSummary) -> bool:
    return frame.name == "interaction" and frame.filename == f"{STANDARD_LIBRARY}pdb.py"


def _format_stack(frames: list[traceback.FrameSummary]) -> str:
    """Format frames, without the source lines that cannot be read at once: the rank may be stuck on that disk."""
    global _source_reader
    if _source_reader is None or not _source_reader.is_alive():
        _source_reader = threading.Thread(target=lambda: [linecache.getlines(f.filename) for f in frames], daemon=True)
        _source_reader.start()
        _source_reader.join(0.2)
    lines = []
    for frame in frames:
        lines.append(f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}\n')
        if len(linecache.cache.get(frame.filename, ())) > 1 and frame.line:  # an entry of one item is not read yet
            lines.append(f"    {frame.line}\n")
    return "".join(lines)


def ancestors() -> list[psutil.Process]:
    """Return the processes that started this one."""
    with suppress(psutil.Error):
        return psutil.Process().parents()
    return []


def is_stopped(process: psutil.Process) -> bool:
    """Return whether a signal, such as Ctrl-Z's, has stopped the process."""
    with suppress(psutil.Error):
        return process.status() == psutil.STATUS_STOPPED
    return False


@dataclass(frozen=True)
class ProcessHandle:
    """A handle on a rank's process. The start time tells it from one with the same id on another machine."""

    pid: int
    start_time: float
    dump: int | None  # the descriptor to which it dumps its stack when signalled

    @classmethod
    def own(cls) -> "ProcessHandle":
        """Return the handle on this process, and have the process dump its stack when it is signalled."""
        global _dump
        if _DUMP_SIGNAL:
            _dump = tempfile.TemporaryFile()  # noqa: SIM115 - kept for the life of the process
            faulthandler.register(_DUMP_SIGNAL, _dump, all_threads=False)
        return cls(os.getpid(), psutil.Process().create_time(), _dump.fileno() if _dump else None)

    @staticmethod
    def release() -> None:
        """Stop dumping this process's stack when it is signalled."""
        if _DUMP_SIGNAL and _dump:
            faulthandler.unregister(_DUMP_SIGNAL)
            _dump.close()

    def _process(self) -> psutil.Process:
        process = psutil.Process(self.pid)
        if process.create_time() != self.start_time:
            raise psutil.NoSuchProcess(self.pid)
        return process

    def is_stopped(self) -> bool:
        """Return whether SIGSTOP or a debugger has stopped the process."""
        with suppress(psutil.Error):
            return self._process().status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return False

    def kill(self) -> None:
        """Kill the process, if it still runs."""
        with suppress(psutil.Error):
            self._process().kill()

    def stack(self) -> str:
        """Return the process's stack, even if it holds the GIL: faulthandler writes it from a signal handler."""
        with suppress(psutil.Error, OSError):
            if self.dump is not None and _DUMP_SIGNAL:
                dump = Path(f"/proc/{self.pid}/fd/{self.dump}")
                seen = dump.stat().st_size
                self._process().send_signal(_DUMP_SIGNAL)
                time.sleep(0.2)
                return "\n".join(dump.read_bytes()[seen:].decode(errors="replace").splitlines()[:13])
        return ""
