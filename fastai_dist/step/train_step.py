"""`TrainStep`: a training batch on several ranks, in the order of fastai's events.

    up to the loss   See `batch_events`. The ranks know each other's rows and denominators from the last step's record.
    backward         A slice's loss is weighted by its share, and buckets of gradients are averaged as they fill.
                     Then the ranks meet, for the one time: the last bucket, the losses and the next record.
    step             Every rank takes the step that one process would.
    after_batch      `learn.loss` is the global batch's.

A batch that only accumulates gradients skips that meeting, and its loss is recorded at the next.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from fastai.callback.training import GradientAccumulation
from fastai.torch_core import find_bs
from torch import Tensor

from ..common.nested import plain
from ..compat import fastai_callbacks as quirks
from ..compat.fastai_internals import recorded_metrics
from ..compat.pytorch.torch_internals import is_compiled
from ..compat.pytorch.torch_patches import backward_intercepted, compiling_in_buckets, gradient_reads_intercepted
from ..consistency.replicas import ReplicaChecks
from ..errors import DistributedError
from ..model.reducer import ReducerCache
from ..process.collectives import collectives_of
from ..process.job import Job
from .backward import BackwardPasses
from .base import PassSetup, WithEvents
from .batch_events import BatchEvents
from .cancels import CANCELS, Call
from .handlers import GRADIENTS
from .lockstep import Lockstep
from .metrics import MetricAccumulator
from .record import CheckpointRequest

_LOSS_TOLERANCE = 0.01  # between the ranks' values of a loss that each has computed on the global batch
_MAX_LOOKAHEAD = 64  # batches that are prefetched for gradient accumulation


class _DeferredBatch(NamedTuple):
    """A batch that only accumulated, and that the Recorder has not been told of."""

    weighted_loss: Tensor | float
    lr: float


class TrainStep:
    """Runs the batches of one training pass. Each step is the one that one process takes on the global batch."""

    def __init__(
        self, setup: PassSetup, job: Job, reducers: ReducerCache, replicas: ReplicaChecks, after_step: Call
    ) -> None:
        self.setup = setup
        self.learn = learn = setup.learn
        self.job = job
        self.collectives = collectives_of(job)
        self.reducers = reducers
        self.replicas = replicas
        self.events = events = BatchEvents(setup, self.collectives, training=True)
        self.fields = events.fields
        self.handlers = handlers = events.handlers
        handlers.around_declared = self._around_declared_code
        handlers.around_unknown = self._around_unknown_code
        handlers.reduce_gradients = partial(self._meet, reduce_gradients=True)
        self.passes = BackwardPasses(
            setup, self.collectives, events, reducers, self._will_step, handlers.reduce_gradients
        )
        self.passes.before_manual_pass = self._note_manual_pass
        handlers.on_whole_backward = self.passes.note_whole
        self.lockstep = Lockstep(self.collectives, setup.feed, events.measure)
        self.recorder = recorder = setup.callbacks.recorder
        metrics = recorded_metrics(recorder, True) if recorder else []
        self.metrics = MetricAccumulator(learn, metrics, self.fields, events.loss, handlers.run_unknown)
        self._after_batch = after_step
        self._deferred: list[_DeferredBatch] = []
        self._unrecorded: list[tuple[Tensor, list[float]]] = []  # deferred batches' global losses and learning rates

        # The state of the current batch:
        self.in_batch = False
        self._batch_size = 0  # what GradientAccumulation counts
        self._accumulation: GradientAccumulation | None = None
        self._has_loss = False
        self._loss_is_shared = False
        self._has_stepped = False

    # The pass

    def run(self, all_batches: Call) -> None:
        """Run the pass. `all_batches` is fastai's loop over `learn.dl`."""
        with ExitStack() as stack:
            if is_compiled(self.learn.model) and self.passes.reducer().overlaps:
                stack.enter_context(compiling_in_buckets(self.setup.options.bucket_bytes))
            stack.enter_context(backward_intercepted(self._user_backward))
            stack.enter_context(self.events.running(self.lockstep))
            try:
                self._announce_accumulated_batches()
                all_batches()
            except CANCELS:
                self._end_pass()
                raise
            self._end_pass()

    def _announce_accumulated_batches(self) -> None:
        """With gradient accumulation, the ranks announce all the batches of an optimizer step at once."""
        accumulation = next((cb for cb in self.learn.cbs if isinstance(cb, GradientAccumulation)), None)
        if accumulation is not None and not self.handlers.may_read_loss:
            rows = max(1, sum(self.lockstep.announce()))
            self.lockstep.lookahead = min(_MAX_LOOKAHEAD, max(1, math.ceil(self.items_per_step(accumulation) / rows)))
            self.lockstep.announce()

    def _end_pass(self) -> None:
        self._settle()
        self.replicas.after_pass(self.job)

    def _settle(self) -> None:
        """All-reduce the accumulated gradients, deferred losses and partial metrics. Every rank must call this."""
        if self._deferred or self.passes.has_unreduced_gradients():
            self._meet(reduce_gradients=True)
        self._record_deferred()
        if self.metrics.has_metrics:
            self.metrics.merge(self.job.all_gather_user_object("the metrics", self.metrics.take_notes()))

    # One batch, in the order of fastai's events

    def batch(self, with_events: WithEvents, body: Call) -> None:
        """Run one batch."""
        self.learn.iter = self.setup.feed.index
        self.job.set_activity(f"training, batch {self.learn.iter} of epoch {vars(self.learn).get('epoch', 0)}")
        self._accumulation = None
        self._has_loss = False
        self._loss_is_shared = False
        self._has_stepped = False
        self.collectives.in_dummy_batch = not self.fields.partition.rows
        self.events.begin()
        self.in_batch = self.passes.is_before_step = True
        try:
            with_events(partial(self.events.guard, body))
        finally:
            self.in_batch = False
            self.collectives.in_dummy_batch = False
            self._stop_computing()
        self._after_batch()
        if self._has_stepped and (checkpoints := self.setup.checkpoints):
            checkpoints.after_step(self.setup.feed, self.lockstep.request, self._settle)

    def event(self, name: str) -> None:
        """Call the callbacks for an event within the batch."""
        if method := getattr(self, name, None):
            method()
        else:
            self.events.call(name)

    def before_batch(self) -> None:
        self.events.before_batch()

    def after_pred(self) -> None:
        self.events.after_pred()

    def after_loss(self) -> None:
        self._has_loss = len(self.learn.yb) > 0
        self.events.after_loss()

    def backward(self, body: Call) -> None:
        """Run the Learner's own backward pass."""
        self.passes.of_learner(body)

    def after_cancel_backward(self) -> None:
        self.passes.reducer().has_unreduced = True  # the callback that cancelled may have set gradients of its own
        self.events.call("after_cancel_backward")

    def after_backward(self) -> None:
        self._prepare_for_step()
        self.events.call("after_backward")

    def before_step(self) -> None:
        self._prepare_for_step()
        self.events.call("before_step")

    def step(self, body: Call) -> None:
        """Step the optimizer."""
        self.passes.is_before_step = False
        if self.passes.has_unreduced_gradients():
            self._meet(reduce_gradients=True)
        self.replicas.before_step(self.job, self.setup.feed.index)
        self.setup.placement.step(body)
        self._has_stepped = True

    def after_cancel_batch(self) -> None:
        self._stop_computing()
        self.events.call("after_cancel_batch")

    def after_batch(self) -> None:
        self._stop_computing()
        self._has_loss &= self.fields.get("loss") is not None
        if self._can_defer():
            self._deferred.append(_DeferredBatch(self._weighted_loss(), self.learn.opt.hypers[-1]["lr"]))
            self._loss_is_shared = True
            record: Callable[[Call], None] | None = self._note_metrics
        else:
            if self._deferred or self._has_unshared_loss() or not self.lockstep.knows_next_batch:
                self._meet(reduce_gradients=False)
            record = self._record if self.metrics.has_metrics else None
        self.job.backend.flush()
        self._record_deferred()
        self.events.call("after_batch", record)

    def _stop_computing(self) -> None:
        self.passes.is_before_step = False
        self.events.end()

    # The user's code

    def _user_backward(self, engine: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.passes.of_user(engine, *args, **kwargs) if self.in_batch else engine(*args, **kwargs)

    def _note_manual_pass(self) -> None:
        self._has_loss |= self.events.has_own_loop  # it may fire no after_loss

    def _around_declared_code(self) -> AbstractContextManager[Any]:
        batch_norm = self.events.batch_norm
        return (
            batch_norm.syncing(self.fields.partition.counts)
            if batch_norm and self.passes.is_before_step
            else nullcontext()
        )

    def _around_unknown_code(self) -> AbstractContextManager[Any]:
        """Gradients that have only been accumulated are averaged if the code reads one."""
        if not self.passes.has_unreduced_gradients():
            return nullcontext()
        is_asked = False

        def request() -> None:
            nonlocal is_asked
            if not is_asked and self.passes.has_unreduced_gradients():
                is_asked = True
                self.fields.was_read.add(GRADIENTS)
                self.handlers.cancels.request([GRADIENTS])

        return gradient_reads_intercepted(request)

    # Gradient accumulation

    def items_per_step(self, callback: GradientAccumulation) -> int:
        """The callback's `n_acc`, for the global batch."""
        return int(callback.n_acc) * (1 if self.setup.options.split_batches else self.job.world_size)

    def run_accumulation(self, callback: GradientAccumulation, handler: Call) -> None:
        """Run a handler of GradientAccumulation's, and have it count the global batch."""
        self._accumulation = callback
        targets, sliced = self.learn.yb, self.fields.sliced.get("yb")
        self._batch_size = find_bs(targets) if sliced is None else sliced.partition.total
        with quirks.counting_global_batch(callback, self._batch_size, self.items_per_step(callback)):
            handler()

    def _will_step(self) -> bool:
        callback = self._accumulation
        return callback is None or callback.count + self._batch_size >= self.items_per_step(callback)

    def _can_defer(self) -> bool:
        """Whether this batch only accumulated, and nothing needs its loss or the other ranks before the next."""
        is_accumulating = self._accumulation is not None and self._has_unshared_loss()
        needs_loss = self.handlers.may_read_loss or self.metrics.needs_global_batch
        return is_accumulating and self.lockstep.knows_next_batch and not needs_loss

    # The ranks' meeting

    def _prepare_for_step(self) -> None:
        """Callbacks are about to see the gradients and the loss."""
        if self.passes.has_unreduced_gradients() and self._will_step():
            self._meet(reduce_gradients=True)
        elif self._has_unshared_loss() and self.handlers.may_read_loss and "loss" in self.fields.sliced:
            self._meet(reduce_gradients=False)

    def _has_unshared_loss(self) -> bool:
        return self.in_batch and self._has_loss and not self._loss_is_shared

    def _weighted_loss(self) -> Tensor | float:
        """This slice's part of the global batch's loss. It stays on the device, if there is one."""
        sliced = self.fields.sliced.get("loss")
        share = sliced.partition.share if sliced else 1 / self.job.world_size
        loss = plain(self.fields.get("loss")).detach()
        loss = loss.mean() if loss.ndim else loss
        backend = self.job.backend
        if backend.device.type == "cpu":
            return loss.item() * share if share else 0.0
        loss = loss.to(backend.device, torch.promote_types(loss.dtype, torch.float32), non_blocking=True)
        return loss * backend.scalar(share) if share else torch.zeros_like(loss)

    def _meet(self, reduce_gradients: bool) -> None:
        """Exchange the step's record, and add up the losses that have not been. One collective, on the CPU."""
        shares_loss = self._has_unshared_loss()
        losses: list[Any] = [batch.weighted_loss for batch in self._deferred]
        if shares_loss:
            losses.append(self._weighted_loss())
        on_device = torch.stack(losses) if losses and isinstance(losses[0], Tensor) else None
        checkpoints = self.setup.checkpoints
        record = self.lockstep.record(checkpoints.request() if checkpoints else CheckpointRequest())
        message = record if on_device is not None else np.concatenate([record, losses])

        if reduce_gradients and self.reducers.current is not None:
            total = self.reducers.current.finish(message)
        else:
            total = self.collectives.all_reduce("the end of the batch", torch.from_numpy(message)).numpy()
        self.lockstep.read(total[: len(record)])
        if on_device is not None:
            global_losses = self.collectives.all_reduce("the loss", on_device)
        else:
            is_double = shares_loss and self.fields.get("loss").dtype == torch.float64
            global_losses = torch.tensor(total[len(record) :], dtype=torch.float64 if is_double else torch.float32)

        if self._deferred:
            self._unrecorded.append((global_losses, [batch.lr for batch in self._deferred]))
            self._deferred = []
        if shares_loss:
            if "loss" not in self.fields.sliced:
                self._check_whole_loss(global_losses[-1])
            self.fields.set_whole("loss", global_losses[-1])
            self._loss_is_shared = True

    def _check_whole_loss(self, mean: Tensor) -> None:
        """The gradients are right only if the code that runs whole has done the same on every rank."""
        own = plain(self.fields.get("loss")).detach().mean().to(mean)
        if self.setup.options.checks and ((own - mean).abs() > _LOSS_TOLERANCE * mean.abs() + 1e-4).item():
            raise DistributedError(
                f"Rank {self.job.rank}'s loss is {own.item():.4g} and the ranks' mean is {mean.item():.4g}, though "
                "each has computed it on the same global batch. Some code in the model, the loss or a callback depends "
                "on the rank, the clock, or a random generator that it makes anew with no seed. Give that a seed. If "
                "the code is meant for a rank's slice, declare so with `per_rank = True` or `batch_reduction`."
            )

    # The Recorder

    def _record_deferred(self) -> None:
        if self.recorder is not None:
            for losses, lrs in self._unrecorded:
                for loss, lr in zip(losses.cpu(), lrs):
                    quirks.record_late(self.recorder, loss, lr)
        self._unrecorded = []

    def _note_metrics(self, _: Call) -> None:
        if self._has_loss and self.metrics.has_metrics:
            self.metrics.accumulate(self.setup.feed.index, self.metrics.measure())

    def _record(self, call_recorder: Call) -> None:
        """The metrics are taken here. The Recorder keeps the smoothed loss, which comes from the global one."""
        note = self.metrics.measure() if self._has_loss else None
        with quirks.metrics_disabled(self.recorder) as asked:
            call_recorder()
        if self._has_loss:
            self.metrics.accumulate(self.setup.feed.index, note, asked)
