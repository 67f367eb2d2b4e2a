"""The gradient reducer: when its buckets start, and gradients that come late or never."""

import pytest
from fastai.vision.all import *
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from tests.harness import ranks, same_as_one
from tests.learners import at, fitted, learner
from tests.simulated_cuda import counting

TINY_BUCKETS = {"bucket_cap_mb": 100 / 2**20}


def deep(width=5):
    layers = [nn.Sequential(nn.Linear(width if index else 5, width), nn.Tanh()) for index in range(5)]
    return nn.Sequential(*layers, nn.Linear(width, 3))


@pytest.mark.parametrize("compiled", [False, True])
def test_buckets_are_reduced_during_the_backward_pass(compiled):
    def scenario(w):
        order = []

        def hook(state, bucket):
            order.append("reduce")
            return allreduce_hook(None, bucket)

        learn = learner(w, train=24, model=lambda: deep(512))
        learn.model[0][0].weight.register_hook(lambda _: order.append("first layer"))
        if compiled:
            learn.model.compile(backend="aot_eager")
        fitted(w, learn, 1, {"bucket_cap_mb": 1, "comm_hook": hook}, cbs=at("before_backward", lambda _: order.clear()))
        return order

    for order in ranks(scenario):
        assert order[:2] == ["reduce"] * 2 and order[-2:] == ["first layer", "reduce"]


class Irregular(nn.Module):
    """A layer that only some slices use, between two batch norms; and a weight that gets its gradient in two parts."""

    def __init__(self):
        super().__init__()
        self.first, self.twice, self.rare, self.never = (nn.Linear(5, 5, bias=False) for _ in range(4))
        self.before, self.after, self.head = nn.BatchNorm1d(5, eps=0.1), nn.BatchNorm1d(5, eps=0.1), nn.Linear(5, 3)

    def forward(self, x):
        is_rare = x[:, :1] > 1.2
        x = self.before(self.first(x))
        for _ in range(2):
            x = torch.utils.checkpoint.checkpoint(self.twice, x, use_reentrant=True).tanh()
        x = x + is_rare * self.rare(x) if is_rare.any() else x
        return self.head(self.after(x))


@pytest.mark.parametrize("options", [{}, pytest.param({"gpus": True}, marks=pytest.mark.gpu)], ids=str)
def test_late_and_missing_gradients_with_buckets_that_start_early(options):
    def scenario(w):
        learn = learner(w, train=53, model=Irregular, opt_func=partial(SGD, mom=0.9), wd=0.1)
        return fitted(w, learn, options=TINY_BUCKETS), learn.model.never.weight.grad is None

    same_as_one(scenario, 3, **options)


@pytest.mark.parametrize(
    "size, options", [(2, {}), (3, {}), pytest.param(2, {"gpus": True}, marks=pytest.mark.gpu(cards=2))], ids=str
)
def test_gradients_that_go_to_their_owners_only_may_be_late_missing_or_accumulated(size, options):
    def scenario(w):
        def trained(cbs):
            learn = learner(w, train=53, model=Irregular, opt_func=partial(SGD, mom=0.9), wd=0.1)
            with counting() as counts:
                result = fitted(w, learn, 1, {"shard": "optimizer", **TINY_BUCKETS}, cbs=cbs)
            return result, any(entry.name.startswith("reduce") for entry in counts.collectives)

        cases = [trained(cbs) for cbs in (None, GradientAccumulation(w.bs(8)), GradientClip(0.1))]
        if w.size == 3 or (options and not w.is_oracle):  # shared memory is not counted
            assert [has_reduced for _, has_reduced in cases] == [True, True, False]
        return [result for result, _ in cases]

    same_as_one(scenario, size, divides=False, **options)


@pytest.mark.gpu(cards=2)
def test_all_ranks_queue_their_collectives_in_one_order_whichever_parameters_they_use():
    def scenario(w):
        with counting() as counts:
            fitted(w, learner(w, train=96, model=Irregular), 1, TINY_BUCKETS)
        return [(entry.name, entry.bytes) for entry in counts.collectives if entry.device == "cuda"]

    first, second = ranks(scenario, gpus=True)
    assert first == second and len(first) > 100


def test_parameters_whose_storage_is_replaced_and_plain_leaf_tensors(n):
    def scenario(w):
        @torch.no_grad()
        def replace(learn):
            for param in learn.model.parameters():
                param.set_(param.clone())

        scale = torch.ones(3, requires_grad=True)
        learn = learner(w, model=deep, splitter=lambda model: [*model.parameters(), scale])
        learn.model.register_forward_hook(lambda _, __, out: out * scale)
        return fitted(w, learn, options=TINY_BUCKETS, cbs=at("after_step", replace)), scale

    same_as_one(scenario, n)
