"""The hooks through which a fit saves its checkpoints, resumes from one, and stops on a signal."""

import sys
import time
from contextlib import ExitStack, suppress
from typing import Any

from fastai.callback.core import CancelTrainException
from fastai.callback.tracker import TrackerCallback
from fastai.torch_core import rank_distrib
from torch import nn

from ..data.loader import source_for, unwrap
from ..data.prefetcher import EpochPlan, Prefetcher
from ..data.source import Source, Start
from ..errors import DistributedError
from ..process import rng
from ..step.callbacks.caller import has_user_handler
from ..step.callbacks.cancels import Call
from ..step.metadata import CheckpointRequest
from ..training.announcement import erase_progress_bar
from ..training.session import Session
from . import contents
from .files.group import RankGroup
from .files.plain import from_plain, to_plain
from .files.reading import Checkpoint
from .files.writing import CheckpointSnapshot
from .manager import SAMPLING, CheckpointManager, CheckpointOptions
from .matching import FitMatcher
from .signals import StopSignals, signal_name

_DEFAULT_INTERVAL_SECONDS = 300


class FitCheckpoints:
    """Implements `CheckpointHooks`, which documents each hook, for one fit.

    The hooks are called between events, when no callback is half done.
    """

    def __init__(self, options: CheckpointOptions, session: Session) -> None:
        self.session = session
        self.learn = session.learn
        self.every = options.every
        self.steps = 0
        self._group = RankGroup(session.job)
        self._manager = CheckpointManager(options, session, self._group)
        self._signals = StopSignals(self._group)
        self._saved_at = time.monotonic()
        self._trains = False  # stays False for a fit that an earlier run has finished
        self._is_over = False
        self._has_stepped = False
        self._found: Checkpoint | None = None  # until it has been loaded
        self._skipped: tuple[str, dict[str, Any]] | None = None  # the name and the state of a finished checkpoint
        self._resumed: dict[str, Any] | None = None  # until the pass that it belongs to has begun
        self._training_snapshot: CheckpointSnapshot | None = None  # written only if a signal comes during validation
        self._has_saved_training = False  # there was no memory for its copy, so it was written at once

    # Beginning and resuming

    def before_fit(self) -> None:
        if any(map(nn.parameter.is_lazy, (*self.learn.model.parameters(), *self.learn.model.buffers()))):
            raise DistributedError(
                "The model has lazy layers whose weights do not exist yet, so a checkpoint could not be loaded into "
                "it. Run one batch through it before the fit."
            )
        self._signals.install()
        self._found = self._manager.open()

    def before_epochs(self) -> int:
        self._trains = True
        checkpoint = self._found
        self._found = None
        self._manager.begin(checkpoint)
        first_epoch = self._resume(checkpoint) if checkpoint else 0
        self._epoch_random = rng.get_state(self.session.backend)
        return first_epoch

    def _resume(self, checkpoint: Checkpoint) -> int:
        """Restore the checkpoint's progress and random state, and return the epoch to go on with."""
        learn = self.learn
        state = checkpoint.state
        getattr(learn.dls, "n_inp", None)  # may load an item and so draw random numbers, the first time only
        contents.set_progress(self.learn, state["progress"])
        self._restore_loaders(state)
        rng.set_state(state["random"], self.session.backend)
        self.steps = state["steps"]
        self._resumed = state if state["pass"] else None
        source = str(checkpoint)
        if "fit" not in state:
            source += f" (of format {state['format']}, which cannot show a change to the code or the starting weights)"
        if state["finished"]:
            self._trains = False
            self._skipped = checkpoint.name, state
            for tracker in (cb for cb in learn.cbs if isinstance(cb, TrackerCallback)):
                vars(tracker)["run"] = False  # SaveModelCallback's file may be a later fit's by now
            _print_on_rank0(f"skipping fit {self._manager.fit}, which had finished; its result is from {source}")
            return int(learn.n_epoch)
        _print_on_rank0(
            f"resuming fit {self._manager.fit} in epoch {state['epoch']}, after step {self.steps}, from {source}"
        )
        return int(state["epoch"])

    def _restore_loaders(self, state: dict[str, Any]) -> None:
        for source, saved in zip(self._sources(), state["loaders"]):
            source.set_state(from_plain(saved))

    def _sources(self) -> list[Source]:
        loaders = getattr(self.learn.dls, "loaders", ())
        return [
            source_for(unwrap(dl), 0, 1, self.session.options.split_batches, i == 0) for i, dl in enumerate(loaders)
        ]

    def resumed_plan(self) -> EpochPlan | None:
        if self._resumed is None:
            return None
        saved = from_plain(self._resumed["pass"])
        return EpochPlan(saved["random"], saved["loader"], Start(saved["position"], saved["size"]))

    def before_batches(self) -> None:
        """Restore the state once more in a resumed epoch: before_epoch and before_train have reset some of it."""
        state = self._resumed
        self._resumed = None
        if state is not None:
            contents.set_progress(self.learn, state["progress"])
            self._manager.restore_owned(is_last=True)
            ranks = state["pass"]["ranks"]
            if len(ranks) == self._group.size:
                contents.set_rank_state(self.learn.model, ranks[self._group.rank])
            rng.set_state(ranks[0]["random"], self.session.backend)

    # Training and validation

    def run_training(self, batches: Call) -> None:
        self._drop_training_snapshot()
        state = self._resumed
        if state and "ended" in state["pass"]:
            self._restore_loaders(state)
            self.before_batches()
            is_cancelled = state["pass"]["ended"] == "cancelled"
            self._snapshot_training(is_cancelled)
            if is_cancelled:
                raise CancelTrainException
            return
        try:
            batches()
        except CancelTrainException:
            self._snapshot_training(is_cancelled=True)
            raise
        self._snapshot_training(is_cancelled=False)

    def _snapshot_training(self, is_cancelled: bool) -> None:
        """Prepare the checkpoint that is written if a signal arrives during validation.

        The weights are copied now only if a user's callback, such as an EMA, might change them first. If there is no
        memory for that copy, the checkpoint is written at once.
        """
        snapshot = self._snapshot(self.learn.epoch, {"ended": "cancelled" if is_cancelled else "complete"})
        self._training_snapshot = snapshot
        may_change = self._has_user_handler("after_train", "before_validate")
        if any(self._group.all_gather("the end of training", may_change)):
            self._manager.writer.stage(snapshot)
            if not all(self._group.all_gather("the end of training", snapshot.is_copied)):
                self._training_snapshot = None
                self._has_saved_training = True
                self._write(snapshot)

    def _has_user_handler(self, *events: str) -> bool:
        return any(has_user_handler(callback, event) for callback in self.learn.cbs for event in events)

    def _drop_training_snapshot(self) -> None:
        self._has_saved_training = False
        if self._training_snapshot:
            self._training_snapshot.close()
        self._training_snapshot = None

    def request(self) -> CheckpointRequest:
        is_late = self.every is None and time.monotonic() - self._saved_at > _DEFAULT_INTERVAL_SECONDS
        return CheckpointRequest(is_late or self._manager.writer.error is not None, self._signals.number)

    def after_step(self, prefetcher: Prefetcher, request: CheckpointRequest, flush: Call, /) -> None:
        self.steps += 1
        if request.is_due or request.signal or (self.every and self.steps % self.every == 0):
            flush()
            plan = prefetcher.plan
            position = {
                "random": plan.random,
                "loader": plan.loader,
                "position": prefetcher.position,
                "size": plan.start.size,
            }
            self._write(self._snapshot(self.learn.epoch, position))
            self._stop(request.signal)
        elif not self._has_stepped:  # the optimizer has its state by now
            self._manager.writer.reserve(self._manager.select_tensors(trained=True))
        self._has_stepped = True

    @property
    def can_stop_evaluation(self) -> bool:
        return self._training_snapshot is not None or self._has_saved_training

    def has_signal(self) -> bool:
        return self._signals.poll()

    def after_evaluation(self) -> None:
        snapshot = self._training_snapshot
        if number := self._signals.all_gather():
            self._training_snapshot = None
            if snapshot:
                self._write(snapshot)
            self._stop(number)
        if snapshot and not snapshot.is_copied:  # the callbacks that come next may change the weights
            self._drop_training_snapshot()

    def after_epoch(self) -> None:
        self._drop_training_snapshot()
        self._epoch_random = rng.get_state(self.session.backend)
        number = self._signals.all_gather()
        if number or self.every is None:
            self._write(self._snapshot(self.learn.epoch + 1))
            self._stop(number)

    # Ending

    def after_fit(self) -> None:
        self._drop_training_snapshot()
        if self._trains:
            record = self._manager.run_matcher(SAMPLING, FitMatcher.record_of_end)
            self._epoch_random = rng.get_state(self.session.backend)
            self._write(self._snapshot(self.learn.n_epoch, record_of_end=record or {}))
            self._manager.writer.wait()
        elif self._skipped:
            name, state = self._skipped
            if any(self._group.all_gather("the end of a fit", self._has_user_handler("after_fit"))):
                # The checkpoint is from after that handler, which may have swapped the weights once more.
                self._manager.load(self._manager.reopen(name))
                contents.set_progress(self.learn, {**state["progress"], "learner": {}})
            self._manager.run_matcher(SAMPLING, lambda matcher: matcher.record_skipped(state.get("fit_at_end")))
        self._manager.record_finished()
        self._is_over = True
        self._stop(self._signals.all_gather())

    def _stop(self, number: int) -> None:
        """Wait for the last checkpoint and exit, unless the signal's `number` is 0."""
        if number:
            self._manager.writer.wait()
            where = f"after step {self.steps} of fit {self._manager.fit}"
            if not rank_distrib():
                erase_progress_bar(self.learn)
            _print_on_rank0(f"stopped by {signal_name(number)} {where}; run the script again to resume")
            self._signals.exit(number)

    def close(self) -> None:
        with ExitStack() as stack:
            stack.callback(self._signals.close)
            stack.callback(self._manager.close)
            self._drop_training_snapshot()
            ends_the_job = isinstance(sys.exc_info()[1], DistributedError | SystemExit)
            if self._trains and not (self._is_over or ends_the_job):
                with suppress(Exception):  # the Learner is as some exception has left it
                    self._manager.record_interrupted()

    # Saving

    def _snapshot(
        self, epoch: int, position: dict[str, Any] | None = None, record_of_end: dict[str, Any] | None = None
    ) -> CheckpointSnapshot:
        """Collect a checkpoint that resumes in `epoch`. Every rank must call this.

        `position` is given in mid-epoch, and says where the training pass stands. `record_of_end` is given when the fit
        is over.
        """
        learn = self.learn
        group = self._group
        self.session.backend.flush()
        rank_state = None
        if position:
            rank_state = contents.get_rank_state(learn.model, group.size > 1 and not self.session.options.sync_bn)
            rank_state["random"] = rng.get_state(self.session.backend)
        has_gradients = self._manager.writes_tensors and contents.has_gradients(learn)
        ranks, have_gradients, per_rank = zip(
            *group.all_gather("a checkpoint", (rank_state, has_gradients, self._manager.get_per_rank()))
        )
        weights, owned = self._manager.get_weights()
        if any(have_gradients):
            weights.update(contents.get_gradients(learn))
        state: dict[str, Any] = {"epoch": int(epoch), "steps": self.steps, "finished": record_of_end is not None}

        def add_shared_state() -> None:
            if self._manager.is_writer:
                state.update(
                    random=self._epoch_random, owned=owned, owned_by_rank=list(per_rank), fit_at_end=record_of_end
                )
                state["loaders"] = to_plain([source.get_state() for source in self._sources()])
                state["pass"] = position and {**to_plain(position), "ranks": list(ranks)}
                state["progress"] = contents.get_progress(learn)

        group.run_on_rank0("rank 0 to take a checkpoint", add_shared_state)
        return self._manager.snapshot(state, weights)

    def _write(self, snapshot: CheckpointSnapshot) -> None:
        self._manager.writer.write(snapshot)
        self._saved_at = time.monotonic()


def _print_on_rank0(text: str) -> None:
    if not rank_distrib():
        print(f"fastai_dist: {text}", flush=True)
