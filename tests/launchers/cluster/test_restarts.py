"""What follows an attempt, by the machines' results."""

import signal

import pytest

from fastai_dist.launchers.cluster.membership import AttemptHistory, Member, Membership, NodeResult
from fastai_dist.launchers.cluster.restarts import decide
from fastai_dist.launchers.ranks.launch_options import Machines

OLD = AttemptHistory(is_new=False)
NEW = AttemptHistory()
FAILED_BEFORE = AttemptHistory(is_new=False, failed_alone=True)
FOLLOWED = NodeResult(75, "error\n")
FAILED = NodeResult(1, "error\n")
SAVED = NodeResult(143, "saved\n")
LOST = NodeResult(1, "machine 1 is lost\n", lost=True)
LOST_LEAVER = NodeResult(1, "machine 1 is lost\n", lost=True, leaving=True)


def decisions(results, histories, max_restarts=0, least=1, signals=()):
    members = [Member(name=f"host{n}", max_restarts=max_restarts, **vars(own)) for n, own in enumerate(histories)]
    memberships = [Membership(members, node, "job", None) for node in range(len(members))]
    return [
        decide(dict(enumerate(results)), membership, Machines(least, 3), list(signals)) for membership in memberships
    ]


def test_a_machine_that_fails_twice_in_a_row_is_left_out_and_only_the_first_time_uses_a_restart():
    first = decisions([FOLLOWED, FAILED], [OLD, OLD], max_restarts=1)
    assert [decision.next for decision in first] == [AttemptHistory(1, False, False), AttemptHistory(1, False, True)]
    healthy, failing = decisions([FOLLOWED, FAILED], [decision.next for decision in first], max_restarts=1)
    assert healthy.next == AttemptHistory(1, False, False) and "without machine 1 (host1, " in healthy.report
    assert (failing.code, failing.next) == (1, None) and "goes on without it" in failing.report


def test_a_newcomers_failure_uses_no_restart():
    assert [decision.next for decision in decisions([FOLLOWED, FAILED], [OLD, NEW])] == [OLD, FAILED_BEFORE]


@pytest.mark.parametrize(
    ("results", "histories", "least"),
    [
        ([FOLLOWED, FAILED], [NEW, NEW], 1),  # at the job's start, no machine is a newcomer
        ([FAILED, FAILED], [OLD, FAILED_BEFORE], 1),
        ([FAILED, FOLLOWED], [FAILED_BEFORE, OLD], 1),
        ([FOLLOWED, FAILED], [OLD, FAILED_BEFORE], 2),
        ([FOLLOWED, LOST], [OLD, NEW], 1),
    ],
)
def test_any_other_failure_ends_a_job_that_has_no_restart_left(results, histories, least):
    assert [(decision.code, decision.next) for decision in decisions(results, histories, least=least)] == [
        (1, None)
    ] * 2


def test_a_lost_machine_is_named_whatever_ended_first_and_uses_no_restart_if_it_was_leaving():
    ended, _ = decisions([SAVED, LOST], [OLD, OLD])
    assert ended.next is None and ended.report == "saved\nmachine 1 is lost\n"
    goes_on, _ = decisions([SAVED, LOST_LEAVER], [OLD, OLD])
    assert goes_on.next == OLD and goes_on.report.startswith("machine 1 is lost\nfastai_dist: starting again, without")


def test_a_launcher_that_has_had_a_signal_joins_no_other_attempt():
    assert decisions([FOLLOWED, FAILED], [OLD, OLD], max_restarts=3, signals=[signal.SIGTERM])[0].next is None
