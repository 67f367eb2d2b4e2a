"""A training pass of a job: each step is the step that one process takes on the global batch."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..errors import OutOfStepError
from ..evaluation.metrics import LossParts, Meter
from ..model import batchnorm
from ..model.loss import Gain, global_loss
from ..process.job import Job
from . import agreement
from .callbacks import is_stock
from .cancels import CANCELS, Call
from .voting import PREDICTED, SCORED, VotingPass

if TYPE_CHECKING:
    from .run import Run, Stock

# A cancel in these comes after the vote, and decides whether the weights move or the gradients are cleared.
_POLLED = (
    *("after_cancel_backward", "after_backward"),
    *("before_step", "after_cancel_step", "after_step", "after_cancel_batch"),
)


class TrainingPass(VotingPass):
    def __init__(self, run: "Run", job: Job) -> None:
        lazy = job.backend.lazy
        channels = batchnorm.widest_layer(run.learn.model) if run.options.sync_bn else 0
        super().__init__(run, job, True, 0 if lazy else batchnorm.statistics_size(channels))
        self.norm = batchnorm.SharedNorm(
            channels, job.all_reduce if lazy else self.channel.sum, job.all_reduce, not lazy
        )
        self.fenced = run.placement.owns_gradients or (lazy and channels > 0)
        self.gradients = run.gradients(job)
        if self.recorder is not None and self.recorder.train_metrics:
            self.meter = Meter(job, self.learn, self.recorder._train_mets[1:])
        self._parts = LossParts(job, self.learn)
        self._polls = self._agree_on_polls()
        self._accumulation: tuple[Any, Gain] | None = None
        self._open = False  # between the loss and the step, where any backward pass adds to the step's gradients
        self._loss_is_local = False

    def _agree_on_polls(self) -> dict[str, list[float]]:
        """The user's callbacks, on any rank, each get a vote of their own in those events. By event, their orders."""
        of = self.run.callbacks.of
        mine = {(event, cb.order) for event in _POLLED for cb, _ in of(event) if not is_stock(cb, event)}
        polls = defaultdict(list)
        for event, order in sorted(set().union(*self.job.all_gather("the start of training", mine))):
            polls[event].append(order)
        return dict(polls)

    def run_batches(self, all_batches: Call) -> None:
        try:
            with self.norm.installed() if self.norm.channels else nullcontext(), self._watching_backward():
                super().run_batches(all_batches)
        except CANCELS:
            self._end()
            raise
        self._end()

    def _end(self) -> None:
        self.gradients.reduce()  # what GradientAccumulation has left over
        self.fold_metrics()
        self._parts.share()
        agreement.realign(self.job, self.learn)

    def pause(self) -> None:
        self.vote("a checkpoint")
        self.gradients.reduce()
        self.fold_metrics()

    def batch(self, stock: "Stock", body: Call) -> None:
        self._last_loss, self._accumulation = self.learn.loss, None
        self._open = self._loss_is_local = False
        super().batch(stock, body)

    def on(self, event: str) -> None:
        if self._loss_is_local and event in ("after_backward", "before_step", "after_batch"):
            self._share_loss()
        if event in ("after_step", "after_cancel_batch", "after_batch"):
            self._open, self.norm.weight = False, None
        if event == "after_cancel_backward":
            self.gradients.expect()  # the callback may have set gradients of its own
        if event in self._polls:
            return self._call_polled(event)
        if event == "after_batch":
            self._parts.look(lambda: self.rows)
        super().on(event)
        if event == "before_batch":
            self.norm.weight = int(self.real)
        elif event == "after_loss":
            self._open = self.stage == SCORED
        elif event == "after_batch":
            self.norm.commit()

    def _call_polled(self, event: str) -> None:
        calls = list(self.run.callbacks.of(event))
        for order in self._polls[event]:
            cancel = None
            try:
                while calls and calls[0][0].order <= order:
                    calls.pop(0)[1]()
            except CANCELS as raised:
                cancel = raised
            self.vote(f"the callbacks of {event}", cancel, counts=False)
        for _, call in calls:
            call()

    def backward(self, body: Call) -> None:
        learn, self.voted = self.learn, False
        loss, sharded = learn.loss_grad, self.run.placement.owns_gradients
        with_ddp = self.vote("the loss", yes=not sharded and self.gradients.suit_ddp(loss))

        def run(weighted: Tensor) -> None:
            learn.loss_grad = weighted
            body()
            learn.loss_grad = loss

        self._weighted_backward(run, loss, with_ddp)
        self._share_loss()

    @contextmanager
    def _watching_backward(self) -> Iterator[None]:
        """A Learner with a loop of its own, or a callback such as SAM, calls `backward` with no event around it."""
        stock = torch.autograd.backward

        def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            if not (self._open and self.run.current is self and isinstance(tensors, Tensor)):
                return stock(tensors, *args, **kwargs)
            self._loss_is_local |= not self.voted
            if not self.vote("a backward pass", yes=True):
                raise OutOfStepError(
                    f"Only some ranks ran a backward pass of their own in batch {self.index}, which would set their "
                    "gradients apart. Run it on every rank, or use torch.autograd.grad."
                )
            self._weighted_backward(lambda weighted: stock(weighted, *args, **kwargs), tensors, False)

        torch.autograd.backward = backward
        try:
            yield
        finally:
            torch.autograd.backward = stock

    def _weighted_backward(self, run: Callable[[Tensor], None], loss: Tensor, with_ddp: bool) -> None:
        scale = self.job.world_size * self.watch.weigh(self.rows, self.total)  # gradients are averaged over the ranks
        steps_now = True
        if self._accumulation:
            callback, gain = self._accumulation
            gain.value = self.total[0] / self._items_per_step(callback)
            steps_now = callback.count + self.total[0] >= self._items_per_step(callback)
        weighted = loss if scale == 1 and not self.job.backend.lazy else loss * self.job.backend.scalar(scale)
        self._open = False
        self.gradients.backward(run, weighted, steps_now, with_ddp)
        self._open = True

    def _share_loss(self) -> None:
        dtype, self._loss_is_local = torch.promote_types(self.learn.loss.dtype, torch.float32), False
        self.learn.loss = torch.tensor(global_loss(self.total), dtype=dtype)
        self.norm.commit()

    def cancelled(self, stage: int, counted: bool) -> None:
        learn, self.norm.weight, self._loss_is_local = self.learn, None, False
        self.norm.commit(stage >= PREDICTED)
        if stage < SCORED:
            learn.loss = self._last_loss if self.in_batch else learn.loss
        elif counted:
            self._share_loss()

    def step(self, body: Call) -> None:
        self.gradients.reduce()
        super().step(body)

    def _items_per_step(self, callback: Any) -> int:
        return int(callback.n_acc) * (1 if self.run.options.split_batches else self.job.world_size)

    def scale_for_accumulation(self, callback: Any) -> None:
        """GradientAccumulation's factor depends on the size of the global batch, which the vote is yet to tell."""
        self._accumulation = callback, Gain()
        self.learn.loss_grad = self._accumulation[1].on(self.learn.loss_grad)

    def has_accumulated(self, callback: Any) -> bool:
        count = callback.count + round(self.total[0])
        enough = bool(count >= self._items_per_step(callback))
        vars(callback)["count"] = 0 if enough else count
        if enough:
            self.gradients.reduce()
        return enough
