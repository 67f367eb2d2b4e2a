"""A clock for time limits that stands still while the job is suspended."""

import time

_LONGEST_GAP = 2.0


class AwakeClock:
    """Counts the seconds in which this process ran. Read it often: a long gap counts as a short one."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._last_reading = time.monotonic()

    def now(self) -> float:
        """Return the seconds since the clock was made, without the time spent suspended."""
        reading = time.monotonic()
        self._seconds += min(reading - self._last_reading, _LONGEST_GAP)
        self._last_reading = reading
        return self._seconds
