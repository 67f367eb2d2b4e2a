"""Choosing how many ranks to start on this machine, without initialising a device."""

import os
import subprocess
import sys

from ... import settings
from ...backends import tpu_chips

CPU_RANKS = 2  # not the number of cores: the global batch, and so the result, would then depend on the machine
GPU_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # the drivers of NVIDIA, AMD and WSL


def _count_gpus() -> int:
    """Count the GPUs, in another process: counting can start CUDA, and this one is yet to fork."""
    if not any(map(os.path.exists, GPU_FILES)):
        return 0
    command = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    words = subprocess.run(command, capture_output=True, text=True).stdout.split()
    return int(words[-1]) if words else 0


def default_ranks() -> int:
    """Return one rank for each GPU or TPU chip, else `CPU_RANKS`."""
    kind = settings.device()
    if kind in (None, "cuda") and (count := _count_gpus()):
        return count
    if kind in (None, "xla") and (count := tpu_chips()):
        return count
    return CPU_RANKS
