"""Who is holding up the job: pure reasoning about what each rank last said of itself."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

MISMATCH_SECONDS = 5.0  # how long all ranks must be blocked in different collectives for that to be a deadlock


class Wait(NamedTuple):
    """The collective call that a rank is in. See `Job.waiting` for the fields."""

    what: str
    no_timeout: bool = False
    computing: bool = False
    mismatch: str = ""
    on_device: bool = False  # the collective is queued on the device, and the host may be anywhere

    @property
    def is_blocking(self) -> bool:
        """Whether the rank can do nothing more until the others come to the same call."""
        return not (self.no_timeout or self.computing or self.on_device)


@dataclass
class Status:
    doing: str = "the script"
    wait: Wait | None = None
    call: int = 0  # counts the waits, to tell a long wait from many short ones
    run: int = 0  # the fit or evaluation that the rank is in; 0 outside any
    runs: int = 0  # how many it has begun
    failed_run: int = 0  # the last one that it left with an exception, and that exception
    error: str = ""
    ended: bool = False
    stack: str = ""
    # Noted by the listener:
    silent: bool = False  # no heartbeat: stopped, cut off, or in a long C call that holds the GIL
    stopped: bool = False

    @property
    def waits(self) -> bool:
        return self.wait is not None and not self.silent and not self.ended


@dataclass
class Stall:
    awaited: list[int]
    waiting: list[int]
    seconds: float
    hopeless: str | None = None  # why no more waiting can help


def warn_after(timeout: float) -> float:
    return min(60.0, timeout / 2)


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in ranks]
    if len(numbers) > 8:
        numbers[8:] = [f"{len(numbers) - 8} more"]
    return f"rank {numbers[0]}" if len(numbers) == 1 else f"ranks {', '.join(numbers)}"


@dataclass
class Judge:
    """Times the waits that are not excused."""

    _since: dict[tuple[int, int], float] = field(default_factory=dict)

    def look(self, statuses: Mapping[int, Status], now: float) -> Stall | None:
        waits = {rank: status.wait for rank, status in statuses.items() if status.wait and status.waits}
        waiting = list(waits)
        awaited = [rank for rank, status in statuses.items() if not status.waits and not _excused(rank, status)]
        if all(wait.no_timeout for wait in waits.values()):
            awaited = [rank for rank in awaited if statuses[rank].stopped]
        elif len(waiting) == len(statuses):
            awaited = _odd_ones(waits)
        if not waiting or not awaited:
            self._since = {}
            return None
        self._since = {key: self._since.get(key, now) for key in ((rank, statuses[rank].call) for rank in waiting)}
        seconds = now - min(self._since.values())
        stall = Stall(awaited, [rank for rank in waiting if rank not in awaited], seconds)
        for rank in awaited:
            status = statuses[rank]
            if seconds > 2 and status.failed_run and any(statuses[w].run == status.failed_run for w in waiting):
                stall.hopeless = f"rank {rank} raised, and left the others waiting for it:\n{status.error}"
        for rank, status in statuses.items():
            if seconds > 10 and status.ended and rank in awaited:  # gloo notices by itself; NCCL may not
                stall.hopeless = ended_early(rank, waiting[0], waits[waiting[0]].what)
        all_blocked = len(waits) == len(statuses) and now - max(self._since.values()) > MISMATCH_SECONDS
        if all_blocked and not stall.hopeless and (message := _mismatch(list(waits.values()))):
            stall.hopeless = "\n".join([message, *_places(statuses), *_stacks(awaited, statuses)])
        return stall


def _mismatch(waits: list[Wait]) -> str:
    """The error for ranks that are blocked in different collectives, if one of these has such a message."""
    if not all(wait.is_blocking for wait in waits) or len({wait.what for wait in waits}) == 1:
        return ""
    return next((wait.mismatch for wait in waits if wait.mismatch), "")


def _excused(rank: int, status: Status) -> bool:
    """After a context, rank 0 may work alone for as long as it likes."""
    return rank == 0 and status.runs > 0 and not (status.run or status.failed_run or status.stopped or status.ended)


def _odd_ones(waits: Mapping[int, Wait]) -> list[int]:
    """All ranks wait, so some have taken another path: those in a minority, or all if that does not tell."""
    (usual, count), *others = Counter(wait.what for wait in waits.values()).most_common()
    if others and others[0][1] < count:
        return [rank for rank, wait in waits.items() if wait.what != usual]
    return list(waits)


def ended_early(gone: int, rank: int, what: str) -> str:
    return (
        f"rank {gone} has ended, but rank {rank} still needs it for {what}. Every rank must make the same "
        "collective calls: look for an exit, or an `if` on the rank, that skips one."
    )


def describe(stall: Stall, statuses: Mapping[int, Status]) -> str:
    """The watchdog's report."""
    if stall.waiting:
        lines = [f"waited {stall.seconds:.0f} s for {name_ranks(stall.awaited)}"]
    else:
        lines = [f"the ranks have waited {stall.seconds:.0f} s for one another: they have taken different paths"]
    return "\n".join([*lines, *_places(statuses), *_stacks(stall.awaited, statuses)])


def _places(statuses: Mapping[int, Status]) -> list[str]:
    places: dict[str, list[int]] = {}
    for rank, status in sorted(statuses.items()):
        places.setdefault(_place(status), []).append(rank)
    return [f"  {name_ranks(ranks)}: {place}" for place, ranks in places.items()]


def _stacks(ranks: list[int], statuses: Mapping[int, Status]) -> list[str]:
    lines = []
    for rank in ranks[:3]:
        if statuses[rank].stack:
            lines += [f"Stack of rank {rank}:", statuses[rank].stack.rstrip()]
    return lines


def _place(status: Status) -> str:
    if status.ended:
        return "has ended"
    if status.stopped:
        return f"is stopped (SIGSTOP, or a debugger), in {status.doing}"
    if status.silent:
        return f"does not answer (a long C call, or a frozen machine), in {status.doing}"
    return f"waits for {status.wait.what}, in {status.doing}" if status.wait else f"is busy in {status.doing}"
