"""Explaining how ranks have ended, from their exit codes."""

import signal
from collections.abc import Callable

from ... import settings

_CRASHES = ("SIGABRT", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL")  # by name, since Windows imports this module too


def explain_exits(failed: dict[int, int], report: str, last_error: Callable[[int], str]) -> tuple[int, str]:
    """Return a machine's exit code and report.

    `failed` has the exit codes by rank, earliest first. `report` is what the ranks reported themselves, and
    `last_error` gives a rank's last error line.
    """
    rank, code = min(failed.items(), key=lambda item: item[1] == settings.FOLLOWER_EXIT_CODE)
    if code < 0 and (not report or f"rank {rank} died" in report):
        hint = ""
        if code == -signal.SIGKILL:
            hint = " If nobody sent that, the machine ran out of memory."
        elif signal_name(-code) in _CRASHES:
            report = ""  # the other ranks could only guess
            hint = f" Its last error was: {line}" if (line := last_error(rank)) else ""
        report += f"fastai_dist: rank {rank} was killed by {signal_name(-code)}.{hint}\n"
    exit_code = 128 - code if code < 0 else code
    return exit_code, report or f"fastai_dist: rank {rank} exited with code {code}.\n"


def signal_name(number: int) -> str:
    """Return a signal's name, such as SIGTERM, or "signal 35" for one that has none."""
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
