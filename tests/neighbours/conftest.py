"""Real releases of the libraries that fastai users have, each against one process that has not imported us."""

import multiprocessing
import re
from pathlib import Path

import pytest

from tests.harness import PRELOAD

# Imported once for all tests. tsai and fastxtend patch fastai, so each test imports those by itself.
HEAVY = [
    *("datasets", "imblearn", "optuna", "peft", "pyts", "timm", "torchmetrics", "webdataset"),
    "transformers.models.bert.modeling_bert",
    "transformers.models.gpt2.modeling_gpt2",
]


@pytest.fixture(autouse=True, scope="session")
def preloaded():
    multiprocessing.get_context("forkserver").set_forkserver_preload([*HEAVY, *PRELOAD])


@pytest.fixture
def recipe():
    """The first code block under a heading of docs/libraries.md."""
    page = (Path(__file__).parents[2] / "docs" / "libraries.md").read_text()
    return lambda heading: re.search(f"## {heading}\n.*?```python\n(.*?)```", page, re.DOTALL)[1]
