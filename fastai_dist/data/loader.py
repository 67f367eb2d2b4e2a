"""`DistributedDL`, and the choice of a source for a loader."""

from collections.abc import Iterator
from typing import Any

from fastai.torch_core import to_device

from ..process import rng
from ..process.state import backend, current_job, process_state
from . import fastai_loaders, torch_loaders
from .iterables import PreshardedSource, StreamSource
from .source import Source, Start


def source_for(dl: Any, rank: int, world_size: int, split_batches: bool, training: bool) -> Source:
    kind: type[Source] = StreamSource
    marked = any(
        getattr(o, "__dict__", {}).get("presharded", getattr(type(o), "presharded", False)) for o in _parts(dl)
    )
    sampled = torch_loaders.distributed_sampler(dl) is not None
    if marked or (sampled and (training or not (torch_loaders.is_indexed(dl) and torch_loaders.has_batch_size(dl)))):
        kind = PreshardedSource
    elif fastai_loaders.is_plain(dl):
        if dl.bs is not None or not split_batches:
            kind = fastai_loaders.FastaiSource
    elif torch_loaders.is_indexed(dl) and (dl.batch_sampler is not None or not split_batches):
        kind = torch_loaders.TorchSource
    return kind(dl, rank, world_size, split_batches)


def _parts(dl: Any) -> tuple[Any, Any]:
    return dl, getattr(dl, "dataset", None)


def unwrap(dl: Any) -> Any:
    return unwrap(dl.dl) if isinstance(dl, DistributedDL) else dl


class DistributedDL:
    """One rank's slices of the batches of `dl`. Every attribute that it lacks is that of `dl`.

    A rank's batches are `dl.bs` items each, cut from the batches that one process would see at `dl.bs * world_size`.
    Nothing is padded, so the last batch may be smaller on some ranks, or absent. `rank` and `world_size` default to
    the job's. `distrib_ctx` wraps loaders by itself.
    """

    __slots__ = ("dl", "rank", "world_size", "split_batches", "steps", "feed", "_target")

    def __init__(self, dl: Any, rank: int | None = None, world_size: int | None = None, device: Any = None) -> None:
        self.dl, self._target = unwrap(dl), device
        self.rank = process_state().rank if rank is None else rank
        self.world_size = process_state().world_size if world_size is None else max(world_size, 1)
        if not 0 <= self.rank < self.world_size:
            raise ValueError(f"DistributedDL: rank must be from 0 to {self.world_size - 1}, not {self.rank}.")
        self.split_batches = False
        self.steps: int | None = None  # of an epoch in a Learner's loop, dummy batches included
        self.feed: Any = None  # the Learner's pass over this loader, while there is one

    def __getattr__(self, name: str) -> Any:
        if name in self.__slots__ or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.dl, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__slots__:
            object.__setattr__(self, name, value)
        else:
            setattr(self.dl, name, value)

    def __repr__(self) -> str:
        return f"DistributedDL({self.dl!r}, rank={self.rank}, world_size={self.world_size})"

    @property
    def dummy(self) -> bool:
        """Whether the current batch is a stand-in of no weight, on a rank for which the global batch had no item."""
        return self.feed is not None and not self.feed.real

    def source(self, training: bool = True) -> Source:
        return source_for(self.dl, self.rank, self.world_size, self.split_batches, training)

    def __len__(self) -> int:
        return self.source().real_steps() if self.steps is None else self.steps

    def __iter__(self) -> Iterator[Any]:
        if self.feed is not None and not self.feed.started:
            return iter(self.feed)
        return self._alone()

    def _alone(self) -> Iterator[Any]:
        """Iteration by the user, without a Learner's loop."""
        source, job = self.source(), current_job()
        state = rng.get_state(backend())
        if job and (job.rank, job.world_size) == (self.rank, self.world_size):
            state, loader = job.broadcast("a loop over a DistributedDL", (state, source.get_state()))
            source.set_state(loader)
        streams = rng.PassRng(backend(), self.rank, state)
        try:
            for piece in source.open(streams, Start(), False):
                if piece.real:
                    streams.private("step", piece.end, device=True)
                    batch = source.finish(piece.batch)
                    yield batch if self._target is None else to_device(batch, self._target)
            source.close()
        finally:
            streams.close()
