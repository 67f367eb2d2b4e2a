"""Calling the callbacks within a batch, and any other code of the user's that may read the batch.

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

from ...common.declarations import is_per_rank
from ...common.generators import Generator, generator_state, set_generator_state
from ...common.rows import Partition
from ...common.snapshot import generators_in
from ...data.prefetcher import Prefetcher
from ...global_batch.fields import LOSSES
from ...global_batch.state import GlobalBatchState
from ...global_batch.verdicts import ModelStatus
from ...losses.known import DECLARATION
from ...process import rng
from ...process.collectives import Collectives
from .audited import helper_for
from .caller import CallbackCaller, HandlerInfo
from .cancels import Call, CancelProtocol, Handler, HandlerId

GRADIENTS = "gradients"  # can be asked for like a field
_FIELDS_BY_EVENT = {"before_batch": ("xb", "yb"), "after_pred": ("xb", "yb", "pred")}
_AROUND_THE_STEP = ("after_backward", "before_step", "after_cancel_step", "after_step")
_BEFORE_THE_BACKWARD_PASS = ("after_loss", "before_backward")


class GradientHooks:
    """What the user's code needs if there are gradients. This base class serves evaluation, and does nothing."""

    def all_reduce(self) -> None:
        """Average the gradients now, because some rank's code reads one."""

    def around_declared_code(self) -> AbstractContextManager[object]:
        """Return the context for `per_rank` code, in which batch norm is synced if that code calls the model."""
        return nullcontext()

    def around_unknown_code(self) -> AbstractContextManager[object]:
        """Return the context for other code, in which the gradients are averaged as soon as one is read."""
        return nullcontext()

    def after_whole_backward(self, ran_by_rank: list[bool]) -> None:
        """Account for a backward pass through the model that had no slice in it. Raise unless all ranks ran it."""


class _Effects(NamedTuple):
    """What some code has done on one rank. It is the payload of the poll after that code."""

    has_other_callbacks: bool
    model: ModelStatus | None
    random_digest: int
    read: set[str]
    written: dict[str, int]  # the fields that it has set, and for declared code their rows
    ran_backward: bool


class BatchHandlers:
    """Calls the handlers within the batches of one pass. Every rank must make one, and make the same calls."""

    def __init__(
        self,
        learn: Learner,
        callbacks: CallbackCaller,
        collectives: Collectives,
        state: GlobalBatchState,
        prefetcher: Prefetcher,
        training: bool,
    ) -> None:
        self.cancels = CancelProtocol(collectives.all_gather_object, {}, self._serve)
        self.gradients = GradientHooks()
        # By a callback's id and an event: a function that is given that handler, and called in its place.
        self.wrappers: dict[tuple[int, str], Callable[[Call], None]] = {}
        self.in_declared_code = False
        self.has_seen_batch = False  # unknown code has been given some of this batch whole
        self.has_touched_targets = False  # so the denominators that were counted on loading may be wrong
        self.ran_backward = False  # since the last poll, a backward pass has run on whole tensors only

        self._learn = learn
        self._callbacks = callbacks
        self._collectives = collectives
        self._job = collectives.job
        self._state = state
        self._fields = state.fields
        self._prefetcher = prefetcher
        self._training = training
        self._running = "", ""  # the name of the code that is polled next, and its event
        self._is_declared = False  # whether that code is `per_rank`
        self._last_reads: dict[tuple[str, str], set[str]] = defaultdict(set)  # by `_running`
        self._before: dict[str, Any] = {}  # the fields as declared code was given them
        self._wrapped: dict[str, tuple[list[Handler], list[Handler]]] = {}  # by event: before and after `_wrap`
        self._sync_callbacks(begins_pass=True)

    def begin_batch(self) -> None:
        """Forget what the last batch's code has done."""
        self.has_seen_batch = False
        self.has_touched_targets = False

    # Which handlers the ranks have

    def _sync_callbacks(self, begins_pass: bool = False) -> None:
        """All-gather the ranks' handlers, and give the random generators of unknown code rank 0's state."""
        verdicts = self._state.verdicts
        self._synced_callbacks = list(self._learn.cbs)
        self._has_other_callbacks = False
        self._wrapped = {}
        generators = self._find_generators()
        states = {key: generator_state(found) for key, found in generators.items()} if self._job.rank == 0 else {}
        own = self._callbacks.describe(self._training), verdicts.model_status(), bool(self._callbacks.unknown()), states
        infos, models, has_unknown, states_by_rank = zip(*self._job.all_gather_object("the start of a pass", own))
        if begins_pass:
            verdicts.begin_pass(forget=any(has_unknown))
        verdicts.update(list(models))
        for (holder, index, kind), state in states_by_rank[0].items():  # code that runs whole must draw alike
            if (holder, index, kind) in generators:
                set_generator_state(generators[holder, index, kind], state)
        self._classify_handlers(Counter(info for of_rank in infos for info in of_rank))

    def _find_generators(self) -> dict[tuple[str, int, type], Generator]:
        learn = self._learn
        holders = {callback.name: callback for callback in self._callbacks.unknown() if not is_per_rank(callback)}
        if not self._state.has_begun:
            holders.update({"the model": learn.model, "the loss": learn.loss_func})
        self._state.has_begun = True
        found = {name: generators_in(data=[code], skip=[learn, learn.dls]) for name, code in holders.items()}
        return {(name, index, type(one)): one for name, ones in found.items() for index, one in enumerate(ones)}

    def _classify_handlers(self, ranks_with: Counter[HandlerInfo]) -> None:
        """Decide which handlers are polled: those that are not audited, and any that some rank lacks."""
        polled: dict[str, list[HandlerId]] = {}
        for info, count in sorted(ranks_with.items(), key=lambda item: item[0].id.order):
            if (not info.is_audited or count < self._job.world_size) and info.id not in polled.get(info.event, ()):
                polled.setdefault(info.event, []).append(info.id)
        self.cancels.polled = polled
        self._declared = {(info.event, info.id) for info in ranks_with if info.is_declared and self._state.divides}
        self.may_read_loss = any(info.may_read_loss for info in ranks_with)
        self.may_read_gradients = any(
            info.event in _AROUND_THE_STEP and not (info.is_audited and info.id.name == "GradientAccumulation")
            for info in ranks_with
        )

    # Calling them

    def call(self, event: str) -> None:
        """Call the callbacks of an event."""
        handlers = self._callbacks.handlers(event)
        if event not in self._wrapped or self._wrapped[event][0] is not handlers:
            self._wrapped[event] = handlers, [self._wrap(handler, event) for handler in handlers]
        handlers = self._wrapped[event][1]
        if event not in self.cancels.polled:
            self.cancels.call(event, handlers)
            return
        try:
            self.cancels.call(event, handlers, self._effects, self._apply_effects, partial(self._before_polled, event))
        finally:
            self._fields.reveal()
        if self._has_other_callbacks:
            self._sync_callbacks()

    def _wrap(self, handler: Handler, event: str) -> Handler:
        """Return the handler with a `call` that suits its kind: audited, declared or unknown."""
        _, callback, call = handler
        if handler.id not in self.cancels.polled.get(event, ()):
            if helper := helper_for(callback, event, self._fields, self._prefetcher):
                call = partial(helper, call)
        elif (event, handler.id) in self._declared:
            generators = generators_in(data=[callback], skip=[self._learn, self._learn.dls])
            call = partial(self._call_declared, generators, call)
        else:
            call = partial(self._call_unknown, callback, call)
        if wrapper := self.wrappers.get((id(callback), event)):
            call = partial(wrapper, call)
        return handler._replace(call=call)

    def _before_polled(self, event: str, handler: HandlerId) -> None:
        """Split the fields for a declared handler. For another, gather those that it read last time."""
        fields = self._fields
        self._running = handler.name, event
        self._is_declared = (event, handler) in self._declared
        fields.was_read = set()
        if not self._is_declared:
            self._serve(self._last_reads[self._running])
            return
        names = _FIELDS_BY_EVENT.get(event, ("xb", "yb", "pred"))
        losses = LOSSES if event in _BEFORE_THE_BACKWARD_PASS and len(self._learn.yb) else ()
        for name in (*names, *losses):
            fields.split(name)
        self._before = {name: fields.get(name) for name in ("xb", "yb", "pred", *LOSSES)}
        self.has_touched_targets = True

    def _call_declared(self, generators: list[Generator], call: Call) -> None:
        with (
            self._prefetcher.private(repr(self._running), generators=generators),
            self.gradients.around_declared_code(),
        ):
            self.in_declared_code = True
            try:
                call()
            finally:
                self.in_declared_code = False

    def _call_unknown(self, callback: Callback, call: Call) -> None:
        self._fields.hide(self.cancels.request)
        with (
            self._callbacks.running(callback, lambda: bool(self._fields.was_read - {*LOSSES, GRADIENTS})),
            self.gradients.around_unknown_code(),
        ):
            self._call_hidden(call)

    def _call_hidden(self, func: Call) -> Any:
        """Call code from which the fields are hidden, and resolve the deferred predictions that it has kept."""
        result = func()
        self._fields.resolve_deferred()
        return result

    def run_unknown(self, name: str, func: Call) -> Any:
        """Run a loss function or a metric, which may read any field, and return its result."""
        outer = self._running, self._is_declared
        self._running = name, DECLARATION  # it has no event
        self._is_declared = False
        try:
            self._serve(self._last_reads[self._running])
            self._fields.hide(self.cancels.request)
            result, raised = self.cancels.catch(partial(self._call_hidden, func))
            self.cancels.poll(name, raised, self._effects(looks_at_model=False), self._apply_effects)
        finally:
            self._fields.reveal()
            self._running, self._is_declared = outer
        return result

    # The poll

    def _serve(self, names: set[str]) -> None:
        """Gather the fields that some rank has asked for, and average the gradients if it has asked for those."""
        reader, event = self._running
        if GRADIENTS in names:
            self.gradients.all_reduce()
        if names - {GRADIENTS, *LOSSES}:
            self._state.summary.readers[reader] = DECLARATION if event == DECLARATION else "per_rank = True"
            self.has_touched_targets = True
        self._fields.gather(names - {GRADIENTS}, reader[:1].upper() + reader[1:])

    def _effects(self, looks_at_model: bool = True) -> _Effects:
        """Return what the code that has just run has done on this rank."""
        fields = self._fields
        if self._is_declared:
            changed = [name for name, before in self._before.items() if fields.get(name) is not before]
            written = {name: fields.rows_of(name) for name in changed}
        else:
            written = dict.fromkeys(fields.written(), 0)
        ran_backward = self.ran_backward
        self.ran_backward = False
        return _Effects(
            has_other_callbacks=self._learn.cbs.items != self._synced_callbacks,
            model=self._state.verdicts.model_status() if looks_at_model else None,
            random_digest=rng.digest(self._job.backend),
            read=fields.was_read,
            written=written,
            ran_backward=ran_backward,
        )

    def _apply_effects(self, by_rank: list[_Effects]) -> None:
        """Bring the ranks back into one state, after code that may have done something else on each."""
        self._has_other_callbacks |= any(rank.has_other_callbacks for rank in by_rank)
        if by_rank[0].model is not None:
            self._state.verdicts.update([rank.model for rank in by_rank if rank.model is not None])
        if len({rank.random_digest for rank in by_rank}) > 1:  # as after a logger that draws on rank 0 alone
            own = rng.get_state(self._job.backend) if self._job.rank == 0 else None
            rng.set_state(self._collectives.all_gather_object("the random state", own)[0], self._job.backend)
        if any(rank.ran_backward for rank in by_rank):
            self.gradients.after_whole_backward([rank.ran_backward for rank in by_rank])
        written = {name for rank in by_rank for name in rank.written}
        if self._is_declared:
            self._mark_sliced(written, by_rank)
        else:
            self._mark_whole(written, by_rank)

    def _mark_whole(self, written: set[str], by_rank: list[_Effects]) -> None:
        """Mark what unknown code has set as whole. Gather a field that it has set on some ranks only."""
        fields = self._fields
        reader, _ = self._running
        read = {name for rank in by_rank for name in rank.read}
        self._last_reads[self._running] = read
        if (read | written) - set(LOSSES):
            self.has_seen_batch = True
            self.has_touched_targets = True
            self._callbacks.record_global_batch(reader)
        fields.gather({name for name in written if any(name not in rank.written for rank in by_rank)}, reader)
        fields.reveal()
        for name in written:
            fields.mark(name, None)

    def _mark_sliced(self, written: set[str], by_rank: list[_Effects]) -> None:
        """Mark what declared code has set as a slice, which may have other rows than before."""
        fields = self._fields
        for name in sorted(written):
            old = fields.sliced[name].partition if name in fields.sliced else fields.partition
            counts = [rank.written.get(name, count) if count else 0 for rank, count in zip(by_rank, old.counts)]
            if name in LOSSES:
                fields.mark_declared(name, old)
            elif any(counts):
                rank = self._job.rank
                fields.mark_declared(name, Partition(tuple(counts), rank, 0 if counts[rank] else fields.rows_of(name)))
