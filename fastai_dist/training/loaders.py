"""The Learner's loaders during a run: wrapped, and of one length on every rank."""

import warnings
from typing import TYPE_CHECKING, Any

from fastai.callback.schedule import LRFinder, ParamScheduler

from ..data.loader import DistributedDL, unwrap
from ..data.source import Source, Start
from ..process import rng
from .callbacks import ENDLESS

if TYPE_CHECKING:
    from .run import Run


def length(sized: Any) -> int | None:
    try:
        return len(sized)
    except TypeError:
        return None


class Loaders:
    def __init__(self, run: "Run") -> None:
        self.run = run
        self._originals: dict[DistributedDL, Any] = {}
        self._lists: list[list[Any]] = []

    def wrap(self, dl: Any, training: bool) -> DistributedDL:
        """Every rank must call this, unless the run is local for now."""
        run, job = self.run, self.run.job
        seat = (job.rank, job.world_size) if job else (0, 1)
        if isinstance(dl, DistributedDL) and dl in self._originals and (dl.rank, dl.world_size) == seat:
            wrapped = dl
        else:
            wrapped = DistributedDL(dl, *seat)
            wrapped.split_batches = run.options.split_batches
            self._originals[wrapped] = dl
        source = wrapped.source(training)
        steps = length(source)
        if steps is None:
            steps = wrapped.steps or (self._count(source) if training and self._follows_schedule() else ENDLESS)
        if job and source.presharded:
            steps = max(job.all_gather("the lengths of the shards", steps))
        if training and job and job.rank == 0 and steps == 0 and length(wrapped.dl):
            warnings.warn(
                f"Nothing is trained: the training set is smaller than one global batch of {source.size} items, which "
                "drop_last leaves out. Lower bs, or pass split_batches=True to distrib_ctx.",
                stacklevel=1,
            )
        wrapped.steps = steps
        return wrapped

    def _follows_schedule(self) -> bool:
        return any(isinstance(cb, ParamScheduler) and not isinstance(cb, LRFinder) for cb in self.run.learn.cbs)

    def _count(self, source: Source) -> int:
        """A schedule needs the length of an epoch, so a stream that has none is read through once."""
        backend, job = self.run.backend, self.run.job
        state, own = rng.get_state(backend), source.get_state()
        count = sum(1 for _ in source.open(rng.PassRng(backend, source.rank, state), Start(), True))
        rng.set_state(state, backend)
        source.set_state(own)
        return job.broadcast("the length of the stream", count) if job and not source.presharded else count

    def install(self) -> None:
        """So that `len(learn.dls.train)` is the number of steps, for callbacks and for `lr_find`."""
        loaders = vars(self.run.learn.dls).get("loaders")
        if isinstance(loaders, list):
            self._lists.append(loaders)
            loaders[:] = [self.wrap(dl, index == 0) for index, dl in enumerate(loaders)]

    def original(self, dl: Any) -> Any:
        while isinstance(dl, DistributedDL) and dl in self._originals:
            dl = self._originals[dl]
        return dl

    def restore(self) -> None:
        learn = self.run.learn
        for loaders in (*self._lists, vars(learn.dls).get("loaders")):
            if isinstance(loaders, list):
                loaders[:] = map(self.original, loaders)
        if "dl" in vars(learn):
            learn.dl = self.original(learn.dl)

    def has_stream_without_length(self) -> bool:
        return any(length(unwrap(dl)) is None for dl in getattr(self.run.learn.dls, "loaders", ()))
