"""A job of bare processes ends, and says why."""

import signal

import pytest
from fastai.vision.all import *

from tests.faults import LIMIT, fault_in_fit, nap, own_job, set_timeout
from tests.harness import job, values
from tests.learners import fitted, learner


def bad_label():
    raise ValueError("bad label")


def ended_within(seconds, scenario, folder):
    """How three ranks ended, within `seconds` of the fault. A busy machine gets two more tries; slow code fails all."""
    took = []
    for _ in range(3):
        outcomes = job(scenario, 3, folder=folder, limit=LIMIT)
        assert all(o.code for o in outcomes)
        took.append(max(o.ended for o in outcomes) - float((folder / "when").read_text()))
        if took[-1] < seconds:
            return outcomes
    pytest.fail(f"the ranks took {took} s to end, and may take {seconds}")


@pytest.mark.parametrize("rank, event", [(0, "after_pred"), (2, "before_step"), (1, "after_validate")])
def test_when_a_rank_raises_all_end_and_rank_0_shows_its_error(tmp_path, rank, event):
    outcomes = ended_within(5, fault_in_fit(rank, bad_label, event), tmp_path)
    assert f"rank {rank} failed" in outcomes[0].err and "in bad_label" in outcomes[0].err
    assert sum(o.err.count("Traceback") for o in outcomes) == 1


@pytest.mark.parametrize("rank", [0, 2])
def test_when_a_rank_is_killed_the_others_end_and_name_it(tmp_path, rank):
    outcomes = ended_within(10, fault_in_fit(rank, lambda: os.kill(os.getpid(), signal.SIGKILL)), tmp_path)
    assert f"rank {rank} died" in outcomes[rank == 0].err
    assert not any("Traceback" in o.err for o in outcomes)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_death_ends_the_wait_in_rank0_first(rank):
    def scenario(w):
        if w.rank == rank:
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGKILL)).start()
        w.fd.rank0_first(time.sleep, 100)

    outcomes = job(scenario, limit=LIMIT)
    assert all(o.code for o in outcomes) and f"rank {rank} died" in outcomes[1 - rank].err


def hold_the_gil():
    re.match("(a+)+$", "a" * 60 + "b")


@pytest.mark.parametrize(
    "rank, fault, sign",
    [
        (1, nap, "in nap"),
        (0, nap, "in nap"),
        (2, hold_the_gil, "in hold_the_gil"),
        (1, lambda: os.kill(os.getpid(), signal.SIGSTOP), "is stopped"),
        (0, lambda: os.kill(os.getpid(), signal.SIGSTOP), "is stopped"),
    ],
)
def test_the_watchdog_warns_and_then_ends_the_job_blaming_the_stuck_rank(rank, fault, sign):
    outcomes = job(fault_in_fit(rank, fault, timeout=4), 3, limit=LIMIT)
    report = "".join(o.err for o in outcomes)
    assert all(o.code for o in outcomes)
    assert set(re.findall(r"waited \d+ s for (rank.*)", report)) == {f"rank {rank}"}
    assert "warning" in report and "FASTAI_DIST_TIMEOUT" in report and sign in report and "training, batch 0" in report


def test_rank_0_alone_in_get_preds_inside_the_context_is_told_so():
    def scenario(w):
        learn = learner(w)
        with w.ctx(learn):
            if w.rank == 0:
                learn.get_preds()
            learn.fit(1)

    outcomes = job(scenario, 3, limit=LIMIT)
    assert all(o.code for o in outcomes)
    assert "rank 0 reached get_preds; ranks 1, 2 reached fit" in outcomes[0].err


def test_a_rank_that_ends_early_is_named():
    def scenario(w):
        learn = learner(w)
        with w.ctx(learn):
            if w.rank == 0:
                learn.get_preds()

    outcomes = job(scenario, limit=LIMIT)
    assert outcomes[0].code and "rank 1 has ended, but rank 0 still needs it for get_preds" in outcomes[0].err


def test_an_error_that_one_rank_catches_does_not_leave_the_others_waiting():
    def scenario(w):
        with contextlib.suppress(ValueError):
            fault_in_fit(1, bad_label)(w)
        time.sleep(100)

    import contextlib

    outcomes = job(scenario, limit=LIMIT)
    assert all(o.code for o in outcomes) and "rank 1 raised" in outcomes[0].err and "bad label" in outcomes[0].err


@pytest.mark.slow
def test_no_false_alarm_for_a_long_run_once_call_or_for_rank_0_working_alone():
    def scenario(w):
        w.fd.process_state().barrier()
        set_timeout(2)
        w.fd.rank0_first(time.sleep, 3)
        set_timeout(LIMIT)
        fitted(w, learner(w), 1)
        set_timeout(2)
        time.sleep(3 * (w.rank == 0))
        w.fd.process_state().barrier()
        time.sleep(3 * (w.rank == 0))

    outcomes = job(scenario)
    values(outcomes)
    assert [o.err for o in outcomes] == ["", ""]


def test_ranks_blocked_in_different_collectives_end_with_the_mismatch_message():
    def scenario(w):
        own = own_job()
        group = own.host_group()
        with own.running("fit"):
            own.set_activity("batch 7")
            if w.rank == 0:
                with own.waiting("batch norm", mismatch="A rank skipped a layer."):
                    own.poll(group.allreduce([torch.ones(1)]).is_completed)
            with own.waiting("the gradients"):
                torch.distributed.all_reduce(torch.ones(1))

    outcomes = job(scenario, limit=LIMIT)
    assert all(o.code for o in outcomes) and "A rank skipped a layer." in outcomes[0].err
    assert "rank 0: waits for batch norm, in batch 7" in outcomes[0].err
    assert "rank 1: waits for the gradients, in batch 7" in outcomes[0].err


def test_a_rank_that_is_held_up_in_its_own_hook_during_backward_is_the_one_awaited():
    def scenario(w):
        loss = torch.ones(1, requires_grad=True)
        loss.register_hook(lambda grad: nap() if w.rank else torch.distributed.all_reduce(grad.clone()) or grad)
        w.fd.process_state().barrier()
        set_timeout(4)
        with own_job().waiting("the backward pass", computing=True):
            loss.backward()

    report = job(scenario, limit=LIMIT)[0].err
    assert "s for rank 1" in report and "in nap" in report
