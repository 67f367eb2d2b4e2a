"""What the three kinds of step have in common: how a session drives one, and what it gives one to work with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from fastai.learner import Learner

from ..data.feed import Feed, Plan
from ..data.loader import DistributedDL
from ..global_batch.state import GlobalBatchState
from ..model.placement import Placement
from ..options import Options
from .callbacks import CallbackCaller
from .cancels import Call
from .record import CheckpointRequest

WithEvents = Callable[[Call], None]  # fastai's `_with_events` for one stage, lacking only the function to run inside


class CheckpointHooks(Protocol):
    """Keeps the checkpoints of a fit. All ranks call each method together, unless it says otherwise."""

    def before_fit(self) -> None:
        """Refuse a fit that must not begin, before any callback has overwritten a file."""

    def before_epochs(self) -> int:
        """Resume, if there is a checkpoint. Returns the first epoch to run."""

    def run_training(self, batches: Call) -> None:
        """Run the batches of a training pass, unless an earlier run has."""

    def resumed_plan(self) -> Plan | None:
        """The plan of the training pass that is being resumed, if this is one."""

    def before_batches(self) -> None:
        """A training pass is about to run its first batch."""

    def request(self) -> CheckpointRequest:
        """This rank's reasons to save. A rank calls this alone."""

    def after_step(self, feed: Feed, request: CheckpointRequest, settle: Call) -> None:
        """A batch that stepped the optimizer is over. Call `settle` before saving."""

    @property
    def can_stop_evaluation(self) -> bool:
        """Whether the state from before an evaluation that begins now can be saved, so that a signal may end it."""

    def has_signal(self) -> bool:
        """Whether some rank has had a signal. A rank calls this alone."""

    def after_evaluation(self) -> None:
        """Such an evaluation is over, or was cut short. If there has been a signal, save and exit."""

    def after_epoch(self) -> None:
        """An epoch is over."""

    def after_fit(self) -> None:
        """The fit is over."""

    def close(self) -> None:
        """The fit is over, or has failed. A rank calls this alone."""


@dataclass(frozen=True)
class PassSetup:
    """What a step needs for one pass over a loader."""

    learn: Learner
    options: Options
    dl: DistributedDL
    feed: Feed
    callbacks: CallbackCaller
    placement: Placement
    state: GlobalBatchState | None  # None in a world of one
    checkpoints: CheckpointHooks | None  # in an evaluation, only if a signal may end it


class Step(Protocol):
    """Runs the batches of one pass, inside fastai's own loop."""

    in_batch: bool

    def run(self, all_batches: Call) -> None:
        """Run the pass. `all_batches` is fastai's loop over `learn.dl`."""

    def batch(self, with_events: WithEvents, body: Call) -> None:
        """Run one batch."""

    def event(self, name: str) -> None:
        """Call the callbacks for an event within the batch."""

    def backward(self, body: Call) -> None:
        """Run the backward pass."""

    def step(self, body: Call) -> None:
        """Step the optimizer."""
