"""Where a rank's time goes: a stopwatch for `ThroughputCallback`, and names for our own work in torch.profiler."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from torch.profiler import record_function

from ..backends.clocks import Clock
from ..compat.pytorch.torch_internals import is_profiling

P = ParamSpec("P")
T = TypeVar("T")

# A rank's activities. Any other is a wait for the other ranks, and is named by what is waited for.
DATA = "data"
COMPUTING = "computing"

_NOT_A_WAIT = "the backward pass"  # to the watchdog it is one, since collectives may hide in it
_STEPS_KEPT = 1000
_running: "Stopwatch | None" = None


class Stopwatch:
    """Adds up the time that a device spends in each activity. Only `finish` makes the host wait."""

    def __init__(self, clock: Clock) -> None:
        self.seconds: dict[str, float] = defaultdict(float)  # by activity
        self.waits_by_step: deque[float] = deque([0.0], _STEPS_KEPT)  # seconds, in each of the latest steps
        self.activity: str | None = None  # None while the stopwatch is not running
        self._clock = clock
        self._marks: deque[tuple[Any, str | None, bool]] = deque()  # a clock mark, the next activity, `ends_step`

    @contextmanager
    def running(self, activity: str) -> Iterator[None]:
        """Count a block as `activity`. A wait for other ranks inside it counts under its own name."""
        global _running
        outer = _running
        _running = self
        self.switch(activity)
        try:
            yield
        finally:
            _running = outer
            self.switch(None)

    def switch(self, activity: str | None, ends_step: bool = False) -> None:
        """Count the time from now on as `activity`."""
        self.activity = activity
        if (mark := self._clock.mark()) is not None:
            self._marks.append((mark, activity, ends_step))
        if ends_step:
            self._add_up()

    def finish(self) -> None:
        """Wait for the device, so that `seconds` is complete."""
        if self._marks:
            self._clock.wait_for(self._marks[-1][0])
        self._add_up()

    def _add_up(self) -> None:
        """Add the intervals that the device has completed to `seconds`."""
        marks = self._marks
        while len(marks) > 1 and self._clock.has_passed(marks[1][0]):
            start, activity, ends_step = marks.popleft()
            if ends_step:
                self.waits_by_step.append(0.0)
            if activity is not None:
                seconds = self._clock.seconds_between(start, marks[0][0])
                self.seconds[activity] += seconds
                if activity not in (DATA, COMPUTING):
                    self.waits_by_step[-1] += seconds


class _TimedWait:
    """Wraps a wait, to show it to the stopwatch and the profiler. It is a class, since a generator is slower."""

    __slots__ = ("_outer", "_range", "_stopwatch", "_wait", "_what")

    def __init__(self, what: str, wait: AbstractContextManager[None]) -> None:
        self._what = what
        self._wait = wait
        self._stopwatch = _running
        self._range = record_function(f"fastai_dist: waiting for {what}") if is_profiling() else None

    def __enter__(self) -> None:
        self._wait.__enter__()
        if self._range:
            self._range.__enter__()
        if self._stopwatch:
            self._outer = self._stopwatch.activity
            self._stopwatch.switch(self._what)

    def __exit__(self, *exception: Any) -> None:
        try:
            if self._stopwatch:
                self._stopwatch.switch(self._outer)
            if self._range:
                self._range.__exit__(*exception)
        finally:
            self._wait.__exit__(*exception)


def timed_wait(what: str, wait: AbstractContextManager[None]) -> AbstractContextManager[None]:
    """Wrap the context `wait`, so that a running stopwatch or profiler sees it as a wait for `what`."""
    if (_running is None and not is_profiling()) or what == _NOT_A_WAIT:
        return wait
    return _TimedWait(what, wait)


def profiled(name: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Decorate a function so that torch.profiler shows it as "fastai_dist: `name`".

    `record_function` is slow even with no profiler, so it is only used while one runs.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @wraps(function)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
            if not is_profiling():
                return function(*args, **kwargs)
            with record_function(f"fastai_dist: {name}"):
                return function(*args, **kwargs)

        return wrapper

    return decorate
