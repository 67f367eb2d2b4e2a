"""A session checks its options, warns of a job that trains nothing or trains alone, and draws anew in each epoch."""

import pytest
from fastai.vision.all import *

from tests.harness import job, ranks, values
from tests.learners import at, fitted, learner, loaders, per_rank, points

DDP_KEYWORDS = ("find_unused_parameters", "static_graph", "gradient_as_bucket_view", "broadcast_buffers")


def test_a_job_whose_ranks_all_fit_outside_the_context_gets_one_warning(n):
    def everyone(w):
        learner(w).fit(1)
        learner(w).fit(1)

    def rank_0_only(w):
        learn = learner(w)
        learn.lr_find(num_it=6, show_plot=False, suggest_funcs=None)
        if w.rank == 0:
            learn.fit(1)
        fitted(w, learn, 1)
        if w.rank:
            learn.fit(1)

    def after_one_inside(w):
        learn = learner(w)
        fitted(w, learn, 1)
        learn.fit(1)

    for scenario, count in ((everyone, 1), (rank_0_only, 0), (after_one_inside, 1)):
        outcomes = job(scenario, n)
        values(outcomes)
        assert sum(outcome.err.count(f"All {n} ranks are each training alone") for outcome in outcomes) == count


def test_the_gpu_argument_of_old_tutorials_trains_if_none_and_is_otherwise_to_be_dropped():
    def scenario(w):
        learn = learner(w)
        for old in (partial(learn.to_distributed, 0), partial(learn.to_distributed, cuda_id=0)):
            with pytest.raises(TypeError, match="drop the argument"):
                old()
        return [learn.to_distributed(first).distributed_trainer.distrib_options.sync_bn for first in (None, False)]

    assert ranks(scenario, 1) == [[True, False]]


@pytest.mark.parametrize("generator", [True, False])
def test_dropout_masks_change_each_epoch_when_no_loader_draws_from_the_global_generator(generator):
    def scenario(w):
        own = torch.Generator().manual_seed(0)
        make = partial(torch.utils.data.DataLoader, points(16), 4, generator=own)
        batches = [torch.utils.data.default_collate(points(4, seed)) for seed in range(4)]
        learn = learner(w, dls=lambda: DataLoaders(*([make(shuffle=True), make()] if generator else [batches] * 2)))
        draws = []
        draw = at("before_batch", lambda _: draws.append(torch.rand(1).item()), lambda learn: learn.training)
        learn.add_cb(per_rank(draw))
        for epochs in (2, 1) if generator else (3,):
            fitted(w, learn, epochs)
        return draws

    assert len(set(sum(ranks(scenario), []))) == 12


def test_options_are_checked_and_accelerates_keywords_name_the_fastai_way():
    def scenario(w):
        from accelerate.utils import DDPCommunicationHookType, DistributedDataParallelKwargs, GradScalerKwargs

        trainer = w.fd.DistributedTrainer
        for keyword, way in (("mixed_precision", "to_fp16"), ("gradient_accumulation_steps", "GradientAccumulation")):
            with pytest.warns(UserWarning, match=f"{keyword}.*{way}"):
                trainer(**{keyword: 2})
        with pytest.warns(UserWarning, match="GradScalerKwargs"):
            trainer(kwargs_handlers=[GradScalerKwargs()])
        with pytest.raises(TypeError, match="'syncbn'.*Did you mean sync_bn"), learner(w).distrib_ctx(syncbn=False):
            pass
        for keyword in DDP_KEYWORDS:
            with pytest.raises(TypeError, match=f"no keyword '{keyword}'. Drop it"):
                trainer(**{keyword: True})
        with pytest.raises(ValueError, match="shard='optimizer'"):
            trainer(shard=True)
        handler = DistributedDataParallelKwargs(
            **dict.fromkeys(DDP_KEYWORDS, True), bucket_cap_mb=3, comm_hook=DDPCommunicationHookType.FP16
        )
        options = trainer(kwargs_handlers=[handler]).distrib_options
        fitted(w, learner(w), options={"kwargs_handlers": [handler]})
        return options.bucket_bytes, options.comm_hook[1].__name__

    assert ranks(scenario)[1] == [3 * 2**20, "fp16_compress_hook"]


def test_a_training_set_smaller_than_a_global_batch_gets_one_warning():
    outcomes = job(lambda w: fitted(w, learner(w, dls=lambda: loaders(4, train=6, drop_last=True))))
    assert [outcome.err.count("Nothing is trained") for outcome in outcomes] == [1, 0]
    assert [outcome.code for outcome in outcomes] == [0, 0]
