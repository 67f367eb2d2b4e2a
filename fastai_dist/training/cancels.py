"""fastai's Cancel exceptions, as something that the ranks can agree on."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fastai.callback import core

from ..process.job import Job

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


def width(cancel: BaseException) -> int:
    return max(index for index, kind in enumerate(CANCELS) if isinstance(cancel, kind))


def widest(widths: Iterable[int], own: Exception | None = None) -> Exception:
    """The exception to raise: this rank's own, if that is it."""
    most = max(widths)
    return own if own is not None and width(own) == most else CANCELS[most]()


def finish(calls: Iterable[Call], cancel: Exception) -> Exception:
    """Run the callbacks that this rank's cancel cut off, since the other ranks have run them."""
    for call in calls:
        try:
            call()
        except CANCELS as later:
            cancel = widest((width(cancel), width(later)), later)
    return cancel


def call_together(job: Job, event: str, calls: Sequence[tuple[Any, Call]], news: Callable[[], Any]) -> tuple[Any, Any]:
    """Run an event's callbacks on every rank. Returns the cancel that all must raise, if any, and rank 0's `news`."""
    cancel = None
    for index, (callback, call) in enumerate(calls):
        try:
            call()
        except CANCELS as raised:
            cancel = raised
            if not job.is_unanimous((event, type(callback).__name__, width(raised))):
                cancel = finish((call for _, call in calls[index + 1 :]), raised)
            break
    posts = job.all_gather(f"the end of {event}", (None if cancel is None else width(cancel), news()))
    widths = [post for post, _ in posts if post is not None]
    return widest(widths, cancel) if widths else None, posts[0][1]
