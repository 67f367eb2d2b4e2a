"""`learn.unsharded()` gives an ordinary model for a moment, and a sharded one says when it needs that."""

from contextlib import nullcontext

import pytest
from fastai.vision.all import *

from tests.harness import job, ranks, same_as_one
from tests.learners import at, fitted, learner, report


class Net(Module):
    def __init__(self):
        self.embed = nn.Linear(5, 7)
        self.blocks = nn.Sequential(nn.Linear(7, 64), nn.Tanh(), nn.Linear(64, 5))
        self.head = nn.Linear(5, 7)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", tensor(0.5))

    def forward(self, x):
        return self.generate(x)

    def generate(self, x):
        return self.head(self.blocks(self.embed(x) * self.scale))


def unsharded(w, learn):
    return nullcontext() if w.is_oracle else learn.unsharded()


def with_an_average(w):
    """Keeps an EMA between the forward and the backward pass, validates with it, and lets rank 0 change a weight."""
    learn = learner(w, model=Net, train=25)
    probe = torch.ones(2, 5, device=w.device)
    seen = []

    class Average(Callback):
        order = 70  # after the Recorder

        def before_fit(self):
            with unsharded(w, self.learn):
                self.average = deepcopy(self.model).requires_grad_(False)
                assert type(self.average) is Net and self.average.head.weight is self.average.embed.weight

        def after_pred(self):
            if self.training:
                with unsharded(w, self.learn), unsharded(w, self.learn), torch.no_grad():
                    for mean, param in zip(self.average.parameters(), self.model.parameters()):
                        mean.lerp_(param, 0.3)

        def after_epoch(self):
            with unsharded(w, self.learn), torch.no_grad():
                seen.append(self.model.generate(probe))
                if w.on(0):
                    self.model.embed.weight.lerp_(self.average.embed.weight, 0.5)
                if self.epoch == 1 and w.on(1):
                    raise CancelFitException()

    callback = Average()
    result = deepcopy(fitted(w, learn, 3, {"shard": "model"}, cbs=callback))
    with unsharded(w, learn):  # it is not sharded any more
        seen.append(learn.model(probe))
    assert len(seen) == 3
    return result, seen, callback.average.state_dict()


def test_generating_copying_and_averaging_give_what_one_process_gives():
    same_as_one(with_an_average, 3)


@pytest.mark.slow
@pytest.mark.gpu(cards=2)
def test_the_ordinary_model_is_on_the_card():
    same_as_one(with_an_average, 2, gpus=True)


def test_a_plain_fit_follows_uneven_shards_and_every_rank_may_call_a_submodule_or_copy():
    def scenario(w):
        learn = learner(w, model=Net, train=16)
        seen = []

        def use(learn):
            seen.append(learn.model.generate(torch.ones(2, 5)))
            seen.append(deepcopy(learn.model).state_dict())
            seen.append(deepcopy(learn.model.embed).weight)

        fitted(w, learn, 1, {"shard": "model"}, cbs=[at("before_fit", use), at("after_epoch", use)])
        learn.dls = DataLoaders(*(DataLoader(dl.dataset, bs=8) for dl in learn.dls.loaders))
        learn.fit(1)
        return seen, report(learn)

    same_as_one(scenario, 2, machines=1, divides=False)


def test_what_needs_an_ordinary_model_says_so():
    def replace_a_weight(learn):
        with learn.unsharded():
            learn.model.head.bias = nn.Parameter(torch.zeros(7))

    def scenario(w):
        for action, message in (
            (lambda learn: torch.ones(7, 5).add_(learn.model.embed.weight), r"(?s)mixed.*learn.unsharded\(\)"),
            (lambda learn: learn.model.embed.weight.detach().numpy(), r"numpy.*learn.unsharded\(\)"),
            (lambda learn: pickle.dumps(learn.model), r"cannot be pickled.*learn.unsharded\(\)"),
            (lambda learn: learn.model.embed(torch.ones(5)).sum().backward(), "Linear that is called from outside"),
            (replace_a_weight, "replaced or resized"),
        ):
            with pytest.raises(RuntimeError, match=message):
                fitted(w, learner(w, model=Net), 1, {"shard": "model"}, cbs=at("before_epoch", action))

    ranks(scenario)


@pytest.mark.slow
def test_a_rank_that_generates_alone_is_pointed_to_unsharded():
    def scenario(w):
        generate = at("before_epoch", lambda learn: learn.model.generate(torch.ones(5)), lambda _: w.on(0))
        fitted(w, learner(w, model=Net), 1, {"shard": "model"}, cbs=generate)

    outcomes = job(scenario, limit=60)
    assert all(outcome.code for outcome in outcomes) and "learn.unsharded()" in outcomes[0].err
