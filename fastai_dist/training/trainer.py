"""The callbacks with which a user asks for several processes, or for several GPUs in one."""

from typing import Any

from fastai.callback.core import Callback
from torch import nn

from .options import read_options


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
        split_batches: bool = False,  # The loader's `bs` is the global batch size, not each rank's
        shard: str | None = None,  # Each rank keeps only its part of the 'optimizer' state, or of the 'model' too
        shard_units: Any = None,  # With shard='model': the submodules that are gathered one at a time
        weights: Any = None,  # A file, a Hugging Face folder or a state dict to load, also into a model built on meta
        **kwargs: Any,  # DDP's options, `comm_hook`, or accelerate's `kwargs_handlers`
    ) -> None:
        self.distrib_options = read_options(sync_bn, split_batches, shard, shard_units, weights, kwargs)


class _Parallel(nn.DataParallel):
    """DataParallel that passes on `reset`, which fastai calls on an RNN."""

    def reset(self) -> None:
        getattr(self.module, "reset", lambda: None)()


class ParallelTrainer(Callback):
    """Train on several GPUs from one process, with torch's DataParallel. `distrib_ctx` is faster.

    Example:
        learn.fit(1, cbs=ParallelTrainer(device_ids=None))  # on all the GPUs
    """

    def __init__(self, device_ids: list[int] | None) -> None:
        self.device_ids = device_ids

    def before_fit(self) -> None:
        self.learn.model = _Parallel(self.learn.model, device_ids=self.device_ids)

    def after_fit(self) -> None:
        if isinstance(self.learn.model, _Parallel):
            self.learn.model = self.learn.model.module
