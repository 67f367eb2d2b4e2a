"""The watchdog's reasoning, on statuses written by hand."""

import json

import pytest

from fastai_dist.watchdog.stalls import StallDetector, describe, name_ranks, warn_after
from fastai_dist.watchdog.status import Status, Wait

NORM = Wait("batch norm", mismatch="A rank skipped a layer.")
GRADIENTS = Wait("the gradients")


def in_fit(wait=None, **fields):
    return Status(**{"activity": "batch 3", "wait": wait, "open_runs": [1], "has_run": True, **fields})


def after(seconds, *statuses):
    """The stall that is found when the ranks have had these statuses for so long."""
    detector = StallDetector()
    detector.update(dict(enumerate(statuses)), 100.0)
    return detector.update(dict(enumerate(statuses)), 100.0 + seconds)


def test_busy_ranks_are_no_stall_outside_a_run():
    assert after(9999, Status(), Status(has_run=True)) is None


def test_a_run_in_which_no_rank_moves_warns_at_the_timeout_and_ends_at_twice_that():
    statuses = in_fit(stack="in read\n"), in_fit(stack="in open\n")
    stall = after(70, *statuses)
    assert (stall.seconds, stall.limits(1800)) == (70, (1800, 3600))
    report = describe(stall, dict(enumerate(statuses)))
    assert report.startswith("no rank has finished a batch for 70 s") and "in read" in report and "in open" in report


@pytest.mark.parametrize("first", [in_fit(), in_fit(GRADIENTS)], ids=["stands still", "waits"])
def test_a_rank_that_still_moves_is_no_stall(first):
    detector = StallDetector()
    for batch in range(10):
        assert detector.update({0: first, 1: in_fit(activity=f"batch {batch}")}, 10.0 * batch).seconds == 0


def test_of_a_slow_rank_and_a_stuck_one_only_the_stuck_one_is_awaited():
    detector = StallDetector()
    for batch in range(10):
        stall = detector.update({0: in_fit(GRADIENTS), 1: in_fit(activity=f"batch {batch}"), 2: in_fit()}, 10.0 * batch)
    assert (stall.awaited, stall.seconds) == ([2], 90)


def test_nothing_is_timed_while_a_launcher_is_stopped():
    assert after(9999, in_fit(GRADIENTS), in_fit(paused=True)) is None


@pytest.mark.parametrize(
    "untimed, timed, waiter",
    [
        (Status(alone=True), Status(), Wait("barrier()")),
        (Status(silent=True), Status(silent=True, stopped=True), Wait("rank0_first", no_timeout=True)),
    ],
    ids=["leaves run_alone", "is stopped in rank0_first"],
)
def test_hours_without_a_limit_do_not_count_once_a_limit_applies(untimed, timed, waiter):
    detector = StallDetector()
    for now in (0.0, 9000.0):
        assert detector.update({0: Status(wait=waiter), 1: untimed}, now) is None
    assert [detector.update({0: Status(wait=waiter), 1: timed}, now).seconds for now in (9001.0, 9006.0)] == [0, 5]


@pytest.mark.parametrize("late", [lambda now: Status(alone=True), lambda now: in_fit(activity=f"batch {now}")])
def test_a_long_wait_that_was_allowed_does_not_count_when_the_late_rank_arrives(late):
    """For a moment the heartbeats show every rank in the collective, and one of them there for hours."""
    detector = StallDetector()
    for now in (0.0, 9000.0):
        detector.update({0: in_fit(GRADIENTS), 1: late(now)}, now)
    arrived = {0: in_fit(GRADIENTS), 1: in_fit(GRADIENTS)}
    assert [detector.update(arrived, now).seconds for now in (9001.0, 9006.0)] == [1, 6]


def test_a_long_wait_that_was_allowed_does_not_count_when_a_waiting_rank_misses_a_heartbeat():
    detector = StallDetector()
    statuses = {0: in_fit(GRADIENTS), 1: in_fit(GRADIENTS), 2: Status(alone=True)}
    for now in (0.0, 9000.0):
        assert detector.update(statuses, now) is None
    statuses[1].silent = True
    assert [detector.update(statuses, now).seconds for now in (9001.0, 9006.0)] == [1, 6]


def test_run_alone_in_a_callback_is_not_timed():
    assert after(9999, in_fit(alone=True), in_fit(alone=True)) is None
    assert after(9999, in_fit(alone=True), in_fit()).awaited == [1]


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
    waiter = Status(wait=Wait("barrier()"), has_run=True)
    assert after(9999, Status(has_run=True), waiter) is None
    assert after(5, waiter, Status(has_run=True)).awaited == [1]
    for rank0 in (Status(), Status(has_run=True, failed_run=1), in_fit()):
        assert after(5, rank0, waiter).awaited == [0]


def test_when_all_wait_the_minority_is_awaited_and_in_a_tie_all_are():
    assert after(1, in_fit(NORM), in_fit(GRADIENTS), in_fit(NORM)).awaited == [1]
    tie = after(1, in_fit(NORM), in_fit(GRADIENTS))
    assert (tie.awaited, tie.waiting) == ([0, 1], [])


def test_a_rank_that_raised_is_fatal_only_to_those_in_the_same_run():
    raised = Status(has_run=True, failed_run=1, error="ValueError: bad label")
    assert after(1, in_fit(GRADIENTS), raised).fatal is None
    assert after(3, in_fit(GRADIENTS), raised).fatal.endswith("waiting for it. ValueError: bad label")
    assert "rank 1 raised" in after(3, in_fit(GRADIENTS, open_runs=[1, 5]), raised).fatal
    assert after(99, in_fit(GRADIENTS, open_runs=[2]), raised).fatal is None
    assert after(99, in_fit(), raised).fatal is None  # it may yet raise the same


def test_ranks_that_raised_are_named_even_if_they_are_the_majority_and_wait_elsewhere():
    raised = Status(wait=Wait("barrier()"), failed_run=1)
    assert "rank 1 raised" in after(3, in_fit(GRADIENTS), raised, raised).fatal


def test_a_rank_that_ended_in_mid_run_is_fatal_before_anyone_waits_for_it():
    statuses = in_fit(), Status(ended=True, failed_run=1)
    assert after(4, *statuses).fatal is None
    assert "rank 1 has ended, but rank 0 still needs it for batch 3" in after(6, *statuses).fatal


def test_a_wait_without_a_timeout_outlasts_the_end_of_any_rank_but_0():
    waiter = Status(wait=Wait("rank 0 to load", no_timeout=True))
    assert after(9999, Status(), waiter, Status(ended=True)) is None
    assert "rank 0 has ended" in after(11, Status(ended=True), waiter).fatal


def test_ranks_that_have_each_begun_a_call_that_the_other_has_not_can_never_meet():
    in_store = Status(wait=Wait("rank0_first", no_timeout=True), calls={"store": 8, "0/cpu": 3})
    ahead, behind = (in_fit(GRADIENTS, calls={"store": 7, "0/cpu": count}) for count in (4, 3))
    assert after(4, in_store, ahead).fatal is None
    assert after(6, in_store, ahead).fatal.startswith("The ranks have taken different paths")
    assert after(99, in_store, behind).fatal is None  # a slow transfer, in which the first has done its part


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


def test_a_failed_gpu_is_the_reason_if_its_rank_does_not_say_so_itself():
    failed = in_fit(GRADIENTS, device_error="CUDA error: device-side assert triggered")
    assert not after(1, in_fit(GRADIENTS), failed).fatal
    assert "GPU of rank 1 failed in batch 3: CUDA error: device-side" in after(3, in_fit(GRADIENTS), failed).fatal
    assert after(99, Status(), Status(device_error=failed.device_error)) is None  # the script has caught it
