"""The cancel protocol: a Cancel exception that one rank raises is raised by all, at the same point of the loop.

Within a batch, fastai's own callbacks decide only on what all ranks have alike, so they cancel everywhere or nowhere,
and cost nothing. Any other handler is followed by a poll: a small all-gather in which each rank says whether it has
raised. So no rank runs ahead of a cancel, and nothing has to be undone.

    state     what happens                                        next state
    RUNNING   a handler that is polled returns                    POLLING, with no cancel
    RUNNING   a handler that is polled raises                     POLLING, with that cancel
    RUNNING   one of fastai's raises, and so does on every rank   AGREED
    RUNNING   the model or the loss function raises               POLLING, with that cancel (see `guard`)
    POLLING   no rank has a cancel                                RUNNING
    POLLING   some rank has one: all raise the widest             AGREED
    AGREED    fastai catches it, and fires the next event         RUNNING

A poll is also where a rank asks for a part of the global batch that its handler reads. The others serve that request,
and then poll again. So one rank alone may read, as a logger does.

Between batches, waits cost little, so every event ends with an all-gather: see `call_between_batches`.
"""

from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from typing import Any, NamedTuple

from fastai.callback import core

from ..errors import OutOfStepError

Call = Callable[[], Any]
AllGather = Callable[[str, Any], list[Any]]

# From the narrowest to the widest. When ranks raise different ones, all follow the widest.
CANCELS: tuple[type[Exception], ...] = (
    core.CancelBackwardException,
    core.CancelStepException,
    core.CancelBatchException,
    core.CancelValidException,
    core.CancelTrainException,
    core.CancelEpochException,
    core.CancelFitException,
)
OWN_BACKWARD = "a backward pass"
ONE_SIDED_BACKWARD = (
    "Only some ranks ran a backward pass of their own in this batch, which would set their gradients apart. Run it on "
    "every rank. To look at gradients on one rank, call the model again there, and use torch.autograd.grad."
)


def scope_of(cancel: BaseException) -> int:
    """How much a Cancel exception cancels, as an index into `CANCELS`."""
    return max(index for index, kind in enumerate(CANCELS) if isinstance(cancel, kind))


def widest(scopes: Iterable[int], own: Exception | None = None) -> Exception:
    """The exception to raise: this rank's own, if that is the widest."""
    scope = max(scopes)
    return own if own is not None and scope_of(own) == scope else CANCELS[scope]()


class HandlerId(NamedTuple):
    """Names a callback's handler of an event in the same way on every rank that has it."""

    order: float
    name: str
    occurrence: int  # among the callbacks with that order and name


class Handler(NamedTuple):
    """A callback, and the function that calls it for one event."""

    id: HandlerId
    callback: core.Callback
    call: Call


class Poll(NamedTuple):
    """What a rank says in a poll."""

    place: str
    cancel: int | None  # the scope of the cancel that it has raised
    news: Any  # whatever else the caller wants all ranks to know
    wanted: frozenset[str] = frozenset()  # if anything, this rank is in the middle of a handler


class CancelState(Enum):
    """Where a rank is in the protocol. The module's docstring has the transitions."""

    RUNNING = "no cancel is under way"
    POLLING = "this rank waits to hear whether any has cancelled"
    AGREED = "every rank is raising the same cancel"


class CancelProtocol:
    """Runs the handlers of the events within a batch. `polled` lists, by event, those that are followed by a poll."""

    def __init__(
        self, all_gather: AllGather, polled: dict[str, list[HandlerId]], serve: Callable[[set[str]], None] | None = None
    ) -> None:
        self.polled = polled
        self._serve = serve
        self.state = CancelState.RUNNING
        self._all_gather = all_gather

    def poll(
        self,
        place: str,
        raised: Exception | None = None,
        news: Any = None,
        on_news: Callable[[list[Any]], None] | None = None,
    ) -> list[Any]:
        """Raise the widest of the ranks' cancels, if there is one. Otherwise return their `news`.

        `on_news` is given those in either case, if all ranks are at this `place`.
        """
        own = Poll(place, None if raised is None else scope_of(raised), news)
        while (polls := self._exchange_polls(own)) is None:
            pass
        if on_news is not None and all(poll.place == place for poll in polls):
            on_news([poll.news for poll in polls])
        if scopes := [poll.cancel for poll in polls if poll.cancel is not None]:
            self.state = CancelState.AGREED
            raise widest(scopes, raised)
        places = list(dict.fromkeys(poll.place for poll in polls))
        if len(places) > 1 and OWN_BACKWARD in places:
            raise OutOfStepError(ONE_SIDED_BACKWARD)
        if len(places) > 1:
            raise OutOfStepError(f"The ranks are out of step within a batch: they have reached {' and '.join(places)}.")
        self.state = CancelState.RUNNING
        return [poll.news for poll in polls]

    def _exchange_polls(self, own: Poll) -> list[Poll] | None:
        """Every rank's poll; or None if some rank has asked for something, which has then been served."""
        self.state = CancelState.POLLING
        polls: list[Poll] = self._all_gather("the other ranks' callbacks", own)
        if not (wanted := {name for poll in polls for name in poll.wanted}):
            return polls
        assert self._serve is not None
        self._serve(wanted)
        self.state = CancelState.RUNNING
        return None

    def request(self, names: Iterable[str]) -> None:
        """From within a handler, have all ranks gather these fields."""
        self._exchange_polls(Poll("a request", None, None, frozenset(names)))

    def exchange(self, place: str, value: Any) -> list[Any]:
        """All-gather a small value, at a place where a rank whose model has cancelled may turn up instead."""
        return self.poll(place, news=value)

    def own(self, cancel: Exception) -> Exception:
        """Return a cancel that this rank has yet to report. One that all ranks have agreed on is raised again."""
        if self.state is CancelState.AGREED:
            raise cancel
        return cancel

    def call(
        self,
        event: str,
        handlers: Sequence[Handler],
        get_news: Call = lambda: None,
        on_news: Callable[[list[Any]], None] = lambda news: None,
        prepare: Callable[[HandlerId], None] = lambda polled: None,
    ) -> None:
        """Run an event's handlers. Every rank calls `prepare` ahead of a polled one, whether it has that or not.

        Each poll also carries every rank's `get_news()` to `on_news`.
        """
        self.state = CancelState.RUNNING
        done = 0
        for polled in self.polled.get(event, ()):
            end = max(done, _end_of(polled, handlers))
            start = end - (end > done and handlers[end - 1].id == polled)
            self._call_unpolled(handlers[done:start])
            prepare(polled)
            raised = None
            try:
                for handler in handlers[start:end]:
                    handler.call()
            except CANCELS as cancel:
                raised = self.own(cancel)
            done = end
            self.poll(event, raised, get_news(), on_news)
        self._call_unpolled(handlers[done:])

    def _call_unpolled(self, handlers: Sequence[Handler]) -> None:
        try:
            for handler in handlers:
                handler.call()
        except CANCELS:
            self.state = CancelState.AGREED
            raise

    def guard(self, body: Call) -> None:
        """Run a batch. A cancel from outside a handler meets the other ranks at their next poll."""
        try:
            body()
        except CANCELS as cancel:
            if self.state is not CancelState.AGREED:
                self.poll("a cancel", cancel)
            raise


def _end_of(polled: HandlerId, handlers: Sequence[Handler]) -> int:
    """How many of this rank's handlers run before the poll for `polled`, which it may not have."""
    for index, handler in enumerate(handlers):
        if handler.id == polled:
            return index + 1
    return sum(handler.id.order < polled.order for handler in handlers)


def call_between_batches(
    all_gather: AllGather, is_unanimous: Callable[[Any], bool], event: str, handlers: Sequence[Handler], get_news: Call
) -> tuple[Exception | None, Any]:
    """Run the handlers of an event outside a batch. Returns the cancel that all must raise, and rank 0's news.

    These callbacks may make collective calls, so no poll can follow each. Unless all ranks cancel in the same
    callback, one that cancels runs the remaining callbacks too, as the others do.
    """
    cancel: Exception | None = None
    for handler in handlers:
        try:
            handler.call()
        except CANCELS as raised:
            is_first = cancel is None
            cancel = raised if cancel is None or scope_of(raised) >= scope_of(cancel) else cancel
            if is_first and is_unanimous((event, handler.id.name, scope_of(raised))):
                break
    posts = all_gather(f"the end of {event}", (None if cancel is None else scope_of(cancel), get_news()))
    scopes = [scope for scope, _ in posts if scope is not None]
    return widest(scopes, cancel) if scopes else None, posts[0][1]
