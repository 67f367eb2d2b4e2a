"""What the watchdog must not take for a failure."""

import signal

import psutil
import pytest
import torch.distributed as dist
from fastai.vision.all import *

from tests.faults import LIMIT, fault_in_fit, nap, own_job, set_timeout, until
from tests.harness import Processes, job, values
from tests.learners import at, fitted, learner


def assert_quiet(outcomes):
    values(outcomes)
    assert not any(o.err for o in outcomes), outcomes[0].err


@pytest.mark.slow
def test_a_slow_rank_that_still_moves_and_a_loop_of_the_scripts_own_collectives():
    def scenario(w):
        def all_reduces(learn):
            for _ in range(25):
                time.sleep(0.2 * w.rank)
                dist.all_reduce(torch.ones(1))

        learn = learner(w, valid=200)
        with w.ctx(learn):
            learn.validate()
            set_timeout(3)
            learn.validate(
                cbs=[at("before_batch", lambda learn: time.sleep(0.2 * w.rank)), at("after_fit", all_reduces)]
            )

    assert_quiet(job(scenario, limit=LIMIT))


@pytest.mark.slow
def test_a_suspended_job_goes_on_even_past_the_limit_of_its_process_group(tmp_path):
    def scenario(w):
        def step(learn):
            set_timeout(3)
            Path(f"started{w.rank}").touch()
            time.sleep(0.6 * w.rank)  # so that rank 0 is suspended in gloo

        own_job().timeout = -117  # torch's limit outside a run is two minutes more
        own_job().close_groups()
        fitted(w, learner(w, train=32), 1, cbs=at("before_backward", step, lambda learn: learn.iter > 0))

    ranks = Processes(scenario, 2, tmp_path, machines=2)
    assert until((tmp_path / "started1").exists)
    time.sleep(0.4)
    for number, seconds in ((signal.SIGSTOP, 5), (signal.SIGCONT, 0)):
        for member in ranks.members:
            os.kill(member.pid, number)
        time.sleep(seconds)
    assert_quiet(ranks.wait(LIMIT))


@pytest.mark.slow
def test_ranks_whose_launcher_is_stopped_wait_for_it():
    def scenario(w):
        launcher = psutil.Process()
        if os.fork():  # this process is the launcher, and its child the rank
            os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
        import fastai_dist  # noqa: F401

        def held_up_by_ctrl_z(learn):
            set_timeout(2)
            if w.rank == 1:
                launcher.suspend()
                time.sleep(4)
                set_timeout(LIMIT)
                launcher.resume()
            else:
                threading.Timer(3.5, set_timeout, [LIMIT]).start()

        fitted(w, learner(w), 1, cbs=at("before_batch", held_up_by_ctrl_z, lambda learn: learn.train_iter == 2))

    assert_quiet(job(scenario, imports=False, limit=LIMIT))


@pytest.mark.slow
def test_a_post_mortem_on_a_terminal_holds_the_job_until_it_is_left():
    def scenario(w):
        import pdb

        keyboard, terminal = os.openpty()
        os.dup2(terminal, 0)
        try:
            fault_in_fit(1, lambda: 1 / 0)(w)
        except ZeroDivisionError:
            sys.stdin = os.fdopen(0)
            threading.Timer(5, os.write, (keyboard, b"continue\n")).start()
            pdb.post_mortem()
            print("continued", flush=True)
            nap()

    first, second = job(scenario, limit=LIMIT)
    assert "continued" in second.out and first.code and "rank 1 raised" in first.err


def test_a_huge_timeout_means_never():
    def scenario(w):
        time.sleep(0.3 * w.rank)
        dist.all_reduce(torch.ones(1))
        fitted(w, learner(w), 1)

    huge = lambda rank: {"FASTAI_DIST_TIMEOUT": ["9999999999", "1e300"][rank]}
    assert_quiet(job(scenario, env=huge, machines=2, limit=LIMIT))
