"""The cluster recipes of nbs/examples, and the weights that they must end with."""

from contextlib import nullcontext

import torch

from tests.harness import assert_close, oracle, plain
from tests.launchers.jobs import ROOT

RECIPES = ROOT / "nbs" / "examples" / "cluster"


def assert_trained_as_by_plain_fastai(folder):
    source = (RECIPES / "train.py").read_text().replace("from fastai_dist import *", "")

    def without_us(w):
        names = {"__name__": "train", "CheckpointCallback": lambda folder: None}
        exec(source, names)
        names["Learner"].distrib_ctx = lambda learn, **options: nullcontext()
        names["train"]("plain")
        return torch.load("plain/final.pth")

    assert_close(plain(torch.load(folder / "final.pth")), oracle(without_us))
