"""Loads the slices of a fastai loader in worker processes."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from fastai.data.load import DataLoader

from ..common.cgroups import usable_cores
from ..compat.fastai_internals import worker_settings
from ..process.rng import seed_each, seed_host
from ..process.state import current_job
from .source import Source, Task


def load_in_workers(
    source: Source, base_seed: int, tasks: Iterable[Task], load: Callable[[Task], Any]
) -> Iterable[Any]:
    """Return an iterable of `load(task)` for each task, called in workers that have the settings of `source.dl`."""
    settings = worker_settings(source.dl)
    return torch.utils.data.DataLoader(
        _TaskDataset(source, base_seed, load),
        batch_size=None,
        sampler=tasks,
        collate_fn=_as_is,
        num_workers=_worker_count(source.dl),
        timeout=settings.timeout,
        pin_memory=settings.pin_memory,
        worker_init_fn=_start_worker,
        generator=torch.Generator().manual_seed(base_seed + 1000 * source.rank),
    )


def _worker_count(dl: DataLoader) -> int:
    """Return the loader's number of workers, with a default one cut to this rank's share of the cores.

    With `nprocs`, the loader was made before there were other ranks.
    """
    settings = worker_settings(dl)
    count: int = settings.num_workers
    job = current_job()
    if job is None or count != getattr(settings, "workers_by_default", None):
        return count
    return min(count, max(1, usable_cores() // job.nodes.count(job.node_rank)))


class _TaskDataset(torch.utils.data.Dataset[Any]):
    """A dataset whose indices are tasks. Each has its own seed, so a resumed run repeats what the workers drew."""

    def __init__(self, source: Source, base_seed: int, load: Callable[[Task], Any]) -> None:
        self.source = source
        self.base_seed = base_seed
        self.load = load
        self.d = source.dl  # where fastai's own workers keep the loader

    def __getitem__(self, task: Task) -> Any:
        seed = seed_host(self.base_seed, self.source.rank, task.span.start)
        seed_each(self.source.own_generators, seed)
        return self.load(task)


def _start_worker(_: int) -> None:
    info: Any = torch.utils.data.get_worker_info()
    dl = info.dataset.d
    dl.num_workers = info.num_workers
    dl.offs = info.id
    dl.wif()


def _as_is(batch: Any) -> Any:
    return batch
