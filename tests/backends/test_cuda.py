"""The contract on GPUs: real ones where the machine has enough, and simulated ones elsewhere.

The harness fails any rank that has used a card other than its own.
"""

import pytest
from fastai.vision.all import *

from tests.harness import Gpus, assert_close, ranks, same_as_one
from tests.launchers.jobs import Jobs, write
from tests.learners import Note, at, fitted, halves, learner, mlp, report, throw

pytestmark = pytest.mark.gpu
# FSDP2 needs collectives that gloo lacks on a GPU, so its ranks cannot share a card.
SHARDS = [None, "optimizer", pytest.param("model", marks=pytest.mark.gpu(cards=2))]


def training(w, shard=None):
    learn = learner(w, train=55, norm=True, splitter=halves, metrics=[accuracy, F1Score(average="macro")])
    devices = Note(lambda learn: {str(t.device) for t in (learn.x, learn.pred, *learn.model.parameters())})
    cbs = [SaveModelCallback(), GradientAccumulation(w.bs(8)), GradientClip(0.2), devices]
    with w.ctx(learn, shard=shard):
        learn.fit_one_cycle(2, cbs=cbs)
        assert set.union(*devices.notes) == {w.device}
        return deepcopy(report(learn)), learn.get_preds(with_loss=True)


@pytest.mark.parametrize("shard", SHARDS)
def test_batch_norm_accumulation_clipping_metrics_and_predictions(shard):
    same_as_one(partial(training, shard=shard), 2, gpus=True)


def test_three_ranks_on_two_machines():
    same_as_one(training, 3, gpus=True)


def test_two_ranks_share_one_card_over_gloo():
    def scenario(w):
        assert w.is_oracle or w.fd.process_state().backend == "gloo"
        return training(w)

    same_as_one(scenario, 2, gpus=Gpus(cards=1))


@pytest.mark.gpu(cards=2)
def test_the_answer_is_the_same_when_collectives_return_before_they_finish():
    same_as_one(training, 2, gpus=Gpus(lazy_nccl=True))


@pytest.mark.gpu(cards=2)
def test_each_rank_has_its_own_card_and_shared_results_arrive_on_it():
    def scenario(w):
        state = w.fd.process_state()
        shared = w.fd.rank0_first(lambda: mlp().cuda())
        return state.backend, str(state.device), str(default_device()), str(shared[0].weight.device)

    assert ranks(scenario, gpus=True) == [["nccl", *[f"cuda:{rank}"] * 3] for rank in range(2)]


def test_lr_find_and_a_rank_with_no_rows():
    def scenario(w):
        learn = learner(w, opt_func=partial(SGD, mom=0.9))
        with w.ctx(learn):
            found = learn.lr_find(num_it=20, end_lr=1, show_plot=False)
        return found.valley, fitted(w, learn, 1)

    same_as_one(scenario, 2, gpus=True)


@pytest.mark.parametrize("shard", SHARDS)
def test_an_fp16_overflow_on_one_rank_skips_the_step_on_all(shard):
    def scenario(w):
        learn = learner(w, train=96, norm=True).to_fp16(init_scale=256.0)
        types = set()

        def overflow_once(module, inputs, output):
            types.add(str(output.dtype))
            if learn.training and learn.train_iter == 3 and w.on(1):
                output.register_hook(lambda grad: grad * 1e30)

        learn.model[0].register_forward_hook(overflow_once)
        scales = Note(lambda learn: learn.scaler.get_scale())
        return fitted(w, learn, 2, {"shard": shard}, cbs=scales), scales.notes, list(types)

    first, second = ranks(scenario, gpus=True)
    assert_close(first, second, 0)
    result, scales, types = first
    assert scales == [256.0] * 3 + [128.0] * 21 and types == ["torch.float16"]
    assert result["log"][-1][1] < result["log"][0][1]


def test_mixup_on_augmented_images_in_half_precision_keeps_the_ranks_equal():
    def scenario(w):
        set_seed(0)
        images = [(TensorImage(torch.rand(3, 8, 8) + index % 3), TensorCategory(index % 3)) for index in range(60)]
        make = partial(TfmdDL, bs=4, num_workers=0, after_batch=aug_transforms())
        dls = DataLoaders(make(images[:47], shuffle=True), make(images[47:]), device=default_device())
        model = nn.Sequential(ConvLayer(3, 4), PoolFlatten(), nn.Linear(4, 3))
        learn = Learner(dls, model, CrossEntropyLossFlat(), metrics=accuracy, lr=0.05, cbs=MixUp())
        return fitted(w, learn.to_fp16(init_scale=256.0), 3)

    first, second = ranks(scenario, gpus=True)
    assert_close(first, second, 0)
    assert first["log"][-1][1] < first["log"][0][1]


@pytest.mark.parametrize("shard", SHARDS)
def test_a_checkpoint_resumes_in_mid_epoch(shard):
    def scenario(w):
        def attempt(stop=None):
            cbs = [at("before_batch", throw(KeyError("stop")), lambda learn: learn.train_iter == stop)]
            if not w.is_oracle:
                cbs.append(w.fd.CheckpointCallback("checkpoints", 2))
            steps = []  # and no callback's, which a checkpoint would hold
            cbs.append(at("after_step", lambda learn: steps.append(learn.train_iter)))
            result = fitted(w, learner(w, train=55, norm=True), 1, {"shard": shard}, cbs=cbs)
            assert w.is_oracle or steps == [4, 5, 6]
            return result

        if not w.is_oracle:
            with pytest.raises(KeyError):
                attempt(stop=5)
        return attempt()

    same_as_one(scenario, 2, gpus=True)


@pytest.mark.gpu(cards=2)
@pytest.mark.slow
def test_the_launcher_gives_each_rank_a_card(tmp_path):
    source = """
        import json
        from fastai.basics import *
        from fastai_dist import *
        from tests.simulated_cuda import cards_used

        data = [(x, 2 * x) for x in torch.rand(32, 2)]
        dls = DataLoaders.from_dsets(data, data, bs=4, num_workers=0, device=default_device())
        learn = Learner(dls, nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), loss_func=MSELossFlat())
        with learn.distrib_ctx():
            learn.fit(1)
        print("used", json.dumps([process_state().rank, sorted(cards_used())]))
    """
    with Jobs(tmp_path) as jobs:
        job = jobs.launch("-n", 2, write(tmp_path / "train.py", source), env=Gpus().env(2))
        assert job.ends().said("used") == [[0, [0]], [1, [1]]]
