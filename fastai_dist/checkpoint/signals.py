"""`StopSignals`: SIGTERM and SIGUSR1 during a fit, on which all ranks save and exit."""

import atexit
import signal
import threading
import time
from typing import Any, NoReturn

from .files.team import Team

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]
_ASK_EVERY_SECONDS = 0.5


def signal_name(number: int) -> str:
    """Such as SIGTERM."""
    return signal.Signals(number).name if number in _SIGNALS else "a signal"


class StopSignals:
    """Notes a signal, for the fit to act on when it can."""

    def __init__(self, team: Team) -> None:
        self.number = 0  # of the signal that this rank has had
        self.has_stopped = False
        self._team = team
        self._handlers: dict[int, Any] = {}
        self._asked_at = 0.0

    def install(self) -> None:
        """Handle the signals, if this thread may."""
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._on_signal) for number in _SIGNALS}

    def _on_signal(self, number: int, _: Any) -> None:
        self.number = number

    def agreed(self) -> int:
        """The signal that any rank has had, or 0. All ranks call this together."""
        return max(self._team.all_gather("news of a signal", self.number))

    def is_heard_of(self) -> bool:
        """Whether any rank has had a signal, for ranks that run free. The news takes a moment to spread."""
        job = self._team.job
        if job is None or not (self.number or time.monotonic() - self._asked_at > _ASK_EVERY_SECONDS):
            return bool(self.number)
        self._asked_at = time.monotonic()
        return bool(job.store.add(f"signalled/{job.run_number}", self.number))

    def exit(self, number: int) -> NoReturn:
        """End the script with the code that the signal would have given."""
        self.has_stopped = True
        for later in self._handlers:  # a launcher signals the other ranks once the first has gone
            atexit.register(signal.signal, later, signal.SIG_IGN)
        raise SystemExit(128 + number)

    def close(self) -> None:
        """Put the script's handlers back."""
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self.number and not self.has_stopped:  # too late for a checkpoint, so it has its usual effect
            signal.raise_signal(self.number)
