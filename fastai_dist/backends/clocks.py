"""Clocks that say when a device reached a point in its work, without making the host wait for it."""

from __future__ import annotations

import time
from typing import Any

import torch


class Clock:
    """The host's clock, for a device that does its work at once."""

    def mark(self) -> Any:
        """Return a mark after all the work that has been queued so far, or None if that cannot be timed."""
        return time.perf_counter()

    def has_passed(self, mark: Any) -> bool:
        """Return whether the device has reached `mark`."""
        return True

    def wait_for(self, mark: Any) -> None:
        """Block until the device has reached `mark`."""

    def seconds_between(self, start: Any, end: Any) -> float:
        """Return the time between two marks that have passed."""
        return float(end - start)


class CudaClock(Clock):
    """A clock whose marks are CUDA events. A wait on the host counts only if the GPU ran out of work meanwhile."""

    def mark(self) -> torch.cuda.Event | None:
        if torch.cuda.is_current_stream_capturing():
            return None  # an event inside a CUDA graph cannot be queried
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def has_passed(self, mark: torch.cuda.Event) -> bool:
        return bool(mark.query())

    def wait_for(self, mark: torch.cuda.Event) -> None:
        mark.synchronize()

    def seconds_between(self, start: torch.cuda.Event, end: torch.cuda.Event) -> float:
        return float(start.elapsed_time(end)) / 1000
