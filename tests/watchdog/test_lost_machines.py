"""A machine that vanishes without closing its connections. With a timeout of 10 s or less, it is given 10 s, not 60."""

import contextlib
import signal

import pytest
from fastai.vision.all import *

from fastai_dist.watchdog.connection import lost_after
from tests.cable import ADDRESSES, Cable
from tests.faults import LIMIT, nap, own_job, set_timeout, until
from tests.harness import values
from tests.learners import at, fitted, learner

SHORT = {"FASTAI_DIST_TIMEOUT": 10}


def test_the_limit_leaves_room_to_end_within_90_s():
    assert [lost_after(timeout) for timeout in (1, 30, 1800, 1e300)] == [10, 30, 60, 60]


def ready(w):
    set_timeout(1800)  # so that no stall is found first
    Path(f"ready{w.rank}").touch()


def in_a_fit(w):
    ready(w)
    fitted(w, learner(w), 10**4, cbs=at("before_batch", lambda learn: time.sleep(0.05)))


def in_rank0_first(w):
    ready(w)
    w.fd.rank0_first(nap)


def after_the_fit(w):
    fitted(w, learner(w), 1)
    ready(w)
    w.fd.process_state().barrier() if w.rank else nap()


def stopped_for_long(w):
    """Rank 1 reads nothing, and rank 0 has much to say: a full buffer would fail the connection."""
    ready(w)
    own_job().set_activity("x" * 10_000)
    if w.rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    w.fd.process_state().barrier()


@pytest.mark.system
def test_a_lost_machine_is_named_in_any_phase_and_a_stopped_rank_is_not_taken_for_one(tmp_path):
    cases = [(in_a_fit, 0), (in_a_fit, 1), (in_rank0_first, 0), (after_the_fit, 0), (stopped_for_long, None)]
    with contextlib.ExitStack() as stack:
        started = []
        for index, (scenario, lost) in enumerate(cases):  # side by side, since they mostly wait
            cable = stack.enter_context(Cable())
            ranks = cable.start(scenario, 2, tmp_path / str(index), SHORT)
            stack.callback(ranks.kill)
            assert until(lambda: len(list(ranks.folder.glob("ready*"))) == 2), ranks.text(0, ".err")  # noqa: B023
            time.sleep(0.5)
            if lost is not None:
                cable.cut(lost)
            started.append((ranks, lost, time.time()))

        for ranks, lost, _ in started[:-1]:
            survivor = ranks.wait(LIMIT)[1 - lost]
            assert survivor.code and f"rank {lost} is lost: its machine, {ADDRESSES[lost]}," in survivor.err
        assert time.time() - started[-2][2] < 30

        ranks, _, stopped = started[-1]
        time.sleep(max(0, stopped + 18 - time.time()))
        os.kill(ranks.members[1].pid, signal.SIGCONT)
        values(ranks.wait(LIMIT))
