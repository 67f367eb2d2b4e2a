"""`BatchEvents`: the callbacks within a batch, for ranks that are in lockstep.

It holds all that code of the user's costs in a step. With fastai's own callbacks and losses, it only calls them.
"""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from fastai.learner import Learner
from torch import Tensor

from ..code_search import mentions
from ..compat.fastai_internals import has_own_batch_loop
from ..losses.global_loss import GlobalLoss
from ..process.collectives import Collectives
from .callbacks import CallbackCaller, HandlerInfo, with_call
from .cancels import CANCELS, Call, CancelProtocol, Handler, HandlerId
from .lockstep import GlobalBatch

_CANCEL_NAMES = {kind.__name__ for kind in CANCELS}
_CHANGE_THE_BATCH = ("before_batch", "after_pred")
_CHANGE_THE_LOSS = ("after_loss", "before_backward")
_MAY_RUN_BACKWARD = ("after_cancel_backward", "after_backward", "before_step")


class _News(NamedTuple):
    """What a callback has changed on one rank."""

    callbacks: bool
    rows: bool


class BatchEvents:
    """Calls the callbacks under the cancel protocol, and keeps the loss global for those that may change it."""

    def __init__(
        self, learn: Learner, callbacks: CallbackCaller, collectives: Collectives, loss: GlobalLoss, training: bool
    ) -> None:
        self.cancels = CancelProtocol(collectives.all_gather_object, {})
        self.has_own_loop = has_own_batch_loop(learn)
        self._learn = learn
        self._callbacks = callbacks
        self._job = collectives.job
        self._loss = loss
        self._training = training
        self._open_contexts = ExitStack()  # entered at the end of one event, and left at the start of the next
        self._event = ""
        self._target_rows: int | None = None
        self._wants_value = False
        self._transforms_change_rows: bool | None = None
        self._callbacks_changed = False
        self._agree_on_callbacks()

    def _agree_on_callbacks(self) -> None:
        """Decide which handlers are polled: the user's, and any that some rank lacks."""
        learn = self._learn
        self._agreed_callbacks = list(learn.cbs)
        self._callbacks_changed = False
        may_cancel = any(mentions(code, _CANCEL_NAMES.__contains__) for code in (learn.model, learn.loss_func))
        posts = self._job.all_gather("the start of a pass", (self._callbacks.describe(self._training), may_cancel))
        ranks_with: Counter[HandlerInfo] = Counter(info for infos, _ in posts for info in infos)
        polled: dict[str, list[HandlerId]] = defaultdict(list)
        for info, count in sorted(ranks_with.items(), key=lambda item: item[0].id.order):
            if (not info.is_fastai or count < len(posts)) and info.id not in polled[info.event]:
                polled[info.event].append(info.id)
        self.cancels.polled = {event: ids for event, ids in polled.items() if ids}
        self.model_may_cancel = any(may_cancel for _, may_cancel in posts)
        self.may_read_loss = any(info.may_read_loss for info in ranks_with)
        self.may_change_loss = self.has_own_loop or any(event in self.cancels.polled for event in _CHANGE_THE_LOSS)

    def begin(self, batch: GlobalBatch) -> None:
        """Start a batch."""
        self._target_rows = _rows_of_targets(self._learn)
        self._wants_value = self._has_other_rows_than_announced(batch) or self.may_change_loss
        runs_backward = any(event in self.cancels.polled for event in _MAY_RUN_BACKWARD)
        is_traced = self.may_change_loss or runs_backward or not self._loss.is_known
        self._loss.begin(batch.rows_by_rank[self._job.rank], batch.rows_by_rank, batch.denominators, is_traced)

    def _has_other_rows_than_announced(self, batch: GlobalBatch) -> bool:
        """Whether the loader's batch transforms add or drop rows. The ranks ask each other in the first batch only."""
        if not self._training or batch.denominators is not None:
            return False
        announced = batch.rows_by_rank[self._job.rank]
        differs = announced > 0 and self._target_rows not in (None, announced)
        if self._transforms_change_rows is None:
            self._transforms_change_rows = any(self._job.all_gather("the rows of the first batch", differs))
        elif differs and not (self._transforms_change_rows or self.may_change_loss) and self._loss.is_known:
            warnings.warn(
                "A batch transform has changed the number of rows, which it did not do in the first batch. Slices are "
                "weighted by the rows that were loaded, so the result differs from one process's. Change the rows in a "
                "callback's before_batch instead.",
                stacklevel=1,
            )
        return self._transforms_change_rows

    def end(self) -> None:
        """End a batch, however far it has come."""
        self._open_contexts.close()

    def before_batch(self) -> None:
        """The event before the forward pass."""
        self.call("before_batch")
        if self.has_own_loop:  # it may fire no event between the forward pass and the loss
            self._open_contexts.enter_context(self._loss.intercepting(wants_value=True))
        if self._loss.tracer is not None:
            self._open_contexts.enter_context(self._loss.tracing_forward())

    def after_pred(self) -> None:
        """The event between the forward pass and the loss function."""
        self._open_contexts.close()
        if self.model_may_cancel:
            self.cancels.poll("the end of the forward pass")
        self._loss.after_forward()
        self.call("after_pred")
        if self._wants_value or not self._loss.needs_no_correction():
            self._open_contexts.enter_context(self._loss.intercepting(self._wants_value))
        if self.has_own_loop:
            self._open_contexts.enter_context(self._loss.tracing())

    def after_loss(self) -> None:
        """The event after the loss function."""
        self._open_contexts.close()
        if self.model_may_cancel:
            self.cancels.poll("the end of the loss function")
        if self.has_own_loop:
            self._loss.make_learners_loss_global()
        elif self._loss.is_global and self._loss.tracer is not None:
            self._loss.tracer.add_global(self._learn.loss)
        self.call("after_loss")

    def call(self, event: str, recorder_wrap: Callable[[Call], None] | None = None) -> None:
        """Call the callbacks of an event. The Recorder is called through `recorder_wrap`, if that is given."""
        self._open_contexts.close()
        handlers = self._callbacks.handlers(event)
        if recorder_wrap is not None:
            handlers = with_call(handlers, self._callbacks.recorder, recorder_wrap)
        is_polled = event in self.cancels.polled
        if self._loss.tracer is not None and (event in _CHANGE_THE_BATCH + _CHANGE_THE_LOSS or is_polled):
            handlers = [self._traced(handler, event) for handler in handlers]
        self._event = event
        self.cancels.call(event, handlers, self._get_news, self._on_news)
        if self._callbacks_changed:
            self._agree_on_callbacks()

    def _traced(self, handler: Handler, event: str) -> Handler:
        if event not in _CHANGE_THE_BATCH + _CHANGE_THE_LOSS + _MAY_RUN_BACKWARD:
            return handler
        may_call_loss = event not in _CHANGE_THE_BATCH and handler.id in self.cancels.polled.get(event, ())
        if event in _MAY_RUN_BACKWARD and not may_call_loss:
            return handler

        def call() -> None:
            with ExitStack() as stack:
                if may_call_loss:
                    stack.enter_context(self._loss.intercepting(wants_value=True, only_with_gradient=True))
                stack.enter_context(self._loss.tracing())
                handler.call()

        return handler._replace(call=call)

    def _get_news(self) -> _News:
        changed_rows = self._event in _CHANGE_THE_BATCH and _rows_of_targets(self._learn) != self._target_rows
        return _News(self._learn.cbs.items != self._agreed_callbacks, changed_rows)

    def _on_news(self, news: list[_News]) -> None:
        self._callbacks_changed |= any(rank.callbacks for rank in news)
        if self._event in _CHANGE_THE_BATCH:
            self._loss.forget_denominators()
            self._wants_value |= any(rank.rows for rank in news)
        elif self._event in _CHANGE_THE_LOSS:
            self._loss.make_learners_loss_global()


def _rows_of_targets(learn: Learner) -> int | None:
    target = learn.yb[0] if len(learn.yb) else None
    return target.size(0) if isinstance(target, Tensor) and target.ndim else None
