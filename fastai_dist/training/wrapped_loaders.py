"""Wrapping the Learner's loaders in `DistributedDL` during a session, so that they have one length on every rank."""

from typing import Any

from fastai.callback.schedule import LRFinder, ParamScheduler
from fastai.learner import Learner

from ..backends.base import Backend
from ..compat.fastai_callbacks import ENDLESS
from ..data.loader import CallbackContext, DistributedDL, unwrap
from ..data.source import Source, Start
from ..description.items import length
from ..options import Options
from ..process import rng
from ..process.job import Job
from ..process.notices import warn_once


def has_stream_without_length(learn: Learner) -> bool:
    """Return whether the Learner has a loader that plain fastai could not train on."""
    return any(length(unwrap(dl)) is None for dl in getattr(learn.dls, "loaders", ()))


class WrappedLoaders:
    """Wraps a Learner's loaders, and puts the originals back. With a `job`, every rank must make these calls."""

    def __init__(self, learn: Learner, backend: Backend, options: Options, callback_context: CallbackContext) -> None:
        self.most_rows: int | None = None  # of a global batch
        self._callback_context = callback_context
        self._learn = learn
        self._backend = backend
        self._options = options
        self._originals: dict[DistributedDL, Any] = {}
        self._lists: list[list[Any]] = []

    def wrap(self, dl: Any, training: bool, job: Job | None) -> DistributedDL:
        """Return this rank's view of `dl`, whose length is the number of steps."""
        rank, world_size = (job.rank, job.world_size) if job else (0, 1)
        if isinstance(dl, DistributedDL) and dl in self._originals and (dl.rank, dl.world_size) == (rank, world_size):
            wrapped = dl
        else:
            wrapped = DistributedDL(dl, rank, world_size)
            wrapped.split_batches = self._options.split_batches
            wrapped.shares = self._options.shares if job else None
            wrapped.most_rows = self.most_rows
            wrapped.callback_context = self._callback_context
            self._originals[wrapped] = dl
        source = wrapped.source(training)
        steps = length(source)
        if steps is None:
            steps = wrapped.steps or (self._count(source, job) if training and self._follows_schedule() else ENDLESS)
        if job and wrapped.shares and (source.presharded or not source.shares):
            warn_once(job, "shares has no effect on a loader that gives each rank whole batches, or its own data.")
        if job and source.presharded:
            steps = max(job.all_gather_object("the lengths of the shards", steps))
        if training and job and steps == 0 and length(wrapped.dl):
            warn_once(
                job,
                f"Nothing is trained: the training set is smaller than one global batch of {source.size} items, which "
                "drop_last leaves out. Lower bs, or pass split_batches=True to distrib_ctx.",
            )
        wrapped.steps = steps
        return wrapped

    def _follows_schedule(self) -> bool:
        return any(isinstance(cb, ParamScheduler) and not isinstance(cb, LRFinder) for cb in self._learn.cbs)

    def _count(self, source: Source, job: Job | None) -> int:
        """Count the batches of a stream by reading it through once, for a schedule that needs its length."""
        loader_state = source.get_state()
        with rng.forked(self._backend):
            epoch_rng = rng.EpochRng(self._backend, source.rank, rng.get_state(self._backend))
            count = sum(1 for _ in source.open(epoch_rng, Start()))
        source.set_state(loader_state)
        return job.broadcast_object("the length of the stream", count) if job and not source.presharded else count

    def install(self, job: Job | None) -> None:
        """Wrap `learn.dls`, so that `len(learn.dls.train)` is the number of steps, for callbacks and for `lr_find`."""
        loaders = vars(self._learn.dls).get("loaders")
        if isinstance(loaders, list):
            self._lists.append(loaders)
            loaders[:] = [self.wrap(dl, index == 0, job) for index, dl in enumerate(loaders)]

    def original(self, dl: Any) -> Any:
        """Return the user's loader, if `dl` is a wrapper of ours; otherwise `dl`."""
        while isinstance(dl, DistributedDL) and dl in self._originals:
            dl = self._originals[dl]
        return dl

    def restore(self) -> None:
        """Give the Learner its own loaders again."""
        learn = self._learn
        for loaders in (*self._lists, vars(learn.dls).get("loaders")):
            if isinstance(loaders, list):
                loaders[:] = map(self.original, loaders)
        if "dl" in vars(learn):
            learn.dl = self.original(learn.dl)
