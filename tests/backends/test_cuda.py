"""These run wherever there are GPUs: `make test` takes them in by itself."""

import pytest
import torch.distributed as dist
from fastai.vision.all import *

from tests.harness import assert_close, oracle, ranks
from tests.learners import fitted, halves, learner, mlp

CUDA = {"FASTAI_DIST_DEVICE": "cuda", "NVIDIA_TF32_OVERRIDE": 0}
ONE_CARD = {**CUDA, "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}


def training(w, **options):
    learn = learner(w, train=55, norm=True, splitter=halves, metrics=[accuracy, F1Score(average="macro")])
    result = fitted(w, learn, options=options, cbs=[SaveModelCallback(), GradientClip()])
    with w.ctx(learn, **options):
        assert learn.model[0].weight.is_cuda
        return result, learn.get_preds()


def over_gloo(scenario):
    """A script that makes a gloo group itself may put several ranks on one card."""

    def joined(w):
        dist.init_process_group("gloo")
        assert __import__("fastai_dist").process_state().backend == "gloo"
        return scenario(w)

    return ranks(joined, imports=False, env=ONE_CARD)


@pytest.mark.gpu(count=2)
@pytest.mark.parametrize("shard", [None, "optimizer", "model"])
def test_nccl_gives_the_answer_of_one_process(shard):
    def scenario(w):
        state, shared = w.fd.process_state(), w.fd.rank0_first(lambda: mlp().cuda())
        assert (state.backend, state.device) == ("nccl", torch.device("cuda", w.rank))
        assert shared[0].weight.device == state.device
        return training(w, shard=shard)

    assert_close(ranks(scenario, env=CUDA), [oracle(training, 2, env=CUDA)] * 2)


@pytest.mark.gpu
def test_two_gloo_ranks_on_one_card():
    assert_close(over_gloo(training), [oracle(training, 2, env=ONE_CARD)] * 2)


@pytest.mark.gpu
def test_fp16_trains_and_the_ranks_stay_equal():
    def scenario(w):
        learn, types = learner(w, train=200, norm=True).to_fp16(), set()
        learn.model[0].register_forward_hook(lambda _, __, out: types.add(out.dtype))
        result = fitted(w, learn, 4)
        assert types == {torch.float16}
        return result

    first, second = over_gloo(scenario)
    assert_close(first, second, 0)
    assert first["log"][-1][0] < 0.9 * first["log"][0][0]
