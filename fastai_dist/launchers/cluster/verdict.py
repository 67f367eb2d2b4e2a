"""What follows an attempt: the job's end, or another attempt, and with which machines.

Every launcher decides from the same results, so all decide alike.
"""

import signal
from collections.abc import Callable
from dataclasses import dataclass

from ... import settings
from ..ranks.launch_options import Machines
from .roster import History, NodeResult, Roster

SAVED_CODES = (128 + signal.SIGTERM, 128 + signal.SIGUSR1)
_CRASHES = (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)


@dataclass(frozen=True)
class Verdict:
    """How an attempt has ended, for one machine."""

    code: int
    report: str
    next: History | None  # with which this machine joins another attempt, if it does


def decide(results: dict[int, NodeResult], roster: Roster, machines: Machines, signals: list[int]) -> Verdict:
    """`results` are by machine, in the order of their arrival. `signals` are those that this launcher has had."""
    failures = [result for result in results.values() if result.code]
    cause = min(failures, key=lambda result: result.code == settings.FOLLOWER_EXIT_CODE, default=NodeResult(0))
    losses = dict.fromkeys(result.report for result in failures if result.lost)
    report = cause.report + "".join(loss for loss in losses if loss not in cause.report)
    leavers = [node for node, result in results.items() if result.leaving]
    if not cause.code or 0 in leavers or (leavers and not machines.elastic):
        return Verdict(cause.code, report, None)

    culprit = _dispensable_culprit(results, roster, machines)
    restarts = roster.restarts
    if cause.code in SAVED_CODES and (leavers or results[0].making_room):
        if signals:
            left = f"fastai_dist: this machine has left the job on {signal_name(signals[0])}.\n"
            return Verdict(cause.code, left, None)
        report = "".join(losses)
        how = f", without machine {', '.join(map(str, leavers))}" if leavers else ", with a new machine"
    elif culprit is not None and roster.members[culprit].failed_alone:
        if culprit == roster.node:
            left_out = "fastai_dist: this machine has failed twice in a row, and the job goes on without it.\n"
            return Verdict(cause.code, report + left_out, None)
        how = f", without {roster.describe(culprit)}, which has failed twice in a row"
    elif culprit is not None and roster.is_newcomer(culprit):
        how = f", to give the new {roster.describe(culprit)} a second try"
    elif restarts < roster.max_restarts:
        restarts += 1
        how = f" (restart {restarts} of {roster.max_restarts})"
    else:
        return Verdict(cause.code, report, None)
    if signals:
        return Verdict(cause.code, report, None)
    history = History(restarts, is_new=False, failed_alone=culprit == roster.node)
    return Verdict(cause.code, f"{report}fastai_dist: starting again{how}.\n", history)


def _dispensable_culprit(results: dict[int, NodeResult], roster: Roster, machines: Machines) -> int | None:
    """The machine whose ranks alone have failed, if the job could go on without it."""
    failed = [node for node, result in results.items() if result.code not in (0, settings.FOLLOWER_EXIT_CODE)]
    if len(failed) != 1 or failed == [0] or len(roster.members) <= machines.least:
        return None
    result = results[failed[0]]
    return None if result.lost or result.leaving else failed[0]


def explain_exits(failed: dict[int, int], report: str, last_error: Callable[[int], str]) -> tuple[int, str]:
    """A machine's exit code and report, from its ranks' exit codes (earliest first) and what they reported."""
    rank, code = min(failed.items(), key=lambda item: item[1] == settings.FOLLOWER_EXIT_CODE)
    if code < 0 and (not report or f"rank {rank} died" in report):
        hint = ""
        if code == -signal.SIGKILL:
            hint = " If nobody sent that, the machine ran out of memory."
        elif -code in _CRASHES:
            report = ""  # the other ranks could only guess
            hint = f" Its last error was: {line}" if (line := last_error(rank)) else ""
        report += f"fastai_dist: rank {rank} was killed by {signal_name(-code)}.{hint}\n"
    exit_code = 128 - code if code < 0 else code
    return exit_code, report or f"fastai_dist: rank {rank} exited with code {code}.\n"


def signal_name(number: int) -> str:
    """Such as SIGTERM."""
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
