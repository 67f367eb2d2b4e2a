"""The deadline after which the agent kills the ranks that are still running."""

import math

from ... import settings
from ...common.clock import AwakeClock

GRACE_SECONDS = 30.0  # as under torchrun


class Deadline:
    """One attempt's deadline, of which there is none until a rank fails or a signal comes.

    After a signal the ranks get `shutdown_timeout` seconds to save and end. If that is None they get `GRACE_SECONDS`,
    counted from the last moment at which they were saving.
    """

    def __init__(self, shutdown_timeout: float | None) -> None:
        self._shutdown_timeout = shutdown_timeout
        self._clock = AwakeClock()
        self._end = math.inf
        self._grace_end = math.inf
        self._latest_grace_end = math.inf

    def end_in(self, seconds: float) -> None:
        """Bring the deadline forward to `seconds` from now, even if the ranks are saving."""
        self._end = min(self._end, self._clock.now() + seconds)

    def begin_grace(self) -> None:
        """Start the grace period, in which the ranks may save, unless it has started."""
        if self._grace_end < math.inf:
            return
        if self._shutdown_timeout is None:
            self._grace_end = self._clock.now() + GRACE_SECONDS
            self._latest_grace_end = self._grace_end + settings.timeout()  # a save can hang too
        else:
            self._grace_end = self._clock.now() + self._shutdown_timeout
            self._latest_grace_end = self._grace_end

    def extend_grace(self) -> None:
        """Restart the default grace period, because a rank is still saving."""
        if self._shutdown_timeout is None:
            self._grace_end = min(self._clock.now() + GRACE_SECONDS, self._latest_grace_end)

    @property
    def is_in_grace(self) -> bool:
        """Whether the deadline is the end of the grace period."""
        return self._grace_end < self._end

    def seconds_left(self) -> float:
        """Return the seconds until the deadline; negative once it has passed."""
        return min(self._end, self._grace_end) - self._clock.now()
