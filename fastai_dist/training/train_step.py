"""`TrainStep`: a training batch on several ranks, in the order of fastai's events.

    before_batch     The ranks know each other's rows and denominators, from the last step's record.
    forward          Batch norm uses the statistics of the global batch.
    loss             Each rank computes its part of the global batch's loss.
    backward         The loss is weighted by the slice's share, and buckets of gradients are averaged as they fill.
                     Then the ranks meet, for the one time: the last bucket, the losses and the next record.
    step             Every rank takes the step that one process would.
    after_batch      `learn.loss` is the global batch's.

A batch that only accumulates gradients skips that meeting, and its loss is recorded at the next.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from fastai.callback.training import GradientAccumulation
from torch import Tensor

from ..compat import fastai_callbacks as quirks
from ..compat.fastai_internals import recorded_metrics
from ..compat.torch_internals import backward_may_reach, in_backward_pass, is_compiled
from ..compat.torch_patches import backward_intercepted, compiling_in_buckets
from ..data.source import LocalBatch
from ..evaluation.metrics import LossAttributes, MetricAccumulator
from ..losses.global_loss import GlobalLoss
from ..model.batchnorm import BatchNormSync
from ..model.optimizers import replicated_parameters
from ..model.reducer import GradientReducer, ReducerCache
from ..nested import plain
from ..process.collectives import collectives_of
from ..process.job import Job
from .batch_events import BatchEvents
from .cancels import CANCELS, OWN_BACKWARD, Call
from .lockstep import Lockstep
from .record import CheckpointRequest
from .replicas import ReplicaChecks
from .step import PassSetup, WithEvents

_MAX_LOOKAHEAD = 64  # batches that are prefetched for gradient accumulation


class _DeferredBatch(NamedTuple):
    """A batch that only accumulated, and that the Recorder has not been told of."""

    weighted_loss: Tensor | float
    lr: float


class TrainStep:
    """Runs the batches of one training pass. Each step is the one that one process takes on the global batch."""

    def __init__(self, setup: PassSetup, job: Job, reducers: ReducerCache, replicas: ReplicaChecks) -> None:
        self.setup = setup
        self.learn = learn = setup.learn
        self.job = job
        self.collectives = collectives_of(job)
        self.reducers = reducers
        self.replicas = replicas
        self.parameters = replicated_parameters(learn)
        self.batch_norm = BatchNormSync(learn.model, self.collectives)
        self.loss = GlobalLoss(learn, self.collectives, setup.loss_memory, True, self.batch_norm.paused)
        self.events = BatchEvents(learn, setup.callbacks, self.collectives, self.loss, training=True)
        self.lockstep = Lockstep(self.collectives, setup.feed, True, self._measure)
        self.recorder = recorder = setup.callbacks.recorder
        self.metrics = MetricAccumulator(learn, self.collectives, recorded_metrics(recorder, True) if recorder else [])
        self.loss_attributes = LossAttributes(job, learn)
        self._inputs: int | None = getattr(learn.dls, "n_inp", None)
        self._deferred: list[_DeferredBatch] = []
        self._unrecorded: list[tuple[Tensor, list[float]]] = []  # deferred batches' global losses and learning rates

        # The state of the current batch:
        self.in_batch = False
        self._rows = 0
        self._share = 0.0
        self._accumulation: GradientAccumulation | None = None
        self._has_loss = False
        self._loss_is_shared = False
        self._takes_gradients = False  # between the loss and the step, any backward pass adds to the step's gradients
        self._has_stepped = False

    # The pass

    def run(self, all_batches: Call) -> None:
        """Run the pass. `all_batches` is fastai's loop over `learn.dl`."""
        with ExitStack() as stack:
            if self.setup.options.sync_bn:
                stack.enter_context(self.batch_norm.installed())
            if self.events.model_may_cancel:
                self.batch_norm.before_forward = partial(self.events.cancels.poll, "batch norm")
            if is_compiled(self.learn.model) and self._reducer().overlaps:
                stack.enter_context(compiling_in_buckets(self.setup.options.bucket_bytes))
            stack.enter_context(backward_intercepted(self._own_backward))
            stack.enter_context(self.setup.dl.serving(self.setup.feed, self._batches()))
            try:
                all_batches()
            except CANCELS:
                self._end_pass()
                raise
            self._end_pass()

    def _measure(self, local: LocalBatch) -> tuple[int, float | None]:
        return self.loss.measure(self.setup.feed.source.final_targets(local.batch, self._inputs), local.rows)

    def _batches(self) -> Iterator[Any]:
        """With gradient accumulation, the ranks announce all the batches of an optimizer step at once."""
        accumulation = next((cb for cb in self.learn.cbs if isinstance(cb, GradientAccumulation)), None)
        if accumulation is not None and not self.events.may_read_loss:
            rows = max(1, sum(self.lockstep.announce()))
            self.lockstep.lookahead = min(_MAX_LOOKAHEAD, max(1, math.ceil(self.items_per_step(accumulation) / rows)))
            self.lockstep.announce()
        yield from self.lockstep.batches()

    def _end_pass(self) -> None:
        self._settle()
        self.loss_attributes.share()
        self.replicas.after_pass(self.job)

    def _settle(self) -> None:
        """Leave nothing that only one rank has: accumulated gradients, unrecorded losses, notes for the metrics."""
        if self._deferred or self._has_unreduced_gradients():
            self._meet(reduce_gradients=True)
        self._record_deferred()
        if self.metrics.has_metrics:
            self.metrics.fold(self.job.all_gather_user_object("the metrics", self.metrics.take_notes()))

    # One batch, in the order of fastai's events

    def batch(self, with_events: WithEvents, body: Call) -> None:
        """Run one batch."""
        self.learn.iter = self.setup.feed.index
        self.job.doing(f"training, batch {self.learn.iter} of epoch {vars(self.learn).get('epoch', 0)}")
        rows_by_rank = self.lockstep.current.rows_by_rank
        self._rows = rows_by_rank[self.job.rank]
        self._share = self._rows / sum(rows_by_rank)
        self._accumulation = None
        self._has_loss = False
        self._loss_is_shared = False
        self._has_stepped = False
        self.collectives.in_dummy_batch = not self._rows
        self.events.begin(self.lockstep.current)
        self.in_batch = True
        try:
            with_events(partial(self.events.cancels.guard, body))
        finally:
            self.in_batch = False
            self.collectives.in_dummy_batch = False
            self._stop_computing()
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
        self.batch_norm.begin(self.lockstep.current.rows_by_rank)
        self._takes_gradients = self.events.has_own_loop  # it may fire no further event

    def after_pred(self) -> None:
        self.events.after_pred()

    def after_loss(self) -> None:
        self._has_loss = len(self.learn.yb) > 0
        self.events.after_loss()
        self._takes_gradients = self._has_loss

    def backward(self, body: Call) -> None:
        """Run the Learner's own backward pass."""
        loss = self.learn.loss_grad

        def run(weighted: list[Tensor]) -> None:
            self.learn.loss_grad = weighted[0]
            try:
                body()
            finally:
                self.learn.loss_grad = loss

        self._weighted_backward(run, [loss], overlap=not self.setup.placement.owns_gradients)

    def after_cancel_backward(self) -> None:
        self._reducer().has_unreduced = True  # the callback that cancelled may have set gradients of its own
        self.events.call("after_cancel_backward")

    def after_backward(self) -> None:
        self._prepare_for_step()
        self.events.call("after_backward")

    def before_step(self) -> None:
        self._prepare_for_step()
        self.events.call("before_step")

    def step(self, body: Call) -> None:
        """Step the optimizer."""
        self._stop_computing()
        if self._has_unreduced_gradients():
            self._meet(reduce_gradients=True)
        self.replicas.before_step(self.job, self.setup.feed.index)
        self.setup.placement.step(body)
        self._has_stepped = True

    def after_cancel_batch(self) -> None:
        self._stop_computing()
        self.events.call("after_cancel_batch")

    def after_batch(self) -> None:
        self._stop_computing()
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
        self.loss_attributes.note(self._rows)
        self.events.call("after_batch", record)

    def _stop_computing(self) -> None:
        self._takes_gradients = False
        self.batch_norm.end()
        self.events.end()

    # The backward pass

    def _reducer(self) -> GradientReducer:
        """The reducer for what is trainable now. A loss function may have parameters that nothing else names."""
        parameters = self.parameters
        if used_by_loss := self.setup.loss_memory.parameters:
            parameters = list({**{id(param): param for param in parameters}, **used_by_loss}.values())
        return self.reducers.select(parameters)

    def _has_unreduced_gradients(self) -> bool:
        return self.reducers.current is not None and self.reducers.current.has_unreduced

    def _weighted_backward(self, run: Callable[[list[Tensor]], None], losses: Sequence[Tensor], overlap: bool) -> None:
        """Call `run` on the losses, weighted so that the average of the ranks' gradients is the global batch's."""
        backend = self.job.backend
        weight = self._share * self.job.world_size
        if not math.isclose(weight, 1) or backend.lazy:  # XLA would compile a graph for each case
            losses = [plain(loss) * backend.scalar(weight) for loss in losses]
        will_step = self._will_step()
        reducer = self._reducer()
        self._takes_gradients = False
        with ExitStack() as stack:
            stack.enter_context(self.job.waiting("the backward pass", computing=True))
            stack.enter_context(reducer.backward(overlap and will_step))
            if not self._rows:
                stack.enter_context(_discarding_gradients(reducer.params))
            run(list(losses))
        self._takes_gradients = True
        if will_step:
            self._meet(reduce_gradients=True)

    def _own_backward(self, original: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        """Stands in for `torch.autograd.backward`: a Learner with its own loop, or SAM, calls it with no event."""
        roots = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        if not self._takes_gradients or in_backward_pass() or not self._trains_model(roots):
            original(tensors, *args, **kwargs)
            return
        with self.loss.not_tracing():
            self.events.cancels.poll(OWN_BACKWARD)
            self._has_loss = True
            losses = self.loss.make_global(roots) if self.loss.tracer else roots
            self._weighted_backward(lambda weighted: original(weighted, *args, **kwargs), losses, overlap=False)

    def _trains_model(self, roots: list[Tensor]) -> bool:
        if self.setup.placement.owns_gradients:  # FSDP2's graph holds other tensors than the parameters
            return True
        return backward_may_reach(roots, {*map(id, self.parameters), *self.setup.loss_memory.parameters})

    # Gradient accumulation

    def items_per_step(self, callback: GradientAccumulation) -> int:
        """The callback's `n_acc`, for the global batch."""
        return int(callback.n_acc) * (1 if self.setup.options.split_batches else self.job.world_size)

    def run_accumulation(self, callback: GradientAccumulation, handler: Call) -> None:
        """Run a handler of GradientAccumulation's, and have it count the global batch."""
        self._accumulation = callback
        with quirks.counting_global_batch(callback, self.loss.batch_size, self.items_per_step(callback)):
            handler()

    def _will_step(self) -> bool:
        callback = self._accumulation
        return callback is None or callback.count + self.loss.batch_size >= self.items_per_step(callback)

    def _can_defer(self) -> bool:
        """Whether this batch only accumulated, and nothing needs its loss or the other ranks before the next."""
        is_accumulating = self._accumulation is not None and self._has_unshared_loss()
        needs_loss = self.events.may_read_loss or self.metrics.needs_global_batch
        return is_accumulating and self.lockstep.knows_next_batch and not needs_loss

    # The ranks' meeting

    def _prepare_for_step(self) -> None:
        """Callbacks are about to see the gradients and the loss."""
        if self._has_unreduced_gradients() and self._will_step():
            self._meet(reduce_gradients=True)
        elif self._has_unshared_loss() and self.events.may_read_loss:
            self._meet(reduce_gradients=False)

    def _has_unshared_loss(self) -> bool:
        return self.in_batch and self._has_loss and not self._loss_is_shared

    def _weighted_loss(self) -> Tensor | float:
        """This slice's part of the global batch's loss. It stays on the device, if there is one."""
        loss = plain(self.learn.loss).detach()
        loss = loss.mean() if loss.ndim else loss
        backend = self.job.backend
        if backend.device.type == "cpu":
            return loss.item() * self._share if self._rows else 0.0
        loss = loss.to(backend.device, torch.promote_types(loss.dtype, torch.float32), non_blocking=True)
        return loss * backend.scalar(self._share) if self._rows else torch.zeros_like(loss)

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
            is_double = shares_loss and self.learn.loss.dtype == torch.float64
            global_losses = torch.tensor(total[len(record) :], dtype=torch.float64 if is_double else torch.float32)

        if self._deferred:
            self._unrecorded.append((global_losses, [batch.lr for batch in self._deferred]))
            self._deferred = []
        if shares_loss:
            self.learn.loss = global_losses[-1]
            self._loss_is_shared = True

    # The Recorder

    def _record_deferred(self) -> None:
        if self.recorder is not None:
            for losses, lrs in self._unrecorded:
                for loss, lr in zip(losses.cpu(), lrs):
                    quirks.record_late(self.recorder, loss, lr)
        self._unrecorded = []

    def _note_metrics(self, _: Call) -> None:
        if self._has_loss and self.metrics.has_metrics:
            self.metrics.accumulate(self.setup.feed.index, self._rows, self.loss)

    def _record(self, call_recorder: Call) -> None:
        """The metrics are taken here. The Recorder keeps the smoothed loss, which comes from the global one."""
        with quirks.metrics_held_back(self.recorder) as asked:
            call_recorder()
        if self._has_loss:
            self.metrics.accumulate(self.setup.feed.index, self._rows, self.loss, asked)


@contextmanager
def _discarding_gradients(params: list[Tensor]) -> Iterator[None]:
    """For a dummy batch. A weight of 0 is not enough, since its loss may be NaN."""
    hooks = [param.register_hook(lambda grad: None if grad is None else torch.zeros_like(grad)) for param in params]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
