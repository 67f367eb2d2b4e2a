"""`Replay`: a loader of batches that have been loaded before, so that every run of the check has the same."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ..data.source import LocalBatch, Source, Start
from ..nested import map_tensors
from ..process.rng import PassRng


class NotComparable(Exception):
    """The check cannot go on, though nothing has been found to differ. The text says why."""


class Batch(NamedTuple):
    """A global batch, and this rank's slice of it."""

    whole: Any
    part: Any
    rows_by_rank: list[int]

    @property
    def rows(self) -> int:
        """The size of the global batch."""
        return sum(self.rows_by_rank)

    def span(self, rank: int) -> range:
        """The rows of the whole that a rank has."""
        start = sum(self.rows_by_rank[:rank])
        return range(start, start + self.rows_by_rank[rank])


def copied(batch: Any) -> Any:
    """A copy of a batch. A loader may use its tensors again, and a callback may change them in place."""
    return map_tensors(torch.clone, batch)


class _ReplaySource(Source):
    presharded = True

    def __len__(self) -> int:
        return len(self.dl)

    def open(self, pass_rng: PassRng, start: Start, training: bool) -> Iterator[LocalBatch]:
        for position, batch in enumerate(self.dl.replayed, 1):
            if self.world_size == 1:
                yield LocalBatch(copied(batch.whole), batch.rows, position)
            else:
                yield LocalBatch(copied(batch.part), batch.rows_by_rank[self.rank], position)


class Replay:
    """Gives the whole batches to one process, and its slices to a rank. In all else it is the loader `dl`."""

    source_class = _ReplaySource

    def __init__(self, dl: Any, batches: list[Batch]) -> None:
        self.original = dl
        self.replayed = batches

    def __getattr__(self, name: str) -> Any:
        if name == "original" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.original, name)

    def __len__(self) -> int:
        return len(self.replayed)

    def __iter__(self) -> Iterator[Any]:
        return (copied(batch.whole) for batch in self.replayed)
