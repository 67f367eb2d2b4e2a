"""A clock for time limits that stands still while the job is suspended."""

import time


class AwakeClock:
    """Counts the seconds in which this process ran. Read it often: no gap counts for more than `longest_gap`."""

    def __init__(self, longest_gap: float = 2.0) -> None:
        self._longest_gap = longest_gap
        self._seconds = 0.0
        self._last_reading = time.monotonic()

    def now(self) -> float:
        """Return the seconds since the clock was made, without the time spent suspended."""
        reading = time.monotonic()
        self._seconds += min(reading - self._last_reading, self._longest_gap)
        self._last_reading = reading
        return self._seconds
