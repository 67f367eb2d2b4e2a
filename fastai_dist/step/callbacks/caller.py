"""Listing each event's handlers during a session, and calling those of the events between batches."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from fastai.callback.core import Callback, TrainEvalCallback
from fastai.callback.core import event as events
from fastai.callback.fp16 import MixedPrecision
from fastai.callback.progress import ProgressCallback
from fastai.callback.schedule import LRFinder
from fastai.callback.tracker import TrackerCallback
from fastai.learner import Learner, Recorder

from ...backends.base import Backend
from ...common.declarations import is_per_rank
from ...compat import fastai_callbacks as quirks
from ...compat.fastai_internals import handles, is_fastai_code, naming_device
from ...compat.patching import patched_attributes
from ...coordination import gathers
from ...global_batch.audited import is_audited_handler
from ...global_batch.communication import in_callback
from ...global_batch.fields import LOSSES, Fields
from ...model import optimizers
from ...process.state import alone, current_job
from .cancels import Handler, HandlerId

_EVENTS = frozenset(name for name in vars(events) if not name.startswith("_"))
# The events within a batch, in the order of the loop.
BATCH_EVENTS = (
    *("before_batch", "after_pred", "after_loss", "before_backward", "after_cancel_backward", "after_backward"),
    *("before_step", "after_cancel_step", "after_step", "after_cancel_batch", "after_batch"),
)
_EVALUATION_EVENTS = ("before_batch", "after_pred", "after_loss", "after_cancel_batch", "after_batch")


class HandlerInfo(NamedTuple):
    """What a rank tells the others of one of its handlers within a batch."""

    event: str
    id: HandlerId
    is_audited: bool
    is_declared: bool
    may_read_loss: bool


def is_fastai_handler(callback: Callback, event: str) -> bool:
    """Return whether fastai's own code handles the event. Such code decides only on what all ranks have alike."""
    return event not in vars(callback) and is_fastai_code(getattr(type(callback), event, None))


def has_user_handler(callback: Callback, event: str) -> bool:
    """Return whether code that is not fastai's may run when the callback is called for the event."""
    return not is_fastai_handler(callback, event) and handles(callback, event)


def _is_all_fastai(callback: Callback) -> bool:
    """Return whether the callback's class and all its handlers are fastai's. `@patch` can replace or add a handler."""
    kind = type(callback)
    handlers = (vars(base)[event] for base in kind.__mro__ for event in _EVENTS.intersection(vars(base)))
    return is_fastai_code(kind) and _EVENTS.isdisjoint(vars(callback)) and all(map(is_fastai_code, handlers))


class CallbackCaller:
    """Keeps each event's handlers in a list, and gives some of fastai's callbacks what they need on several ranks.

    A `quiet` rank, which is any but rank 0, runs no progress bar or log file.
    """

    def __init__(self, learn: Learner, backend: Backend, quiet: bool) -> None:
        self.learn = learn
        self.model_device: torch.device | None = None  # where the model must be, if that is not left to fastai
        self.uses_backend_autocast = False
        self.fields: Fields | None = None  # None in a single process
        self._backend = backend
        self._quiet = quiet
        self._running: Callback | None = None
        self._have_seen_global_batch: set[str | None] = set()  # the classes' names; None stands for all
        self._callbacks: list[Callback] = []
        self._handlers: dict[str, list[Handler]] = {}

    @property
    def recorder(self) -> Recorder | None:
        """The Learner's Recorder. `FetchPredsCallback` takes it away for a while."""
        return next((callback for callback in self.learn.cbs if isinstance(callback, Recorder)), None)

    # Callbacks of the user's

    def unknown(self) -> list[Callback]:
        """Return the callbacks that have code which is neither fastai's nor ours."""
        return [callback for callback in self.learn.cbs if not _is_all_fastai(callback)]

    def is_undeclared(self) -> bool:
        """Return whether the running handler is unknown code, which is to see global batches."""
        return self._running is not None

    def record_global_batch(self, name: str | None = None) -> None:
        """Record that the callbacks of the class `name`, by default the running one, have seen a global batch.

        If none is running, the model's hooks have seen one, and any callback may have it from them.
        """
        if name is None and self._running is not None:
            name = type(self._running).__name__
        if name not in self._have_seen_global_batch and (job := current_job()):
            self._have_seen_global_batch.add(name)
            if readers := [type(cb).__name__ for cb in self.unknown() if name in (None, type(cb).__name__)]:
                gathers.record_global_callback(job, readers[0])

    @contextmanager
    def running(self, callback: Callback, has_read: Callable[[], bool]) -> Iterator[None]:
        """Mark `callback` as the unknown code that is running. `has_read` says whether it has read the batch so far."""
        name = type(callback).__name__
        outer = self._running
        self._running = callback
        try:
            with in_callback(name, lambda: has_read() or not self._have_seen_global_batch.isdisjoint((name, None))):
                yield
        finally:
            self._running = outer

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Mark no callback as running, during a pass that a handler has begun."""
        with patched_attributes(self, _running=None), gathers.decided_by(None):
            yield

    @contextmanager
    def _showing_last_batch(self, callback: Callback, event: str) -> Iterator[None]:
        """Gather a field of the last batch if all ranks read it. A rank that reads it alone sees its slice."""
        fields = self.fields
        job = current_job()
        is_users = has_user_handler(callback, event) and not is_per_rank(callback)
        if fields is None or job is None or not (is_users or isinstance(callback, Recorder)):
            yield
            return

        def request(names: set[str]) -> None:
            if current_job() is job and job.is_unanimous(sorted(names)):
                fields.gather(names, type(callback).__name__)

        fields.hide(request)
        try:
            with self.running(callback, lambda: bool(fields.was_read - set(LOSSES))) if is_users else nullcontext():
                yield
        finally:
            fields.reveal()

    # Handlers

    def forget(self) -> None:
        """Drop the lists of handlers, since a callback may have changed its order, or its methods."""
        self._handlers = {}

    def handlers(self, event: str) -> list[Handler]:
        """Return the handlers of `event`, in order. It is the same list object until the callbacks change."""
        if self.learn.cbs.items != self._callbacks:
            self._callbacks = list(self.learn.cbs)
            self._handlers = {}
        if event not in self._handlers:
            self._handlers[event] = self._find_handlers(event)
        return self._handlers[event]

    def _find_handlers(self, event: str) -> list[Handler]:
        handlers = []
        seen: Counter[tuple[float, str]] = Counter()
        for callback in sorted(self._callbacks, key=lambda callback: callback.order):
            if self._quiet and isinstance(callback, quirks.RANK0_ONLY):
                continue
            if event == "after_fit" or handles(callback, event):  # after_fit also switches a callback on again
                key = callback.order, type(callback).__name__
                seen[key] += 1
                call = quirks.call_event if event in BATCH_EVENTS else self._call_between_batches
                handlers.append(Handler(HandlerId(*key, seen[key]), callback, partial(call, callback, event)))
        return handlers

    def call(self, event: str) -> None:
        """Call the handlers of `event` on this rank alone."""
        for handler in self.handlers(event):
            handler.call()

    def describe(self, training: bool) -> list[HandlerInfo]:
        """Describe the handlers that run within a batch, except those of fastai's that only rank 0 runs."""
        infos = []
        for event in BATCH_EVENTS if training else _EVALUATION_EVENTS:
            for handler in self.handlers(event):
                callback = handler.callback
                is_fastai = is_audited_handler(callback, event)
                is_off = not (callback.run_train if training else callback.run_valid)
                if is_off or (is_fastai and isinstance(callback, quirks.RANK0_ONLY)):
                    continue
                is_late = BATCH_EVENTS.index(event) > BATCH_EVENTS.index("before_backward")
                may_read_loss = is_late and not (is_fastai and isinstance(callback, quirks.IGNORE_THE_LOSS))
                infos.append(HandlerInfo(event, handler.id, is_fastai, is_per_rank(callback), may_read_loss))
        return infos

    def _call_between_batches(self, callback: Callback, event: str) -> None:
        is_precision_setup = isinstance(callback, MixedPrecision) and event == "before_fit"
        if is_precision_setup and self.uses_backend_autocast:
            quirks.set_autocast(callback, self._backend.autocast(quirks.asks_for_fp16(callback)))
            return
        is_tracker = isinstance(callback, TrackerCallback) and is_fastai_handler(callback, event)
        with ExitStack() as stack:
            if isinstance(callback, LRFinder):  # each rank saves to a temporary folder of its own, and reads that back
                stack.enter_context(alone())
            elif self._quiet and (is_tracker or is_precision_setup):
                stack.enter_context(quirks.silenced())
            elif isinstance(callback, TrainEvalCallback) and event == "before_fit" and self.model_device is not None:
                # fastai moves the model to the loaders' device, which may be another rank's, and the optimizer nowhere.
                stack.callback(optimizers.state_to_device, self.learn.opt)
                stack.enter_context(naming_device(self.learn.dls, self.model_device))
            stack.enter_context(self._showing_last_batch(callback, event))
            quirks.call_event(callback, event)
        if isinstance(callback, ProgressCallback):
            quirks.drop_endless_total(callback)
