"""What the contenders train. Each has the same model, items, batch size and Adam."""

import runpy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn


def mlp(width, hidden):
    layers = [layer for _ in range(hidden) for layer in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(width, 10))


def convnet():
    widths, layers = [3, 32, 32, 64, 64, 128, 128, 128, 128], []
    for before, after, stride in zip(widths, widths[1:], [1, 2, 1, 2, 1, 2, 1, 1]):
        layers += [nn.Conv2d(before, after, 3, stride, 1), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))


def noise(*shape):
    return lambda count: list(zip(torch.randn(count, *shape), torch.randint(10, (count,))))


def fashion(name):
    return runpy.run_path(Path(__file__).parent.parent / "nbs/examples/fashion_mnist.py")[name]


@dataclass
class Workload:
    model: Callable
    items: Callable
    bs: int  # of each rank
    batches: int  # timed, on each rank
    accumulate: int = 1
    trains: bool = True


WORKLOADS = {
    "small": Workload(lambda: mlp(128, 5), noise(128), 64, 300),
    "conv": Workload(convnet, noise(3, 32, 32), 32, 40),
    "wide": Workload(lambda: mlp(1024, 7), noise(1024), 32, 24),
    "accum": Workload(lambda: mlp(1024, 7), noise(1024), 32, 32, accumulate=8),
    "validate": Workload(lambda: mlp(128, 5), noise(128), 64, 400, trains=False),
    "fashion": Workload(
        lambda: fashion("small_cnn")(), lambda count: list(zip(*fashion("dataset")("train")[:count])), 64, 50
    ),
}
