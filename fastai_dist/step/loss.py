"""Calling the loss function, on this rank's slice or on the global batch.

the loss function                    is given            and its result
fastai's, torch's, or declared       the slice           is corrected if its denominator is not the rows: see `losses`
one that gathers by itself           the slice           is averaged over the ranks, as under DDP
any other                            the global batch    is the same on every rank
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from fastai.learner import Learner
from fastai.metrics import LossMetric
from torch import Tensor

from ..common.rows import Partition
from ..common.snapshot import Snapshot
from ..data.source import LocalBatch
from ..global_batch.communication import Communicates, UnevenGathers, in_whole_module, refusing_collectives
from ..global_batch.fields import LOSSES
from ..losses.global_loss import GlobalLoss
from ..losses.known import DECLARATION, Kind, is_declared, name_of, pairs_rows, reduction_of
from ..process.collectives import Collectives
from ..process.notices import warn_once
from .base import PassSetup
from .callbacks.handlers import BatchHandlers

LossFunction = Callable[..., Tensor]


class LossCaller:
    """Chooses in each batch of a pass what `learn.loss_func` is given. Every rank must make the same calls."""

    def __init__(
        self,
        setup: PassSetup,
        collectives: Collectives,
        handlers: BatchHandlers,
        has_audited_transforms: bool,
        training: bool,
    ) -> None:
        assert setup.state is not None
        self.global_loss = GlobalLoss(setup.learn, collectives)
        self.denominators: list[float] | None = None  # of the ranks' slices, if they were counted on loading
        self._learn = setup.learn
        self._prefetcher = setup.prefetcher
        self._state = setup.state
        self._fields = setup.state.fields
        self._collectives = collectives
        self._handlers = handlers
        self._training = training
        # To find `n_inp`, fastai may run the batch transforms. Those of the user's must not draw out of turn.
        self._inputs: int | None = getattr(setup.learn.dls, "n_inp", None) if has_audited_transforms else None
        self._partition: Partition | None = None  # the rows that the loss function is given; None if it gets all

    def denominator_of(self, local: LocalBatch) -> float | None:
        """Return the denominator of a prefetched slice's loss, or None if it cannot be counted in advance."""
        return self.global_loss.denominator_of(
            self._prefetcher.source.final_targets(local.batch, self._inputs), local.rows
        )

    def begin_batch(self) -> None:
        """Forget the last batch's choice."""
        self._partition = None

    def prepare(self) -> AbstractContextManager[None]:
        """Split or gather the predictions and targets, and return the context in which fastai is to call the loss."""
        func = self._learn.loss_func
        reduction = reduction_of(func)
        is_known = reduction is not None and reduction.kind is not Kind.GATHER
        if is_known and not is_declared(func):
            return self._prepare_known(func)
        name = f"the loss {name_of(func)}"
        if is_known and self._declaration_holds() and self._align(name):
            return _redirecting_loss(self._learn, partial(self._call_declared, name))
        fields = self._fields
        if not fields.defers_pred:
            self._state.summary.readers[name] = "" if is_known else DECLARATION
        if not self._state.communicating_losses.get(id(func)):
            fields.gather(["yb"] if fields.defers_pred else ["pred", "yb"], name.capitalize())
        return _redirecting_loss(self._learn, partial(self._call_unknown, name))

    def mark_result(self) -> None:
        """Record whether `learn.loss` and `learn.loss_grad` are a slice's or the global batch's."""
        for name in LOSSES:
            if self._partition is None:
                self._fields.mark(name, None)
            else:
                self._fields.mark_declared(name, self._partition)

    def _align(self, name: str) -> bool:
        """Make the predictions and the targets slices of the same rows and return True, or else gather both."""
        whole_targets = None if "yb" in self._fields.sliced else self._learn.yb
        self._partition = partition = self._fields.align(name.capitalize())
        if partition is not None:
            is_as_loaded = partition.counts == self._fields.partition.counts and not self._handlers.has_touched_targets
            denominators = self.denominators if is_as_loaded else None
            self.global_loss.begin(partition, denominators, whole_targets, self._state.verdicts.is_frozen)
        return partition is not None

    # Known and declared losses

    def _prepare_known(self, func: LossFunction) -> AbstractContextManager[None]:
        fields = self._fields
        is_row_wise = fields.has_plain_rows("pred") and pairs_rows(func, self._learn.pred, self._learn.yb)
        if not (is_row_wise and self._align("the loss") and fields.has_plain_rows("yb")):
            fields.gather(["pred", "yb"], "The loss")
            self._partition = None
        elif self.global_loss.needs_correction():
            return _redirecting_loss(self._learn, self.global_loss.corrected)
        return nullcontext()

    def _declaration_holds(self) -> bool:
        """Return whether a declared loss may be given a slice in this batch.

        It may not if it could read what other code has made of the global batch, or if a LossMetric reads its state.
        """
        return not (self._handlers.has_seen_batch or any(isinstance(m, LossMetric) for m in self._learn.metrics))

    def _call_declared(self, name: str, func: LossFunction, *args: Any, **kwargs: Any) -> Tensor:
        with self._prefetcher.private("the loss"):
            if self.global_loss.needs_correction():
                loss = self.global_loss.corrected(func, *args, **kwargs)
            else:
                loss = func(*args, **kwargs)
        if self._training and not self._state.verdicts.is_frozen:
            self._handlers.cancels.poll(name)
        return loss

    # Other losses

    def _call_unknown(self, name: str, func: LossFunction, _pred: Any, *targets: Any, **kwargs: Any) -> Tensor:
        """Call the loss function on the global batch; or on the slice, if it turns out to gather by itself."""
        communicates = self._state.communicating_losses
        if not communicates.get(id(func)):
            skip = [self._learn, self._learn.dls, self._learn.model]
            before = None if id(func) in communicates else Snapshot(data=[func], skip=skip, copy_parameters=False)
            communicates[id(func)] = False
            try:
                return self._handlers.run_unknown(name, partial(self._call_on_global_batch, func, targets, kwargs))
            except Communicates:
                communicates[id(func)] = True
                if before:
                    before.restore()
        return self._call_communicating(name, func, kwargs)

    def _call_on_global_batch(self, func: LossFunction, targets: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        fields = self._fields
        with self._state.divider.active(everywhere=True):
            with refusing_collectives() if self._state.divides else in_whole_module():
                pred = fields.deferred_pred() if "pred" in fields.sliced else fields.get("pred")
                return func(pred, *targets, **kwargs)

    def _call_communicating(self, name: str, func: LossFunction, kwargs: dict[str, Any]) -> Tensor:
        """Call a loss that was written for DDP, such as CLIP's: it takes a slice, and is averaged over the ranks."""
        fields = self._fields
        self._state.summary.readers.pop(name, None)
        fields.split("pred")
        self._partition = partition = fields.align(name.capitalize())
        args = (fields.get("pred"), *fields.get("yb"))
        if partition is None:
            with in_whole_module():
                return func(*args, **kwargs)
        self.global_loss.begin(partition, None, None, False)
        with self._prefetcher.private("the loss"):
            loss = UnevenGathers(self._collectives, partition).call(func, args, kwargs)
        self._warn_if_uneven(name, loss, partition)
        return loss

    def _warn_if_uneven(self, name: str, loss: Tensor, partition: Partition) -> None:
        """Warn if the slices differ in size and the ranks' losses differ too. Every rank must call this."""
        own = loss.item() if len(set(partition.counts)) > 1 and partition.rows and not loss.ndim else None
        values = [value for value in self._handlers.cancels.exchange(name, own) if value is not None]
        if any(abs(value - values[0]) > 1e-5 * abs(values[0]) for value in values):
            warn_once(
                self._collectives.job,
                f"{name.capitalize()} gathers from the other ranks by itself, and a batch did not divide evenly among "
                "them. If it finds its own rows at rank * len(x), that batch's loss is wrong. Write it for one "
                "process, with no gather: it is then given the global batch.",
            )


@contextmanager
def _redirecting_loss(learn: Learner, call: Callable[..., Tensor]) -> Iterator[None]:
    """Have the next call of `learn.loss_func` go to `call`, which is given the loss function as its first argument."""
    func = learn.loss_func

    def proxy(*args: Any, **kwargs: Any) -> Tensor:
        learn.loss_func = func
        return call(func, *args, **kwargs)

    learn.loss_func = proxy
    try:
        yield
    finally:
        if learn.loss_func is proxy:
            learn.loss_func = func
