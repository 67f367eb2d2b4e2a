"""How many ranks, and how many threads each, suit this machine. Nothing here touches a device."""

import os
import subprocess
import sys

from ... import settings
from ...backends import tpu_chips
from ...common.cgroups import usable_cores

CPU_RANKS = 2  # not the number of cores: the global batch, and so the result, would then depend on the machine
GPU_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # the drivers of NVIDIA, AMD and WSL


def gpus() -> int:
    """Count the GPUs, in another process: counting can start CUDA, and this one is yet to fork."""
    if not any(map(os.path.exists, GPU_FILES)):
        return 0
    command = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    words = subprocess.run(command, capture_output=True, text=True).stdout.split()
    return int(words[-1]) if words else 0


def default_ranks() -> int:
    """The default number of ranks: one for each GPU or TPU chip, else `CPU_RANKS`."""
    kind = settings.device()
    if kind in (None, "cuda") and (count := gpus()):
        return count
    if kind in (None, "xla") and (count := tpu_chips()):
        return count
    return CPU_RANKS


def threads_per_rank(ranks: int) -> int:
    """Each rank's share of the cores that this process may use."""
    return max(1, usable_cores() // ranks)
