"""Stall detection: works out from the ranks' last heartbeats which rank is holding up the job. No I/O."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import combinations

from ..common.wording import abbreviate
from .status import ON_DEVICE, STORE, Status, Wait

# Seconds after which a stall is fatal, whatever the timeout.
_RAISED_SECONDS = 2.0  # of waiting for a rank that has left the run with an exception
_DEVICE_ERROR_SECONDS = 2.0  # for a rank whose device has failed to raise the error itself, with a traceback
_RAISED_AND_ENDED_SECONDS = 5.0  # after such a rank has ended, even if no other waits for it yet
_MISMATCH_SECONDS = 5.0  # all ranks are blocked, in different collectives
_ENDED_SECONDS = 10.0  # of waiting for a rank that has ended: gloo notices that by itself, but NCCL may not

_DIFFERENT_PATHS = (
    "The ranks have taken different paths: each waits in a collective call that another has not made. Make such "
    "calls on every rank, and in one order."
)


@dataclass
class Stall:
    """A state in which some ranks wait for others, the `awaited` ones."""

    awaited: list[int]
    waiting: list[int]  # empty if all wait, and none stands out
    seconds: float
    fatal: str | None = None  # why no more waiting can help
    advice: str = ""
    is_idle: bool = False  # no rank waits for another, and none makes progress

    def limits(self, timeout: float) -> tuple[float, float]:
        """Return the seconds after which the user is warned, and those after which the job is ended."""
        if self.is_idle:  # this may be a long compilation, so it gets more time
            return timeout, 2 * timeout
        return warn_after(timeout, has_advice=bool(self.advice)), timeout


def warn_after(timeout: float, has_advice: bool = False) -> float:
    """Return the seconds of a stall after which the user is warned."""
    return min(20.0 if has_advice else 60.0, timeout / 2)


def name_ranks(ranks: Iterable[int]) -> str:
    """Name ranks for a message: 'rank 1', 'ranks 0, 2'. A long list is cut short."""
    numbers = [str(rank) for rank in ranks]
    return f"rank {numbers[0]}" if len(numbers) == 1 else f"ranks {abbreviate(numbers, 8, before_count=', ')}"


class _Timer:
    """Measures for how long each rank has had its present value."""

    def __init__(self) -> None:
        self._since: dict[int, tuple[object, float]] = {}

    def update(self, values: Mapping[int, object], now: float) -> dict[int, float]:
        unchanged = {rank: since for rank, (value, since) in self._since.items() if values.get(rank) == value}
        self._since = {rank: (value, unchanged.get(rank, now)) for rank, value in values.items()}
        return {rank: now - since for rank, (_, since) in self._since.items()}


class StallDetector:
    """Times the ranks' waits and progress from one heartbeat to the next, and names those that hold up the job."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget what has been seen so far."""
        self._waits = _Timer()
        self._positions = _Timer()
        self._stall_began = -math.inf  # with no stall, the time of the last update

    def update(self, statuses: Mapping[int, Status], now: float) -> Stall | None:
        """Take in the latest statuses, by rank, and return the stall that they show, if any."""
        stall = self._find(statuses, now)
        self._stall_began = now - stall.seconds if stall else now
        return stall

    def _find(self, statuses: Mapping[int, Status], now: float) -> Stall | None:
        if any(status.paused and not (status.silent or status.ended) for status in statuses.values()):
            self.reset()  # the user holds up the job: a stopped launcher blocks its ranks' output, and maybe the store
            return None
        waits = {rank: s.wait for rank, s in statuses.items() if s.wait and not s.silent and not s.ended}
        waited = self._waits.update({rank: (statuses[rank].position, wait.what) for rank, wait in waits.items()}, now)
        still = self._positions.update({rank: status.position for rank, status in statuses.items()}, now)

        fatal = _left_with_error(statuses, waited, still) or _device_failed(statuses, still)
        fatal = fatal or _ended(statuses, waits, waited, still) or _mismatched(statuses, waits, waited)
        if fatal:
            return Stall([], list(waits), max(waited.values(), default=0), fatal)
        if not waits:
            return _idle(statuses, still)
        awaited = _awaited(statuses, waits)
        if not awaited:
            return None
        # A rank that is slow but still moves holds up nobody for good. Nor does time for which the ranks were allowed
        # to wait count afterwards: when the late rank arrives, the others' last heartbeats still show their long wait.
        seconds = min(max(waited.values()), max(still[rank] for rank in awaited), now - self._stall_began)
        awaited = [rank for rank in awaited if still[rank] >= seconds / 2]
        stall = Stall(awaited, [rank for rank in waits if rank not in awaited], seconds)
        if len(waits) == len(statuses) and len({wait.what for wait in waits.values()}) == 1:
            stall.advice = waits[awaited[0]].advice
        return stall


def _idle(statuses: Mapping[int, Status], still: Mapping[int, float]) -> Stall | None:
    """Return the stall of a run in which no rank waits for another. It lasts for as long as none makes progress."""
    running = [rank for rank, s in sorted(statuses.items()) if s.open_runs and not (s.ended or s.alone)]
    return Stall(running, [], min(still[rank] for rank in running), is_idle=True) if running else None


def _awaited(statuses: Mapping[int, Status], waits: Mapping[int, Wait]) -> list[int]:
    """Return the ranks that hold up those in `waits`."""
    absent = [rank for rank, status in statuses.items() if rank not in waits and not _may_work_alone(rank, status)]
    if all(wait.no_timeout for wait in waits.values()):
        return [rank for rank in absent if statuses[rank].stopped]
    if len(waits) == len(statuses):
        return _minority(waits)
    return absent


def _may_work_alone(rank: int, status: Status) -> bool:
    """Return whether the rank may take any time: inside `run_alone`, or as rank 0 after a run that ended well."""
    if status.alone:
        return not status.stopped
    return (
        rank == 0 and status.has_run and not (status.open_runs or status.failed_run or status.stopped or status.ended)
    )


def _minority(waits: Mapping[int, Wait]) -> list[int]:
    """Return the ranks that are not in the most common wait; all of them if no wait is the most common."""
    (usual, count), *others = Counter(wait.what for wait in waits.values()).most_common()
    if others and others[0][1] < count:
        return [rank for rank, wait in waits.items() if wait.what != usual]
    return list(waits)


def is_abandoned(status: Status, failed_run: int) -> bool:
    """Return whether this rank is still in `failed_run`, a run that another has left with an exception."""
    return failed_run in status.open_runs and failed_run != status.failed_run


def _left_with_error(
    statuses: Mapping[int, Status], waited: Mapping[int, float], still: Mapping[int, float]
) -> str | None:
    """Return an error message if a rank has left a run with an exception, and others go on with that run."""
    for gone, left in statuses.items():
        if not left.failed_run or left.failed_run in left.open_runs:
            continue
        is_long_gone = left.ended and still[gone] > _RAISED_AND_ENDED_SECONDS
        for rank, status in sorted(statuses.items()):
            if is_abandoned(status, left.failed_run) and (is_long_gone or waited.get(rank, 0) > _RAISED_SECONDS):
                if left.ended:
                    return f"rank {gone} has ended, but rank {rank} still needs it for {status.activity}. {left.error}"
                return f"rank {gone} raised, and left the others waiting for it. {left.error}"
    return None


def _device_failed(statuses: Mapping[int, Status], still: Mapping[int, float]) -> str | None:
    """Return an error message if a rank stands still in a run with a device that can do no more work."""
    for rank, status in sorted(statuses.items()):
        if status.device_error and status.open_runs and still[rank] > _DEVICE_ERROR_SECONDS:
            return (
                f"the GPU of rank {rank} failed in {status.activity}: {status.device_error}\n"
                "A device-side assert usually means a label or an index that is out of range. "
                "CUDA_LAUNCH_BLOCKING=1 shows the line."
            )
    return None


def _ended(
    statuses: Mapping[int, Status], waits: Mapping[int, Wait], waited: Mapping[int, float], still: Mapping[int, float]
) -> str | None:
    """Return an error message if a rank waits for one that has ended. A wait with no timeout needs only rank 0."""
    for gone in (rank for rank, status in statuses.items() if status.ended):
        for rank, wait in waits.items():
            if min(waited[rank], still[gone]) > _ENDED_SECONDS and (gone == 0 or not wait.no_timeout):
                return ended_early(gone, rank, wait.what)
    return None


def _mismatched(statuses: Mapping[int, Status], waits: Mapping[int, Wait], waited: Mapping[int, float]) -> str | None:
    """Return an error message if all ranks are blocked in different collectives."""
    if len(waits) < len(statuses) or min(waited.values()) <= _MISMATCH_SECONDS:
        return None
    if any(wait.computing for wait in waits.values()):
        return None
    mismatch = next((wait.mismatch for wait in waits.values() if wait.mismatch), "")
    are_small_and_different = (
        mismatch and all(wait.is_blocking for wait in waits.values()) and len({w.what for w in waits.values()}) > 1
    )
    if not are_small_and_different and not _have_diverged(status.calls for status in statuses.values()):
        return None
    within_a_batch = len({status.calls.get(STORE) for status in statuses.values()}) == 1
    headline = mismatch if mismatch and within_a_batch else _DIFFERENT_PATHS
    return "\n".join([headline, *_places(statuses), *_stacks(_minority(waits), statuses)])


def _have_diverged(calls: Iterable[Mapping[str, int]]) -> bool:
    """Return whether two ranks have each begun a collective that the other has not.

    Of two ranks on one path, one has begun all that the other has, however slow a transfer between them is.
    """
    distinct = [dict(counts) for counts in {tuple(counts.items()) for counts in calls}]

    def is_ahead(one: Mapping[str, int], other: Mapping[str, int]) -> bool:
        # A group that only one of them belongs to says nothing, but both must queue each collective on the device.
        shared = (channel for channel in one if channel in other or channel.startswith(ON_DEVICE))
        return any(one[channel] > other.get(channel, 0) for channel in shared)

    return any(is_ahead(one, other) and is_ahead(other, one) for one, other in combinations(distinct, 2))


def ended_early(gone: int, rank: int, what: str) -> str:
    """Return the error message for `rank`, which waits for `what` though rank `gone` has finished its script."""
    return (
        f"rank {gone} has ended, but rank {rank} still needs it for {what}. Every rank must make the same "
        "collective calls: look for an exit, or an `if` on the rank, that skips one."
    )


def describe(stall: Stall, statuses: Mapping[int, Status]) -> str:
    """Format the report of a stall: where each rank is, and the stacks of those that are waited for."""
    if stall.advice:
        headline = f"the ranks have waited {stall.seconds:.0f} s in a collective that all have reached"
        return "\n".join([headline, *_places(statuses), stall.advice])
    if stall.is_idle:
        headline = f"no rank has finished a batch for {stall.seconds:.0f} s"
    elif stall.waiting:
        headline = f"waited {stall.seconds:.0f} s for {name_ranks(stall.awaited)}"
    else:
        headline = f"the ranks have waited {stall.seconds:.0f} s for one another: they have taken different paths"
    return "\n".join([headline, *_places(statuses), *_stacks(stall.awaited, statuses)])


def _places(statuses: Mapping[int, Status]) -> list[str]:
    places: dict[str, list[int]] = {}
    for rank, status in sorted(statuses.items()):
        places.setdefault(_place(status), []).append(rank)
    return [f"  {name_ranks(ranks)}: {place}" for place, ranks in places.items()]


def _place(status: Status) -> str:
    if status.ended:
        return "has ended"
    if status.stopped:
        return f"is stopped (SIGSTOP, or a debugger), in {status.activity}"
    if status.silent:
        return f"does not answer (a long C call, or a frozen machine), in {status.activity}"
    if status.wait:
        return f"waits for {status.wait.what}, in {status.activity}"
    return f"is busy in {status.activity}"


def _stacks(ranks: list[int], statuses: Mapping[int, Status]) -> list[str]:
    lines = []
    for rank in ranks[:3]:
        if statuses[rank].stack:
            lines += [f"Stack of rank {rank}:", statuses[rank].stack.rstrip()]
    return lines
