"""Slices loaders that can only be read from end to end: iterable datasets, and those that make their own batches."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from itertools import chain, count, islice
from typing import Any

from fastai.data.load import DataLoader as FastaiLoader
from torch.utils.data import BatchSampler, DataLoader

from ..common.batching import batch_count
from ..common.digest import digest
from ..common.nested import tensor_leaves, to_host
from ..common.rows import DUMMY_ROWS, assume_layout, count_rows, take
from ..compat.pytorch.torch_internals import reconfigure
from ..process.rng import EpochRng, draw_seed, get_state, set_state
from ..process.state import as_one_process, backend
from .collating import pack, unpack
from .fastai_loaders import resized
from .source import AllGather, LocalBatch, Source, Start, short_digest
from .torch_loaders import distributed_sampler, has_batch_size


class StreamSource(Source):
    """A stream that every rank reads in full, from the shared random state. So each has the global batch anyway."""

    def __init__(self, dl: Any, rank: int, world_size: int, split_batches: bool) -> None:
        bs = dl.bs if isinstance(dl, FastaiLoader) else None
        if isinstance(dl, DataLoader) and has_batch_size(dl):
            bs = dl.batch_sampler.batch_size  # type: ignore[union-attr]
        super().__init__(dl, rank, world_size, split_batches, bs)
        self._is_one_of_many = world_size > 1
        self._is_round_robin = bs is None and not split_batches  # a step is one whole batch for each rank

    def _with_batch_size(self, size: int | None) -> Any:
        """Return the loader, to be used inside `_reading(size)`. For one of torch's, that is a resized copy."""
        if not (size and isinstance(self.dl, DataLoader)):
            return self.dl
        dl = copy(self.dl)
        reconfigure(dl, batch_size=size, batch_sampler=BatchSampler(dl.sampler, size, dl.drop_last))
        return dl

    @contextmanager
    def _reading(self, size: int | None) -> Iterator[None]:
        """Have the loader give global batches of `size`, in this context."""
        with ExitStack() as stack:
            if isinstance(self.dl, FastaiLoader):
                stack.enter_context(resized(self.dl, size))
            if self._is_one_of_many:  # a stream that asks for its rank, to split itself, must give everything
                stack.enter_context(as_one_process())
            yield

    def _batch_count(self, size: int | None) -> int:
        with self._reading(size):
            return len(self._with_batch_size(size))

    @property
    def _batches_per_step(self) -> int:
        return self.world_size if self._is_round_robin else 1

    def __len__(self) -> int:
        return batch_count(self._batch_count(self.size), self._batches_per_step)

    def units(self) -> tuple[int, int]:
        if not (self.size or self._is_round_robin):
            return super().units()
        return self._batch_count(self.size and 1), self.size or self.world_size

    def open(self, epoch_rng: EpochRng, start: Start) -> Iterator[LocalBatch]:
        self._epoch_bs = start.size or self.size
        self._epoch_rng = epoch_rng
        self._loader = self._with_batch_size(self._epoch_bs)
        if self.agree_on_stream is None:
            self._restart(start.position)
            return self._read(start.position)
        with epoch_rng.shared():
            before = get_state(backend()), self.get_state()

        def read_again() -> Any:
            with epoch_rng.shared():
                set_state(before[0], backend())
            self.set_state(before[1])
            self._restart(start.position)
            return self._peek()

        self._restart(start.position)
        self.agree_on_stream(self._peek(), read_again)
        return self._read(start.position)

    def _restart(self, position: int) -> None:
        with self._epoch_rng.shared(), self._reading(self._epoch_bs):
            self._batches: Iterator[Any] = iter(self._loader)
            next(islice(self._batches, position, position), None)

    def _peek(self) -> list[Any]:
        """Return a list of the next batch, if any, and leave it in the stream. An exception stays there too."""
        try:
            with self._epoch_rng.shared(), self._reading(self._epoch_bs):
                first = list(islice(self._batches, 1))
        except Exception as error:
            self._batches = _raising(error)
            return []
        self._batches = chain(first, self._batches)
        return first

    def remaining(self, start: Start) -> int:
        return batch_count(self._batch_count(self._epoch_bs) - start.position, self._batches_per_step)

    def _read(self, position: int) -> Iterator[LocalBatch]:
        try:
            yield from self._slices(position)
        finally:
            del self._batches  # which ends the loader's workers

    def _slices(self, position: int) -> Iterator[LocalBatch]:
        while True:
            with self._epoch_rng.shared(), self._reading(self._epoch_bs):
                group = list(islice(self._batches, self._batches_per_step))
            if not group:
                return
            position += len(group)
            if self._is_round_robin:
                batch = group[self.rank % len(group)]
                yield LocalBatch(batch, max(1, count_rows(batch)) if self.rank < len(group) else 0, position)
                continue
            batch = group[0]
            rows = count_rows(batch)
            mine = self.own_slice(rows)
            if self.in_learner_loop:
                contents = short_digest(digest(tensor_leaves(batch)))
                yield LocalBatch(batch, len(mine), position, is_slice=False, digest=contents)
            else:
                span = mine or range(min(rows, DUMMY_ROWS))
                yield LocalBatch(take(batch, assume_layout(batch, rows), span, rows), len(mine), position)

    def whole_batch(self, local: LocalBatch, all_gather: AllGather, are_alike: bool) -> Any:
        """Return the batch that this rank has read; or rank 0's, if the stream is never the same twice."""
        if are_alike:
            return local.batch
        return unpack(all_gather(b"" if self.rank else pack(to_host(local.batch)))[0])


def _raising(error: Exception) -> Iterator[Any]:
    raise error
    yield


class PreshardedSource(Source):
    """A loader that gives this rank's data only. The ranks may run out at different times."""

    presharded = True

    def __len__(self) -> int:
        return len(self.dl)

    def open(self, epoch_rng: EpochRng, start: Start) -> Iterator[LocalBatch]:
        with epoch_rng.shared():
            draw_seed()  # so that the next epoch's private seeds are new
        return self._read(epoch_rng, start.position)

    def _read(self, epoch_rng: EpochRng, start: int) -> Iterator[LocalBatch]:
        with epoch_rng.private("loader", 0):
            batches = iter(self.dl)
        for position in count():
            with epoch_rng.private("items", position):
                batch = next(batches, None)
            if batch is None:
                break
            if position >= start:
                yield LocalBatch(batch, max(1, count_rows(batch)), position + 1)
        self.set_state({"epoch": self.get_state()["epoch"] + 1})  # fastai never does, so each epoch would be the same

    def get_state(self) -> dict[str, Any]:
        """Return the sampler's epoch. The generators are left out, since they are this rank's own."""
        return {"epoch": getattr(distributed_sampler(self.dl), "epoch", 0)}

    def set_state(self, state: dict[str, Any]) -> None:
        if hasattr(sampler := distributed_sampler(self.dl), "set_epoch"):
            sampler.set_epoch(state["epoch"])
