"""A job of bare processes ends, and says why."""

import signal

import pytest
from fastai.vision.all import *

from tests.harness import job, values
from tests.learners import at, fitted, learner

SHORT = {"FASTAI_DIST_TIMEOUT": 4}


def fault_in_fit(rank, fault, event="after_pred"):
    def scenario(w):
        def strike(learn):
            print(time.time(), file=open("when", "w"), flush=True)  # noqa: SIM115
            fault()

        fitted(
            w, learner(w, norm=True, train=48), 3, cbs=at(event, strike, lambda learn: learn.epoch == 1 and w.on(rank))
        )

    return scenario


def bad_label():
    raise ValueError("bad label")


def seconds_to_end(outcomes, folder):
    return max(o.ended for o in outcomes) - float((folder / "when").read_text())


@pytest.mark.parametrize("rank, event", [(0, "after_pred"), (2, "before_step"), (1, "after_validate")])
def test_when_a_rank_raises_all_end_and_rank_0_shows_its_error(tmp_path, rank, event):
    outcomes = job(fault_in_fit(rank, bad_label, event), 3, folder=tmp_path)
    assert all(o.code for o in outcomes) and seconds_to_end(outcomes, tmp_path) < 5
    assert f"rank {rank} failed" in outcomes[0].err and "in bad_label" in outcomes[0].err
    assert sum(o.err.count("Traceback") for o in outcomes) == 1


@pytest.mark.parametrize("rank", [0, 2])
def test_when_a_rank_is_killed_the_others_end_and_name_it(tmp_path, rank):
    outcomes = job(fault_in_fit(rank, lambda: os.kill(os.getpid(), signal.SIGKILL)), 3, folder=tmp_path)
    assert all(o.code for o in outcomes) and seconds_to_end(outcomes, tmp_path) < 10
    assert f"rank {rank} died" in outcomes[rank == 0].err
    assert not any("Traceback" in o.err for o in outcomes)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_death_ends_the_wait_in_rank0_first(rank):
    def scenario(w):
        if w.rank == rank:
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGKILL)).start()
        w.fd.rank0_first(time.sleep, 100)

    outcomes = job(scenario, limit=30)
    assert all(o.code for o in outcomes) and f"rank {rank} died" in outcomes[1 - rank].err


def nap():
    time.sleep(100)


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
    outcomes = job(fault_in_fit(rank, fault), 3, limit=40, env=SHORT)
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

    outcomes = job(scenario, 3, limit=30)
    assert all(o.code for o in outcomes)
    assert "rank 0 reached get_preds; ranks 1, 2 reached fit" in outcomes[0].err


def test_a_rank_that_ends_early_is_named():
    def scenario(w):
        learn = learner(w)
        with w.ctx(learn):
            if w.rank == 0:
                learn.get_preds()

    outcomes = job(scenario, limit=30)
    assert outcomes[0].code and "rank 1 has ended, but rank 0 still needs it for get_preds" in outcomes[0].err


def test_an_error_that_one_rank_catches_does_not_leave_the_others_waiting():
    def scenario(w):
        with contextlib.suppress(ValueError):
            fault_in_fit(1, bad_label)(w)
        time.sleep(100)

    import contextlib

    outcomes = job(scenario, limit=30)
    assert all(o.code for o in outcomes) and "rank 1 raised" in outcomes[0].err and "bad label" in outcomes[0].err


def test_no_false_alarm_for_a_long_run_once_call_or_for_rank_0_working_alone():
    def scenario(w):
        w.fd.rank0_first(time.sleep, 3)
        fitted(w, learner(w), 1)
        time.sleep(3 * (w.rank == 0))
        w.fd.process_state().barrier()
        time.sleep(3 * (w.rank == 0))

    outcomes = job(scenario, env={"FASTAI_DIST_TIMEOUT": 2})
    values(outcomes)
    assert [o.err for o in outcomes] == ["", ""]


def test_ranks_blocked_in_different_collectives_end_with_the_mismatch_message():
    def scenario(w):
        own = sys.modules["fastai_dist.process.state"].current_job()
        group = own.host_group()
        with own.running("fit"):
            own.doing("batch 7")
            if w.rank == 0:
                with own.waiting("batch norm", mismatch="A rank skipped a layer."):
                    own.poll(group.allreduce([torch.ones(1)]).is_completed)
            with own.waiting("the gradients"):
                torch.distributed.all_reduce(torch.ones(1))

    outcomes = job(scenario, limit=60)
    assert all(o.code for o in outcomes) and "A rank skipped a layer." in outcomes[0].err
    assert "rank 0: waits for batch norm, in batch 7" in outcomes[0].err
    assert "rank 1: waits for the gradients, in batch 7" in outcomes[0].err
