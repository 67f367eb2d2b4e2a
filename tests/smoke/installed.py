"""The installed package trains on two ranks, outside the checkout, and exits in silence.

`make test-newest` and `make test-oldest` run this file, each in an environment that uv has resolved.
"""

import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

from tests.launchers.jobs import ROOT, Jobs, write, write_notebook

pytestmark = pytest.mark.timeout(600)
LAUNCH = [Path(sys.executable).with_name("fastai-dist"), "launch", "-n", 2]
QUIET = "ignore:`torch.jit.script`"  # fastai's own import warns of it, unless our launcher does the importing


@pytest.fixture
def train(tmp_path):
    """Runs a file on two ranks, with fastai's and torch's downloads in `tmp_path`, and returns its output."""
    env = dict.fromkeys(["PYTHONPATH", "PYTHONWARNINGS", "PYTHONDONTWRITEBYTECODE"])
    env.update(FASTAI_HOME=str(tmp_path / "fastai"), TORCH_HOME=str(tmp_path / "torch"))

    def run(file, launcher=LAUNCH, **variables):
        job = jobs.start(*launcher, file, env={**env, **variables}).ends()
        assert job.err == "" and "2 ranks" in job.out
        return job.out

    with Jobs(tmp_path) as jobs:
        yield run


def test_the_demo(train, tmp_path):
    out = train(shutil.copy(ROOT / "nbs/examples/digits.py", tmp_path))
    assert float(re.search(r"accuracy ([\d.]+)%", out)[1]) >= 95


def test_the_first_example_of_the_readme(train, tmp_path):
    """Small stand-ins for the data and the weights lie where fastai and torch keep what they have downloaded."""
    random = np.random.default_rng(0)
    for part, count in (("train", 65), ("valid", 11)):
        for label in "37":
            folder = tmp_path / "fastai/data/mnist_sample" / part / label
            folder.mkdir(parents=True)
            for index in range(count):
                Image.fromarray(random.integers(0, 30 * int(label), (28, 28), np.uint8)).save(folder / f"{index}.png")
    weights = tmp_path / "torch/hub/checkpoints" / Path(torchvision.models.ResNet18_Weights.DEFAULT.url).name
    weights.parent.mkdir(parents=True)
    torch.save(torchvision.models.resnet18().state_dict(), weights)
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    script = write(tmp_path / "train.py", f"{example}print('predicted', len(predictions))")
    assert train(script).count("predicted 22") == 2
    assert train(script, [sys.executable], PYTHONWARNINGS=QUIET).count("predicted 22") == 1


def test_each_of_the_four_applications(train, tmp_path):
    out = train(shutil.copy(Path(__file__).with_name("applications.py"), tmp_path))
    assert re.findall(r"(\w+) is trained", out) == ["vision", "text", "tabular", "collab"]
    assert f"from {sys.prefix}" in out


def test_a_notebook(train, tmp_path):
    cells = [
        "from fastai.test_utils import synth_learner\nfrom fastai_dist import *",
        "learn = synth_learner()\nwith learn.distrib_ctx():\n    learn.fit(1)",
        "print('ranks', gather_objects(process_state().rank))",
    ]
    assert "ranks [0, 1]" in train(write_notebook(tmp_path / "train.ipynb", *cells), PYTHONWARNINGS=QUIET)
