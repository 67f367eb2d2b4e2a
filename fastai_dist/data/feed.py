"""`Feed`: one rank's batches in one pass over a loader, with prefetch and dummy batches."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..backends.base import Backend
from ..nested import map_tensors
from ..process import rng
from ..process.timing import profiled
from .source import LocalBatch, Source, Start


@dataclass
class Plan:
    """All that decides the order of an epoch, and where in it to begin."""

    random: rng.State
    loader: dict[str, Any]
    start: Start = Start()

    @classmethod
    def of(cls, source: Source, backend: Backend) -> "Plan":
        """The plan for the epoch that this process would run next."""
        return cls(rng.get_state(backend), source.get_state(), Start(0, source.size))


class Feed:
    """Loads the slices that `plan` gives this rank. `pop` moves on to the next, and `prepare` finishes it for use.

    With `put`, each tensor of a batch goes through that function to reach a device that fastai does not know.
    """

    def __init__(
        self,
        source: Source,
        plan: Plan,
        pass_rng: rng.PassRng,
        training: bool,
        put: Callable[..., Any] | None = None,
    ) -> None:
        self.source = source
        self.plan = plan
        self.index = -1  # of the current batch in the epoch
        self.position = plan.start.position  # in the epoch's items, after the current batch
        self.is_dummy = False
        self.spare: Any = None  # some batch that was loaded, to stand in when there is none
        self.prefetched: deque[LocalBatch] = deque()
        self._pass_rng = pass_rng
        self._put = put
        self._batches = source.open(pass_rng, plan.start, training)

    @profiled("loading")
    def prefetch(self, count: int) -> None:
        """Load until `count` batches are waiting, or the epoch ends."""
        while len(self.prefetched) < count and (local := next(self._batches, None)):
            self.prefetched.append(local)
            if local.batch is not None:
                self.spare = local.batch

    def pop(self) -> LocalBatch:
        """The next batch. If this rank has none, or could load nothing of it, a dummy."""
        local = self.prefetched.popleft() if self.prefetched else LocalBatch(None, 0, self.position + 1)
        self.index += 1
        self.position = local.end
        self.is_dummy = local.rows == 0
        if local.loader_attributes:
            vars(self.source.dl).update(local.loader_attributes)
        return LocalBatch(self.spare, 0, local.end) if local.batch is None else local

    def refill(self, all_gather: Callable[[Any], list[Any]]) -> None:
        """Lay the rest of the epoch out again, so that batches are filled up after the dataset has skipped an item."""
        self.prefetched.clear()
        self._batches = self.source.refill(self.position, all_gather)

    @profiled("seeding and batch transforms")
    def prepare(self, batch: Any) -> Any:
        """Seed the step's randomness, and apply the batch transforms."""
        self._pass_rng.private("step", self.position, device=True)
        batch = self.source.finish(batch)
        return batch if self._put is None else map_tensors(self._put, batch)

    def close(self) -> None:
        """End the loader's workers, and restore the shared random state."""
        if close := getattr(self._batches, "close", None):
            close()
        self._pass_rng.close()
