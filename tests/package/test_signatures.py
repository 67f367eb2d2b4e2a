"""`doc(f)` is how fastai users read. It shows the docstring, and the comments in the signature."""

import inspect
import re

import pytest
from fastcore.docments import docments

from tests.manual.test_docstrings import PUBLIC, example_of

OPTIONS = {"sync_bn", "split_batches", "shard", "shard_units", "weights", "checks", "bucket_cap_mb", "comm_hook"}
OPTIONS |= {"nprocs", "shares", "recompute", "kwargs_handlers"}


def undocumented(public):
    """The arguments that have neither a comment nor a line in the docstring, and "return" if the result has none."""
    function = vars(public).get("__init__", lambda: None) if inspect.isclass(public) else public
    signature = inspect.signature(function)
    comments = docments(function, args_kwargs=True)
    text = inspect.getdoc(public)
    names = [name for name in signature.parameters if name != "self"]
    missing = [name for name in names if not (comments.get(name) or re.search(rf"^ +\**{name}: \w", text, re.M))]
    has_result = not re.search(r"^None$|\[None\]$|_empty", str(signature.return_annotation))
    if has_result and not (comments.get("return") or re.search(r"^Returns\b", text, re.M)):
        missing.append("return")
    return missing


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_documents_its_arguments_and_its_result_and_has_an_example(name):
    assert undocumented(PUBLIC[name]) == []
    assert example_of(name)


def test_what_lacks_documentation_is_found():
    def scale(
        x: float,  # The number
        factor: float,
        offset: float,
    ) -> float:
        """Scale a number.

        Args:
            factor: What to multiply it by.
        """

    assert undocumented(scale) == ["offset", "return"]


@pytest.mark.parametrize("method", ["distrib_ctx", "to_distributed"])
def test_every_option_is_in_the_signature(method):
    assert set(inspect.signature(PUBLIC[f"Learner.{method}"]).parameters) - {"self", "in_notebook"} == OPTIONS
