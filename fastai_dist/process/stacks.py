"""Looking into ranks: the stack of this one, and the state of another on the same machine."""

import faulthandler
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from ..errors import DistributedError

_DUMP_SIGNAL = getattr(signal, "SIGRTMAX", None)  # Linux only, and of no use to anyone else
_WAITING_PACKAGES = ("torch", "torch_xla", "fastai_dist", "contextlib", "threading")
_PACKAGE = f"{Path(__file__).parent.parent}{os.sep}"
_dump = None


def is_ours(frame: traceback.FrameSummary) -> bool:
    return frame.filename.startswith(_PACKAGE)


def without_ours(frames: Sequence[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    """Our wrappers would double the length of a stack. Those at its end stay: they are where it happened."""
    last = max((index for index, frame in enumerate(frames) if not is_ours(frame)), default=0)
    return [frame for index, frame in enumerate(frames) if index > last or not is_ours(frame)]


def format_error(error: BaseException) -> str:
    """A traceback, except for our own errors, whose message says it all."""
    if isinstance(error, DistributedError):
        frames = traceback.extract_tb(error.__traceback__)
        script = [f for f in frames if "site-packages" not in f.filename and not is_ours(f)]
        where = "".join(traceback.format_list([f for f in script if not f.filename.startswith("<")][-1:]))
        return f"{where}{type(error).__name__}: {error}"
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = without_ours(report.stack)
    return "".join(report.format()).rstrip()


def stack_of(thread: int) -> str:
    frame = sys._current_frames().get(thread)
    return "".join(traceback.format_list(without_ours(traceback.extract_stack(frame))[-12:])) if frame else ""


def in_user_code(thread: int) -> bool:
    """A backward pass counts as a wait, unless the rank is held up in a hook of the user's."""
    frame = sys._current_frames().get(thread)
    return frame is not None and frame.f_globals.get("__name__", "").split(".")[0] not in _WAITING_PACKAGES


@dataclass(frozen=True)
class Handle:
    """Names a process so that it is not mistaken for one on another machine with the same id."""

    pid: int
    born: float
    dump: int | None  # the descriptor to which it dumps its stack when signalled

    @classmethod
    def own(cls) -> "Handle":
        global _dump
        if _DUMP_SIGNAL:
            _dump = tempfile.TemporaryFile()  # noqa: SIM115 - kept for the life of the process
            faulthandler.register(_DUMP_SIGNAL, _dump, all_threads=False)
        return cls(os.getpid(), psutil.Process().create_time(), _dump.fileno() if _dump else None)

    def _process(self) -> psutil.Process:
        process = psutil.Process(self.pid)
        if process.create_time() != self.born:
            raise psutil.NoSuchProcess(self.pid)
        return process

    def is_stopped(self) -> bool:
        with suppress(psutil.Error):
            return self._process().status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return False

    def kill(self) -> None:
        with suppress(psutil.Error):
            self._process().kill()

    def stack(self) -> str:
        """The stack of a rank that holds the GIL. faulthandler writes it from a signal handler, which needs none."""
        with suppress(psutil.Error, OSError):
            if self.dump is not None and _DUMP_SIGNAL:
                dump = Path(f"/proc/{self.pid}/fd/{self.dump}")
                seen = dump.stat().st_size
                self._process().send_signal(_DUMP_SIGNAL)
                time.sleep(0.2)
                return "\n".join(dump.read_bytes()[seen:].decode(errors="replace").splitlines()[:13])
        return ""
