"""A torch or a system that cannot work is named before anything else fails."""

import re
import sys
from pathlib import Path

import pytest
import torch

from fastai_dist.compat import supported
from tests.harness import job


def test_pyproject_requires_the_same_range_of_torch():
    (major, minor), oldest = supported.NEWEST_TORCH, ".".join(map(str, supported.OLDEST_TORCH))
    declared = re.search(r'"torch(>.*?)"', (Path(__file__).parents[2] / "pyproject.toml").read_text())[1]
    assert declared == f">={oldest},<{major}.{minor + 1}"


@pytest.mark.parametrize("version", ["2.8.0+cu126", "2.99.0a0+git1234"])
def test_another_torch_is_named_ahead_of_an_import_that_it_would_break(version):
    def scenario(w):
        torch.__version__ = version
        sys.modules["torch.distributed.fsdp"] = None
        __import__("fastai_dist")

    [outcome] = job(scenario, 1, imports=False)
    assert "ImportError: fastai_dist works with torch 2.9 to" in outcome.err and f"is torch {version}." in outcome.err
