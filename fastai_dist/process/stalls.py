"""Stall detection: which rank is holding up the job, worked out from the ranks' last heartbeats. No I/O."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

# Seconds of waiting after which a stall is fatal, whatever the timeout.
_RAISED_SECONDS = 2.0  # the awaited rank has left the run with an exception
_MISMATCH_SECONDS = 5.0  # all ranks are blocked, in different collectives
_ENDED_SECONDS = 10.0  # the awaited rank has ended: gloo notices that by itself, but NCCL may not


class Wait(NamedTuple):
    """The collective call that a rank is in. `Job.waiting` describes the first four fields."""

    what: str
    no_timeout: bool = False
    computing: bool = False
    mismatch: str = ""
    on_device: bool = False  # the collective is queued on the device, and the host may be anywhere
    advice: str = ""  # what to try if it hangs although every rank is in it

    @property
    def is_blocking(self) -> bool:
        """Whether the rank can do nothing more until the others come to the same call."""
        return not (self.no_timeout or self.computing or self.on_device)


@dataclass
class Status:
    """What a rank says of itself in a heartbeat."""

    doing: str = "the script"
    wait: Wait | None = None
    wait_count: int = 0  # tells one long wait from many short ones
    run: int = 0  # the number of the fit or evaluation that the rank is in; 0 outside any
    runs: int = 0  # how many it has begun
    failed_run: int = 0  # the last one that it left with an exception
    error: str = ""  # that exception
    ended: bool = False
    stack: str = ""
    # Set by the receiver:
    silent: bool = False  # no heartbeat: stopped, cut off, or in a long C call that holds the GIL
    stopped: bool = False  # by SIGSTOP or a debugger

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Status":
        """Rebuild a status from `vars(status)` after a trip through JSON."""
        wait = Wait(*fields["wait"]) if fields["wait"] else None
        return cls(**{**fields, "wait": wait})


@dataclass
class Stall:
    """Some ranks waiting for others."""

    awaited: list[int]
    waiting: list[int]  # empty if all wait, and none stands out
    seconds: float
    fatal: str | None = None  # why no more waiting can help
    advice: str = ""


def warn_after(timeout: float, has_advice: bool = False) -> float:
    """Seconds of a stall after which the user is warned."""
    return min(20.0 if has_advice else 60.0, timeout / 2)


def name_ranks(ranks: Iterable[int]) -> str:
    """Name ranks for a message: 'rank 1', 'ranks 0, 2'. A long list is cut short."""
    numbers = [str(rank) for rank in ranks]
    if len(numbers) > 8:
        numbers[8:] = [f"{len(numbers) - 8} more"]
    return f"rank {numbers[0]}" if len(numbers) == 1 else f"ranks {', '.join(numbers)}"


class StallDetector:
    """Times the ranks' waits from one heartbeat to the next, and names the ranks that they wait for."""

    def __init__(self) -> None:
        self._since: dict[tuple[int, int, str], float] = {}  # when each current wait was first seen

    def reset(self) -> None:
        """Forget the waits seen so far."""
        self._since = {}

    def update(self, statuses: Mapping[int, Status], now: float) -> Stall | None:
        """Take in the latest statuses, by rank, and return the stall that they show, if any."""
        waits = {rank: s.wait for rank, s in statuses.items() if s.wait and not s.silent and not s.ended}
        awaited = _awaited(statuses, waits)
        if not waits or not awaited:
            self.reset()
            return None
        keys = [(rank, statuses[rank].wait_count, wait.what) for rank, wait in waits.items()]
        self._since = {key: self._since.get(key, now) for key in keys}
        longest = now - min(self._since.values())
        shortest = now - max(self._since.values())

        stall = Stall(awaited, [rank for rank in waits if rank not in awaited], longest)
        stall.fatal = _never_coming(stall, statuses, waits)
        if len(waits) < len(statuses):
            return stall
        if len({wait.what for wait in waits.values()}) == 1:
            stall.advice = waits[awaited[0]].advice
        elif shortest > _MISMATCH_SECONDS and not stall.fatal and (message := _mismatch_message(waits)):
            stall.fatal = "\n".join([message, *_places(statuses), *_stacks(awaited, statuses)])
        return stall


def _awaited(statuses: Mapping[int, Status], waits: Mapping[int, Wait]) -> list[int]:
    """The ranks that hold up those in `waits`."""
    absent = [rank for rank, status in statuses.items() if rank not in waits and not _may_work_alone(rank, status)]
    if all(wait.no_timeout for wait in waits.values()):
        return [rank for rank in absent if statuses[rank].stopped]
    if len(waits) == len(statuses):
        return _minority(waits)
    return absent


def _may_work_alone(rank: int, status: Status) -> bool:
    """Whether this is rank 0 after a run that ended well. It may then take as long as it likes."""
    return rank == 0 and status.runs > 0 and not (status.run or status.failed_run or status.stopped or status.ended)


def _minority(waits: Mapping[int, Wait]) -> list[int]:
    """The ranks that are not in the most common wait; all of them if no wait is more common than the rest."""
    (usual, count), *others = Counter(wait.what for wait in waits.values()).most_common()
    if others and others[0][1] < count:
        return [rank for rank, wait in waits.items() if wait.what != usual]
    return list(waits)


def _never_coming(stall: Stall, statuses: Mapping[int, Status], waits: Mapping[int, Wait]) -> str | None:
    """The error message, if an awaited rank has ended or has left the run with an exception."""
    for rank in stall.awaited:
        if statuses[rank].ended and stall.seconds > _ENDED_SECONDS:
            waiter, wait = next(iter(waits.items()))
            return ended_early(rank, waiter, wait.what)
    open_runs = {statuses[rank].run for rank in waits}
    for rank in stall.awaited:
        status = statuses[rank]
        if status.failed_run and status.failed_run in open_runs and stall.seconds > _RAISED_SECONDS:
            return f"rank {rank} raised, and left the others waiting for it:\n{status.error}"
    return None


def _mismatch_message(waits: Mapping[int, Wait]) -> str:
    """The error message for ranks in different waits, if all are blocked and one of the waits has such a message."""
    if not all(wait.is_blocking for wait in waits.values()):
        return ""
    return next((wait.mismatch for wait in waits.values() if wait.mismatch), "")


def ended_early(gone: int, rank: int, what: str) -> str:
    """The error message for `rank`, which waits for `what` though rank `gone` has finished its script."""
    return (
        f"rank {gone} has ended, but rank {rank} still needs it for {what}. Every rank must make the same "
        "collective calls: look for an exit, or an `if` on the rank, that skips one."
    )


def describe(stall: Stall, statuses: Mapping[int, Status]) -> str:
    """The watchdog's report: who is waited for, where each rank is, and the stacks of those that are waited for."""
    if stall.advice:
        headline = f"the ranks have waited {stall.seconds:.0f} s in a collective that all have reached"
        return "\n".join([headline, *_places(statuses), stall.advice])
    if stall.waiting:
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
        return f"is stopped (SIGSTOP, or a debugger), in {status.doing}"
    if status.silent:
        return f"does not answer (a long C call, or a frozen machine), in {status.doing}"
    if status.wait:
        return f"waits for {status.wait.what}, in {status.doing}"
    return f"is busy in {status.doing}"


def _stacks(ranks: list[int], statuses: Mapping[int, Status]) -> list[str]:
    lines = []
    for rank in ranks[:3]:
        if statuses[rank].stack:
            lines += [f"Stack of rank {rank}:", statuses[rank].stack.rstrip()]
    return lines
