"""Showing in the caller what its workers print and warn."""

import sys
import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait

from ..compat.patching import patched_attributes
from ..launchers.ranks.console import other_ranks
from ..launchers.ranks.output import LineBuffer, format_lines, read_some
from .channel import CallOutcome


class WorkerOutput:
    """Reads one worker's stdout and stderr, and writes their whole lines to the caller's."""

    def __init__(self, rank: int, stdout: int, stderr: int) -> None:
        self.mode = "hide"  # that of `other_ranks` during a call
        self.hidden_lines: deque[str] = deque(maxlen=15)  # the latest, which may explain a death
        self.pipes = {stdout: ("stdout", LineBuffer()), stderr: ("stderr", LineBuffer())}  # that are still open
        self._rank = rank

    def read(self) -> None:
        """Show what the worker has printed so far, without blocking."""
        ready = wait(list(self.pipes), 0)
        for descriptor, (stream, buffer) in list(self.pipes.items()):
            if descriptor not in ready:
                continue
            if data := read_some(descriptor):
                self._show(stream, buffer.feed(data))
            else:
                del self.pipes[descriptor]

    def _show(self, stream: str, lines: bytes) -> None:
        if shown := format_lines(lines, self._rank, self.mode):
            with suppress(Exception):  # a closed stream must not end the supervisor's thread
                getattr(sys, stream).write(shown.decode(errors="replace"))
        else:
            self.hidden_lines.extend(lines.decode(errors="replace").splitlines())


@contextmanager
def forwarding_warnings(outcomes: Mapping[int, CallOutcome], seen: set[str]) -> Iterator[None]:
    """After the block, give each warning in the workers' `outcomes` that the caller has not given itself.

    `seen` collects the texts of all warnings that have been shown, so that none is repeated in a later call.
    """
    show = warnings.showwarning

    def record(message: Warning | str, *args: object, **kwargs: object) -> None:
        seen.add(str(message))
        show(message, *args, **kwargs)  # type: ignore[arg-type]

    with patched_attributes(warnings, showwarning=record):
        yield
    if other_ranks() == "hide":
        return
    for rank, outcome in outcomes.items():
        for text in outcome.warnings:
            if text not in seen:
                seen.add(text)
                warnings.warn(f"rank {rank}: {text}", stacklevel=1)
