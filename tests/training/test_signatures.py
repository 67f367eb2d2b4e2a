"""`doc(learn.distrib_ctx)` is how fastai users read, and it shows the signature with its comments."""

import inspect

import pytest
from fastcore.docments import docments

from tests.harness import ranks

OPTIONS = {"sync_bn", "split_batches", "shard", "shard_units", "weights", "checks", "bucket_cap_mb", "comm_hook"}
OPTIONS |= {"nprocs", "shares", "recompute", "kwargs_handlers"}


@pytest.mark.parametrize("method", ["distrib_ctx", "to_distributed"])
def test_every_option_is_in_the_signature_with_a_comment(method):
    def scenario(w):
        from fastai.learner import Learner

        function = getattr(Learner, method)
        return set(inspect.signature(function).parameters) - {"self"}, dict(docments(function))

    names, comments = ranks(scenario, 1)[0]
    assert names - {"in_notebook"} == OPTIONS
    assert [name for name in names if not comments.get(name)] == []
