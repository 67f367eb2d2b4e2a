"""Checkpoints: how long training pauses for one, and how much is written when most weights are frozen."""

import time
from functools import partial
from pathlib import Path
from statistics import median

import torch
from fastai.vision.all import Callback, CancelFitException, CrossEntropyLossFlat, DataLoader, DataLoaders, Learner

from tests.harness import ranks

from .workloads import mlp, noise

EVERY = 3


def _learner(w, rounds):
    dls = DataLoaders(DataLoader(noise(2048)(8 * w.size * (EVERY * rounds + 1)), bs=8), DataLoader([], bs=8))
    return Learner(dls, mlp(2048, 24), CrossEntropyLossFlat())


class Stopwatch(Callback):
    """Times the gap between batches in which a checkpoint is taken, and then lets its write end, as it would long
    before the next in a real run."""

    order = 100

    def __init__(self):
        self.pauses, self.writes = [], []

    def after_batch(self):
        self.stopped = time.perf_counter()

    def before_batch(self):
        if self.train_iter and self.train_iter % EVERY == 0:
            self.pauses.append(time.perf_counter() - self.stopped)
            while len(list(Path("checkpoints").glob(f"fit1-{len(self.pauses):06}.*.pt"))) == 0:
                time.sleep(0.02)
            self.writes.append(time.perf_counter() - self.stopped)
            if self.train_iter == self.n_iter - 1:
                raise CancelFitException


def _pause(rounds, w):
    learn, stopwatch = _learner(w, rounds), Stopwatch()
    with learn.distrib_ctx(), learn.no_bar():
        learn.fit(1, cbs=[w.fd.CheckpointCallback("checkpoints", EVERY, keep=1), stopwatch])
    saves = []
    for _ in range(rounds if w.rank == 0 else 0):
        began = time.perf_counter()
        torch.save({"model": learn.model.state_dict(), "opt": learn.opt.state_dict()}, "plain.pt")
        saves.append(time.perf_counter() - began)
        Path("plain.pt").unlink()
    return sum(p.numel() for p in learn.model.parameters()), stopwatch.pauses, stopwatch.writes, saves


def _frozen(w):
    learn = _learner(w, 3)
    *body, head = (layer for layer in learn.model.modules() if isinstance(layer, torch.nn.Linear))
    for layer in body:
        layer.requires_grad_(False)
    stopwatch = Stopwatch()
    with learn.no_bar():
        learn.fit(1, cbs=[w.fd.CheckpointCallback("checkpoints", EVERY), stopwatch])
    sizes = {file.suffix: file.stat().st_size for file in Path("checkpoints").iterdir()}
    return sum(p.nbytes for p in head.parameters()), sizes[".frozen"], sizes[".pt"], median(stopwatch.pauses[1:])


def run(rounds):
    print("\n| ranks | parameters | torch.save, s | pause, s | longest pause, s | until it is on the disk, s |")
    print("|---|---|---|---|---|---|")
    for n in (1, 2):
        count, pauses, writes, saves = ranks(partial(_pause, rounds), n, limit=900)[0]
        save = median(saves)
        cells = [f"{pause:.2f} ({pause / save:.0%})" for pause in (median(pauses), max(pauses))]
        print(f"| {n} | {count:,} | {save:.2f} | {' | '.join(cells)} | {median(writes):.2f} |", flush=True)
    trained, once, each, pause = ranks(_frozen, 1, limit=900)[0]
    print(
        f"\nWith all but {trained / 1e3:.0f} KB frozen: {once / 1e6:.0f} MB are written once, and "
        f"{each / 1e3:.0f} KB at each save, which pauses for {pause:.2f} s"
    )
