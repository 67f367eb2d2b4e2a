"""A batch of validation or prediction on several ranks. Up to the loss it is as in training: see `forward`.

The first batches run in lockstep. If those have needed no collective, each rank runs the rest independently: it keeps
partial results for its slices, and the ranks exchange them once, at the end.
"""

import math
from typing import NamedTuple

from fastai.callback.core import GatherPredsCallback
from fastai.text.data import LMDataLoader

from ..common.rows import Partition
from ..process.job import Job
from .base import PassSetup, WithEvents
from .callbacks.caller import is_fastai_handler
from .callbacks.cancels import CANCELS, Call, scope_of, widest
from .forward import ForwardStep
from .metrics import PartialResults
from .predictions import PredictionCollector

_BATCHES_IN_LOCKSTEP = 2  # the first may probe, so the second shows what a batch needs


class _CancelPoint(NamedTuple):
    """Where a rank's evaluation was cancelled."""

    batch: int
    scope: int


class _PassResult(NamedTuple):
    """What a rank sends the others at the end of the pass."""

    cancel: _CancelPoint | None
    metrics: PartialResults
    last_batch: int
    last_rows: int


class EvalStep(ForwardStep):
    """Runs the batches of one pass of validation or prediction."""

    def __init__(self, setup: PassSetup, job: Job) -> None:
        super().__init__(setup, job, training=False)
        gatherers = [callback for callback in self.learn.cbs if isinstance(callback, GatherPredsCallback)]
        self._collectors = [PredictionCollector(job, callback, self.fields) for callback in gatherers]
        for collector in self._collectors:
            self.handlers.wrappers[id(collector.callback), "before_batch"] = collector.before_batch
            self.handlers.wrappers[id(collector.callback), "after_batch"] = collector.after_batch
        self._batches_run = 0
        self._last_batch = -1

    # The pass

    def run(self, all_batches: Call) -> None:
        """Run the pass, and merge the ranks' results. Every rank must call this."""
        cancel = None
        try:
            with self.serving_batches():
                all_batches()
        except CANCELS as raised:
            cancel = raised
        finally:
            self.state.verdicts.is_frozen = False
        if self.setup.checkpoints:
            self.setup.checkpoints.after_evaluation()
        self._merge_results(cancel)

    def _merge_results(self, cancel: Exception | None) -> None:
        """Merge the metrics and predictions up to the earliest batch that any rank cancelled, and raise that cancel."""
        point = None if cancel is None else _CancelPoint(self.setup.prefetcher.index, scope_of(cancel))
        own = _PassResult(point, self.metrics.take_partial_results(), self._last_batch, self.fields.partition.rows)
        results: list[_PassResult] = self.job.all_gather_user_object("the end of the evaluation", own)
        points = [result.cancel for result in results if result.cancel]
        last = min(points).batch if points else math.inf
        self.metrics.merge([{at: part for at, part in result.metrics.items() if at <= last} for result in results])
        for collector in self._collectors:
            collector.finish(last)
        if self.lockstep.is_independent:
            self._mark_last_batch(results)
        if points:
            raise widest((point.scope for point in points if point.batch == last), cancel)

    def _mark_last_batch(self, results: list[_PassResult]) -> None:
        """Record each rank's rows in the last batch, which a callback may read, and so gather, after the pass."""
        last = max(result.last_batch for result in results)
        counts = tuple(result.last_rows * (result.last_batch == last) for result in results)
        fields = self.fields
        partition = Partition(counts, self.job.rank, fields.partition.local_rows)
        fields.sliced = {name: sliced._replace(partition=partition) for name, sliced in fields.sliced.items()}

    # One batch

    def batch(self, with_events: WithEvents, body: Call) -> None:
        """Run one batch. After the second, decide whether the ranks can go on independently."""
        self._last_batch = self.setup.prefetcher.index
        self.has_loss = self.has_own_loop and len(self.learn.yb) > 0  # it may fire no after_loss
        waits_before = self.job.monitor.status.wait_count
        super().batch(with_events, body)
        self._batches_run += 1
        if self._batches_run == _BATCHES_IN_LOCKSTEP:
            is_local = waits_before == self.job.monitor.status.wait_count and self._stays_on_slices()
            self.lockstep.is_independent = all(self.collectives.all_gather_object("evaluating independently", is_local))
            self.state.verdicts.is_frozen = self.lockstep.is_independent

    def _stays_on_slices(self) -> bool:
        """Return whether no later batch can need the other ranks, given that this one has not."""
        source = self.setup.prefetcher.source
        verdict = self.divider.verdict
        is_plain_loader = self.lockstep.current.is_slice and not source.has_own_collate
        rows_move = self.divider.has_row_states and not isinstance(source.dl, LMDataLoader)
        is_plain_model = verdict.min_rows == 1 and not verdict.draws.sites and not rows_move
        is_local = self.transforms.are_audited and not self.setup.placement.owns_gradients
        return is_plain_loader and is_plain_model and is_local and "pred" in self.fields.sliced

    # Stages and events after the loss, in fastai's order

    def backward(self, body: Call) -> None:
        """Run a backward pass as it is. A Learner that adapts its model as it evaluates runs whole on every rank."""
        body()

    def step(self, body: Call) -> None:
        """Step such a Learner's optimizer."""
        body()

    def after_cancel_batch(self) -> None:
        if self.has_own_loop:
            self.has_loss = False
        self.call_callbacks("after_cancel_batch")

    def after_batch(self) -> None:
        self.job.backend.flush()
        self.call_callbacks("after_batch")

    def record(self, call_recorder: Call) -> None:
        """Accumulate the metrics. fastai's own Recorder has nothing else to do, but a subclass may."""
        self.accumulate_metrics(None if is_fastai_handler(self.recorder, "after_batch") else call_recorder)
