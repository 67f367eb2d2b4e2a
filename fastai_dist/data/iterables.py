"""Loaders that can only be read from end to end: iterable datasets, and loaders that make their own batches."""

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
from ..process.rng import EpochRng, get_state, set_state
from ..process.state import as_one_process, backend
from .collating import pack, unpack
from .fastai_loaders import resized
from .source import AllGather, LocalBatch, Source, Start, draw_base_seed, short_digest
from .torch_loaders import distributed_sampler, has_batch_size


class StreamSource(Source):
    """Every rank reads all of the stream, from the shared random state. So it has the global batch anyway."""

    def __init__(self, dl: Any, rank: int, world_size: int, split_batches: bool) -> None:
        bs = dl.bs if isinstance(dl, FastaiLoader) else None
        if isinstance(dl, DataLoader) and has_batch_size(dl):
            bs = dl.batch_sampler.batch_size  # type: ignore[union-attr]
        super().__init__(dl, rank, world_size, split_batches, bs)
        self._is_one_of_many = world_size > 1
        self._dealt = bs is None and not split_batches  # a step is one whole batch for each rank

    def _at(self, size: int | None) -> tuple[Any, Any]:
        """The loader at batch size `size`, and a maker of the context in which it must be used."""
        dl = self.dl
        if size and isinstance(dl, DataLoader):
            dl = copy(dl)
            reconfigure(dl, batch_size=size, batch_sampler=BatchSampler(dl.sampler, size, dl.drop_last))

        @contextmanager
        def context() -> Iterator[None]:
            with ExitStack() as stack:
                if isinstance(dl, FastaiLoader):
                    stack.enter_context(resized(dl, size))
                if self._is_one_of_many:  # a stream that asks for its rank, to split itself, must give everything
                    stack.enter_context(as_one_process())
                yield

        return dl, context

    def __len__(self) -> int:
        dl, context = self._at(self.size)
        with context():
            return batch_count(len(dl), self.world_size if self._dealt else 1)

    def units(self) -> tuple[int, int]:
        dl, context = self._at(self.size and 1)
        with context():
            return (len(dl), self.size or self.world_size) if self.size or self._dealt else super().units()

    def open(self, pass_rng: EpochRng, start: Start) -> Iterator[LocalBatch]:
        self._laid_out = start.size or self.size
        self._pass_rng = pass_rng
        self._loader, self._context = self._at(self._laid_out)
        if self.agree_on_stream is None:
            self._restart(start.position)
            return self._read(start.position)
        with pass_rng.shared():
            before = get_state(backend()), self.get_state()

        def read_again() -> Any:
            with pass_rng.shared():
                set_state(before[0], backend())
            self.set_state(before[1])
            self._restart(start.position)
            return self._peek()

        self._restart(start.position)
        self.agree_on_stream(self._peek(), read_again)
        return self._read(start.position)

    def _restart(self, position: int) -> None:
        with self._pass_rng.shared(), self._context():
            self._batches: Iterator[Any] = iter(self._loader)
            next(islice(self._batches, position, position), None)

    def _peek(self) -> list[Any]:
        """The next batch, if there is one, which stays in the stream. So does an exception."""
        try:
            with self._pass_rng.shared(), self._context():
                first = list(islice(self._batches, 1))
        except Exception as error:
            self._batches = _raising(error)
            return []
        self._batches = chain(first, self._batches)
        return first

    def remaining(self, start: Start) -> int:
        dl, context = self._at(self._laid_out)
        with context():
            return batch_count(len(dl) - start.position, self.world_size if self._dealt else 1)

    def _read(self, position: int) -> Iterator[LocalBatch]:
        try:
            yield from self._slices(position)
        finally:
            del self._batches  # which ends the loader's workers

    def _slices(self, position: int) -> Iterator[LocalBatch]:
        while True:
            with self._pass_rng.shared(), self._context():
                group = list(islice(self._batches, self.world_size if self._dealt else 1))
            if not group:
                return
            position += len(group)
            if self._dealt:
                batch = group[self.rank % len(group)]
                yield LocalBatch(batch, max(1, count_rows(batch)) if self.rank < len(group) else 0, position)
                continue
            batch = group[0]
            rows = count_rows(batch)
            mine = self.own_slice(rows)
            if self.is_exact:
                contents = short_digest(digest(tensor_leaves(batch)))
                yield LocalBatch(batch, len(mine), position, is_slice=False, digest=contents)
            else:
                span = mine or range(min(rows, DUMMY_ROWS))
                yield LocalBatch(take(batch, assume_layout(batch, rows), span, rows), len(mine), position)

    def whole_batch(self, local: LocalBatch, all_gather: AllGather, are_alike: bool) -> Any:
        """Every rank has read it. If the stream is never the same twice, all take rank 0's."""
        if are_alike:
            return local.batch
        return unpack(all_gather(b"" if self.rank else pack(to_host(local.batch)))[0])


def _raising(error: Exception) -> Iterator[Any]:
    raise error
    yield


class PreshardedSource(Source):
    """The loader gives this rank's data only. The ranks may run out at different times."""

    presharded = True

    def __len__(self) -> int:
        return len(self.dl)

    def open(self, pass_rng: EpochRng, start: Start) -> Iterator[LocalBatch]:
        with pass_rng.shared():
            draw_base_seed()  # so that the next epoch's private seeds are new
        return self._read(pass_rng, start.position)

    def _read(self, pass_rng: EpochRng, start: int) -> Iterator[LocalBatch]:
        with pass_rng.private("loader", 0):
            batches = iter(self.dl)
        for position in count():
            with pass_rng.private("items", position):
                batch = next(batches, None)
            if batch is None:
                break
            if position >= start:
                yield LocalBatch(batch, max(1, count_rows(batch)), position + 1)
        self.set_state({"epoch": self.get_state()["epoch"] + 1})  # fastai never does, so each epoch would be the same

    def get_state(self) -> dict[str, Any]:
        """Not the generators: they are this rank's own."""
        return {"epoch": getattr(distributed_sampler(self.dl), "epoch", 0)}

    def set_state(self, state: dict[str, Any]) -> None:
        if hasattr(sampler := distributed_sampler(self.dl), "set_epoch"):
            sampler.set_epoch(state["epoch"])
