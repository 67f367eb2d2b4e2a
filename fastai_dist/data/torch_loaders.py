"""torch's DataLoader over an indexed dataset. Its sampler gives the order, and a copy of it loads our slices."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from ..batching import batch_count
from ..process.rng import PassRng
from .source import LocalBatch, Source, Start, Task, draw_base_seed, outlast_sigterm


def is_indexed(dl: Any) -> bool:
    """Whether an epoch is one pass over the sampler. A subclass with a length of its own may have an endless one."""
    plain = isinstance(dl, DataLoader) and type(dl).__len__ is DataLoader.__len__
    return plain and not isinstance(dl.dataset, IterableDataset)


def distributed_sampler(dl: Any) -> DistributedSampler[Any] | None:
    if isinstance(dl, DataLoader):
        for sampler in (dl.sampler, dl.batch_sampler, getattr(dl.batch_sampler, "sampler", None)):
            if isinstance(sampler, DistributedSampler):
                return sampler
    return None


def has_batch_size(dl: Any) -> bool:
    return type(dl.batch_sampler) is BatchSampler


@dataclass
class _Twin:
    """A copy of a loader that takes its batches from `indices`. It is kept, so that persistent workers persist."""

    loader: Any = None
    indices: list[Any] = field(default_factory=list)
    started: bool = False


_twins: WeakKeyDictionary[DataLoader[Any], _Twin] = WeakKeyDictionary()


def _twin_of(dl: Any) -> _Twin:
    twin = _twins.setdefault(dl, _Twin(started=dl._iterator is not None))
    if twin.loader is None or not dl.persistent_workers:
        twin.loader = copy(dl)
        vars(twin.loader).update(  # a DataLoader refuses setattr for its samplers
            {"batch_sampler" if dl.batch_sampler is not None else "sampler": twin.indices},
            _iterator=None,
            in_order=True,
            generator=torch.Generator(),
            worker_init_fn=partial(_start_worker, dl.worker_init_fn),
        )
    return twin


def _start_worker(users: Callable[[int], None] | None, worker: int) -> None:
    outlast_sigterm()
    if users:
        users(worker)


class TorchSource(Source):
    """With a `batch_sampler` of the user's, or none, batches stay whole: a step is one batch for each rank."""

    def __init__(self, dl: Any, rank: int, world_size: int, split_batches: bool) -> None:
        super().__init__(
            dl, rank, world_size, split_batches, dl.batch_sampler.batch_size if has_batch_size(dl) else None
        )
        self._sampler = dl.batch_sampler.sampler if self.size else dl._index_sampler
        self._drop_last = bool(self.size and dl.batch_sampler.drop_last)
        if (
            self.size and distributed_sampler(dl) is not None
        ):  # evaluation: that sampler's padding would count items twice
            self._sampler = range(len(dl.dataset))
        self._step_size = self.size or (1 if split_batches else world_size)

    def __len__(self) -> int:
        return batch_count(len(self._sampler), self._step_size, self._drop_last)

    def units(self) -> tuple[int, int]:
        return len(self._sampler), self._step_size

    def open(self, streams: PassRng, start: Start, training: bool) -> Iterator[LocalBatch]:
        twin = _twin_of(self.dl)
        with streams.shared():
            if not (twin.started and self.dl.persistent_workers):
                twin.loader.generator.manual_seed(draw_base_seed(self.dl.generator) + 1000 * self.rank)
            twin.started = True
            order = self.agree(list(self._sampler))
        if self._drop_last:
            del order[len(order) - len(order) % (start.size or self._step_size) :]
        if self.size:
            tasks = list(self.cut(order, self.size, start.position, training))
            twin.indices[:] = [task.indices for task in tasks]
        elif self.split_batches:
            tasks = [self.task(order[i], range(i, i + 1), training) for i in range(start.position, len(order))]
            twin.indices[:] = [task.indices for task in tasks]
        else:
            tasks = list(self.cut(order, self.world_size, start.position, False))
            twin.indices[:] = [task.indices[0] for task in tasks]
        self._remaining = len(tasks)
        return self._load(twin.loader, tasks, streams)

    def remaining(self, start: Start) -> int:
        return self._remaining

    def _load(self, loader: Any, tasks: list[Task], streams: PassRng) -> Iterator[LocalBatch]:
        batches = iter(loader)
        for task in tasks:
            streams.private("items", task.span.start)
            yield LocalBatch(next(batches), task.real, task.span.stop)

    def get_state(self) -> dict[str, Any]:
        return {**super().get_state(), "started": _twin_of(self.dl).started}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        _twin_of(self.dl).started = state["started"]
