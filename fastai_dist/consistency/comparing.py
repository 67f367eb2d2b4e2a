"""Comparing the ranks' descriptions of their Learners, with an error on every rank that names the first difference."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from ..common.compare import Description, differences
from ..common.digest import digest_text
from ..errors import DistributedError
from ..process.job import Job

T = TypeVar("T")

SAME_VALUE = (
    "Give every rank the same value. If a search such as Optuna's chooses it, seed that, or choose with rank0_first."
)


class Check(NamedTuple):
    """Values that every rank must have alike."""

    description: Description  # each key is a phrase, which the error message quotes
    fix: str  # what the error tells the user to do
    rtol: float = 1e-6


def require_same(
    job: Job, what: str, checks: Sequence[Check], payload: T, is_harmless: Callable[[str], bool] = lambda key: False
) -> list[T]:
    """Raise on every rank if the ranks' descriptions differ, and all-gather `payload`. Every rank must call this.

    Only digests travel with the payload, so ranks that agree need one collective. `is_harmless(key)` can excuse a
    difference. All ranks call it together.
    """
    own_digest = digest_text(repr([check.description for check in checks]))
    digests, payloads = zip(*job.all_gather_object(what, (own_digest, payload)))
    if len(set(digests)) > 1:
        for key, message in _disagreements(job.all_gather_object(f"the checks of {what}", checks)):
            if not is_harmless(key):
                raise DistributedError(message)
    return list(payloads)


def _disagreements(checks_by_rank: list[Sequence[Check]]) -> Iterator[tuple[str, str]]:
    """Yield the key and the error message of each difference between rank 0 and another rank."""
    merged = [{k: v for check in checks for k, v in check.description.items()} for checks in checks_by_rank]
    for expected, fix, rtol in checks_by_rank[0]:
        for rank, found in enumerate(merged):
            for difference in differences(expected, found, rtol, rtol / 100):
                first, other = difference.first_mismatch(rtol, rtol / 100)
                values = f"rank 0 has {first} and rank {rank} has {other}"
                yield difference.key, f"The ranks disagree on {difference.key}: {values}. {fix}"
