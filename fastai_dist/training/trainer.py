"""The callbacks with which a user asks for several processes, or for several GPUs in one."""

from collections.abc import Iterable, Sequence
from inspect import signature
from typing import Any

from fastai.callback.core import Callback
from torch import nn

from ..options import CommHook, Options, checked_shares, checked_sync_bn, read_kwargs_handlers, refuse_keyword
from ..sharding import PendingWeights
from ..sharding.meta.weight_files import WeightsChoice
from ..sharding.units import UnitChoice


class DistributedTrainer(Callback):
    """Train and evaluate on all the ranks of the job, with the result that one process would give.

    `distrib_ctx` and `to_distributed` add this callback; `learn.fit(1, cbs=DistributedTrainer())` works too.
    It only holds the options. A callback hears of neither an exception nor another callback's cancel, so the work
    is done by a `Session`, which a fit or an evaluation opens when it finds this callback.

    Example:
        learn.fit(1, cbs=DistributedTrainer(sync_bn=False))
    """

    order = 11

    def __init__(
        self,
        sync_bn: bool = True,  # Batch norm uses the statistics of the global batch
        *,
        nprocs: int | str | None = None,  # With no launcher: train on this many processes, or on 'all' the GPUs
        split_batches: bool = False,  # The loader's `bs` is the global batch size, not each rank's
        shares: Sequence[float] | None = None,  # For unequal GPUs: each rank's part of a global batch, such as [3, 1]
        recompute: bool = False,  # Recompute activations in the backward pass, to save their memory
        shard: str | None = None,  # Each rank keeps only its part of the 'optimizer' state, or of the 'model' too
        shard_units: UnitChoice = None,  # With shard='model': the submodules that are gathered one at a time
        weights: WeightsChoice | None = None,  # A file, a Hugging Face folder or a state dict to load, also onto meta
        checks: bool = True,  # Compare the ranks' data, hyperparameters and weights, and say if they differ
        bucket_cap_mb: float | None = None,  # The size of a bucket of gradients, in MiB; 25 by default
        comm_hook: CommHook | tuple[object, CommHook] | None = None,  # A DDP communication hook, or `(state, hook)`
        kwargs_handlers: Iterable[object] | None = None,  # A list with accelerate's `DistributedDataParallelKwargs`
        **kwargs: Any,  # Keywords of accelerate's `Accelerator`, each of which gets a warning with what to use instead
    ) -> None:
        for name in kwargs:
            refuse_keyword(name, known=[*signature(DistributedTrainer).parameters][:-1])
        bucket_cap_mb, comm_hook = read_kwargs_handlers(kwargs_handlers or (), bucket_cap_mb, comm_hook)
        self.distrib_options = Options(
            sync_bn=checked_sync_bn(sync_bn),
            nprocs=nprocs,
            split_batches=split_batches,
            shares=checked_shares(shares),
            recompute=recompute,
            shard=shard,
            shard_units=shard_units,
            weights=PendingWeights(weights),
            checks=checks,
            bucket_cap_mb=bucket_cap_mb,
            comm_hook=(None, comm_hook) if callable(comm_hook) else comm_hook,
        )


class _Parallel(nn.DataParallel):
    """DataParallel that passes on `reset`, which fastai calls on an RNN."""

    def reset(self) -> None:
        getattr(self.module, "reset", lambda: None)()


class ParallelTrainer(Callback):
    """Train on several GPUs from one process, with torch's DataParallel. `distrib_ctx` is faster.

    Example:
        learn.fit(1, cbs=ParallelTrainer(device_ids=None))  # on all the GPUs
    """

    def __init__(
        self,
        device_ids: list[int] | None,  # The numbers of the GPUs, or None for all of them
    ) -> None:
        self.device_ids = device_ids

    def before_fit(self) -> None:
        self.learn.model = _Parallel(self.learn.model, device_ids=self.device_ids)

    def after_fit(self) -> None:
        if isinstance(self.learn.model, _Parallel):
            self.learn.model = self.learn.model.module
