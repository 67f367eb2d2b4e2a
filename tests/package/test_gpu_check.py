"""`make gpu-check` runs, small, on a machine whose GPUs are simulated."""

import re
import sys

import pytest

from tests.harness import Gpus
from tests.launchers.jobs import ROOT, Jobs

pytestmark = pytest.mark.system


def gpu_check(jobs, arguments, env):
    return jobs.start("make", "-C", ROOT, "gpu-check", f"PYTHON={sys.executable}", f"ARGS={arguments}", env=env)


@pytest.mark.parametrize("cards, tests, how", [(1, 1, "shared the one card over gloo"), (2, 2, "2 ranks, over NCCL")])
def test_the_report_has_every_time_and_says_that_it_was_simulated(tmp_path, cards, tests, how):
    file = tmp_path / "report.md"
    with Jobs(tmp_path) as jobs:
        gpu_check(jobs, f"--small --report {file}", Gpus(simulated=True).env(cards)).ends()
    report = file.read_text()
    assert "simulated on the CPU. The times below mean nothing" in report
    assert f"{cards} x Simulated GPU" in report and how in report
    assert f"GPU tests: {tests} passed, 0 failed." in report
    assert len(re.findall(r"\d ms, \d+ items/s", report)) == 12, report


def test_what_runs_out_of_time_is_stopped_and_reported(tmp_path):
    file = tmp_path / "report.md"
    with Jobs(tmp_path) as jobs:
        gpu_check(jobs, f"--small --limit 2 --report {file}", Gpus(simulated=True).env(2)).ends(None)
    assert "0 passed, 0 failed; stopped after 1 s" in file.read_text()


def test_without_a_gpu_it_says_so(tmp_path):
    with Jobs(tmp_path) as jobs:
        assert "sees no GPU" in gpu_check(jobs, "", {"CUDA_VISIBLE_DEVICES": ""}).ends(None).err
