"""Catching SIGTERM and SIGUSR1 during a fit, so that all ranks can save a checkpoint before they exit."""

import atexit
import signal
import threading
import time
from types import FrameType
from typing import Any, NoReturn

from .files.group import RankGroup

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]
_ASK_EVERY_SECONDS = 0.5


def signal_name(number: int) -> str:
    """Return a name such as "SIGTERM"."""
    return signal.Signals(number).name if number in _SIGNALS else "a signal"


class StopSignals:
    """Records a signal, which the fit acts on at the next point where it can save."""

    def __init__(self, group: RankGroup) -> None:
        self.number = 0  # of the signal that this rank has had
        self.has_stopped = False
        self._group = group
        self._handlers: dict[int, Any] = {}
        self._asked_at = 0.0

    def install(self) -> None:
        """Install the signal handlers. Does nothing outside the main thread, where Python forbids it."""
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._on_signal) for number in _SIGNALS}

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        self.number = number

    def all_gather(self) -> int:
        """Return the number of a signal that any rank has received, or 0. Every rank must call this."""
        return max(self._group.all_gather("the check for a signal", self.number))

    def poll(self) -> bool:
        """Return whether any rank has received a signal. No collective: the store is asked twice a second."""
        job = self._group.job
        if job is None or not (self.number or time.monotonic() - self._asked_at > _ASK_EVERY_SECONDS):
            return bool(self.number)
        self._asked_at = time.monotonic()
        return bool(job.store.add(f"signalled/{job.run_number}", self.number))

    def exit(self, number: int) -> NoReturn:
        """Exit with the code that the signal would have given."""
        self.has_stopped = True
        for later in self._handlers:  # a launcher signals the other ranks once the first has gone
            atexit.register(signal.signal, later, signal.SIG_IGN)
        raise SystemExit(128 + number)

    def close(self) -> None:
        """Restore the script's own handlers."""
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self.number and not self.has_stopped:  # too late for a checkpoint, so it has its usual effect
            signal.raise_signal(self.number)
