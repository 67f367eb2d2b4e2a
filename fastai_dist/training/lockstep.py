"""`Lockstep`: ranks that run the same batches, each knowing in advance what the others have for them.

Each rank prefetches, and announces its next slices in the step's record. So when a batch begins, its rows and
denominators are known everywhere, and nothing has to be asked between the forward and the backward pass.
"""

import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ..data import padding
from ..data.feed import Feed
from ..data.source import LocalBatch
from ..nested import to_host
from ..process.collectives import Collectives
from ..process.notices import warn_once
from .cancels import CANCELS, scope_of, widest
from .record import CheckpointRequest, SliceInfo, StepRecord

_MAX_PADDING_SEARCHES = 3  # random transforms can make the items that are loaded for a search equally long


class GlobalBatch(NamedTuple):
    """What all ranks know of the batch that is being run."""

    rows_by_rank: list[int]  # 0 for a rank with a dummy batch
    denominators: list[float] | None  # of the ranks' losses, if all were counted in advance


class Lockstep:
    """Yields a feed's batches, with a dummy where another rank still has one.

    `measure` gives a slice's rows and the denominator of its loss. `lookahead` is how many batches one record
    announces, and so how many can be run without a word from the other ranks. With `stop_request`, the batches
    end once that gives a signal on any rank.
    """

    def __init__(
        self,
        collectives: Collectives,
        feed: Feed,
        training: bool,
        measure: Callable[[LocalBatch], tuple[int, float | None]] = lambda local: (local.rows, None),
        stop_request: Callable[[], CheckpointRequest] | None = None,
    ) -> None:
        self.lookahead = 1
        self.current = GlobalBatch([], None)
        self.request = CheckpointRequest()  # of any rank, in the last record
        self._collectives = collectives
        self._job = collectives.job
        self._feed = feed
        self._training = training
        self._measure = measure
        self._stop_request = stop_request
        self._own: deque[SliceInfo] = deque()  # for the batches that the feed has prefetched
        self._announced: deque[tuple[SliceInfo, ...]] = deque()  # for each coming batch, by rank
        self._loading_cancel: int | None = None
        self._paddings: dict[padding.FieldPath, padding.Padding] = {}
        self._padding_searches = 0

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
        rows, denominator = self._measure(local) if local.rows else (0, 0.0)
        digest = 0
        if local.rows and self._feed.source.may_pad and self._padding_searches < _MAX_PADDING_SEARCHES:
            digest = zlib.crc32(repr(padding.row_shapes(local.batch, local.rows)).encode()) % 2**20
        return SliceInfo(True, rows, denominator, digest, local.short, self._feed.spare is None)

    def batches(self) -> Iterator[Any]:
        """This rank's batches, ready for the Learner. `current` describes the one that was yielded last."""
        while True:
            if not self._announced:
                self.announce()
            if self._stop_request and self.request.signal:
                return
            slices = self._announced.popleft()
            if scopes := [info.cancel for info in slices if info.cancel is not None]:
                raise widest(scopes)
            if not any(info.exists for info in slices):
                break
            if self._training and any(info.is_short for info in slices):
                self._feed.refill(partial(self._job.all_gather, "the items that were loaded"))
                self._own.clear()
                self._announced.clear()
                continue
            if any(info.needs_dummy for info in slices):
                self._lend_dummy(slices)
            local = self._feed.pop()
            if self._own:
                self._own.popleft()
            if any(info.rows for info in slices):
                yield self._begin(local, slices)
        self._feed.source.close()

    def _begin(self, local: LocalBatch, slices: tuple[SliceInfo, ...]) -> Any:
        batch = local.batch
        denominators = [info.denominator for info in slices if info.exists]
        is_ragged = len({info.shape_digest for info in slices if info.rows}) > 1
        if is_ragged:
            batch = self._pad(local)
        counted = None if is_ragged or None in denominators else [info.denominator or 0.0 for info in slices]
        self.current = GlobalBatch([info.rows for info in slices], counted)
        self._prefetch()
        return self._feed.prepare(batch)

    def _lend_dummy(self, slices: tuple[SliceInfo, ...]) -> None:
        """Give a batch to the ranks that have loaded none."""
        lender = next((rank for rank, info in enumerate(slices) if not info.needs_dummy), None)
        if lender is not None:
            offer = to_host(self._feed.spare) if self._job.rank == lender else None
            lent = self._job.all_gather_user_object("a dummy batch", offer)[lender]
            if self._feed.spare is None:
                self._feed.spare = lent

    def _pad(self, local: LocalBatch) -> Any:
        """The slice, padded to the lengths of the global batch."""
        shapes = padding.row_shapes(local.batch, local.rows) if local.rows else None
        posts = self._collectives.all_gather_object("the lengths of the slices", shapes)
        widest_shapes = padding.widest_shapes([post for post in posts if post is not None])
        if not widest_shapes.keys() <= self._paddings.keys():
            self._search_padding(local.end, widest_shapes)
        return padding.pad(local.batch, local.rows, widest_shapes, self._paddings) if local.rows else local.batch

    def _search_padding(self, position: int, shapes: padding.Shapes) -> None:
        source = self._feed.source
        found = {}
        if self._job.rank == 0:
            with suppress(Exception):  # the collate function may refuse a single item
                found = padding.find_padding(source.collate, source.items_before(position), shapes)
        self._paddings.update(self._job.broadcast("how batches are padded", found))
        if not shapes.keys() <= self._paddings.keys():
            self._padding_searches += 1
            warn_once(
                self._job,
                "The loader's collate function gives the ranks' slices different shapes, and not by padding with a "
                "constant. So a slice may differ from its rows in one process's batch. Give every batch one shape.",
            )
