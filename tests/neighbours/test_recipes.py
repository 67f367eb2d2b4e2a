import pytest

from tests.manual.pages import ROOT, run_examples

pytestmark = pytest.mark.neighbours


def test_the_recipes_that_need_other_packages_run():
    first, _ = run_examples(ROOT / "docs" / "recipes.md", with_packages=True)
    assert "Trial 1 finished" in first.err
