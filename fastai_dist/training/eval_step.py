"""`EvalStep`: an evaluation batch on several ranks, in the order of fastai's events.

Usually the ranks run free: each keeps small notes on its slices, and they are exchanged once, at the end. They run in
lockstep if something needs the global batch: a loss or a metric that is not known, a callback that changes the loss,
a collate function that pads, batch norm with no running statistics, or a sharded model.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, NamedTuple

from fastai.callback.core import GatherPredsCallback

from ..compat import fastai_callbacks as quirks
from ..compat.fastai_internals import recorded_metrics
from ..evaluation.metrics import MetricAccumulator, Notes
from ..evaluation.predictions import PredictionCollector
from ..losses.global_loss import GlobalLoss
from ..model.batchnorm import BatchNormSync, uses_batch_statistics
from ..process.collectives import collectives_of
from ..process.job import Job
from .batch_events import BatchEvents
from .callbacks import is_fastai_handler, with_call
from .cancels import CANCELS, Call, scope_of, widest
from .lockstep import Lockstep
from .step import PassSetup, WithEvents


class _Stop(NamedTuple):
    """Where a rank's evaluation was cancelled."""

    batch: int
    scope: int


class EvalStep:
    """Runs the batches of one pass of validation or prediction."""

    def __init__(self, setup: PassSetup, job: Job) -> None:
        self.setup = setup
        self.learn = learn = setup.learn
        self.job = job
        self.collectives = collectives_of(job)
        self.batch_norm = None
        if setup.options.sync_bn and uses_batch_statistics(learn.model):
            self.batch_norm = BatchNormSync(learn.model, self.collectives)
        on_whole_batch = self.batch_norm.paused if self.batch_norm else nullcontext
        self.loss = GlobalLoss(learn, self.collectives, setup.loss_memory, False, on_whole_batch)
        self.events = BatchEvents(learn, setup.callbacks, self.collectives, self.loss, training=False)
        self.recorder = recorder = setup.callbacks.recorder
        self.metrics = MetricAccumulator(learn, self.collectives, recorded_metrics(recorder, False) if recorder else [])
        self.collectors = [PredictionCollector(job, cb) for cb in learn.cbs if isinstance(cb, GatherPredsCallback)]
        needs_global_batch = (
            self.metrics.needs_global_batch
            or not self.loss.is_known
            or self.events.may_change_loss
            or setup.feed.source.may_pad
            or self.batch_norm is not None
            or setup.placement.owns_gradients
        )
        self.lockstep = None
        if needs_global_batch:
            stop_request = setup.checkpoints.request if setup.checkpoints else None
            self.lockstep = Lockstep(self.collectives, setup.feed, training=False, stop_request=stop_request)

        # The state of the current batch:
        self.in_batch = False
        self._rows = 0
        self._has_loss = False
        self._interception = ExitStack()

    # The pass

    def run(self, all_batches: Call) -> None:
        """Run the pass. `all_batches` is fastai's loop over `learn.dl`."""
        feed = self.setup.feed
        cancel = None
        batches = self.lockstep.batches() if self.lockstep else self._free_batches()
        with self.setup.dl.serving(feed, batches), self.batch_norm.installed() if self.batch_norm else nullcontext():
            try:
                all_batches()
            except CANCELS as raised:
                cancel = raised
        if self.setup.checkpoints:
            self.setup.checkpoints.after_evaluation()
        stop = None if cancel is None else _Stop(feed.index, scope_of(cancel))
        posts: list[tuple[_Stop | None, Notes]]
        posts = self.job.all_gather_user_object("the end of the evaluation", (stop, self.metrics.take_notes()))
        stops = [stop for stop, _ in posts if stop]
        last = min(stops).batch if stops else math.inf  # what other ranks did after that batch does not count
        self.metrics.fold([{index: note for index, note in notes.items() if index <= last} for _, notes in posts])
        for collector in self.collectors:
            collector.finish(last)
        if stops:
            raise widest((stop.scope for stop in stops if stop.batch == last), cancel)

    def _free_batches(self) -> Iterator[Any]:
        feed = self.setup.feed
        feed.prefetch(1)
        while feed.prefetched:
            if self.setup.checkpoints and self.setup.checkpoints.has_signal():
                return
            is_loaded = feed.prefetched[0].batch is not None
            local = feed.pop()
            self._rows = local.rows
            if is_loaded:
                yield feed.prepare(local.batch)
            feed.prefetch(1)
        feed.source.close()

    # One batch, in the order of fastai's events

    def batch(self, with_events: WithEvents, body: Call) -> None:
        """Run one batch."""
        self.learn.iter = index = self.setup.feed.index
        self.job.doing(f"evaluation, batch {index} of epoch {vars(self.learn).get('epoch', 0)}")
        if self.lockstep:
            self._rows = self.lockstep.current.rows_by_rank[self.job.rank]
            self.events.begin(self.lockstep.current)
            body = partial(self.events.cancels.guard, body)
        else:
            self.loss.begin(self._rows, [], None, traced=False)
        self._has_loss = False
        was_dummy = self.collectives.in_dummy_batch
        self.collectives.in_dummy_batch = not self._rows
        self.in_batch = True
        try:
            with_events(body)
        finally:
            self.in_batch = False
            self.collectives.in_dummy_batch = was_dummy
            self.events.end()
            self._interception.close()
            for collector in self.collectors:
                collector.take(index, self._rows)

    def event(self, name: str) -> None:
        """Call the callbacks for an event within the batch."""
        self._interception.close()
        if method := getattr(self, name, None):
            method()
        elif self.lockstep:
            self.events.call(name)
        else:
            self.setup.callbacks.call(name)

    def before_batch(self) -> None:
        if self.lockstep:
            self.events.before_batch()
            if self.batch_norm:
                self.batch_norm.begin(self.lockstep.current.rows_by_rank)
        else:
            self.setup.callbacks.call("before_batch")

    def after_pred(self) -> None:
        if self.lockstep:
            self.events.after_pred()
            return
        self.setup.callbacks.call("after_pred")
        if self.loss.is_known and not self.loss.needs_no_correction():
            self._interception.enter_context(self.loss.intercepting(wants_value=False))

    def after_loss(self) -> None:
        self._has_loss = len(self.learn.yb) > 0
        if self.batch_norm:
            self.batch_norm.end()
        if self.lockstep:
            self.events.after_loss()
        else:
            self.setup.callbacks.call("after_loss")

    def backward(self, body: Call) -> None:
        """A Learner of the user's may adapt its model while it evaluates. That is left to each rank."""
        body()

    def step(self, body: Call) -> None:
        """See `backward`."""
        body()

    def after_batch(self) -> None:
        self.job.backend.flush()
        self._has_loss |= self.loss.is_global  # a Learner with its own loop may fire no after_loss
        if self.lockstep:
            self.events.call("after_batch", self._record)
            return
        for handler in with_call(self.setup.callbacks.handlers("after_batch"), self.recorder, self._record):
            handler.call()

    def _record(self, call_recorder: Call) -> None:
        """In place of the Recorder's `after_batch`, which a subclass may have added to."""
        asked = None
        if not is_fastai_handler(self.recorder, "after_batch"):
            with quirks.metrics_held_back(self.recorder) as asked:
                call_recorder()
        if self._has_loss:
            self.metrics.accumulate(self.setup.feed.index, self._rows, self.loss, asked)
