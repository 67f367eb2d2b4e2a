"""The back end for ranks that train on the CPU."""

import torch

from .base import Backend


class CpuBackend(Backend):
    """Training on the CPU, with collectives over gloo."""

    name = "gloo"
    device = torch.device("cpu")
