"""`EvalStep`: an evaluation batch on several ranks, in the order of fastai's events.

The first batches run in lockstep. If those have needed no word from another rank, the ranks run free from then on: each
keeps partial results for its slices, and they are exchanged once, at the end.
"""

import math
from functools import partial
from typing import NamedTuple

from fastai.callback.core import GatherPredsCallback
from fastai.text.data import LMDataLoader

from ..common.rows import Partition
from ..compat import fastai_callbacks as quirks
from ..compat.fastai_internals import recorded_metrics
from ..process.collectives import collectives_of
from ..process.job import Job
from .base import PassSetup, WithEvents
from .batch_events import BatchEvents
from .callbacks import is_fastai_handler
from .cancels import CANCELS, Call, scope_of, widest
from .lockstep import Lockstep
from .metrics import MetricAccumulator, Notes
from .predictions import PredictionCollector

_BATCHES_IN_LOCKSTEP = 2  # the first may probe, so the second shows what a batch needs


class _Stop(NamedTuple):
    """Where a rank's evaluation was cancelled."""

    batch: int
    scope: int


class _Ending(NamedTuple):
    """What a rank tells the others at the end of the pass."""

    stop: _Stop | None
    notes: Notes
    last_batch: int
    last_rows: int


class EvalStep:
    """Runs the batches of one pass of validation or prediction."""

    def __init__(self, setup: PassSetup, job: Job) -> None:
        self.setup = setup
        self.learn = learn = setup.learn
        self.job = job
        self.collectives = collectives_of(job)
        self.events = events = BatchEvents(setup, self.collectives, training=False)
        self.recorder = recorder = setup.callbacks.recorder
        metrics = recorded_metrics(recorder, False) if recorder else []
        self.metrics = MetricAccumulator(learn, metrics, events.fields, events.loss, events.handlers.run_unknown)
        gatherers = [callback for callback in learn.cbs if isinstance(callback, GatherPredsCallback)]
        self.collectors = [PredictionCollector(job, callback, events.fields) for callback in gatherers]
        for collector in self.collectors:
            for event in ("before_batch", "after_batch"):
                events.handlers.wraps[id(collector.callback), event] = getattr(collector, event)
        checkpoints = setup.checkpoints
        stops = (checkpoints.request, checkpoints.has_signal) if checkpoints else ()
        self.lockstep = Lockstep(self.collectives, setup.feed, events.measure, *stops)

        # The state of the current batch:
        self.in_batch = False
        self._batches = 0
        self._last_batch = -1
        self._has_loss = False

    # The pass

    def run(self, all_batches: Call) -> None:
        """Run the pass. `all_batches` is fastai's loop over `learn.dl`."""
        cancel = None
        try:
            with self.events.running(self.lockstep):
                all_batches()
        except CANCELS as raised:
            cancel = raised
        finally:
            self.events.state.verdicts.is_frozen = False
        if self.setup.checkpoints:
            self.setup.checkpoints.after_evaluation()
        stop = None if cancel is None else _Stop(self.setup.feed.index, scope_of(cancel))
        own = _Ending(stop, self.metrics.take_notes(), self._last_batch, self.events.fields.partition.rows)
        endings: list[_Ending] = self.job.all_gather_user_object("the end of the evaluation", own)
        stops = [ending.stop for ending in endings if ending.stop]
        last = min(stops).batch if stops else math.inf  # what other ranks did after that batch does not count
        self.metrics.merge([{at: note for at, note in ending.notes.items() if at <= last} for ending in endings])
        for collector in self.collectors:
            collector.finish(last)
        if self.lockstep.runs_free:
            self._mark_last_batch(endings)
        if stops:
            raise widest((stop.scope for stop in stops if stop.batch == last), cancel)

    def _mark_last_batch(self, endings: list[_Ending]) -> None:
        """A callback may read the last batch after the pass, so the ranks need to know each other's rows in it."""
        last = max(ending.last_batch for ending in endings)
        counts = tuple(ending.last_rows * (ending.last_batch == last) for ending in endings)
        fields = self.events.fields
        partition = Partition(counts, self.job.rank, fields.partition.local_rows)
        fields.sliced = {name: sliced._replace(partition=partition) for name, sliced in fields.sliced.items()}

    # One batch, in the order of fastai's events

    def batch(self, with_events: WithEvents, body: Call) -> None:
        """Run one batch."""
        self.learn.iter = self._last_batch = self.setup.feed.index
        self.job.set_activity(f"evaluation, batch {self.learn.iter} of epoch {vars(self.learn).get('epoch', 0)}")
        self.events.begin()
        self._has_loss = self.events.has_own_loop and len(self.learn.yb) > 0  # it may fire no after_loss
        waits = self.job.monitor.status.wait_count
        was_dummy = self.collectives.in_dummy_batch
        self.collectives.in_dummy_batch = not self.events.fields.partition.rows
        self.in_batch = True
        try:
            with_events(partial(self.events.guard, body))
        finally:
            self.in_batch = False
            self.collectives.in_dummy_batch = was_dummy
            self.events.end()
        self._batches += 1
        if self._batches == _BATCHES_IN_LOCKSTEP:
            can_run_free = waits == self.job.monitor.status.wait_count and self._stays_on_slices()
            self.lockstep.runs_free = all(self.collectives.all_gather_object("running free", can_run_free))
            self.events.state.verdicts.is_frozen = self.lockstep.runs_free

    def _stays_on_slices(self) -> bool:
        """Whether no later batch can need the other ranks, if this one has not."""
        source, divider = self.setup.feed.source, self.events.divider
        is_plain_loader = self.lockstep.current.is_slice and not source.has_own_collate
        rows_move = divider.has_row_states and not isinstance(source.dl, LMDataLoader)
        is_plain_model = divider.verdict.min_rows == 1 and not divider.verdict.draws.sites and not rows_move
        is_local = self.events.transforms.are_audited and not self.setup.placement.owns_gradients
        return is_plain_loader and is_plain_model and is_local and "pred" in self.events.fields.sliced

    def event(self, name: str) -> None:
        """Call the callbacks for an event within the batch."""
        if name in ("before_batch", "after_pred"):
            getattr(self.events, name)()
        elif name == "after_loss":
            self._has_loss = len(self.learn.yb) > 0
            self.events.after_loss()
        elif name == "after_batch":
            self.job.backend.flush()
            self.events.call(name, self._record)
        else:
            self._has_loss &= name != "after_cancel_batch" or not self.events.has_own_loop
            self.events.call(name)

    def backward(self, body: Call) -> None:
        """A Learner of the user's may adapt its model while it evaluates. It then runs whole on every rank."""
        body()

    def step(self, body: Call) -> None:
        """See `backward`."""
        body()

    def _record(self, call_recorder: Call) -> None:
        """In place of the Recorder's `after_batch`, which a subclass may have added to."""
        note = self.metrics.measure(self.lockstep.runs_free) if self._has_loss else None
        asked = None
        if not is_fastai_handler(self.recorder, "after_batch"):
            with quirks.metrics_disabled(self.recorder) as asked:
                call_recorder()
        if self._has_loss:
            self.metrics.accumulate(self.setup.feed.index, note, asked)
