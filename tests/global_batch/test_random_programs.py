"""Seeded random Learners, composed of row-wise and mixing parts, give the answer of one process."""

import pytest
from fastai.vision.all import *

from tests.global_batch.parts import MIXING_LAYERS, Between
from tests.harness import same_as_one
from tests.learners import at, fitted, learner, per_rank


class Residual(Module):
    def __init__(self, inner):
        self.inner = inner

    def forward(self, x):
        return x + 0.5 * self.inner(x)


ROW_WISE = [
    lambda: nn.Linear(8, 8),
    nn.Tanh,
    lambda: nn.LayerNorm(8),
    lambda: nn.Dropout(0.2),
    lambda: nn.BatchNorm1d(8, eps=0.1),
    lambda: Lambda(lambda x: x + 0.1 * torch.randn_like(x)),
    lambda: per_rank(nn.Linear(8, 8)),
]
LOSSES = [
    CrossEntropyLossFlat,
    lambda: CrossEntropyLossFlat(weight=tensor([1.0, 2, 0.5])),
    lambda: lambda pred, y: F.cross_entropy(pred, y, reduction="none").logsumexp(0),
    lambda: lambda pred, y: F.cross_entropy(pred - pred.mean(0), y),
    lambda: nn.CrossEntropyLoss(reduction="sum"),
]


def random_layer(choose, depth):
    kind = choose.random()
    if depth and kind < 0.4:
        parts = [random_layer(choose, depth - 1) for _ in range(3)]
        return choose.choice([nn.Sequential(*parts), Between(*parts), Residual(nn.Sequential(*parts))])
    return choose.choice(list(MIXING_LAYERS.values()) if kind > 0.8 else ROW_WISE)()


def random_callbacks(choose, w, collected):
    def add_term(learn):
        learn.loss_grad = learn.loss_grad + 0.01 * (learn.pred.T @ learn.pred).square().mean()

    def drop_a_row(learn):
        learn.xb, learn.yb = (learn.x[1:],), (learn.y[1:],)

    def add_row_mean(learn):
        learn.loss_grad = learn.loss_grad + 0.1 * learn.pred.square().mean()

    choices = [
        at("before_batch", lambda learn: setattr(learn, "xb", (learn.x + learn.x.flip(0) / 3,))),
        at("before_batch", drop_a_row, lambda learn: len(learn.y) > 3),
        at("after_pred", lambda learn: setattr(learn, "pred", learn.pred - learn.pred.mean())),
        at("after_loss", add_term),
        per_rank(at("after_loss", add_row_mean)),
        at("after_loss", lambda learn: collected.append(learn.loss.item())),
        at("after_batch", lambda learn: collected.append((learn.pred, learn.y))),
        at("before_step", lambda learn: collected.append(learn.model[0].weight.grad.clone())),
        GradientAccumulation(w.bs(7)),
    ]
    return choose.sample(choices, choose.randrange(4))


@pytest.mark.parametrize("n, seeds", [(2, range(20)), (3, range(20, 40))])
def test_random_models_losses_and_callbacks(n, seeds):
    def scenario(w):
        results = {}
        for seed in seeds:
            choose, collected = random.Random(seed), []
            model = lambda: nn.Sequential(nn.Linear(5, 8), random_layer(choose, 2), nn.Linear(8, 3))  # noqa: B023
            learn = learner(w, train=26, valid=26, model=model, loss_func=choose.choice(LOSSES)(), seed=seed, lr=0.01)
            with learn.no_bar():
                results[seed] = fitted(w, learn, cbs=random_callbacks(choose, w, collected)), collected
        return results

    same_as_one(scenario, n, machines=n - 1)
