"""What the two sharded placements share: gathering their state takes every rank, even after an exception."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from weakref import WeakValueDictionary

import torch
from fastai.learner import Learner

from ..model.placement import Placement
from ..process.job import Job

# The models that FSDP2 has now, by their id. A model's hooks keep its placement alive.
sharded_models: "WeakValueDictionary[int, ShardedPlacement]" = WeakValueDictionary()

_WAIT_FOR_OTHER_FAILURES = 1.5  # seconds; short, because an exception on one rank has to end the job soon
_MEMORY_MARGIN = 1.1

ADVICE = "With shard='model', `with learn.unsharded():` on every rank gives an ordinary model for a moment."


def add_advice(error: BaseException | None) -> None:
    """Append `ADVICE` to the message of `error`, if torch raised it because a tensor is sharded."""
    text = str(error)
    is_about_shards = any(word in text for word in ("DTensor", "tensor subclass", "sharding strategy"))
    if error is not None and is_about_shards and error.args == (text,) and ADVICE not in text:
        error.args = (f"{text} {ADVICE}",)


class ShardedPlacement(Placement):
    """A placement in which some state is on one rank only."""

    sharded = True

    def __init__(self, learn: Learner, job: Job) -> None:
        super().__init__(learn)
        self.job = job

    @contextmanager
    def whole(self) -> Iterator[None]:
        """Gather the state for the length of the block. Every rank must enter it, or all get an error."""
        self.job.all_gather_object("a save or load of sharded state")
        with super().whole():
            yield

    def abandon(self) -> None:
        """After an exception, gather the state if that is possible, which is when every rank has raised one."""
        with suppress(RuntimeError):  # the job is ending
            if not self.job.monitor.failure_reported.is_set() and self._all_ranks_failed():
                self.leave()

    def _all_ranks_failed(self) -> bool:
        """Return whether all ranks come here within a short wait. The first to stop waiting decides for all."""
        store = self.job.store
        key = f"abandoned/{self.job.run_number}"

        def all_arrived() -> bool:
            return store.add(key, 0) == self.job.world_size

        store.add(key, 1)
        self.job.monitor.poll(all_arrived, _WAIT_FOR_OTHER_FAILURES)
        decision = store.compare_set(f"{key}/decision", "", "all" if all_arrived() else "some")
        return decision == b"all"

    def fits_on_every_device(self, nbytes: int) -> bool:
        """Return whether every rank's device has room for `nbytes` more. Every rank must call this."""
        try:
            torch.empty(int(nbytes * _MEMORY_MARGIN), dtype=torch.uint8, device=self.job.backend.device)
            fits = True
        except torch.OutOfMemoryError:
            fits = False
        return all(self.job.all_gather_object("the gathering of sharded state", fits))
