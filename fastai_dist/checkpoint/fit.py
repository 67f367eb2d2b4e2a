"""`FitCheckpoints`: when to save, and where to take a fit up again."""

import sys
import time
from contextlib import ExitStack, suppress
from typing import Any

from fastai.callback.core import CancelTrainException
from fastai.callback.tracker import TrackerCallback
from fastai.torch_core import rank_distrib
from torch import nn

from ..compat.fastai_internals import handles
from ..data.feed import Feed, Plan
from ..data.loader import source_for, unwrap
from ..data.source import Source, Start
from ..errors import DistributedError
from ..process import rng
from ..step.callbacks import is_fastai_handler
from ..step.cancels import Call
from ..step.record import CheckpointRequest
from ..training.session import Session
from . import contents
from .files.plain import from_plain, to_plain
from .files.reading import Checkpoint
from .files.team import Team
from .files.writing import Snapshot
from .series import Options, Series
from .signals import StopSignals, signal_name

_SECONDS = 300


class FitCheckpoints:
    """The `CheckpointHooks` of one fit. They are called between events, when no callback is half done."""

    def __init__(self, options: Options, session: Session) -> None:
        self.session = session
        self.learn = session.learn
        self.every = options.every
        self.steps = 0
        self._team = Team(session.job)
        self._series = Series(options, session, self._team)
        self._signals = StopSignals(self._team)
        self._saved_at = time.monotonic()
        self._trains = False  # not so for a fit that an earlier run has finished
        self._is_over = False
        self._has_stepped = False
        self._found: Checkpoint | None = None  # until it has been loaded
        self._skipped: tuple[str, dict[str, Any]] | None = None  # the name and the state of a finished checkpoint
        self._resumed: dict[str, Any] | None = None  # until the pass that it belongs to has begun
        self._after_training: Snapshot | None = None  # written only if a signal comes during validation
        self._has_saved_training = False  # there was no memory to hold that back

    # Beginning and resuming

    def before_fit(self) -> None:
        if any(map(nn.parameter.is_lazy, (*self.learn.model.parameters(), *self.learn.model.buffers()))):
            raise DistributedError(
                "The model has lazy layers whose weights do not exist yet, so a checkpoint could not be loaded into "
                "it. Run one batch through it before the fit."
            )
        self._signals.install()
        self._found = self._series.open()

    def before_epochs(self) -> int:
        self._trains = True
        checkpoint = self._found
        self._found = None
        self._series.begin(checkpoint)
        first_epoch = self._resume(checkpoint) if checkpoint else 0
        self._epoch_random = rng.get_state(self.session.backend)
        return first_epoch

    def _resume(self, checkpoint: Checkpoint) -> int:
        """Put the Learner in the checkpoint's state, and return the epoch to go on with."""
        learn = self.learn
        state = checkpoint.state
        getattr(learn.dls, "n_inp", None)  # may load an item and so draw random numbers, the first time only
        contents.put_progress(self.learn, state["progress"])
        self._put_loaders(state)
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
            _say(f"skipping fit {self._series.fit}, which had finished; its result is from {source}")
            return int(learn.n_epoch)
        _say(f"resuming fit {self._series.fit} in epoch {state['epoch']}, after step {self.steps}, from {source}")
        return int(state["epoch"])

    def _put_loaders(self, state: dict[str, Any]) -> None:
        for source, saved in zip(self._sources(), state["loaders"]):
            source.set_state(from_plain(saved))

    def _sources(self) -> list[Source]:
        loaders = getattr(self.learn.dls, "loaders", ())
        return [
            source_for(unwrap(dl), 0, 1, self.session.options.split_batches, i == 0) for i, dl in enumerate(loaders)
        ]

    def resumed_plan(self) -> Plan | None:
        if self._resumed is None:
            return None
        saved = from_plain(self._resumed["pass"])
        return Plan(saved["random"], saved["loader"], Start(saved["position"], saved["size"]))

    def before_batches(self) -> None:
        """before_epoch and before_train have fired again, and have reset some of what was restored."""
        state = self._resumed
        self._resumed = None
        if state is not None:
            contents.put_progress(self.learn, state["progress"])
            self._series.put_owned(is_last=True)
            ranks = state["pass"]["ranks"]
            if len(ranks) == self._team.size:
                contents.put_own(self.learn.model, ranks[self._team.rank])
            rng.set_state(ranks[0]["random"], self.session.backend)

    # Training and validation

    def run_training(self, batches: Call) -> None:
        self._forget_training()
        state = self._resumed
        if state and "ended" in state["pass"]:
            self._put_loaders(state)
            self.before_batches()
            is_cancelled = state["pass"]["ended"] == "cancelled"
            self._note_end_of_training(is_cancelled)
            if is_cancelled:
                raise CancelTrainException
            return
        try:
            batches()
        except CancelTrainException:
            self._note_end_of_training(is_cancelled=True)
            raise
        self._note_end_of_training(is_cancelled=False)

    def _note_end_of_training(self, is_cancelled: bool) -> None:
        """Validation leaves the weights alone, so they are copied only if a callback may not: an EMA swaps them."""
        snapshot = self._snapshot(self.learn.epoch, {"ended": "cancelled" if is_cancelled else "complete"})
        self._after_training = snapshot
        may_change = self._has_own_handler("after_train", "before_validate")
        if any(self._team.all_gather("the end of training", may_change)):
            self._series.writer.stage(snapshot)
            if not all(self._team.all_gather("the end of training", snapshot.is_copied)):
                self._after_training = None
                self._has_saved_training = True
                self._write(snapshot)

    def _has_own_handler(self, *events: str) -> bool:
        pairs = ((callback, event) for callback in self.learn.cbs for event in events)
        return any(handles(callback, event) and not is_fastai_handler(callback, event) for callback, event in pairs)

    def _forget_training(self) -> None:
        self._has_saved_training = False
        if self._after_training:
            self._after_training.close()
        self._after_training = None

    def request(self) -> CheckpointRequest:
        is_late = self.every is None and time.monotonic() - self._saved_at > _SECONDS
        return CheckpointRequest(is_late or self._series.writer.error is not None, self._signals.number)

    def after_step(self, feed: Feed, request: CheckpointRequest, settle: Call) -> None:
        self.steps += 1
        if request.is_due or request.signal or (self.every and self.steps % self.every == 0):
            settle()
            plan = feed.plan
            place = {"random": plan.random, "loader": plan.loader, "position": feed.position, "size": plan.start.size}
            self._write(self._snapshot(self.learn.epoch, place))
            self._stop(request.signal)
        elif not self._has_stepped:  # the optimizer has its state by now
            weights, _ = self._series.take_weights()
            untrained = contents.untrained(self.learn.model, weights)
            tensors = self._series.own_tensors(weights)
            self._series.writer.reserve({name: tensor for name, tensor in tensors.items() if name not in untrained})
        self._has_stepped = True

    @property
    def can_stop_evaluation(self) -> bool:
        return self._after_training is not None or self._has_saved_training

    def has_signal(self) -> bool:
        return self._signals.is_heard_of()

    def after_evaluation(self) -> None:
        snapshot = self._after_training
        if number := self._signals.agreed():
            self._after_training = None
            if snapshot:
                self._write(snapshot)
            self._stop(number)
        if snapshot and not snapshot.is_copied:  # the callbacks that come next may change the weights
            self._forget_training()

    def after_epoch(self) -> None:
        self._forget_training()
        self._epoch_random = rng.get_state(self.session.backend)
        number = self._signals.agreed()
        if number or self.every is None:
            self._write(self._snapshot(self.learn.epoch + 1))
            self._stop(number)

    # Ending

    def after_fit(self) -> None:
        self._forget_training()
        if self._trains:
            record = self._series.record_of_end()
            self._epoch_random = rng.get_state(self.session.backend)
            self._write(self._snapshot(self.learn.n_epoch, record_of_end=record or {}))
            self._series.writer.wait()
        elif self._skipped:
            name, state = self._skipped
            if any(self._team.all_gather("the end of a fit", self._has_own_handler("after_fit"))):
                self._series.load_again(name)  # the checkpoint is from after that handler, which may swap weights
                contents.put_progress(self.learn, {**state["progress"], "learner": {}})
            self._series.note_skipped(state.get("fit_at_end"))
        self._series.note_finished()
        self._is_over = True
        self._stop(self._signals.agreed())

    def _stop(self, number: int) -> None:
        if number:
            self._series.writer.wait()
            place = f"after step {self.steps} of fit {self._series.fit}"
            _say(f"stopped by {signal_name(number)} {place}; run the script again to resume")
            self._signals.exit(number)

    def close(self) -> None:
        with ExitStack() as stack:
            stack.callback(self._signals.close)
            stack.callback(self._series.close)
            self._forget_training()
            ends_the_job = isinstance(sys.exc_info()[1], DistributedError | SystemExit)
            if self._trains and not (self._is_over or ends_the_job):
                with suppress(Exception):  # the Learner is as some exception has left it
                    self._series.note_interrupted()

    # Saving

    def _snapshot(
        self, epoch: int, place: dict[str, Any] | None = None, record_of_end: dict[str, Any] | None = None
    ) -> Snapshot:
        """`place` is where the training pass stands, in mid-epoch. `record_of_end` is given when the fit is over."""
        learn = self.learn
        team = self._team
        self.session.backend.flush()
        own = None
        if place:
            own = contents.take_own(learn.model, team.size > 1 and not self.session.options.sync_bn)
            own["random"] = rng.get_state(self.session.backend)
        has_gradients = self._series.writes_tensors and contents.has_gradients(learn)
        ranks, pending, per_rank = zip(
            *team.all_gather("a checkpoint", (own, has_gradients, self._series.take_per_rank()))
        )
        weights, owned = self._series.take_weights()
        weights.update(contents.take_gradients(learn) if any(pending) else {})
        state: dict[str, Any] = {"epoch": int(epoch), "steps": self.steps, "finished": record_of_end is not None}

        def take_state() -> None:
            if self._series.is_first:
                state.update(
                    random=self._epoch_random, owned=owned, owned_by_rank=list(per_rank), fit_at_end=record_of_end
                )
                state["loaders"] = to_plain([source.get_state() for source in self._sources()])
                state["pass"] = place and {**to_plain(place), "ranks": list(ranks)}
                state["progress"] = contents.take_progress(learn)

        team.on_first("rank 0 to take a checkpoint", take_state)
        return self._series.snapshot(state, weights)

    def _write(self, snapshot: Snapshot) -> None:
        self._series.writer.write(snapshot)
        self._saved_at = time.monotonic()


def _say(text: str) -> None:
    if not rank_distrib():
        print(f"fastai_dist: {text}", flush=True)
