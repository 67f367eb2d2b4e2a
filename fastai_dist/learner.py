"""The methods that importing the package adds to `Learner`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from fastai.learner import Learner
from fastcore.basics import patch
from fastcore.meta import delegates

from . import sharding
from .checkpoint import loading
from .checkpoint.files.storage import Location
from .live.hooks import verify_with_workers
from .live.ranks import ranks_to_start
from .process.state import backend, current_job
from .training.trainer import DistributedTrainer, ParallelTrainer
from .verification.verify import verify


@patch
@delegates(DistributedTrainer)
def to_distributed(
    self: Learner,
    sync_bn: bool = True,  # Batch norm uses the statistics of the global batch
    **kwargs: Any,
) -> Learner:  # This Learner
    """Add a `DistributedTrainer` with these options, in place of any that the Learner has.

    Example:
        learn.to_distributed().fit(1)
    """
    trainer = DistributedTrainer(sync_bn, **kwargs)
    options = trainer.distrib_options
    ranks_to_start(options)  # refuses what cannot be done, before any weights are loaded
    sharding.prepare(self, current_job(), backend(), options.shard, options.shard_units, options.weights)
    return self.detach_distributed().add_cbs([trainer])


@patch
def detach_distributed(
    self: Learner,
) -> Learner:  # This Learner
    """Remove the `DistributedTrainer`.

    Example:
        learn.to_distributed().fit(1)
        learn.detach_distributed().validate()  # on each rank by itself
    """
    return self.remove_cb(DistributedTrainer)


@patch
@contextmanager
@delegates(DistributedTrainer)
def distrib_ctx(
    self: Learner,
    sync_bn: bool = True,  # Batch norm uses the statistics of the global batch
    in_notebook: bool = False,  # Not needed: ranks that a notebook starts join by themselves
    **kwargs: Any,
) -> Iterator[Learner]:  # A context that gives this Learner
    """Train and evaluate on all the ranks inside this context, with the result that one process would give.

    A launcher starts the ranks. With none, as in a notebook, give `nprocs`: this process is then rank 0, and it starts
    workers for the other ranks, which last from one call to the next.

    Example:
        with learn.distrib_ctx():
            learn.fit(1)
    """
    outer = [cb for cb in self.cbs if isinstance(cb, DistributedTrainer)]
    self.to_distributed(sync_bn, **kwargs)
    try:
        with sharding.explaining_errors(self.model):
            yield self
    finally:
        self.detach_distributed().add_cbs(outer)


@patch
def unsharded(self: Learner) -> AbstractContextManager[None]:
    """Make a sharded model an ordinary one, with all its weights, inside this context. Every rank must enter it.

    Changes to the weights' values are kept. It does nothing if the model is not sharded.

    Example:
        with learn.distrib_ctx(shard="model"):
            learn.fit(1)
            with learn.unsharded():
                weights = deepcopy(learn.model.state_dict())
    """
    return sharding.unsharded(self.model)


@patch
def verify_distributed(
    self: Learner,
    **options: Any,  # Those of `distrib_ctx`. With none, those of the context that the Learner is in
) -> None:
    """Run a few small batches on the ranks and as one process, print how they compare, and raise if they differ.

    The error names the first thing that differs, and the fix. The Learner and the random state are left as they were.
    Every rank must call this.

    Example:
        learn.verify_distributed()
        with learn.distrib_ctx():
            learn.fit(1)
    """
    verify_with_workers(verify, self, options)


@patch
def load_checkpoint(
    self: Learner,
    path: Location,  # A folder of checkpoints, of which the newest is taken, or one's file. May be an fsspec URL
    with_opt: bool = True,  # Load the optimizer's state too, if this Learner has the same kind of optimizer
    *,
    storage_options: dict[str, Any] | None = None,  # For the URL's driver: credentials or an endpoint, say
) -> Learner:  # This Learner
    """Load the weights of a checkpoint that `CheckpointCallback` wrote, to predict with them or to train on.

    The data, the hyperparameters and the number of ranks may be any. Inside `distrib_ctx`, call it on every rank.

    Example:
        with learn.distrib_ctx():
            learn.fit(1, cbs=CheckpointCallback("checkpoints"))
            learn.load_checkpoint("checkpoints").fit(2, cbs=CheckpointCallback("checkpoints-longer"))
    """
    loading.load(self, path, with_opt, storage_options)
    return self


@patch
def to_parallel(
    self: Learner,
    device_ids: list[int] | None = None,  # The numbers of the GPUs, or None for all of them
) -> Learner:  # This Learner
    """Add a `ParallelTrainer`, which trains on several GPUs from one process.

    Example:
        learn.to_parallel().fit(1)
    """
    return self.add_cb(ParallelTrainer(device_ids))


@patch
def detach_parallel(
    self: Learner,
) -> Learner:  # This Learner
    """Remove the `ParallelTrainer`, and its wrapper if an exception has left that on the model.

    Example:
        learn.to_parallel().fit(1)
        learn.detach_parallel()
    """
    for trainer in [cb for cb in self.cbs if isinstance(cb, ParallelTrainer)]:
        trainer.after_fit()
    return self.remove_cb(ParallelTrainer)


@patch
@contextmanager
def parallel_ctx(
    self: Learner,
    device_ids: list[int] | None = None,  # The numbers of the GPUs, or None for all of them
) -> Iterator[Learner]:  # A context that gives this Learner
    """Train on several GPUs from one process inside this context.

    Example:
        with learn.parallel_ctx():
            learn.fit(1)
    """
    try:
        yield self.to_parallel(device_ids)
    finally:
        self.detach_parallel()
