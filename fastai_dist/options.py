"""Checking the keywords of `distrib_ctx`, `to_distributed` and `DistributedTrainer`."""

import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches
from numbers import Real
from typing import Any

import numpy as np
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from .common.batching import Shares
from .common.nested import SEQUENCES
from .sharding import PendingWeights
from .sharding.units import UnitChoice

CommHook = Callable[..., Any]  # as for DDP's `register_comm_hook`

_SHARDS = (None, "optimizer", "model")
_DROP_THE_GPU = "If that is a GPU's number, as in old tutorials, drop the argument: each rank is given its GPU."

# Keywords of DistributedDataParallel, by why they are not needed.
_NOT_NEEDED = {
    "find_unused_parameters": "unused parameters are always found",
    "static_graph": "no step walks the graph",
    "gradient_as_bucket_view": "gradients are always views of the buckets",
    "broadcast_buffers": "buffers that differ take rank 0's values after each epoch",
}

# Keywords of accelerate's Accelerator, which fastai.distributed passes on, by what to do instead.
_INSTEAD = {
    "Use learn.to_fp16() or learn.to_bf16()": ("mixed_precision", "fp16"),
    "Use the GradientAccumulation callback": ("gradient_accumulation_steps", "gradient_accumulation_plugin"),
    "Set FASTAI_DIST_DEVICE=cpu": ("cpu",),
    "Use a callback such as TensorBoardCallback": ("log_with", "logging_dir"),
    "Set the Learner's path and model_dir": ("project_dir", "project_config"),
    "Use learn.model = torch.compile(learn.model)": ("dynamo_backend", "dynamo_plugin"),
    "Use shard='model' or shard='optimizer'": (
        *("fsdp_plugin", "deepspeed_plugin", "deepspeed_plugins"),
        *("megatron_lm_plugin", "torch_tp_plugin", "parallelism_config"),
    ),
    "Set up fastai's DataLoaders; their batches are split exactly": (
        *("dataloader_config", "even_batches", "dispatch_batches", "use_seedable_sampler", "device_placement"),
    ),
    "Use set_seed; the ranks share rank 0's random state": ("rng_types",),
    "Use fit_one_cycle or a ParamScheduler": ("step_scheduler_with_optimizer",),
}


@dataclass(frozen=True)
class Options:
    """The checked keywords. `DistributedTrainer` documents each."""

    sync_bn: bool = True
    nprocs: int | str | None = None
    split_batches: bool = False
    shares: Shares = None
    recompute: bool = False
    shard: str | None = None
    shard_units: UnitChoice = None
    weights: PendingWeights = field(default_factory=PendingWeights)
    checks: bool = True
    bucket_cap_mb: float | None = None
    comm_hook: tuple[object, CommHook] | None = None  # the arguments of DDP's register_comm_hook

    def __post_init__(self) -> None:
        if self.nprocs not in (None, "all") and (type(self.nprocs) is not int or self.nprocs < 1):
            raise ValueError(f"nprocs={self.nprocs!r} is not known. Give a whole number from 1 up, or 'all'.")
        if self.shard not in _SHARDS:
            raise ValueError(
                f"shard={self.shard!r} is not known. Use shard='optimizer', shard='model', or leave it out."
            )
        if self.shard_units is not None and self.shard != "model":
            raise ValueError("shard_units names the parts of a sharded model. Add shard='model', or leave it out.")
        if not isinstance(self.recompute, bool | np.bool_):
            raise TypeError(f"recompute is True or False, not {self.recompute!r}. The blocks are chosen for you.")
        hook = self.comm_hook
        if hook is not None and not (isinstance(hook, tuple) and len(hook) == 2 and callable(hook[1])):
            raise TypeError(f"comm_hook must be a DDP communication hook, or a pair (state, hook), not {hook!r}.")

    def check_shares(self, world_size: int) -> None:
        """Refuse shares that are for another number of ranks. One process takes all the rows, whatever they say."""
        if self.shares is not None and world_size not in (1, len(self.shares)):
            raise ValueError(
                f"shares has {len(self.shares)} numbers, and there are {world_size} ranks. Give one for each."
            )

    @property
    def bucket_bytes(self) -> int:
        """The size at which a bucket of gradients is full."""
        return int((self.bucket_cap_mb or 25) * 2**20)


def checked_shares(value: Any) -> Shares:
    """Return `shares` as a tuple of positive numbers, or None."""
    if value is None:
        return None
    shares = value.tolist() if hasattr(value, "tolist") else value
    numbers = list(shares) if isinstance(shares, (*SEQUENCES, range)) else []
    if not numbers or not all(isinstance(share, Real) and 0 < float(share) < math.inf for share in numbers):
        raise ValueError(f"shares={value!r} is not known. Give a number above 0 for each rank, such as shares=[3, 1].")
    return tuple(map(float, numbers))


def checked_sync_bn(value: Any) -> bool:
    """Return `sync_bn` as a bool. In early releases of fastai 2 this first argument was the GPU's number, or None."""
    if value is None:
        return True
    if not isinstance(value, bool | np.bool_):
        raise TypeError(
            f"distrib_ctx's first argument is sync_bn, which is True or False, not {value!r}. {_DROP_THE_GPU}"
        )
    return bool(value)


def refuse_keyword(name: str, known: list[str]) -> None:
    """Raise for a keyword that is not ours. One of accelerate's only gets a warning, which says what to use instead."""
    for advice, names in _INSTEAD.items():
        if name in names:
            warnings.warn(f"fastai_dist ignores the Accelerator keyword {name}. {advice}.", stacklevel=4)
            return
    if name in _NOT_NEEDED:
        raise TypeError(f"distrib_ctx has no keyword {name!r}. Drop it: {_NOT_NEEDED[name]}.")
    if name == "cuda_id":
        raise TypeError(f"distrib_ctx has no keyword 'cuda_id'. {_DROP_THE_GPU}")
    guess = "".join(f" Did you mean {match}?" for match in get_close_matches(name, known, 1))
    raise TypeError(f"distrib_ctx has no keyword {name!r}.{guess} It takes {', '.join(known)}.")


def read_kwargs_handlers(
    handlers: Iterable[Any], bucket_cap_mb: float | None, comm_hook: Any
) -> tuple[float | None, Any]:
    """Return the bucket size and the hook. Those not given come from accelerate's DistributedDataParallelKwargs."""
    for handler in handlers:
        kind = type(handler).__name__
        if kind != "DistributedDataParallelKwargs":
            warnings.warn(
                f"fastai_dist ignores {kind}. Give a scaler's options to learn.to_fp16(), and a timeout in "
                "FASTAI_DIST_TIMEOUT.",
                stacklevel=4,
            )
            continue
        hook = getattr(getattr(handler, "comm_hook", None), "value", "no")
        if hook not in ("no", "fp16", "bf16"):
            warnings.warn(
                f"fastai_dist ignores the hook {hook}. Pass torch's as comm_hook=(state, hook).", stacklevel=4
            )
        bucket_cap_mb = bucket_cap_mb or handler.bucket_cap_mb
        comm_hook = comm_hook or getattr(default_hooks, f"{hook}_compress_hook", None)
    return bucket_cap_mb, comm_hook
