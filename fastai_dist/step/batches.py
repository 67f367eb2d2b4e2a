"""Yielding each rank's batches in lockstep, so that all ranks take the same number of steps.

Each rank prefetches, and sends the metadata of its next slices with the step's all-reduce. So when a batch begins, its
rows and denominators are known everywhere, and no rank has to wait between the forward and the backward pass.
"""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ..common.nested import to_host
from ..common.rows import DUMMY_ROWS, Layout, Partition, assume_layout, count_rows, take
from ..data.prefetcher import Prefetcher
from ..data.source import LocalBatch
from ..gathering.tensors import all_gather_bytes
from ..process.collectives import Collectives
from .base import CheckpointHooks
from .callbacks.cancels import CANCELS, scope_of, widest
from .metadata import CheckpointRequest, SliceInfo, StepMetadata


class StepBatch(NamedTuple):
    """One step's batch on this rank, before the batch transforms."""

    batch: Any
    partition: Partition
    is_slice: bool = True  # if not, `batch` is the global one
    layout: Layout = None  # where its rows are, if that is not as usual
    denominators: list[float] | None = None  # of the ranks' losses, if all were counted in advance


class Lockstep:
    """Yields this rank's batches, and a dummy batch in each step in which only other ranks have rows.

    `denominator_of` counts the denominator of a slice's loss. With `checkpoints`, any rank's signal ends the batches.
    """

    def __init__(
        self,
        collectives: Collectives,
        prefetcher: Prefetcher,
        denominator_of: Callable[[LocalBatch], float | None],
        checkpoints: CheckpointHooks | None,
    ) -> None:
        self.lookahead = 1  # how many batches one message describes, and so how many can run without another
        self.is_independent = False  # set in an evaluation whose remaining batches need no collective
        self.current = StepBatch(None, Partition.even(0, collectives.rank, collectives.world_size))  # yielded last
        self.request = CheckpointRequest()  # all ranks' requests, merged from the last metadata
        self._collectives = collectives
        self._job = collectives.job
        self._prefetcher = prefetcher
        self._denominator_of = denominator_of
        self._checkpoints = checkpoints
        self._own: deque[SliceInfo] = deque()  # for the batches that this rank has prefetched
        self._upcoming: deque[tuple[SliceInfo, ...]] = deque()  # for each coming batch, by rank
        self._loading_cancel: int | None = None

    # Metadata

    @property
    def knows_next_batch(self) -> bool:
        """Whether the ranks have exchanged the metadata of the next batch, or of the end of the data."""
        return bool(self._upcoming)

    def pack_metadata(self, request: CheckpointRequest) -> np.ndarray:
        """Return this rank's metadata as a vector. Sum it over the ranks, and give that to `unpack_metadata`."""
        ended = SliceInfo(cancel=self._loading_cancel, needs_dummy=self._prefetcher.dummy_batch is None)
        slices = [*self._own, *[ended] * self.lookahead][: self.lookahead]
        return StepMetadata(request, slices).to_vector(self._job.rank, self._job.world_size)

    def unpack_metadata(self, total: np.ndarray) -> None:
        """Store every rank's metadata, from the sum of their vectors."""
        by_rank = StepMetadata.from_sum(total, self._job.world_size)
        requests = [metadata.request for metadata in by_rank]
        self.request = CheckpointRequest(any(r.is_due for r in requests), max(r.signal for r in requests))
        self._upcoming = deque(zip(*(metadata.slices for metadata in by_rank)))

    def exchange_metadata(self) -> list[int]:
        """All-reduce only the metadata, and return the ranks' rows in the next batch. Every rank must call this."""
        self._prefetch()
        request = self._checkpoints.request() if self._checkpoints else CheckpointRequest()
        vector = torch.from_numpy(self.pack_metadata(request))
        self.unpack_metadata(self._collectives.all_reduce("the next batch", vector).numpy())
        return [info.rows for info in self._upcoming[0]]

    def _prefetch(self) -> None:
        if self._loading_cancel is None:
            try:
                self._prefetcher.prefetch(self.lookahead)
            except CANCELS as cancel:
                self._loading_cancel = scope_of(cancel)
        prefetched = self._prefetcher.prefetched
        self._own.extend(self._describe(prefetched[index]) for index in range(len(self._own), len(prefetched)))

    def _describe(self, local: LocalBatch) -> SliceInfo:
        return SliceInfo(
            exists=True,
            rows=local.rows,
            denominator=self._denominator_of(local) if local.rows and local.is_slice else 0.0,
            digest=local.digest,
            needs_whole=not local.is_slice,
            is_short=local.short,
            needs_dummy=self._prefetcher.dummy_batch is None,
        )

    # Batches

    def __iter__(self) -> Iterator[StepBatch]:
        while not self.is_independent:
            if not self._upcoming:
                self.exchange_metadata()
            if self._checkpoints and self.request.signal:
                return
            slices = self._upcoming.popleft()
            if scopes := [info.cancel for info in slices if info.cancel is not None]:
                raise widest(scopes)
            if not any(info.exists for info in slices):
                self._prefetcher.source.close()
                return
            if any(info.is_short for info in slices):
                self._prefetcher.refill(partial(all_gather_bytes, self._collectives, "the items that were loaded"))
                self._own.clear()
                self._upcoming.clear()
                continue
            if any(info.needs_dummy for info in slices) and not any(info.needs_whole for info in slices):
                self._broadcast_dummy(slices)
            local = self._prefetcher.pop()
            if self._own:
                self._own.popleft()
            if any(info.rows for info in slices):
                self.current = self._step_batch(local, slices)
                self._prefetch()
                yield self.current
        yield from self._independent_batches()

    def _step_batch(self, local: LocalBatch, slices: tuple[SliceInfo, ...]) -> StepBatch:
        """Return this rank's slice, or the global batch if the ranks' parts cannot be joined, as after padding."""
        counts = tuple(info.rows for info in slices)
        are_alike = len({info.digest for info in slices if info.rows or info.needs_whole}) == 1
        if any(info.needs_whole for info in slices) or not are_alike:
            all_gather = partial(all_gather_bytes, self._collectives, "the items of the global batch")
            batch = self._prefetcher.source.whole_batch(local, all_gather, are_alike)
            partition = Partition.even(sum(counts), self._job.rank, len(counts), self._collectives.shares)
            return StepBatch(batch, partition, is_slice=False)
        are_counted = all(info.denominator is not None for info in slices if info.exists)
        denominators = [info.denominator or 0.0 for info in slices] if are_counted else None
        return self._slice(local, counts)._replace(denominators=denominators)

    def _slice(self, local: LocalBatch, counts: tuple[int, ...]) -> StepBatch:
        """Return this rank's slice. A dummy batch is cut to as few rows as `split` would give it."""
        if local.rows:
            return StepBatch(local.batch, Partition(counts, self._job.rank), layout=local.layout)
        held = len(local.indices) if local.layout else count_rows(local.batch)
        rows = max(1, min(held, DUMMY_ROWS, sum(counts)))
        batch = take(local.batch, local.layout or assume_layout(local.batch, held), range(rows), held)
        return StepBatch(batch, Partition(counts, self._job.rank, rows), layout=local.layout)

    def _independent_batches(self) -> Iterator[StepBatch]:
        """Yield the remaining slices with no collective. Each rank then knows only its own rows."""
        prefetcher = self._prefetcher
        if self._loading_cancel is None:
            prefetcher.prefetch(1)
        while prefetcher.prefetched:
            if self._checkpoints and self._checkpoints.has_signal():
                return
            if (local := prefetcher.pop()).rows:
                counts = tuple(local.rows * (rank == self._job.rank) for rank in range(self._job.world_size))
                self.current = self._slice(local, counts)
                yield self.current
            prefetcher.prefetch(1)
        if self._loading_cancel is not None:
            raise widest([self._loading_cancel])
        prefetcher.source.close()

    def _broadcast_dummy(self, slices: tuple[SliceInfo, ...]) -> None:
        """Send a batch to the ranks that have loaded none, for them to use as their dummy."""
        sender = next((rank for rank, info in enumerate(slices) if not info.needs_dummy), None)
        if sender is not None:
            own = to_host(self._prefetcher.dummy_batch) if self._job.rank == sender else None
            dummy = self._job.all_gather_user_object("a dummy batch", own)[sender]
            if self._prefetcher.dummy_batch is None:
                self._prefetcher.dummy_batch = dummy
