"""Slices torch's DataLoader over an indexed dataset. Its sampler gives the order, and a copy of it loads the slices."""

from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    default_collate,
    get_worker_info,
)

from ..common.batching import batch_count
from ..common.declarations import is_per_rank
from ..common.rows import count_rows
from ..common.snapshot import generators_in
from ..compat.pytorch.torch_internals import has_live_iterator, index_sampler, reconfigure
from ..process.rng import EpochRng, draw_seed, seed_each, seed_host
from .collating import Collated, Collator, unpack
from .source import LocalBatch, Source, Start, Task


def is_indexed(dl: object) -> bool:
    """Return whether an epoch is one pass over the sampler. A subclass with its own length may have an endless one."""
    if not isinstance(dl, DataLoader):
        return False
    return type(dl).__len__ is DataLoader.__len__ and not isinstance(dl.dataset, IterableDataset)


def distributed_sampler(dl: object) -> Any:
    """Return the loader's sampler if it gives each rank its own part, judged by `DistributedSampler`'s attributes."""
    if isinstance(dl, DataLoader):
        for sampler in (dl.sampler, dl.batch_sampler, getattr(dl.batch_sampler, "sampler", None)):
            is_alike = isinstance(getattr(sampler, "rank", None), int) and getattr(sampler, "num_replicas", 1) != 1
            if isinstance(sampler, DistributedSampler) or is_alike:
                return sampler
    return None


def samples_each_item_once(dl: Any) -> bool:
    """Return whether the ranks' distributed samplers together give the whole dataset, evened out, in plain batches."""
    sampler = distributed_sampler(dl)
    if not (is_indexed(dl) and has_batch_size(dl)):
        return False
    return bool(abs(len(sampler) * sampler.num_replicas - len(dl.dataset)) < sampler.num_replicas)


def has_batch_size(dl: DataLoader[Any]) -> bool:
    """Return whether the batches are runs of `batch_size` indices, and not those of the user's batch sampler."""
    return type(dl.batch_sampler) is BatchSampler


@dataclass
class _LoaderCopy:
    """A copy of a loader that takes its batches from `indices`. It is kept, so that persistent workers persist."""

    loader: Any = None
    indices: list[Any] = field(default_factory=list)
    started: bool = False


_copies: WeakKeyDictionary[DataLoader[Any], _LoaderCopy] = WeakKeyDictionary()


@contextmanager
def fresh_workers() -> Iterator[None]:
    """Have loaders start new workers in this context, and leave their persistent ones as they are."""
    kept = dict(_copies)
    _copies.clear()
    try:
        yield
    finally:
        _copies.clear()
        _copies.update(kept)


def _copy_of(dl: DataLoader[Any]) -> _LoaderCopy:
    ours = _copies.setdefault(dl, _LoaderCopy(started=has_live_iterator(dl)))
    if ours.loader is None or not dl.persistent_workers:
        ours.loader = copy(dl)
        ours.indices = []
        reconfigure(
            ours.loader,
            **{"batch_sampler" if dl.batch_sampler is not None else "sampler": ours.indices},
            in_order=True,
            generator=torch.Generator(),
        )
    return ours


def _start_worker(worker_init_fn: Callable[[int], None] | None, rank: int, worker: int) -> None:
    """Seed a worker by its rank too: a `worker_init_fn` or a dataset's generator would draw alike on all ranks."""
    if worker_init_fn:
        worker_init_fn(worker)
    if rank:
        info: Any = get_worker_info()
        seed = seed_host(info.seed, rank)
        seed_each(generators_in(worker_init_fn, data=[info.dataset]), seed)


class TorchSource(Source):
    """Loads slices of a torch loader's batches.

    With a `batch_sampler` of the user's, or none, batches stay whole: a step is one batch for each rank.
    """

    def __init__(self, dl: Any, rank: int, world_size: int, split_batches: bool) -> None:
        super().__init__(
            dl, rank, world_size, split_batches, dl.batch_sampler.batch_size if has_batch_size(dl) else None
        )
        self._sampler = dl.batch_sampler.sampler if self.size else index_sampler(dl)
        self._drop_last = bool(self.size and dl.batch_sampler.drop_last)
        if self.size and distributed_sampler(dl) is not None:
            # Only evaluation comes here with that sampler, whose padding would count items twice.
            self._sampler = range(len(dl.dataset))
        self.has_own_collate = self.size is not None and dl.collate_fn is not default_collate

    @property
    def _step_size(self) -> int:
        return self.size or (1 if self.split_batches else self.world_size)

    def __len__(self) -> int:
        return batch_count(len(self._sampler), self._step_size, self._drop_last)

    def units(self) -> tuple[int, int]:
        return len(self._sampler), self._step_size

    def open(self, epoch_rng: EpochRng, start: Start) -> Iterator[LocalBatch]:
        self._epoch_rng = epoch_rng
        ours = _copy_of(self.dl)
        collate = self.dl.collate_fn
        if self.has_own_collate and self.in_learner_loop:
            collate = Collator(collate, is_per_rank(collate), self.divides)
        start_worker = partial(_start_worker, self.dl.worker_init_fn, self.rank if self.in_learner_loop else 0)
        vars(ours.loader).update(collate_fn=collate, worker_init_fn=start_worker)
        with epoch_rng.shared():
            if not (ours.started and self.dl.persistent_workers):
                ours.loader.generator.manual_seed(draw_seed(self.dl.generator) + 1000 * self.rank)
            ours.started = True
            order = self.agree_on_order(list(self._sampler), self._dataset_size())
        if self._drop_last:
            del order[len(order) - len(order) % (start.size or self._step_size) :]
        if self.size:
            tasks = list(self.cut(order, self.size, start.position))
            ours.indices[:] = [task.indices for task in tasks]
        elif self.split_batches:
            tasks = [self.task(order[i], range(i, i + 1)) for i in range(start.position, len(order))]
            ours.indices[:] = [task.indices for task in tasks]
        else:
            tasks = list(self.cut(order, self.world_size, start.position))
            ours.indices[:] = [task.indices[0] for task in tasks]
        self._order = order
        self._remaining = len(tasks)
        return self._load(ours.loader, tasks, epoch_rng)

    def _dataset_size(self) -> int | None:
        return len(self.dl.dataset) if self.size and isinstance(self.dl.dataset, Sized) else None

    def remaining(self, start: Start) -> int:
        return self._remaining

    def _load(self, loader: DataLoader[Any], tasks: list[Task], epoch_rng: EpochRng) -> Iterator[LocalBatch]:
        batches = iter(loader)
        for task in tasks:
            with epoch_rng.private("items", task.span.start, () if loader.num_workers else self.own_generators):
                batch = next(batches)
            local = LocalBatch(batch, self._rows(task, batch) if task.real else 0, task.span.stop, indices=task.indices)
            yield self._unwrapped(local)

    def _unwrapped(self, local: LocalBatch) -> LocalBatch:
        """Unwrap a `Collated` batch. It may come unasked: persistent workers keep their first collate function."""
        if not isinstance(local.batch, Collated):
            return local
        if self.in_learner_loop or local.batch.items is None:
            return local.with_collated(local.batch)
        return replace(local, batch=self.collate(unpack(local.batch.items)))

    def _rows(self, task: Task, batch: Any) -> int:
        if self.size or self.split_batches:
            return len(task.indices)
        return len(task.indices[0]) if self.dl.batch_sampler is not None else max(1, count_rows(batch))

    def load_items(self, indices: Sequence[Any]) -> list[Any]:
        return [self.dl.dataset[index] for index in indices]

    def collate(self, items: list[Any]) -> Any:
        return self.dl.collate_fn(items)

    def get_state(self) -> dict[str, Any]:
        return {**super().get_state(), "started": _copy_of(self.dl).started}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        _copy_of(self.dl).started = state["started"]
