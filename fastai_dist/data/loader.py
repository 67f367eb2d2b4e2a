"""`DistributedDL`, and the choice of a source for a loader."""

import operator
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol, SupportsIndex

from fastai.torch_core import to_detach, to_device
from torch.types import Device

from ..common.batching import Shares
from ..compat.patching import patched_attributes
from ..process import rng
from ..process.state import backend, current_job, process_state
from . import fastai_loaders, tables, torch_loaders
from .iterables import PreshardedSource, StreamSource
from .prefetcher import Prefetcher
from .source import Source, Start


def source_for(dl: Any, rank: int, world_size: int, split_batches: bool, training: bool) -> Source:
    """Return a new source of the kind that suits a loader. A loader of our own names that in `source_class`."""
    if (own := getattr(type(dl), "source_class", None)) is not None:
        return own(dl, rank, world_size, split_batches)
    kind: type[Source] = StreamSource
    marked = _is_marked_presharded(dl) or _is_marked_presharded(getattr(dl, "dataset", None))
    sampled = torch_loaders.distributed_sampler(dl) is not None
    if marked or (sampled and (training or not torch_loaders.samples_each_item_once(dl))):
        kind = PreshardedSource
    elif fastai_loaders.is_sliceable(dl):
        if tables.is_plain_table(dl):
            kind = tables.TableSource
        elif dl.bs is not None or not split_batches:
            kind = fastai_loaders.FastaiSource
    elif torch_loaders.is_indexed(dl) and (dl.batch_sampler is not None or not split_batches):
        kind = torch_loaders.TorchSource
    return kind(dl, rank, world_size, split_batches)


def _is_marked_presharded(obj: object) -> bool:
    return bool(getattr(obj, "__dict__", {}).get("presharded", getattr(type(obj), "presharded", False)))


def unwrap(dl: Any) -> Any:
    """Return the loader inside a `DistributedDL`, or any other loader itself."""
    return unwrap(dl.dl) if isinstance(dl, DistributedDL) else dl


class CallbackContext(Protocol):
    """Tells a loader whether the callback that loops over it must be given global batches."""

    def is_undeclared(self) -> bool:
        """Return whether a callback is running that is not `per_rank`."""

    def record_global_batch(self) -> None:
        """Record that the running callback has been given a global batch."""


class DistributedDL:
    """A loader of one rank's slices of the batches of `dl`. Every attribute that it lacks is that of `dl`.

    A rank's batches are `dl.bs` items each, cut from the batches that one process would see at `dl.bs * world_size`.
    Nothing is padded, so the last batch may be smaller on some ranks, or absent. `distrib_ctx` wraps loaders by itself.
    With the job's own `rank` and `world_size`, every rank must begin each loop, so that all shuffle alike.

    Args:
        dl: A fastai or torch DataLoader, or any other iterable of batches.
        rank: Whose slices to give. By default, this process's.
        world_size: The number of ranks. By default, the job's.
        device: Where to move each batch. By default it stays where `dl` puts it.

    Example:
        for x, y in DistributedDL(dls.train):
            loss = learn.loss_func(learn.model(x), y)  # of this rank's slice
    """

    _OWN = (
        "dl",
        "rank",
        "world_size",
        "split_batches",
        "shares",
        "steps",
        "most_rows",
        "callback_context",
        "_prefetcher",
        "_batches",
        "_target",
    )
    # These are defaults of the class, since a loader that was pickled with 0.1.0 lacks some.
    split_batches = False
    shares: Shares = None
    steps: int | None = None  # of an epoch in a Learner's loop, dummy batches included
    most_rows: int | None = None  # of a global batch, for a check that wants small ones
    callback_context: CallbackContext | None = None  # in a Learner's loop
    _prefetcher: Prefetcher | None = None
    _batches: Iterator[Any] | None = None

    def __init__(self, dl: Any, rank: int | None = None, world_size: int | None = None, device: Device = None) -> None:
        self.dl = unwrap(dl)
        self._target = device
        self.rank = process_state().rank if rank is None else rank
        self.world_size = process_state().world_size if world_size is None else max(world_size, 1)
        if not 0 <= self.rank < self.world_size:
            raise ValueError(f"DistributedDL: rank must be from 0 to {self.world_size - 1}, not {self.rank}.")

    def __getattr__(self, name: str) -> Any:
        if name in self._OWN or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.dl, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._OWN:
            object.__setattr__(self, name, value)
        else:
            setattr(self.dl, name, value)

    def __repr__(self) -> str:
        return f"DistributedDL({self.dl!r}, rank={self.rank}, world_size={self.world_size})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickle or copy a wrapper that a fit has made as the user's loader, since the copy may outlive the fit."""
        return super().__reduce_ex__(protocol) if self.steps is None else (operator.getitem, ((self.dl,), 0))

    def to_detach(self, b: Any, cpu: bool = True, gather: bool = True) -> Any:
        """Detach the tensors in `b`, which stay this rank's. `gather_tensors` joins them with the other ranks'."""
        return getattr(self.dl, "to_detach", to_detach)(b, cpu, gather)

    @property
    def dummy(self) -> bool:
        """Whether the current batch is a dummy of zero weight, on a rank for which the global batch had no item.

        Only code that is `per_rank` is ever given one.
        """
        sees_global_batch = self.callback_context is not None and self.callback_context.is_undeclared()
        return self._prefetcher is not None and self._prefetcher.is_dummy and not sees_global_batch

    def source(self, training: bool = True) -> Source:
        """Return a new source of this rank's slices."""
        source = source_for(self.dl, self.rank, self.world_size, self.split_batches, training)
        source.shares = self.shares if source.size or self.split_batches else None  # whole batches go one to a rank
        if self.most_rows and source.size:
            source.size = min(source.size, self.most_rows)
        return source

    def __len__(self) -> int:
        return self.source().real_steps() if self.steps is None else self.steps

    def serving(self, prefetcher: Prefetcher, batches: Iterator[Any]) -> AbstractContextManager[None]:
        """Give `batches` to the next loop over this loader, which is the Learner's."""
        return patched_attributes(self, _prefetcher=prefetcher, _batches=batches)

    def __iter__(self) -> Iterator[Any]:
        batches = self._batches
        self._batches = None
        return self._iterate() if batches is None else batches

    def _iterate(self) -> Iterator[Any]:
        """Yield this rank's slices to a loop of the user's, outside the Learner's own."""
        source = self.source()
        if self.callback_context and self.callback_context.is_undeclared() and not source.presharded:
            self.callback_context.record_global_batch()
            yield from self._global_batches(source.unsliced())
            return
        job = current_job()
        state = rng.get_state(backend())
        if job and (job.rank, job.world_size) == (self.rank, self.world_size):
            state, loader = job.broadcast_object("a loop over a DistributedDL", (state, source.get_state()))
            source.set_state(loader)
        epoch_rng = rng.EpochRng(backend(), self.rank, state)
        try:
            for local in source.open(epoch_rng, Start()):
                if local.rows:
                    with epoch_rng.private("step", local.end):  # the body of the user's loop too
                        batch = source.finish(local.batch)
                        yield batch if self._target is None else to_device(batch, self._target)
            source.close()
        finally:
            epoch_rng.close()

    def _global_batches(self, source: Source) -> Iterator[Any]:
        """Yield global batches to a callback's loop, as in SWA's `update_bn`. This rank loads them alone."""
        for local in source.open(rng.UntouchedRng(backend(), 0, rng.get_state(backend())), Start()):
            if local.rows:
                yield source.finish(local.batch)
        source.close()
