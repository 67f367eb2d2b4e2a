"""`recompute=True` saves memory, and changes nothing else."""

import pytest
from fastai.vision.all import *

from tests.activations import ActivationPeaks
from tests.harness import job, ranks, same_as_one, values
from tests.learners import fitted, learner

WIDTH = 6


class Block(nn.Module):
    """Has batch norm, and dropout both as a layer and in its own code."""

    def __init__(self, width=WIDTH):
        super().__init__()
        layers = [nn.Linear(width, width, bias=False), nn.BatchNorm1d(width, eps=0.1), nn.Dropout(0.2), nn.Tanh()]
        self.layers = nn.Sequential(*layers, nn.Linear(width, width))

    def forward(self, x):
        return x + F.dropout(self.layers(x), 0.2, self.training)


class InPlace(Block):
    def forward(self, x):
        return super().forward(x.mul_(0.9))


class Stateful(Block):
    """Its result depends on a count of its calls, on a buffer that it changes, and on Python's generator."""

    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("gain", torch.ones(()))

    def forward(self, x):
        self.calls += 1
        self.gain.mul_(0.99)
        return (super().forward(x) * self.gain.clone()).sin() * (random.uniform(0.9, 1.1) + self.calls % 2 / 10)


class Centred(nn.Module):
    """Mixes the rows, so the layers around it are divided one by one."""

    def forward(self, x):
        return x - x.mean(0) / 2


class Listed(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def deep(container=nn.Sequential, middle=Block, count=4, width=WIDTH):
    blocks = [*(Block(width) for _ in range(count)), middle(), Block(width)]
    return container(nn.Linear(5, width), *blocks, nn.Linear(width, 3))


def flat(count=6, width=WIDTH):
    layers = lambda: (nn.Linear(width, width), nn.ELU(inplace=True), nn.Dropout(0.1))
    return nn.Sequential(nn.Linear(5, width), *(layer for _ in range(count) for layer in layers()), nn.Linear(width, 3))


def trained(w, model, **options):
    learn = learner(w, train=40, model=model, opt_func=SGD)
    return fitted(w, learn, 1, {"recompute": True, **options})


@pytest.mark.slow
def test_weights_dropout_masks_and_statistics_are_those_of_one_process(n):
    def scenario(w):
        return {
            "blocks": trained(w, deep),
            "runs of layers": trained(w, flat),
            "an input that is changed": trained(w, partial(deep, middle=InPlace)),
            "state": trained(w, partial(deep, middle=Stateful)),
            "a Sequential that mixes rows": trained(w, partial(deep, middle=Centred)),
            "a module that mixes rows": trained(w, partial(deep, Listed, Centred)),
            "a sharded optimizer": trained(w, deep, shard="optimizer"),
            "sharded blocks": trained(w, deep, shard="model"),
            "sharded layers": trained(w, flat, shard="model", shard_units=nn.Linear),
        }

    same_as_one(scenario, n, machines=n - 1, divides=False)


@pytest.mark.gpu(cards=2)
def test_on_gpus():
    same_as_one(lambda w: trained(w, partial(deep, count=2)), 2, gpus=True, divides=False)


def test_a_hook_on_one_rank_is_called_once_a_batch():
    def scenario(w):
        learn, calls = learner(w, train=40, model=deep, opt_func=SGD), []
        if w.on(1):
            learn.model[2].layers[3].register_forward_hook(lambda *_: calls.append(1))
        result = fitted(w, learn, 1, {"recompute": True})
        assert len(calls) == w.on(1) * (5 + 2)
        return result

    same_as_one(scenario, 2, machines=1, divides=False)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2])
def test_the_peak_of_the_activations_falls_by_half_or_more(size):
    def scenario(w):
        def peak(model, **options):
            peaks = ActivationPeaks(lambda learn: learn.iter == 1)
            fitted(w, learner(w, bs=512, train=1024 * w.size, model=model), 1, options, cbs=peaks)
            return peaks.bytes[0]

        def wide_early():
            """The weights are in its last layers, and the activations in its first."""
            convs = [layer for _ in range(24) for layer in (nn.Conv1d(4, 4, 1), nn.Tanh(), nn.Tanh())]
            head = [nn.AdaptiveAvgPool1d(8), nn.Flatten(), *flat(12, 32)[1:]]
            return nn.Sequential(nn.Linear(5, 512), nn.Unflatten(1, (4, 128)), *convs, *head)

        models = [partial(deep, Listed, nn.GELU, 12, 32), partial(flat, 24, 32), wide_early]
        return [peak(model, recompute=True) / peak(model) for model in models]

    for ratios in ranks(scenario, size):
        assert max(ratios) < 0.5, ratios


def test_what_cannot_be_recomputed_is_said():
    def scenario(w):
        with pytest.raises(RuntimeError, match="recompute=True does not work on XLA or with torch.compile"):
            trained(w, lambda: torch.compile(deep(), backend="eager"))
        with pytest.warns(UserWarning, match="nothing to recompute"):
            trained(w, lambda: nn.Linear(5, 3))

    values(job(scenario, 1))
