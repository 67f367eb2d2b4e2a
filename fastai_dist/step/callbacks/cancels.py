"""The cancel protocol: a Cancel exception that one rank raises is raised by all, at the same point of the loop.

Within a batch, fastai's own callbacks decide only on what all ranks have alike, so they cancel everywhere or nowhere,
and cost nothing. Any other handler is followed by a poll: a small all-gather in which each rank says whether it has
raised. If some have, all raise the widest of their cancels. So no rank runs ahead, and nothing has to be undone.
A rank whose model or loss function raises a cancel joins the others' next poll: see `CancelProtocol.guard`.

A poll is also where a rank asks for a part of the global batch that its handler reads. The others serve that request,
and then poll again. So one rank alone may read, as a logger does.

Between batches, waits cost little, so every event ends with an all-gather: see `call_between_batches`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from fastai.callback import core

from ...errors import OutOfStepError
from ...process.job import Job

Call = Callable[[], Any]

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
    """Return how much a Cancel exception cancels, as an index into `CANCELS`."""
    return max(index for index, kind in enumerate(CANCELS) if isinstance(cancel, kind))


def widest(scopes: Iterable[int], own: Exception | None = None) -> Exception:
    """Return the exception for the widest of these scopes. It is this rank's `own`, if that is as wide."""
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
    """What a rank sends in a poll."""

    place: str
    cancel: int | None  # the scope of the cancel that it has raised
    payload: Any  # whatever else the caller wants all ranks to know
    wanted: frozenset[str] = frozenset()  # the fields that it asks for, from the middle of a handler


class CancelProtocol:
    """Runs the handlers of the events within a batch, and polls the ranks.

    `polled` lists, by event, the handlers that are followed by a poll. `serve` gathers the fields that a rank asks for.
    """

    def __init__(
        self,
        all_gather: Callable[[str, Any], list[Any]],
        polled: dict[str, list[HandlerId]],
        serve: Callable[[set[str]], None] = lambda names: None,
    ) -> None:
        self.polled = polled
        self.is_agreed = False  # every rank is raising the same cancel
        self._all_gather = all_gather
        self._serve = serve

    def poll(
        self,
        place: str,
        raised: Exception | None = None,
        payload: Any = None,
        on_payloads: Callable[[list[Any]], None] | None = None,
    ) -> list[Any]:
        """Return the ranks' payloads, or raise the widest of their cancels. Every rank must call this.

        `on_payloads` is given those in either case, if all ranks are at this `place`.
        """
        own = Poll(place, None if raised is None else scope_of(raised), payload)
        while (polls := self._exchange_polls(own)) is None:
            pass
        payloads = [poll.payload for poll in polls]
        places = list(dict.fromkeys(poll.place for poll in polls))
        if on_payloads is not None and len(places) == 1:
            on_payloads(payloads)
        if scopes := [poll.cancel for poll in polls if poll.cancel is not None]:
            self.is_agreed = True
            raise widest(scopes, raised)
        if len(places) > 1 and OWN_BACKWARD in places:
            raise OutOfStepError(ONE_SIDED_BACKWARD)
        if len(places) > 1:
            raise OutOfStepError(f"The ranks are out of step within a batch: they have reached {' and '.join(places)}.")
        return payloads

    def _exchange_polls(self, own: Poll) -> list[Poll] | None:
        """Return every rank's poll. If some rank has asked for fields instead, serve it and return None."""
        self.is_agreed = False
        polls: list[Poll] = self._all_gather("the other ranks' callbacks", own)
        if wanted := {name for poll in polls for name in poll.wanted}:
            self._serve(wanted)
            return None
        return polls

    def request(self, names: Iterable[str]) -> None:
        """Have all ranks gather these fields. One rank alone may call this, from within a handler that is polled."""
        self._exchange_polls(Poll("a request", None, None, frozenset(names)))

    def exchange(self, place: str, value: Any) -> list[Any]:
        """All-gather a small value, or raise the cancel that a rank reports instead. Every rank must call this."""
        return self.poll(place, payload=value)

    def catch(self, func: Call) -> tuple[Any, Exception | None]:
        """Return the result of `func` and None; or None and its cancel, which the caller must report in a poll.

        A cancel that all ranks have agreed on is not caught.
        """
        try:
            return func(), None
        except CANCELS as cancel:
            if self.is_agreed:
                raise
            return None, cancel

    def call(
        self,
        event: str,
        handlers: Sequence[Handler],
        get_payload: Call = lambda: None,
        on_payloads: Callable[[list[Any]], None] | None = None,
        prepare: Callable[[HandlerId], None] = lambda polled: None,
    ) -> None:
        """Run an event's handlers, with a poll after each that is polled. Every rank must call this.

        `prepare` is called ahead of a polled handler, also on ranks that lack it. Each poll carries every rank's
        `get_payload()` to `on_payloads`.
        """
        self.is_agreed = False
        done = 0
        for polled in self.polled.get(event, ()):
            end = max(done, _handlers_before_poll(polled, handlers))
            has_handler = end > done and handlers[end - 1].id == polled
            self._call_unpolled(handlers[done : end - 1 if has_handler else end])
            prepare(polled)
            raised = self.catch(handlers[end - 1].call)[1] if has_handler else None
            done = end
            self.poll(event, raised, get_payload(), on_payloads)
        self._call_unpolled(handlers[done:])

    def _call_unpolled(self, handlers: Sequence[Handler]) -> None:
        try:
            for handler in handlers:
                handler.call()
        except CANCELS:
            self.is_agreed = True
            raise

    def guard(self, body: Call) -> None:
        """Run a batch. Report a cancel that is raised outside any handler in the other ranks' next poll."""
        try:
            body()
        except CANCELS as cancel:
            if not self.is_agreed:
                self.poll("a cancel", cancel)
            raise


def _handlers_before_poll(polled: HandlerId, handlers: Sequence[Handler]) -> int:
    """Return how many of this rank's handlers run before the poll for `polled`, which this rank may lack."""
    for index, handler in enumerate(handlers):
        if handler.id == polled:
            return index + 1
    return sum(handler.id.order < polled.order for handler in handlers)


def call_between_batches(
    job: Job, event: str, handlers: Sequence[Handler], get_payload: Call
) -> tuple[Exception | None, Any]:
    """Run the handlers of an event outside a batch. Return the cancel that all must raise, and rank 0's payload.

    Every rank must call this. These callbacks may call collectives, so no poll can follow each. Unless all ranks cancel
    in the same callback, one that cancels runs the remaining callbacks too, as the others do.
    """
    cancel: Exception | None = None
    for handler in handlers:
        try:
            handler.call()
        except CANCELS as raised:
            is_first = cancel is None
            if cancel is None or scope_of(raised) >= scope_of(cancel):
                cancel = raised
            if is_first and job.is_unanimous((event, handler.id.name, scope_of(raised))):
                break
    own_scope = None if cancel is None else scope_of(cancel)
    all_scopes, payloads = zip(*job.all_gather_object(f"the end of {event}", (own_scope, get_payload())))
    scopes = [scope for scope in all_scopes if scope is not None]
    return widest(scopes, cancel) if scopes else None, payloads[0]
