"""The interface between a session and its steps: what a step is given, and how it is driven."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from fastai.learner import Learner

from ..data.loader import DistributedDL
from ..data.prefetcher import EpochPlan, Prefetcher
from ..global_batch.state import GlobalBatchState
from ..model.placement import Placement
from ..options import Options
from .callbacks.caller import CallbackCaller
from .callbacks.cancels import Call
from .metadata import CheckpointRequest

WithEvents = Callable[[Call], None]  # runs a function between a stage's `before_` and `after_` events


class Step(Protocol):
    """Runs the batches of one pass, inside fastai's own loop. Each `body` is fastai's code for that stage."""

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


class CheckpointHooks(Protocol):
    """Saves and resumes a fit. Every rank must call each method, unless its docstring says that it is local."""

    def before_fit(self) -> None:
        """Refuse a fit that must not begin, before any callback has overwritten a file."""

    def before_epochs(self) -> int:
        """Resume from a checkpoint if there is one, and return the first epoch to run."""

    def run_training(self, batches: Call) -> None:
        """Run the batches of a training pass, unless an earlier run has finished them."""

    def resumed_plan(self) -> EpochPlan | None:
        """Return the sampler's saved state, if this training pass is being resumed."""

    def before_batches(self) -> None:
        """Prepare for the first batch of a pass."""

    def request(self) -> CheckpointRequest:
        """Return this rank's reasons to save. This is local."""

    def after_step(self, prefetcher: Prefetcher, request: CheckpointRequest, flush: Call, /) -> None:
        """Save after an optimizer step, if a checkpoint is due. `flush` must be called before saving."""

    @property
    def can_stop_evaluation(self) -> bool:
        """Whether a signal may end an evaluation that begins now, because the state from before it can be saved."""

    def has_signal(self) -> bool:
        """Return whether some rank has had a signal to stop. This is local."""

    def after_evaluation(self) -> None:
        """Save and exit, if a signal came during an evaluation that may be stopped."""

    def after_epoch(self) -> None:
        """Save at the end of an epoch, if a checkpoint is due."""

    def after_fit(self) -> None:
        """Save the finished fit."""

    def close(self) -> None:
        """Release what the fit holds, whether it has succeeded or failed. This is local."""


@dataclass(frozen=True)
class PassSetup:
    """What a step needs for one pass over a loader."""

    learn: Learner
    options: Options
    dl: DistributedDL
    prefetcher: Prefetcher
    callbacks: CallbackCaller
    placement: Placement
    state: GlobalBatchState | None  # None in a single process
    checkpoints: CheckpointHooks | None  # in an evaluation, only if a signal may end it
