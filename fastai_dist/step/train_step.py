"""A training batch on several ranks, in the order of fastai's events.

up to the loss    See `forward`. The ranks know each other's rows from the metadata that the last step sent.
backward          Buckets of gradients are averaged as they fill. One more all-reduce ends the pass: see `reduce`.
step              Every rank takes the step that one process would.
after_batch       `learn.loss` is the global batch's, so callbacks decide alike on all ranks.
"""

from contextlib import ExitStack

from ..compat.pytorch.torch_internals import is_compiled
from ..compat.pytorch.torch_patches import backward_intercepted, compiling_in_buckets
from ..consistency.replicas import ReplicaChecks
from ..model.reducer import ReducerCache
from ..process.job import Job
from .accumulation import Accumulation
from .backward import BackwardPasses
from .base import PassSetup, WithEvents
from .callbacks.cancels import CANCELS, Call
from .forward import ForwardStep
from .reduce import StepReducer


class TrainStep(ForwardStep):
    """Runs the batches of one training pass, and calls `on_batch_end` after each. Every rank must make each call."""

    def __init__(
        self, setup: PassSetup, job: Job, reducers: ReducerCache, replicas: ReplicaChecks, on_batch_end: Call
    ) -> None:
        super().__init__(setup, job, training=True)
        self.accumulation = Accumulation(self)
        self.reducer = StepReducer(self, reducers)
        self.passes = BackwardPasses(self, reducers, self.reducer, self.accumulation.will_step)
        self.handlers.gradients = self.passes
        self._replicas = replicas
        self._on_batch_end = on_batch_end
        self._has_stepped = False  # in the current batch
        self._is_deferred = False  # the current batch's loss is all-reduced with a later batch's

    # The pass

    def run(self, all_batches: Call) -> None:
        """Run the pass. `all_batches` is fastai's loop over `learn.dl`."""
        with ExitStack() as stack:
            if is_compiled(self.learn.model) and self.passes.reducer().overlaps:
                stack.enter_context(compiling_in_buckets(self.setup.options.bucket_bytes))
            stack.enter_context(backward_intercepted(self.passes.run_user_backward))
            stack.enter_context(self.serving_batches())
            try:
                self.accumulation.look_ahead()
                all_batches()
            except CANCELS:
                self._end_pass()
                raise
            self._end_pass()

    def _end_pass(self) -> None:
        self._flush()
        self._replicas.after_pass(self.job)

    def _flush(self) -> None:
        """All-reduce the accumulated gradients, deferred losses and partial metrics.

        Every rank must call this, before a checkpoint and at the end of the pass.
        """
        if self.reducer.deferred or self.reducer.has_local_gradients:
            self.reducer.all_reduce()
        self.reducer.record_deferred()
        if self.metrics.has_metrics:
            self.metrics.merge(self.job.all_gather_user_object("the metrics", self.metrics.take_partial_results()))

    # One batch

    def batch(self, with_events: WithEvents, body: Call) -> None:
        """Run one batch, and then save a checkpoint if one is due."""
        self.has_loss = False
        self._has_stepped = False
        self.accumulation.callback = None
        self.reducer.loss_is_sent = False
        self.passes.is_before_step = True
        try:
            super().batch(with_events, body)
        finally:
            self.passes.is_before_step = False
        self._on_batch_end()
        if self._has_stepped and (checkpoints := self.setup.checkpoints):
            checkpoints.after_step(self.setup.prefetcher, self.lockstep.request, self._flush)

    # Stages and events after the loss, in fastai's order

    def backward(self, body: Call) -> None:
        """Run the Learner's own backward pass."""
        self.passes.run_learner_backward(body)

    def after_cancel_backward(self) -> None:
        self.passes.reducer().has_unreduced = True  # the callback that cancelled may have set gradients of its own
        self.call_callbacks("after_cancel_backward")

    def after_backward(self) -> None:
        self._reduce_for_callbacks()
        self.call_callbacks("after_backward")

    def before_step(self) -> None:
        self._reduce_for_callbacks()
        self.call_callbacks("before_step")

    def _reduce_for_callbacks(self) -> None:
        """All-reduce whatever is still local of the gradients and the loss, if callbacks are about to use it."""
        if self.reducer.has_local_gradients and self.accumulation.will_step():
            self.reducer.all_reduce()
        elif self.reducer.has_local_loss and self.handlers.may_read_loss and "loss" in self.fields.sliced:
            self.reducer.all_reduce(with_gradients=False)

    def step(self, body: Call) -> None:
        """Step the optimizer."""
        self.passes.is_before_step = False
        if self.reducer.has_local_gradients:
            self.reducer.all_reduce()
        self._replicas.before_step(self.job, self.setup.prefetcher.index)
        self.setup.placement.step(body)
        self._has_stepped = True

    def after_cancel_batch(self) -> None:
        self.passes.is_before_step = False
        self.call_callbacks("after_cancel_batch")

    def after_batch(self) -> None:
        """All-reduce the loss, unless that is done or can be deferred, and call the callbacks."""
        reducer = self.reducer
        self.passes.is_before_step = False
        self.has_loss &= self.fields.get("loss") is not None
        self._is_deferred = self._can_defer()
        if self._is_deferred:
            reducer.defer_loss()
        elif reducer.deferred or reducer.has_local_loss or not self.lockstep.knows_next_batch:
            reducer.all_reduce(with_gradients=False)
        self.job.backend.flush()
        reducer.record_deferred()
        self.call_callbacks("after_batch")

    def _can_defer(self) -> bool:
        """Return whether this batch only accumulated, and nothing needs its loss or the other ranks before the next."""
        is_accumulating = self.accumulation.callback is not None and self.reducer.has_local_loss
        needs_loss = self.handlers.may_read_loss or self.metrics.needs_global_batch
        return is_accumulating and self.lockstep.knows_next_batch and not needs_loss

    def record(self, call_recorder: Call) -> None:
        """Accumulate the metrics, and call the Recorder for the smoothed loss, unless this batch's loss is deferred."""
        if self.metrics.has_metrics:
            self.accumulate_metrics(None if self._is_deferred else call_recorder)
        elif not self._is_deferred:
            call_recorder()
