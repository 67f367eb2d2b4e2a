"""Simulated GPUs, so that the CUDA path can be tested on a machine that has none.

Tensors are real CPU tensors whose storages carry a card number. C++ sees the CPU, so autograd, DDP, FSDP2, GradScaler
and gloo compute real values. Python sees `cuda:N`, and a dispatch mode enforces the rules of CUDA and NCCL.

    cards         which card a tensor is on, and which cards this process has used
    tensors       `Tensor.to`, `Tensor.device`, the factory functions and serialization
    runtime       `torch.cuda`, streams, events and autocast
    dispatch      the rules that each operation must obey
    nccl          process groups that behave like NCCL's
    stream        work that is queued behind a collective, for lazy NCCL
    batch_norm    stand-ins for the batch-norm kernels that only CUDA has
    counting      host waits, kernels, bytes and collectives in a block; works on real cards too

Tests ask for GPUs through `tests.harness`. docs/architecture.md says what a simulation cannot show.
"""

import os

from . import batch_norm, cards, dispatch, nccl, runtime, tensors
from .cards import cards_used, is_simulated
from .counting import Counts, counting

__all__ = ["Counts", "cards_used", "counting", "install", "install_if_asked", "is_simulated"]


def install(count=2, first=0, lazy_nccl=False, noise=0.0):
    """Give this process `count` cards, for good. Call it before fastai_dist is imported.

    `first` is the machine's own number for card 0: under `srun --gpus-per-task=1` each task has another card 0.
    With `lazy_nccl`, no collective on a card blocks the host, which blocks at its next read instead.
    With `noise`, the kernels that sum many terms are off by about that share, and do not repeat.
    """
    installed = is_simulated()  # as in the child of a process that has simulated GPUs
    cards.machine.present = list(range(first, first + count))
    cards.machine.lazy_nccl = lazy_nccl
    cards.machine.noise = noise
    if not installed:
        for part in (batch_norm, runtime, tensors, nccl, dispatch):
            part.install()


def install_if_asked():
    """Call `install` with the arguments that the environment gives, if it gives any."""
    if count := os.environ.get("SIMULATED_GPUS"):
        first = int(os.environ.get("SIMULATED_FIRST_GPU", 0))
        install(
            int(count), first, bool(os.environ.get("SIMULATED_LAZY_NCCL")), float(os.environ.get("SIMULATED_NOISE", 0))
        )
