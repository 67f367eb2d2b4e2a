"""Train fastai models on many GPUs, TPUs or CPU processes, with the answer that one process would give.

Importing the package adds its methods to `Learner` and, in a process that a launcher started, joins the job.
Those methods are in `learner.py`. From there a fit goes to `training`, and each of its batches to `step`.
"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from .compat import supported

__all__ = [
    "CheckpointCallback",
    "DistributedDL",
    "DistributedTrainer",
    "ParallelTrainer",
    "ThroughputCallback",
    "gather_objects",
    "gather_tensors",
    "launch",
    "main_process_first",
    "once_per_node",
    "process_state",
    "rank0_first",
    "run_alone",
    "setup_distrib",
    "split_between_processes",
    "teardown_distrib",
]


def _is_cli() -> bool:
    """Return whether this process is the CLI. That is no rank, even under srun, and has no use for fastai."""
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # python is still looking for the module, which is named just before its arguments
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m").split(".")[0] == __name__
    return Path(program).name.removesuffix(".exe") == "fastai-dist"


if _is_cli() and not TYPE_CHECKING:
    supported.check_cli()
else:
    supported.check_torch()  # first, since the imports below may fail on another version

    from . import learner as _learner  # noqa: F401
    from .checkpoint.callback import CheckpointCallback
    from .coordination.alone import run_alone
    from .coordination.gathers import gather_objects
    from .coordination.once import main_process_first, once_per_node, rank0_first
    from .coordination.split import split_between_processes
    from .data.loader import DistributedDL
    from .gathering.tensors import gather_tensors
    from .launchers.function.launch import launch
    from .patches import cpu_share, data_preparation, fastai_patches, fastcore_repairs  # noqa: F401
    from .process.state import process_state, setup_distrib, teardown_distrib
    from .throughput.callback import ThroughputCallback
    from .training.trainer import DistributedTrainer, ParallelTrainer

    fastai_patches.replace_fastai_distributed({name: globals()[name] for name in __all__})
    fastai_patches.follow_device(process_state())  # this joins the job
    cpu_share.share_cores()
