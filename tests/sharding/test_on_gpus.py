"""What sharding has to get right when the model's device is not the host."""

import gc

import pytest
from fastai.vision.all import *

from tests.harness import ranks, same_as_one
from tests.learners import Note, at, fitted, learner, mlp
from tests.simulated_cuda import counting

pytestmark = pytest.mark.gpu(cards=2)


def test_a_scalar_parameter_is_on_the_card_from_the_start_and_after_a_save():
    class Scaled(Module):
        def __init__(self):
            self.body = mlp()
            self.scale = nn.Parameter(tensor(1.0))

        def forward(self, x):
            return self.body(x) * self.scale

    def scenario(w):
        devices = Note(lambda learn: str(learn.model.scale.device))
        learn = learner(w, train=20, model=Scaled)
        result = fitted(w, learn, 2, {"shard": "model"}, cbs=[SaveModelCallback(with_opt=True), devices])
        assert set(devices.notes) == {w.device}
        return result

    same_as_one(scenario, 2, gpus=True)


def test_saving_leaves_no_old_shards_on_the_card():
    def scenario(w):
        gc.disable()  # it might have run by chance
        model = lambda: nn.Sequential(nn.Linear(5, 512), nn.Linear(512, 512), nn.Linear(512, 512), nn.Linear(512, 3))
        held = []
        cbs = [
            at("before_validate", lambda _: held.append(torch.cuda.memory_allocated())),
            at("after_epoch", lambda learn: learn.save("model")),
        ]
        fitted(w, learner(w, train=16, valid=8, model=model, opt_func=Adam), 3, {"shard": "model"}, cbs=cbs)
        return held

    for held in ranks(scenario, gpus=True):
        assert held[0] > 4 << 20 and max(held) < 1.05 * held[0]


def test_a_sharded_optimizer_sends_one_broadcast_for_each_rank_in_a_step():
    def scenario(w):
        learn = learner(w, train=24, model=lambda: nn.Sequential(*(nn.Linear(5, 5) for _ in range(6))))
        with counting() as counts:
            marks = Callback(before_step=lambda _: counts.mark("step"), after_step=lambda _: counts.mark("stepped"))
            fitted(w, learn, 1, {"shard": "optimizer"}, cbs=marks)
        steps = counts.between("step", "stepped")
        return [sum(entry.name == "broadcast" for entry in step.collectives) for step in steps]

    assert ranks(scenario, gpus=True) == [[2, 2, 2]] * 2
