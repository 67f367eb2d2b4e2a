"""Prefetches one rank's batches for one epoch, and supplies a dummy batch where the rank has none."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..backends.base import Backend
from ..common.generators import Generator
from ..common.nested import map_tensors
from ..process import rng
from ..process.timing import profiled
from .source import AllGather, LocalBatch, Source, Start


@dataclass
class EpochPlan:
    """All that decides the order of an epoch, and where in it to begin."""

    random: rng.State
    loader: dict[str, Any]
    start: Start = Start()

    @classmethod
    def of(cls, source: Source, backend: Backend) -> "EpochPlan":
        """Return the state of the epoch that this process would run next."""
        return cls(rng.get_state(backend), source.get_state(), Start(0, source.size))


class Prefetcher:
    """Loads the slices that `plan` gives this rank. `pop` moves on to the next.

    With `put`, each tensor of a batch goes through that function to reach a device that fastai does not know.
    """

    def __init__(
        self,
        source: Source,
        plan: EpochPlan,
        epoch_rng: rng.EpochRng,
        put: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.source = source
        self.plan = plan
        self.index = -1  # of the current batch in the epoch
        self.position = plan.start.position  # in the epoch's items, after the current batch
        self.is_dummy = False
        self.has_drawn_privately = False  # the user's code has drawn random numbers inside `private`
        self.dummy_batch: Any = None  # the last slice that was loaded, to serve as a dummy
        self.prefetched: deque[LocalBatch] = deque()
        self._epoch_rng = epoch_rng
        self._put = put
        self._batches = source.open(epoch_rng, plan.start)
        epoch_rng.begin_steps()

    @profiled("loading")
    def prefetch(self, count: int) -> None:
        """Load until `count` batches are waiting, or the epoch ends."""
        while len(self.prefetched) < count and (local := next(self._batches, None)):
            self.prefetched.append(local)
            if local.batch is not None and local.is_slice:
                self.dummy_batch = local.batch

    def pop(self) -> LocalBatch:
        """Return the next batch; or a dummy, if this rank has none or could load nothing of it."""
        local = self.prefetched.popleft() if self.prefetched else LocalBatch(None, 0, self.position + 1)
        self.index += 1
        self.position = local.end
        self.is_dummy = local.rows == 0
        return LocalBatch(self.dummy_batch, 0, local.end) if local.batch is None else local

    def refill(self, all_gather: AllGather) -> None:
        """Cut the rest of the epoch into full batches again, after the dataset has skipped an item."""
        self.prefetched.clear()
        self._batches = self.source.refill(self.position, all_gather)

    @contextmanager
    def private(self, purpose: str, is_fastai: bool = False, generators: Sequence[Generator] = ()) -> Iterator[None]:
        """Have this rank draw its own random numbers for the current batch, in this context.

        fastai's transforms use Python's generator for what they draw once a batch, so for them all ranks share that.
        """
        with self._epoch_rng.private(purpose, self.position, generators, shares_python=is_fastai):
            seeded = None if is_fastai or self.has_drawn_privately else self._epoch_rng.digest(generators)
            yield
            self.has_drawn_privately |= seeded is not None and seeded != self._epoch_rng.digest(generators)

    def put(self, batch: Any) -> Any:
        """Move a finished batch to a device that fastai does not know, if there is one."""
        return batch if self._put is None else map_tensors(self._put, batch)

    def close(self) -> None:
        """End the loader's workers, and restore the shared random state."""
        if close := getattr(self._batches, "close", None):
            close()
        self._epoch_rng.close()
