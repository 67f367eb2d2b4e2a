"""fastai and torch size their workers and threads by the machine's cores, also in a container that may use a few."""

import os

import torch
from fastcore.basics import defaults, num_cpus

from ..process.cgroups import usable_cores, visible_cores
from ..process.state import current_job


def share_cpu_quota() -> None:
    """Under a CPU quota, give this rank its share as loader workers and as threads, unless the user has set those."""
    job = current_job()
    if job is None or usable_cores() == visible_cores():
        return
    share = max(1, usable_cores() // job.nodes.count(job.node_rank))
    if defaults.cpus == num_cpus():
        defaults.cpus = share
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(share, torch.get_num_threads()))
