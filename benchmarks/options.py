"""What `shares=` gains on unequal ranks, and what `recompute=True` saves and costs."""

import time
from functools import partial
from statistics import median

import torch
import torchvision
from fastai.vision.all import DataLoader, DataLoaders, Learner
from torch import nn

from tests.activations import ActivationPeaks
from tests.harness import ranks

from .contenders import Stopwatch, ours
from .workloads import WORKLOADS, noise

SLOWDOWN = 3


class Slowed(nn.Module):
    """Sleeps for each row, as a slower card would take longer."""

    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def forward(self, x):
        time.sleep(self.seconds * len(x))
        return x


def _unequal(ms_a_batch, shares, w):
    torch.manual_seed(0)
    load = WORKLOADS["conv"]
    extra = (SLOWDOWN - 1) * ms_a_batch / 1000 / load.bs
    model = nn.Sequential(Slowed(extra if w.rank else 0.0), load.model())
    return 1000 * ours(load, model, load.items(load.bs * load.batches * w.size), shares=shares) / load.batches


def shares(rounds):
    measure = lambda *args: median(max(ranks(partial(_unequal, *args), limit=600)) for _ in range(rounds))
    alike = measure(0, None)
    equal, shared = measure(alike, None), measure(alike, [SLOWDOWN, 1])
    print("\n| `conv` on 2 ranks | ms a batch | times faster than equal slices |\n|---|---|---|")
    print(f"| ranks of one speed | {alike:.1f} | |")
    print(f"| rank 1 takes {SLOWDOWN} times as long for each row | {equal:.1f} | 1.00 |")
    print(f"| the same, with `shares=[{SLOWDOWN}, 1]` | {shared:.1f} | {equal / shared:.2f} |")


def _transformer():
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    return nn.Sequential(nn.TransformerEncoder(layer, 12), nn.Flatten(), nn.Linear(64 * 128, 10))


DEEP = {
    "resnet50, 96×96": (partial(torchvision.models.resnet50, num_classes=10), noise(3, 96, 96)),
    "12 transformer layers": (_transformer, noise(64, 128)),
}


def _recomputed(name, recompute, w):
    torch.manual_seed(0)
    model, items = DEEP[name]
    dls = DataLoaders(DataLoader(items(8 * 2 * w.size), bs=8), DataLoader([], bs=8))
    learn = Learner(dls, model(), nn.CrossEntropyLoss())
    watch, peaks = Stopwatch(), ActivationPeaks(lambda learn: learn.epoch == 1 and learn.iter == 1)
    with learn.no_bar(), learn.no_logging(), learn.distrib_ctx(recompute=recompute):
        learn.fit(3, cbs=[watch, peaks])
    return peaks.bytes[0] / 2**20, 1000 * watch.seconds / 2


def recompute():
    print("\n| 2 ranks, bs 8 | recompute | peak of a step above what stays, MiB | ms a batch |\n|---|---|---|---|")
    for name in DEEP:
        whole = None
        for option in (False, True):
            peak, ms = map(max, zip(*ranks(partial(_recomputed, name, option), limit=600)))
            whole = whole or peak
            print(f"| {name} | {option} | {peak:.0f} ({peak / whole:.0%}) | {ms:.0f} |", flush=True)
