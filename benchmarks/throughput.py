"""What ThroughputCallback adds to a step of `small`, and what the profiler's names cost while no profiler runs."""

import time
import timeit
from functools import partial
from statistics import median, quantiles

import numpy as np
import torch
from fastai.vision.all import CrossEntropyLossFlat, DataLoader, DataLoaders, Learner

from tests.harness import ranks

from .workloads import WORKLOADS


def _median_step(learn, cbs):
    """Seconds from one forward pass of training to the next, over an epoch."""
    stamps = []
    hook = learn.model.register_forward_pre_hook(lambda model, _: stamps.append(time.perf_counter()))
    with hook, learn.no_bar(), learn.no_logging(), learn.distrib_ctx():
        learn.fit(1, cbs=cbs)
    return np.median(np.diff(stamps[: len(learn.recorder.losses)]))


def _pairs(count, w):
    """Epochs with and without the callback take turns in one job, so that both meet the same noise."""
    torch.manual_seed(0)
    load = WORKLOADS["small"]
    items = load.items(load.bs * load.batches * w.size)
    train = DataLoader(items, bs=load.bs, shuffle=True, device="cpu")
    valid = DataLoader(items[: 2 * load.bs], bs=load.bs, device="cpu")
    dls = DataLoaders(train, valid, device="cpu")
    pairs = []
    for index in range(count):
        seconds = {}
        for timed in (index % 2, 1 - index % 2):
            torch.manual_seed(index)
            learn = Learner(dls, load.model(), CrossEntropyLossFlat())
            seconds[timed] = _median_step(learn, [w.fd.ThroughputCallback()] * timed)
        pairs.append((seconds[0], seconds[1]))
    return pairs


def _cost_of_a_name(w):
    from fastai_dist.process.timing import profiled

    plain = lambda: None
    best = lambda function: min(timeit.repeat(function, number=10_000, repeat=20)) / 10_000
    return best(profiled("nothing")(plain)) - best(plain)


def run(rounds):
    pairs = ranks(partial(_pairs, 8 * rounds), limit=600 * rounds)[0]
    low, middle, high = quantiles(100 * (timed / plain - 1) for plain, timed in pairs)
    step = 1000 * median(plain for plain, _ in pairs)
    print(f"\nThroughputCallback adds {middle:+.1f}% to a step of {step:.1f} ms", end=" ")
    print(f"(quartiles {low:+.1f} and {high:+.1f}, {len(pairs)} pairs)")
    print(f"With no profiler, a name for it costs {1e6 * ranks(_cost_of_a_name, 1)[0]:.2f} microseconds a call")
