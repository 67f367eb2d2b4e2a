"""The watchdog's reasoning, on statuses written by hand."""

import json

import pytest

from fastai_dist.process.stalls import StallDetector, Status, Wait, describe, name_ranks, warn_after

NORM = Wait("batch norm", mismatch="A rank skipped a layer.")
GRADIENTS = Wait("the gradients")


def in_fit(wait=None, **fields):
    return Status(doing="batch 3", wait=wait, run=1, runs=1, **fields)


def after(seconds, *statuses):
    """The stall that is found when the ranks have had these statuses for so long."""
    detector = StallDetector()
    detector.update(dict(enumerate(statuses)), 100.0)
    return detector.update(dict(enumerate(statuses)), 100.0 + seconds)


def test_busy_ranks_are_no_stall():
    assert after(9999, in_fit(), in_fit()) is None


def test_the_rank_that_does_not_wait_is_reported_with_its_stack():
    statuses = [in_fit(GRADIENTS, stack="not shown"), in_fit(stack="in nap\n"), in_fit(GRADIENTS)]
    stall = after(70, *statuses)
    assert (stall.awaited, stall.waiting, stall.seconds, stall.fatal) == ([1], [0, 2], 70, None)
    assert describe(stall, dict(enumerate(statuses))).splitlines() == [
        "waited 70 s for rank 1",
        "  ranks 0, 2: waits for the gradients, in batch 3",
        "  rank 1: is busy in batch 3",
        "Stack of rank 1:",
        "in nap",
    ]


def test_many_short_waits_do_not_add_up():
    detector = StallDetector()
    for step in range(10):
        assert detector.update({0: in_fit(GRADIENTS, wait_count=step), 1: in_fit()}, 10.0 * step).seconds == 0


def test_a_silent_rank_is_awaited_whatever_it_last_said():
    assert after(5, in_fit(GRADIENTS), in_fit(GRADIENTS, silent=True)).awaited == [1]


def test_a_wait_without_a_timeout_is_timed_only_for_a_stopped_rank():
    waiter = Status(wait=Wait("rank0_first", no_timeout=True))
    assert after(9999, Status(silent=True), waiter) is None
    assert after(5, Status(silent=True, stopped=True), waiter).awaited == [0]


def test_only_rank_0_may_work_alone_and_only_after_a_good_run():
    waiter = Status(wait=Wait("barrier()"), runs=1)
    assert after(9999, Status(runs=1), waiter) is None
    assert after(5, waiter, Status(runs=1)).awaited == [1]
    for rank0 in (Status(), Status(runs=1, failed_run=1), in_fit()):
        assert after(5, rank0, waiter).awaited == [0]


def test_when_all_wait_the_minority_is_awaited_and_in_a_tie_all_are():
    assert after(1, in_fit(NORM), in_fit(GRADIENTS), in_fit(NORM)).awaited == [1]
    tie = after(1, in_fit(NORM), in_fit(GRADIENTS))
    assert (tie.awaited, tie.waiting) == ([0, 1], [])


def test_a_rank_that_raised_is_fatal_only_to_those_in_the_same_run():
    raised = Status(runs=1, failed_run=1, error="ValueError: bad label")
    assert after(1, in_fit(GRADIENTS), raised).fatal is None
    assert after(3, in_fit(GRADIENTS), raised).fatal.endswith("waiting for it:\nValueError: bad label")
    assert after(99, Status(wait=GRADIENTS, run=2, runs=2), raised).fatal is None


def test_a_rank_that_has_ended_is_fatal_after_a_while():
    statuses = in_fit(Wait("batch norm", on_device=True)), Status(ended=True)
    assert after(9, *statuses).fatal is None
    assert "rank 1 has ended, but rank 0 still needs it for batch norm" in after(11, *statuses).fatal


def test_ranks_blocked_in_different_collectives_end_with_the_message():
    assert after(4, in_fit(NORM), in_fit(GRADIENTS)).fatal is None
    assert after(6, in_fit(NORM), in_fit(GRADIENTS)).fatal.splitlines() == [
        "A rank skipped a layer.",
        "  rank 0: waits for batch norm, in batch 3",
        "  rank 1: waits for the gradients, in batch 3",
    ]


@pytest.mark.parametrize(
    "others",
    [
        [in_fit(NORM)],
        [in_fit(GRADIENTS._replace(computing=True))],
        [in_fit(GRADIENTS._replace(on_device=True))],
        [in_fit(GRADIENTS._replace(no_timeout=True))],
        [in_fit(GRADIENTS, silent=True)],
        [in_fit(GRADIENTS), in_fit()],
    ],
    ids=["same collective", "computing", "on the device", "no timeout", "silent", "one is busy"],
)
def test_there_is_no_mismatch_while_a_rank_may_still_come(others):
    assert after(99, in_fit(NORM), *others).fatal is None


def test_a_mismatch_needs_a_message_and_every_rank_to_have_stood_still():
    assert after(99, in_fit(Wait("barrier()")), in_fit(GRADIENTS)).fatal is None
    detector = StallDetector()
    detector.update({0: in_fit(NORM), 1: in_fit(GRADIENTS, wait_count=1)}, 0.0)
    assert detector.update({0: in_fit(NORM), 1: in_fit(GRADIENTS, wait_count=2)}, 99.0).fatal is None


def test_advice_is_given_only_when_every_rank_is_in_the_collective():
    first = Status(wait=Wait("the process group", advice="Check the cable."))
    assert describe(after(30, first, first), {0: first, 1: first}).endswith("Check the cable.")
    assert after(30, first, Status()).advice == ""


def test_the_warning_comes_within_a_minute_and_before_the_timeout():
    assert (warn_after(1800), warn_after(1800, has_advice=True), warn_after(4)) == (60, 20, 2)


@pytest.mark.parametrize("wait", [None, NORM])
def test_a_status_survives_a_heartbeat(wait):
    assert Status.from_json(json.loads(json.dumps(vars(in_fit(wait))))) == in_fit(wait)


def test_a_long_list_of_ranks_is_cut_short():
    assert name_ranks(range(256)) == "ranks 0, 1, 2, 3, 4, 5, 6, 7, 248 more"
