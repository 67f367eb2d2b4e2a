"""The message that each rank puts in the store for an all-gather of objects, and the checks made on all of them."""

import hashlib
import pickle
from typing import NamedTuple

from ..errors import OutOfStepError
from ..watchdog.stalls import is_abandoned, name_ranks
from ..watchdog.status import Status

_LARGEST_IN_STORE = 1 << 17  # larger values go over gloo: the store has one server, and a limit of 8 MiB


class StoreMessage(NamedTuple):
    """One rank's part of an all-gather through the store."""

    what: str  # the name of the call
    data: bytes | None  # the pickled value, if it is small
    size: int
    digest: bytes  # of a large value: gloo authenticates nothing
    open_runs: list[int]  # these two are copied from the rank's `Status`
    failed_run: int

    @classmethod
    def of(cls, what: str, data: bytes, status: Status) -> "StoreMessage":
        """Build the message for the call `what` and the pickle `data`."""
        is_small = len(data) <= _LARGEST_IN_STORE
        digest = b"" if is_small else hashlib.sha256(data).digest()
        return cls(what, data if is_small else None, len(data), digest, status.open_runs, status.failed_run)

    def matches(self, data: bytearray) -> bool:
        """Return whether `data`, which came over gloo, has this message's digest."""
        return hashlib.sha256(data).digest() == self.digest


def any_left_with_error(messages: list[StoreMessage]) -> bool:
    """Return whether a rank has left a fit or an evaluation with an exception, while another is still in it."""
    failed_runs = {m.failed_run for m in messages if m.failed_run and m.failed_run not in m.open_runs}
    statuses = (Status(open_runs=m.open_runs, failed_run=m.failed_run) for m in messages)
    return bool(failed_runs) and any(is_abandoned(status, run) for status in statuses for run in failed_runs)


def check_in_step(messages: list[StoreMessage]) -> None:
    """Raise OutOfStepError if the ranks are in different calls."""
    calls = [message.what for message in messages]
    if len(set(calls)) == 1:
        return
    places = "; ".join(
        f"{name_ranks(rank for rank, call in enumerate(calls) if call == place)} reached {place}"
        for place in dict.fromkeys(calls)
    )
    raise OutOfStepError(
        f"The ranks have taken different paths: {places}. Make such calls on every rank, "
        "or leave distrib_ctx first and make them on rank 0 alone.",
        tuple((message.what, message.data and pickle.loads(message.data)) for message in messages),
    )
