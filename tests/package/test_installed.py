"""The package as a new user gets it, and the examples on real data."""

import re
import site
import subprocess
import sys
import zipfile

import pytest

from tests.launchers.jobs import CLI, ROOT, Jobs, write
from tests.ports import free_port

pytestmark = [pytest.mark.system, pytest.mark.timeout(1200)]
EXAMPLES = ROOT / "nbs" / "examples"
SCRIPT = """
    from fastai.basics import *
    from fastai_dist import *
    import fastai_dist

    items = rank0_first(lambda: [(x, x.sum(0, keepdim=True)) for x in torch.randn(23, 3)])
    dls = DataLoaders(DataLoader(items, bs=4, shuffle=True), DataLoader(items, bs=4))
    learn = Learner(dls, nn.Linear(3, 1), MSELossFlat())
    with learn.distrib_ctx():
        learn.fit(2)
    assert "accelerate" not in sys.modules and (os.environ["myvar"], os.environ["MYVAR"]) == ("low", "high")
    process_state().print(fastai_dist.__file__)
"""
CASES = {"myvar": "low", "MYVAR": "high"}


def run(*command):
    subprocess.run(list(map(str, command)), check=True, timeout=600)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_outside_the_checkout_and_runs_the_main_job(tmp_path, source):
    target = f"git+file://{ROOT}"
    if source == "wheel":
        run("git", "clone", "-q", ROOT, tmp_path / "clone")
        run(sys.executable, "-m", "build", "--outdir", tmp_path, tmp_path / "clone")
        [target] = tmp_path.glob("*.whl")
        assert "fastai_dist/py.typed" in zipfile.ZipFile(target).namelist()
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    [packages] = (tmp_path / "venv").glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text("\n".join(site.getsitepackages()))  # torch is too large to install again
    run(tmp_path / "venv/bin/pip", "install", "-q", "--no-deps", "--ignore-installed", target)
    with Jobs(tmp_path) as jobs:
        command = tmp_path / "venv/bin/fastai-dist", "launch", "-n", 2, write(tmp_path / "train.py", SCRIPT)
        job = jobs.start(*command, env={**CASES, "PYTHONPATH": None}).ends()
    assert job.lines[-1].startswith(str(packages)) and job.err == ""


@pytest.mark.parametrize("count", [5, pytest.param(50, marks=pytest.mark.soak)])
def test_jobs_in_a_row_exit_0_in_silence(tmp_path, count):
    script = write(tmp_path / "train.py", SCRIPT)
    with Jobs(tmp_path) as jobs:
        for index in range(count):
            command = [*CLI, "launch", "-n", 2]
            if index % 5 == 0:  # torchrun's ranks shut their interpreters down, which is when gloo is apt to abort
                command = [
                    sys.executable,
                    "-m",
                    "torch.distributed.run",
                    "--nproc-per-node=2",
                    f"--master-port={free_port()}",
                ]
            assert jobs.start(*command, script, env={**CASES, "OMP_NUM_THREADS": "1"}).ends().err == ""


def score(job):
    return float(re.search(r"accuracy ([\d.]+)%", job.lines[-1])[1])


def test_the_demo(tmp_path):
    with Jobs(tmp_path) as jobs:
        job = jobs.launch("-n", 2, EXAMPLES / "digits.py", env={"PYTHONWARNINGS": None}).ends()
    assert job.out.count("preparing data") == 1 and job.out.count("train_loss") == 1 and score(job) >= 95
    assert job.err == "" and "Warning" not in job.out


def test_the_contrastive_example_has_one_result_on_any_number_of_ranks(tmp_path):
    with Jobs(tmp_path) as jobs:
        ended = [jobs.launch("-n", n, EXAMPLES / "contrastive.py").ends() for n in (1, 3)]
    one, three = ([float(number) for number in re.findall(r"\d+\.\d+", job.lines[-1])] for job in ended)
    assert three == pytest.approx(one, abs=0.002) and one[1] > 30 and ended[1].err == ""


@pytest.mark.soak
def test_fashion_mnist_passes_90_percent_within_half_a_point_of_one_process(tmp_path):
    with Jobs(tmp_path) as jobs:
        two, one = (score(jobs.launch("-n", n, EXAMPLES / "fashion_mnist.py").ends()) for n in (2, 1))
    assert two > 90 and abs(two - one) < 0.5
