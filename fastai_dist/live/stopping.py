"""Ending a call early without ending its process: after a whole step on all ranks if possible, else at once."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import NamedTuple

from fastai.learner import Learner

from ..backends.base import Backend

Body = Callable[[], object]  # what `Learner._with_events` runs between two events
current: "Stopper | None" = None  # during a call


class Position(NamedTuple):
    """How far a call has come. All ranks count alike."""

    steps: int = 0  # of the optimizer
    batches: int = 0  # that have ended since the last step


class Stopper:
    """Raises KeyboardInterrupt in one rank's call: at the position `stop_at`, or on SIGINT.

    When all ranks stop at one position, each has made every collective call that another has, so the process groups
    can be destroyed in good order.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.position = Position()
        self.stop_at: Position | None = None
        self.is_step_done: Callable[[], bool] | None = None  # on the device, for the latest step
        self.may_step = True
        self._is_stepping = False
        self._is_armed = False
        self._pid = os.getpid()
        self._outer_error = sys.exc_info()[1]

    def before_batch(self, training: bool) -> None:
        """Do nothing. The caller's subclass chooses `stop_at` here."""

    def after_batch(self) -> None:
        """Do nothing. A worker's subclass receives `stop_at` here."""

    def run_stage(self, with_events: Callable[[Body], None], body: Body, stage: str, learn: Learner) -> None:
        """Run a stage of the training loop, count it if it is a batch or a step, and raise at `stop_at`."""
        if stage == "step":
            with_events(partial(self._step, body))
        elif stage == "batch":
            self.before_batch(learn.training)
            with_events(body)
            self.position = Position(self.position.steps, self.position.batches + 1)
            self.after_batch()
            if self.stop_at is not None and self.position >= self.stop_at:
                raise KeyboardInterrupt
        else:
            with_events(body)

    def _step(self, step_optimizer: Body) -> None:
        if not self.may_step:
            raise KeyboardInterrupt
        self._is_stepping = True
        try:
            step_optimizer()
        finally:
            self._is_stepping = False
        self.is_step_done = self.backend.record_event()
        self.position = Position(self.position.steps + 1, 0)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Handle SIGINT, and count the batches of this process."""
        global current
        before = signal.signal(signal.SIGINT, self._on_signal)
        current = self
        try:
            yield
        finally:
            current = None
            signal.signal(signal.SIGINT, signal.SIG_DFL if before is None else before)

    @contextmanager
    def armed(self) -> Iterator[None]:
        """Let SIGINT raise in this block only, so that the clean-up after it always runs."""
        self._is_armed = True
        try:
            yield
        finally:
            self._is_armed = False

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        # A loader's workers inherit this handler, and Jupyter signals them too. The loader ends them.
        if os.getpid() == self._pid and self.must_raise(frame) and self._is_armed and not self._is_stepping:
            raise KeyboardInterrupt

    def must_raise(self, frame: FrameType | None) -> bool:
        """Return whether a SIGINT raises now. It does not while another exception unwinds, whose clean-up must run."""
        return sys.exc_info()[1] is self._outer_error
