"""Machines come and go, and the fit ends with the weights of one plain process."""

import sys

import pytest

from tests.launchers.cluster import elastic
from tests.launchers.jobs import write

pytestmark = pytest.mark.system


@pytest.mark.timeout(480)
def test_three_machines_then_two_then_three_give_an_unbroken_runs_weights(jobs, tmp_path):
    plain = jobs.start(sys.executable, write(tmp_path / "plain.py", elastic.TRAIN + "\n    train(learner())"))
    (expected,) = plain.ends().said("weights")
    (stopped, joined, cut_off, rejoined), (first, second, leaver, third) = elastic.run(jobs, "--timeout", 20)
    assert stopped.repeated == joined.repeated == rejoined.repeated == 0
    assert 0 <= cut_off.repeated <= elastic.EVERY
    for launcher in (first, second, third):
        assert launcher.said("weights") == [pytest.approx(expected, abs=1e-5)]
        assert launcher.err.count("restart 1 of 1") == 1 and "Traceback" not in launcher.err
    assert leaver.err.endswith("this machine has left the job on SIGTERM.\n")
    assert "(host2, 192.0.2.3) has died or is cut off" in first.err
    assert (tmp_path / "shared home/fastai_dist/secret").exists()
    assert not (tmp_path / "machine1/checkpoints").exists()
