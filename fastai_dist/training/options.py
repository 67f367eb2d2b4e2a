"""The keywords of `distrib_ctx`, `to_distributed` and `DistributedTrainer`."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from ..sharding import PendingWeights

_SHARDS = (None, "optimizer", "model")
_DDP = ("find_unused_parameters", "bucket_cap_mb", "static_graph", "gradient_as_bucket_view", "broadcast_buffers")
_OURS = ("sync_bn", "split_batches", "shard", "shard_units", "weights", "checks", "comm_hook", "kwargs_handlers", *_DDP)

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
    """The keywords, checked."""

    sync_bn: bool = True
    split_batches: bool = False
    shard: str | None = None
    shard_units: Any = None
    ddp: dict[str, Any] = field(default_factory=dict)
    comm_hook: tuple[Any, Callable[..., Any]] | None = None  # the arguments of DDP's register_comm_hook
    checks: bool = True
    weights: PendingWeights = field(default_factory=PendingWeights)

    @property
    def bucket_bytes(self) -> int:
        """The size at which a bucket of gradients is full."""
        return int((self.ddp.get("bucket_cap_mb") or 25) * 2**20)


def read_options(
    sync_bn: bool, split_batches: bool, shard: str | None, shard_units: Any, weights: Any, more: dict[str, Any]
) -> Options:
    """Check the keywords. Those of accelerate get a warning that says what to use instead."""
    if shard not in _SHARDS:
        raise ValueError(f"shard={shard!r} is not known. Use shard='optimizer', shard='model', or leave it out.")
    if shard_units is not None and shard != "model":
        raise ValueError("shard_units names the parts of a sharded model. Add shard='model', or leave it out.")
    ddp = {}
    hook = None
    for name, value in more.items():
        if name in _DDP:
            ddp[name] = value
        elif name == "checks":
            continue
        elif name == "comm_hook":
            hook = value
        elif name == "kwargs_handlers":
            for handler in value or ():
                hook = _from_handler(handler, ddp) or hook
        else:
            _refuse(name)
    if callable(hook):
        hook = None, hook
    if hook is not None and not (isinstance(hook, tuple) and len(hook) == 2 and callable(hook[1])):
        raise TypeError(f"comm_hook must be a DDP communication hook, or a pair (state, hook), not {hook!r}.")
    ddp.pop("broadcast_buffers", None)  # buffers that differ are rank 0's again after each training pass
    return Options(sync_bn, split_batches, shard, shard_units, ddp, hook, more.get("checks", True), PendingWeights(weights))


def _refuse(name: str) -> None:
    for advice, names in _INSTEAD.items():
        if name in names:
            warnings.warn(f"fastai_dist ignores the Accelerator keyword {name}. {advice}.", stacklevel=5)
            return
    guess = "".join(f" Did you mean {match}?" for match in get_close_matches(name, _OURS, 1))
    raise TypeError(f"distrib_ctx has no keyword {name!r}.{guess} It takes {', '.join(_OURS)}.")


def _from_handler(handler: Any, ddp: dict[str, Any]) -> Callable[..., Any] | None:
    """Copy the options of accelerate's DistributedDataParallelKwargs, and return its hook."""
    kind = type(handler).__name__
    if kind != "DistributedDataParallelKwargs":
        warnings.warn(
            f"fastai_dist ignores {kind}. Give a scaler's options to learn.to_fp16(), and a timeout in "
            "FASTAI_DIST_TIMEOUT.",
            stacklevel=5,
        )
        return None
    usual = type(handler)()
    ddp.update({name: getattr(handler, name) for name in _DDP if getattr(handler, name) != getattr(usual, name)})
    hook = getattr(getattr(handler, "comm_hook", None), "value", "no")
    if hook not in ("no", "fp16", "bf16"):
        warnings.warn(f"fastai_dist ignores the hook {hook}. Pass torch's as comm_hook=(state, hook).", stacklevel=5)
    return getattr(default_hooks, f"{hook}_compress_hook", None)
