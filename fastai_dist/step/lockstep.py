"""`Lockstep`: ranks that run the same batches, each knowing in advance what the others have for them.

Each rank prefetches, and announces its next slices in the step's record. So when a batch begins, its rows and
denominators are known everywhere, and nothing has to be asked between the forward and the backward pass.
"""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ..common.nested import to_host
from ..common.rows import DUMMY_ROWS, Layout, Partition, assume_layout, count_rows, take
from ..data.feed import Feed
from ..data.source import LocalBatch
from ..gathering.tensors import all_gather_bytes
from ..process.collectives import Collectives
from .cancels import CANCELS, scope_of, widest
from .record import CheckpointRequest, SliceInfo, StepRecord


class GlobalBatch(NamedTuple):
    """One step's batch, before the batch transforms."""

    batch: Any
    partition: Partition
    is_slice: bool = True  # if not, `batch` is the global one
    layout: Layout = None  # where its rows are, if that is not as usual
    denominators: list[float] | None = None  # of the ranks' losses, if all were counted in advance


class Lockstep:
    """Yields a feed's batches, with a dummy where another rank still has one.

    `measure` gives a slice's rows and the denominator of its loss. `lookahead` is how many batches one record
    announces, and so how many can be run without a word from the other ranks. With `stop_request`, the batches
    end once that gives a signal on any rank; or, while the ranks run free, once `has_signal` says so.
    """

    def __init__(
        self,
        collectives: Collectives,
        feed: Feed,
        measure: Callable[[LocalBatch], tuple[int, float | None]] = lambda local: (local.rows, None),
        stop_request: Callable[[], CheckpointRequest] | None = None,
        has_signal: Callable[[], bool] = lambda: False,
    ) -> None:
        self.lookahead = 1
        self.current = GlobalBatch(None, Partition.even(0, collectives.rank, collectives.world_size))
        self.request = CheckpointRequest()  # of any rank, in the last record
        self._collectives = collectives
        self._job = collectives.job
        self._feed = feed
        self._has_signal = has_signal
        self._measure = measure
        self._stop_request = stop_request
        self._own: deque[SliceInfo] = deque()  # for the batches that the feed has prefetched
        self._announced: deque[tuple[SliceInfo, ...]] = deque()  # for each coming batch, by rank
        self._loading_cancel: int | None = None
        self.runs_free = False  # set in an evaluation that needs no word from the other ranks

    @property
    def knows_next_batch(self) -> bool:
        """Whether the next batch, or the end of the data, has been announced."""
        return bool(self._announced)

    def record(self, request: CheckpointRequest) -> np.ndarray:
        """This rank's record, as a vector. Sum it over the ranks, and give that to `read`."""
        ended = SliceInfo(cancel=self._loading_cancel, needs_dummy=self._feed.spare is None)
        slices = [*self._own, *[ended] * self.lookahead][: self.lookahead]
        return StepRecord(request, slices).to_vector(self._job.rank, self._job.world_size)

    def read(self, total: np.ndarray) -> None:
        """Take in the ranks' records."""
        records = StepRecord.from_sum(total, self._job.world_size)
        requests = [record.request for record in records]
        self.request = CheckpointRequest(any(r.is_due for r in requests), max(r.signal for r in requests))
        self._announced = deque(zip(*(record.slices for record in records)))

    def announce(self) -> list[int]:
        """Exchange records, outside a step. Returns the ranks' rows in the next batch."""
        self._prefetch()
        vector = torch.from_numpy(self.record(self._stop_request() if self._stop_request else CheckpointRequest()))
        self.read(self._collectives.all_reduce("the next batch", vector).numpy())
        return [info.rows for info in self._announced[0]]

    def _prefetch(self) -> None:
        if self._loading_cancel is None:
            try:
                self._feed.prefetch(self.lookahead)
            except CANCELS as cancel:
                self._loading_cancel = scope_of(cancel)
        prefetched = self._feed.prefetched
        self._own.extend(self._describe(prefetched[index]) for index in range(len(self._own), len(prefetched)))

    def _describe(self, local: LocalBatch) -> SliceInfo:
        rows, denominator = self._measure(local) if local.rows and local.is_slice else (local.rows, 0.0)
        return SliceInfo(
            True, rows, denominator, local.digest, not local.is_slice, local.short, self._feed.spare is None
        )

    def batches(self) -> Iterator[GlobalBatch]:
        """This rank's batches. `current` is the one that was yielded last."""
        while True:
            if self.runs_free:
                yield from self._free_batches()
                return
            if not self._announced:
                self.announce()
            if self._stop_request and self.request.signal:
                return
            slices = self._announced.popleft()
            if scopes := [info.cancel for info in slices if info.cancel is not None]:
                raise widest(scopes)
            if not any(info.exists for info in slices):
                break
            if any(info.is_short for info in slices):
                self._feed.refill(partial(all_gather_bytes, self._collectives, "the items that were loaded"))
                self._own.clear()
                self._announced.clear()
                continue
            if any(info.needs_dummy for info in slices) and not any(info.needs_whole for info in slices):
                self._lend_dummy(slices)
            local = self._feed.pop()
            if self._own:
                self._own.popleft()
            if any(info.rows for info in slices):
                yield self._begin(local, slices)
        self._feed.source.close()

    def _begin(self, local: LocalBatch, slices: tuple[SliceInfo, ...]) -> GlobalBatch:
        counts = tuple(info.rows for info in slices)
        are_alike = len({info.digest for info in slices if info.rows or info.needs_whole}) == 1
        if any(info.needs_whole for info in slices) or not are_alike:
            all_gather = partial(all_gather_bytes, self._collectives, "the items of the global batch")
            batch = self._feed.source.whole_batch(local, all_gather, are_alike)
            self.current = GlobalBatch(
                batch,
                Partition.even(sum(counts), self._job.rank, len(counts), self._collectives.shares),
                is_slice=False,
            )
        else:
            denominators = [info.denominator for info in slices if info.exists]
            counted = None if None in denominators else [info.denominator or 0.0 for info in slices]
            self.current = self._slice(local, counts)._replace(denominators=counted)
        self._prefetch()
        return self.current

    def _slice(self, local: LocalBatch, counts: tuple[int, ...]) -> GlobalBatch:
        """A dummy is cut to as few rows as `split` would give it."""
        if local.rows:
            return GlobalBatch(local.batch, Partition(counts, self._job.rank), layout=local.layout)
        held = len(local.indices) if local.layout else count_rows(local.batch)
        rows = max(1, min(held, DUMMY_ROWS, sum(counts)))
        batch = take(local.batch, local.layout or assume_layout(local.batch, held), range(rows), held)
        return GlobalBatch(batch, Partition(counts, self._job.rank, rows), layout=local.layout)

    def _free_batches(self) -> Iterator[GlobalBatch]:
        """Each rank knows of its own rows only."""
        feed = self._feed
        if self._loading_cancel is None:
            feed.prefetch(1)
        while feed.prefetched:
            if self._has_signal():
                return
            if (local := feed.pop()).rows:
                counts = tuple(local.rows * (rank == self._job.rank) for rank in range(self._job.world_size))
                self.current = self._slice(local, counts)
                yield self.current
            feed.prefetch(1)
        if self._loading_cancel is not None:
            raise widest([self._loading_cancel])
        feed.source.close()

    def _lend_dummy(self, slices: tuple[SliceInfo, ...]) -> None:
        """Give a batch to the ranks that have loaded none."""
        lender = next((rank for rank, info in enumerate(slices) if not info.needs_dummy), None)
        if lender is not None:
            offer = to_host(self._feed.spare) if self._job.rank == lender else None
            lent = self._job.all_gather_user_object("a dummy batch", offer)[lender]
            if self._feed.spare is None:
                self._feed.spare = lent
