"""`BatchHandlers`: calls the callbacks within a batch, and any other code of the user's that may read the batch.

    the code                  it is given                      and costs
    audited, in fastai        slices or whole tensors          nothing
    declared `per_rank`       slices                           a poll
    anything else             the global batch, as it reads    a poll, and a gather of what it reads

The poll after a handler carries its cancel, if it raised one, and whatever it has changed that all ranks must know.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

from fastai.callback.core import Callback
from fastai.learner import Learner

from ..common.declarations import is_per_rank
from ..common.generators import generator_state, set_generator_state
from ..common.rows import Partition
from ..common.snapshot import generators_in
from ..data.feed import Feed
from ..global_batch.fields import LOSSES
from ..global_batch.state import GlobalBatchState
from ..global_batch.verdicts import ModelNews
from ..process import rng
from ..process.collectives import Collectives
from .audited_handlers import helper_for
from .callbacks import CallbackCaller, HandlerInfo, with_call
from .cancels import CANCELS, Call, CancelProtocol, Handler, HandlerId

GRADIENTS = "gradients"  # can be asked for like a field
Wrap = Callable[[Call], None]
_FIELDS_BY_EVENT = {"before_batch": ("xb", "yb"), "after_pred": ("xb", "yb", "pred")}
_AROUND_THE_STEP = ("after_backward", "before_step", "after_cancel_step", "after_step")
_BEFORE_THE_BACKWARD_PASS = ("after_loss", "before_backward")


class _News(NamedTuple):
    """What some code has done on one rank."""

    has_other_callbacks: bool
    model: ModelNews | None
    random_digest: int
    read: set[str]
    written: dict[str, int]  # the fields that it has set, and for declared code their rows
    ran_backward: bool


class BatchHandlers:
    """Serves one pass. Every rank must make the same calls."""

    def __init__(
        self,
        learn: Learner,
        callbacks: CallbackCaller,
        collectives: Collectives,
        state: GlobalBatchState,
        feed: Feed,
        training: bool,
    ) -> None:
        self.cancels = CancelProtocol(collectives.all_gather_object, {}, self._serve)
        self.wraps: dict[tuple[int, str], Wrap] = {}  # by a callback's id and an event: calls that handler
        self.in_declared_code = False
        self.has_seen_batch = False  # unknown code has been given some of this batch whole
        self.has_touched_targets = False
        self.ran_backward = False  # through no slice, since the last poll
        # Set by the step:
        self.around_declared: Callable[[], AbstractContextManager[Any]] = nullcontext
        self.around_unknown: Callable[[], AbstractContextManager[Any]] = nullcontext
        self.reduce_gradients: Call = lambda: None
        self.on_whole_backward: Callable[[list[bool]], None] = lambda ran: None

        self._learn = learn
        self._callbacks = callbacks
        self._collectives = collectives
        self._job = collectives.job
        self._state = state
        self._fields = state.fields
        self._feed = feed
        self._training = training
        self._reads: dict[tuple[str, str], set[str]] = defaultdict(set)  # what each piece of code read last time
        self._running = "", ""  # the name of the code that is polled next, and its event
        self._is_declared = False
        self._before: dict[str, Any] = {}  # the fields as declared code was given them
        self._prepared: dict[str, tuple[list[Handler], list[Handler]]] = {}
        self._agree_on_callbacks(begins_pass=True)

    def _agree_on_callbacks(self, begins_pass: bool = False) -> None:
        """Decide which handlers are polled: those that are not audited, and any that some rank lacks."""
        verdicts = self._state.verdicts
        self._agreed_callbacks = list(self._learn.cbs)
        self._has_other_callbacks = False
        self._prepared = {}
        generators = self._find_generators()
        states = {key: generator_state(found) for key, found in generators.items()} if self._job.rank == 0 else {}
        own = self._callbacks.describe(self._training), verdicts.look(), self._callbacks.has_unknown_code, states
        infos, models, unknown, states_by_rank = zip(*self._job.all_gather_object("the start of a pass", own))
        if begins_pass:
            verdicts.begin_pass(forget=any(unknown))
        verdicts.agree(list(models))
        for key, state in states_by_rank[0].items():  # code that runs whole must draw alike on all ranks
            if type(generators.get(key)) is key[2]:
                set_generator_state(generators[key], state)

        ranks_with: Counter[HandlerInfo] = Counter(info for of_rank in infos for info in of_rank)
        polled: dict[str, list[HandlerId]] = defaultdict(list)
        for info, count in sorted(ranks_with.items(), key=lambda item: item[0].id.order):
            if (not info.is_audited or count < len(infos)) and info.id not in polled[info.event]:
                polled[info.event].append(info.id)
        self.cancels.polled = {event: ids for event, ids in polled.items() if ids}
        self._declared = {(info.event, info.id) for info in ranks_with if info.is_declared and self._state.divides}
        self.may_read_loss = any(info.may_read_loss for info in ranks_with)
        self.may_read_gradients = any(
            info.event in _AROUND_THE_STEP and not (info.is_audited and info.id.name == "GradientAccumulation")
            for info in ranks_with
        )

    def _find_generators(self) -> dict[tuple[str, int, type], Any]:
        learn = self._learn
        holders = {callback.name: callback for callback in self._callbacks.unknown() if not is_per_rank(callback)}
        if not self._state.has_begun:
            holders.update({"the model": learn.model, "the loss": learn.loss_func})
        self._state.has_begun = True
        found = {name: generators_in(data=[code], skip=[learn, learn.dls]) for name, code in holders.items()}
        return {(name, index, type(one)): one for name, ones in found.items() for index, one in enumerate(ones)}

    def begin_batch(self) -> None:
        """Forget what the last batch's code has done."""
        self.has_seen_batch = self.has_touched_targets = False

    # Callbacks

    def call(self, event: str, recorder_wrap: Wrap | None = None) -> None:
        """Call the callbacks of an event. The Recorder is called through `recorder_wrap`, if that is given."""
        handlers = self._callbacks.handlers(event)
        if self._prepared.get(event, (None,))[0] is not handlers:
            self._prepared[event] = handlers, [self._prepare(handler, event) for handler in handlers]
        handlers = self._prepared[event][1]
        if recorder_wrap is not None:
            handlers = with_call(handlers, self._callbacks.recorder, recorder_wrap)
        if event not in self.cancels.polled:
            self.cancels.call(event, handlers)
            return
        try:
            self.cancels.call(event, handlers, self._get_news, self._on_news, partial(self._before_handler, event))
        finally:
            self._fields.reveal()
        if self._has_other_callbacks:
            self._agree_on_callbacks()

    def _prepare(self, handler: Handler, event: str) -> Handler:
        callback, call = handler.callback, handler.call
        if handler.id not in self.cancels.polled.get(event, ()):
            if helper := helper_for(callback, event, self._fields, self._feed):
                call = partial(helper, call)
        elif (event, handler.id) in self._declared:
            generators = generators_in(data=[callback], skip=[self._learn, self._learn.dls])
            call = partial(self._call_declared, generators, call)
        else:
            call = partial(self._call_unknown, callback, call)
        if wrap := self.wraps.get((id(callback), event)):
            call = partial(wrap, call)
        return handler._replace(call=call)

    def _before_handler(self, event: str, handler: HandlerId) -> None:
        """Bring the fields into the form that a polled handler is likely to want, also on ranks that lack it."""
        fields = self._fields
        self._running = handler.name, event
        self._is_declared = (event, handler) in self._declared
        fields.was_read = set()
        if not self._is_declared:
            self._serve(self._reads[self._running])
            return
        names = _FIELDS_BY_EVENT.get(event, ("xb", "yb", "pred"))
        for name in (*names, *(LOSSES if event in _BEFORE_THE_BACKWARD_PASS and len(self._learn.yb) else ())):
            fields.split(name)
        self._before = {name: fields.get(name) for name in ("xb", "yb", "pred", *LOSSES)}
        self.has_touched_targets = True

    def _call_declared(self, generators: list[Any], call: Call) -> None:
        with self._feed.private(repr(self._running), generators=generators), self.around_declared():
            self.in_declared_code = True
            try:
                call()
            finally:
                self.in_declared_code = False

    def _call_unknown(self, callback: Callback, call: Call) -> None:
        self._fields.hide(self.cancels.request)
        with (
            self._callbacks.running(callback, lambda: bool(self._fields.was_read - {*LOSSES, GRADIENTS})),
            self.around_unknown(),
        ):
            call()
            self._fields.settle_deferred()

    # Other code

    def run_unknown(self, name: str, declaration: str, func: Callable[[], Any]) -> Any:
        """Run a loss function or a metric, which may read any field, and return its result."""
        outer = self._running, self._is_declared
        self._running, self._is_declared = (name, declaration), False
        result = raised = None
        try:
            self._serve(self._reads[self._running])
            self._fields.hide(self.cancels.request)
            try:
                result = func()
                self._fields.settle_deferred()
            except CANCELS as cancel:
                raised = self.cancels.own(cancel)
            self.cancels.poll(name, raised, self._get_news(looks_at_model=False), self._on_news)
        finally:
            self._fields.reveal()
            self._running, self._is_declared = outer
        return result

    # The poll

    def _serve(self, names: set[str]) -> None:
        """Gather what some rank has asked for."""
        reader, event = self._running
        if GRADIENTS in names:
            self.reduce_gradients()
        if batch := names - {GRADIENTS, *LOSSES}:
            self._state.summary.readers[reader] = event if event.startswith("batch_") else "per_rank = True"
            self.has_touched_targets = True
        self._fields.gather(batch | names.intersection(LOSSES), reader[:1].upper() + reader[1:])

    def _get_news(self, looks_at_model: bool = True) -> _News:
        fields = self._fields
        if self._is_declared:
            changed = [name for name, before in self._before.items() if fields.get(name) is not before]
            written = {name: fields.rows_of(name) for name in changed}
        else:
            written = dict.fromkeys(fields.written(), 0)
        ran_backward, self.ran_backward = self.ran_backward, False
        return _News(
            self._learn.cbs.items != self._agreed_callbacks,
            self._state.verdicts.look() if looks_at_model else None,
            rng.digest(self._job.backend),
            fields.was_read,
            written,
            ran_backward,
        )

    def _on_news(self, news: list[_News]) -> None:
        fields = self._fields
        self._has_other_callbacks |= any(rank.has_other_callbacks for rank in news)
        if news[0].model is not None:
            self._state.verdicts.agree([rank.model for rank in news if rank.model is not None])
        if len({rank.random_digest for rank in news}) > 1:  # as after a logger that draws on rank 0 alone
            own = rng.get_state(self._job.backend) if self._job.rank == 0 else None
            rng.set_state(self._collectives.all_gather_object("the random state", own)[0], self._job.backend)
        if any(rank.ran_backward for rank in news):
            self.on_whole_backward([rank.ran_backward for rank in news])
        written = {name for rank in news for name in rank.written}
        if self._is_declared:
            self._mark_declared(written, news)
            return
        self._reads[self._running] = read = {name for rank in news for name in rank.read}
        if (read | written) - set(LOSSES):
            self.has_seen_batch = self.has_touched_targets = True
            self._callbacks.note_global_batch(self._running[0])
        fields.gather({name for name in written if any(name not in rank.written for rank in news)}, self._running[0])
        fields.reveal()
        for name in written:
            fields.mark(name, None)

    def _mark_declared(self, written: set[str], news: list[_News]) -> None:
        """What declared code has set is a slice. It may have other rows than before."""
        fields = self._fields
        for name in sorted(written):
            old = fields.sliced[name].partition if name in fields.sliced else fields.partition
            counts = [rank.written.get(name, count) if count else 0 for rank, count in zip(news, old.counts)]
            if name in LOSSES:
                fields.mark_declared(name, old)
            elif any(counts):
                rank = self._job.rank
                fields.mark_declared(name, Partition(tuple(counts), rank, 0 if counts[rank] else fields.rows_of(name)))
