"""What each rank puts in the store for an exchange, and how the ranks see from that whether they are in step."""

import hashlib
import pickle
from typing import NamedTuple

from ..errors import OutOfStepError
from ..watchdog.stalls import is_abandoned, name_ranks
from ..watchdog.status import Status

_LARGEST_IN_STORE = 1 << 17  # larger values go over gloo: the store has one server, and a limit of 8 MiB


class Post(NamedTuple):
    """One rank's part of an exchange."""

    what: str
    data: bytes | None  # the pickled value, if it is small
    size: int
    digest: bytes  # of a large value: gloo authenticates nothing
    open_runs: list[int]
    failed_run: int

    @classmethod
    def of(cls, what: str, data: bytes, status: Status) -> "Post":
        """The post of a rank with this status, which comes to `what` with the pickle `data`."""
        is_small = len(data) <= _LARGEST_IN_STORE
        digest = b"" if is_small else hashlib.sha256(data).digest()
        return cls(what, data if is_small else None, len(data), digest, status.open_runs, status.failed_run)

    def announces(self, data: bytearray) -> bool:
        """Whether `data` is the large value that this post stands for."""
        return hashlib.sha256(data).digest() == self.digest


def one_has_deserted(posts: list[Post]) -> bool:
    """Whether a rank has left a run with an exception, and gone on to this exchange while another is in that run."""
    left = {post.failed_run for post in posts if post.failed_run and post.failed_run not in post.open_runs}
    return any(is_abandoned(Status(open_runs=p.open_runs, failed_run=p.failed_run), run) for run in left for p in posts)


def check_in_step(posts: list[Post]) -> None:
    """Raise OutOfStepError if the ranks have come for different things."""
    calls = [post.what for post in posts]
    if len(set(calls)) == 1:
        return
    places = "; ".join(
        f"{name_ranks(rank for rank, call in enumerate(calls) if call == place)} reached {place}"
        for place in dict.fromkeys(calls)
    )
    raise OutOfStepError(
        f"The ranks have taken different paths: {places}. Make such calls on every rank, "
        "or leave distrib_ctx first and make them on rank 0 alone.",
        tuple((post.what, post.data and pickle.loads(post.data)) for post in posts),
    )
