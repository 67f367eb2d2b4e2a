"""Collectives are dear, so their number is pinned."""

from collections import Counter

import torch.distributed as dist
from fastai.vision.all import *
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from tests.harness import ranks
from tests.learners import learner


def extra_calls(make, work):
    """What 8 more batches cost on rank 0."""

    def scenario(w):
        from fastai_dist.process.state import current_job

        calls, job = Counter(), current_job()

        def counted(name, func):
            return lambda *args, **kwargs: (calls.update([name]), func(*args, **kwargs))[1]

        def hook(state, bucket):
            return counted("gradients", allreduce_hook)(state, bucket)

        job.memory = None  # so that everything goes through torch.distributed
        dist.all_reduce, dist.broadcast = counted("all_reduce", dist.all_reduce), counted("broadcast", dist.broadcast)
        totals = []
        for batches in (8, 16):
            learn = make(w, 8 * batches)
            calls.clear()
            before = current_job().exchanges
            with learn.distrib_ctx(comm_hook=hook):
                work(learn)
            assert "broadcast" not in calls
            totals.append(calls + Counter(exchanges=current_job().exchanges - before))
        return dict(totals[1] - totals[0])

    return ranks(scenario)[0]


def test_a_training_step_has_one_small_collective_beside_the_gradients():
    calls = extra_calls(lambda w, size: learner(w, train=size), lambda learn: learn.fit_one_cycle(1))
    assert calls == {"gradients": 8, "all_reduce": 8 + 8}


def test_gradient_accumulation_reduces_once_a_step():
    calls = extra_calls(
        lambda w, size: learner(w, train=size), lambda learn: learn.fit(1, cbs=GradientAccumulation(16))
    )
    assert calls == {"gradients": 2, "all_reduce": 2 + 8}


def test_a_batch_norm_layer_has_one_forward_and_one_backward():
    calls = extra_calls(lambda w, size: learner(w, train=size, norm=True), lambda learn: learn.fit(1))
    assert calls == {"gradients": 8, "all_reduce": 8 + 8 + 2 * 8}


def test_validation_with_the_usual_metrics_has_none_for_a_batch():
    metrics = lambda: [accuracy, error_rate, partial(top_k_accuracy, k=2), F1Score(average="macro"), Perplexity()]
    assert extra_calls(lambda w, size: learner(w, valid=size, metrics=metrics()), Learner.validate) == {}
