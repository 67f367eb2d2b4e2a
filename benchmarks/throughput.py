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

BLOCK = 10  # steps


def _learner_factory(w):
    """Returns a function that makes a new Learner for `small`."""
    torch.manual_seed(0)
    load = WORKLOADS["small"]
    items = load.items(load.bs * load.batches * w.size)
    train = DataLoader(items, bs=load.bs, shuffle=True, device="cpu")
    valid = DataLoader(items[: 2 * load.bs], bs=load.bs, device="cpu")
    dls = DataLoaders(train, valid, device="cpu")
    return lambda: Learner(dls, load.model(), CrossEntropyLossFlat())


def _step_times(learn, cbs, on_step=lambda step: None):
    """Seconds from each forward pass of training to the next, over an epoch."""
    stamps = []

    def stamp(model, inputs):
        on_step(len(stamps))
        stamps.append(time.perf_counter())

    with learn.model.register_forward_pre_hook(stamp), learn.no_bar(), learn.no_logging(), learn.distrib_ctx():
        learn.fit(1, cbs=cbs)
    return np.diff(stamps[: len(learn.recorder.losses)])


def _by_epoch(count, w):
    """Epochs with and without the callback take turns in one job. Returns the median step of each, in pairs."""
    new_learner, pairs = _learner_factory(w), []
    for index in range(count):
        seconds = {}
        for timed in (index % 2, 1 - index % 2):
            torch.manual_seed(index)
            seconds[timed] = np.median(_step_times(new_learner(), [w.fd.ThroughputCallback()] * timed))
        pairs.append((seconds[0], seconds[1]))
    return pairs


def _by_block(count, w):
    """As `_by_epoch`, but the timing goes off and on within a fit, faster than a shared machine's speed drifts."""
    from fastai_dist.process import timing
    from fastai_dist.throughput.callback import _fits

    new_learner, fits, pairs = _learner_factory(w), {}, []

    def take_turns(step):
        if step % BLOCK or step >= WORKLOADS["small"].batches:
            return
        if step // BLOCK % 2:
            _fits.update(fits)
            [timing._running] = (fit.stopwatch for fit in _fits.values())
        else:
            fits.update(_fits)
            _fits.clear()
            timing._running = None

    for _ in range(count):
        fits.clear()
        steps = _step_times(new_learner(), w.fd.ThroughputCallback(), take_turns)
        # A block's first and last steps are timed in part.
        blocks = [np.median(steps[start + 1 : start + BLOCK - 1]) for start in range(0, len(steps), BLOCK)]
        pairs += [
            ((before + after) / 2, timed) for before, timed, after in zip(blocks[::2], blocks[1::2], blocks[2::2])
        ]
    return pairs


def _cost_of_a_name(w):
    from fastai_dist.process.timing import profiled

    plain = lambda: None
    best = lambda function: min(timeit.repeat(function, number=10_000, repeat=20)) / 10_000
    return best(profiled("nothing")(plain)) - best(plain)


def run(rounds):
    for turns, measure in (("epochs", _by_epoch), (f"blocks of {BLOCK} steps", _by_block)):
        pairs = ranks(partial(measure, 8 * rounds), limit=600 * rounds)[0]
        low, middle, high = quantiles(100 * (timed / plain - 1) for plain, timed in pairs)
        step = 1000 * median(plain for plain, _ in pairs)
        print(f"\nThroughputCallback adds {middle:+.1f}% to a step of {step:.1f} ms", end=" ")
        print(f"(quartiles {low:+.1f} and {high:+.1f}, {len(pairs)} pairs of {turns})")
    print(f"With no profiler, a name for it costs {1e6 * ranks(_cost_of_a_name, 1)[0]:.2f} microseconds a call")
