"""Losses composed at random from masks, pairwise terms and reductions, each held to one process."""

from fastai.vision.all import *

from tests.harness import same_as_one
from tests.losses.regression import regression, trained

ELEMENTWISE = {
    "squared": lambda p, y: (p - y).square(),
    "softplus": lambda p, y: F.softplus(-p * y),
    "smooth": lambda p, y: ((p - y).square() + 1).sqrt(),
}
PAIRWISE = {
    "differences": lambda p, y: ((p[:, None] - p) - (y[:, None] - y)).square().mean(1),
    "similarities": lambda p, y: (p @ y.T).softmax(0) @ y.square(),
    "centred": lambda p, y: (p - p.mean(0) - y).square(),
    "neighbours": lambda p, y: (p - y.roll(1, 0)).square(),
}
MASKS = {
    "all": lambda y: torch.ones_like(y, dtype=torch.bool),
    "positive": lambda y: y > 0,
    "rare": lambda y: y > 1.2,
    "rows": lambda y: (y[:, :1] > 0).expand_as(y),
}
REDUCTIONS = {
    "mean": lambda values, mask: (values * mask).mean(),
    "sum": lambda values, mask: (values * mask).sum() * 0.1,
    "ratio": lambda values, mask: (values * mask).sum() / (mask.sum() + 1),
    "clamped ratio": lambda values, mask: values[mask].sum() / mask.float().sum().clamp(min=1),
    "root": lambda values, mask: ((values * mask).mean() + 0.1).sqrt(),
}
OF_THE_WHOLE_BATCH = {
    "by column": lambda values, mask: ((values * mask).sum(0) / (mask.sum(0) + 1)).mean(),
    "hardest": lambda values, mask: (values * mask).sum(1).topk(2).values.mean() * 0.3,
    "logsumexp": lambda values, mask: (values * mask).flatten().logsumexp(0),
}


def random_loss(seed, terms, reductions):
    """A name that says what was drawn, and the loss."""
    draw = random.Random(seed)
    parts = [[draw.choice(list(table)) for table in (terms, MASKS, reductions)] for _ in range(draw.randint(1, 3))]

    def loss(pred, y):
        return sum(reductions[c](terms[a](pred, y), MASKS[b](y)) for a, b, c in parts) * 0.5

    return f"{seed}: {parts}", loss


def test_in_the_loss_function(n):
    def scenario(w):
        losses = [random_loss(seed, ELEMENTWISE | PAIRWISE, REDUCTIONS | OF_THE_WHOLE_BATCH) for seed in range(20)]
        return {name: trained(w, regression(w, loss), 1) for name, loss in losses}

    same_as_one(scenario, n, machines=1)


def test_in_the_model(n):
    class Scoring(Module):
        def __init__(self, *sizes):
            self.layer = nn.Linear(*sizes)

        def forward(self, x):
            return self.loss(self.layer(x), x[:, :3])

    def scenario(w):
        results = {}
        for seed in range(20):
            name, loss = random_loss(seed, ELEMENTWISE, REDUCTIONS)
            learn = regression(w, lambda out, _: out, lambda: Scoring(5, 3))
            learn.model.loss = loss
            results[name] = trained(w, learn, 1)
        return results

    same_as_one(scenario, n, machines=1)
