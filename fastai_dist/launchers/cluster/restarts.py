"""Deciding after an attempt whether the job ends or restarts, and with which machines.

Every launcher decides from the same results, so all decide alike.
"""

import signal
from dataclasses import dataclass

from ... import settings
from ..ranks.exits import signal_name
from ..ranks.launch_options import Machines
from .membership import AttemptHistory, Membership, NodeResult

SAVED_CODES = (128 + signal.SIGTERM, 128 + signal.SIGUSR1)  # of ranks that have saved a checkpoint on a signal


@dataclass(frozen=True)
class RestartDecision:
    """One machine's exit code and report for an attempt, and whether it joins another."""

    code: int
    report: str
    next: AttemptHistory | None  # with which this machine joins another attempt, if it does


def decide(
    results: dict[int, NodeResult], membership: Membership, machines: Machines, signals: list[int]
) -> RestartDecision:
    """Decide whether this machine ends or joins another attempt.

    `results` are by machine, in the order of their arrival. `signals` are those that this launcher has received.
    """
    failures = [result for result in results.values() if result.code]
    cause = min(failures, key=lambda result: result.code == settings.FOLLOWER_EXIT_CODE, default=NodeResult(0))
    losses = dict.fromkeys(result.report for result in failures if result.lost)
    report = cause.report + "".join(loss for loss in losses if loss not in cause.report)
    leavers = [node for node, result in results.items() if result.leaving]
    if not cause.code or 0 in leavers or (leavers and not machines.elastic):
        return RestartDecision(cause.code, report, None)

    failed_node = _droppable_failed_node(results, membership, machines)
    restarts = membership.restarts
    if cause.code in SAVED_CODES and (leavers or results[0].making_room):
        if signals:
            left = f"fastai_dist: this machine has left the job on {signal_name(signals[0])}.\n"
            return RestartDecision(cause.code, left, None)
        report = "".join(losses)
        how = f", without machine {', '.join(map(str, leavers))}" if leavers else ", with a new machine"
    elif failed_node is not None and membership.members[failed_node].failed_alone:
        if failed_node == membership.node:
            left_out = "fastai_dist: this machine has failed twice in a row, and the job goes on without it.\n"
            return RestartDecision(cause.code, report + left_out, None)
        how = f", without {membership.describe(failed_node)}, which has failed twice in a row"
    elif failed_node is not None and membership.is_newcomer(failed_node):
        how = f", to give the new {membership.describe(failed_node)} a second try"
    elif restarts < membership.max_restarts:
        restarts += 1
        how = f" (restart {restarts} of {membership.max_restarts})"
    else:
        return RestartDecision(cause.code, report, None)
    if signals:
        return RestartDecision(cause.code, report, None)
    history = AttemptHistory(restarts, is_new=False, failed_alone=failed_node == membership.node)
    return RestartDecision(cause.code, f"{report}fastai_dist: starting again{how}.\n", history)


def _droppable_failed_node(results: dict[int, NodeResult], membership: Membership, machines: Machines) -> int | None:
    """Return the one machine whose ranks have failed, if the job could go on without it."""
    failed = [node for node, result in results.items() if result.code not in (0, settings.FOLLOWER_EXIT_CODE)]
    if len(failed) != 1 or failed == [0] or len(membership.members) <= machines.least:
        return None
    result = results[failed[0]]
    return None if result.lost or result.leaving else failed[0]
