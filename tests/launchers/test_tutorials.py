"""The tutorials run through the CLI or in a plain kernel, and their models learn."""

import re
import sys

import pytest

from tests.launchers.jobs import ROOT

pytestmark = pytest.mark.system


@pytest.mark.parametrize(
    ("name", "ranks", "once"),
    [
        ("01_first_steps", 2, "preparing the data"),
        ("02_training_from_a_notebook", 2, "<Figure"),
        ("03_sharing_out_inference", 2, "both ways agree: True"),
        ("04_sweeps", 2, "on disk: fold0 fold1 fold2 fold3 fold4"),
    ],
)
def test_a_tutorial_runs(jobs, name, ranks, once):
    theirs = "ignore::FutureWarning,ignore:The given NumPy array is not writable"  # from fastai's own calls to torch
    env = {"MPLBACKEND": None, "PYTHONWARNINGS": theirs}
    job = jobs.launch("-n", ranks, ROOT / "nbs" / f"{name}.ipynb", env=env).ends()
    scores = [float(score) for score in re.findall(r"accuracy (\d\.\d+)", job.out)]
    assert scores and min(scores) > 0.85  # always guessing the commoner class gives 0.63
    assert job.out.count(once) == 1 and job.err == ""


IN_A_KERNEL = """
import sys, nbclient, nbformat
for cell in nbclient.execute(nbformat.read(sys.argv[1], 4)).cells:
    for output in cell.get("outputs", ()):
        print(output.get("text", ""), file=getattr(sys, output.get("name", "stdout")), end="")
"""


@pytest.mark.parametrize("name", ["02_training_from_a_notebook", "05_a_small_competition"])
def test_a_tutorial_trains_in_a_kernel_that_starts_its_own_workers(jobs, name):
    job = jobs.start(sys.executable, "-c", IN_A_KERNEL, ROOT / "nbs" / f"{name}.ipynb", env={"MPLBACKEND": None}).ends()
    scores = [float(score) for score in re.findall(r"accuracy (\d\.\d+)", job.out)]
    assert len(scores) == 2 and min(scores) > 0.85
    assert job.out.count("2 ranks on 1 machine") == 1 and "rank 1" not in job.err
