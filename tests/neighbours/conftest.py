"""Real releases of the libraries that fastai users have, each against one process that has not imported us."""

import multiprocessing

import pytest

from tests.harness import PRELOAD
from tests.manual.pages import ROOT, examples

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
    """Gives the example of docs/recipes.md that needs a package."""
    by_need = {example.needs: example.source for example in examples(ROOT / "docs" / "recipes.md")}
    return lambda package: by_need[f"the package {package}."]
