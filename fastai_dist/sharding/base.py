"""What the two kinds of sharding have in common: getting back to an ordinary Learner takes every rank."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from ..model.placement import Placement
from ..process.job import Job

_PATIENCE = 1.5  # seconds; short, because an exception on one rank has to end the job soon


class Sharded(Placement):
    sharded = True

    def __init__(self, learn: Any, job: Job) -> None:
        super().__init__(learn)
        self.job = job

    @contextmanager
    def whole(self) -> Iterator[None]:
        self.job.all_gather("a save or load of sharded state")
        with super().whole():
            yield

    def abandon(self) -> None:
        """The state can be gathered only if the exception was raised on every rank."""
        job, deadline = self.job, time.monotonic() + _PATIENCE
        key = f"abandoned/{job.run_number}"
        with suppress(RuntimeError):  # the job is ending
            if not job.monitor.over.is_set():
                job.store.add(key, 1)
                job.poll(lambda: job.store.add(key, 0) == job.world_size or time.monotonic() > deadline)
                verdict = "all" if job.store.add(key, 0) == job.world_size else "some"
                if job.store.compare_set(f"{key}/verdict", "", verdict) == b"all":
                    self.leave()

    def fit_on_device(self, tensors: list[Tensor]) -> bool:
        """Whether every rank has room for these. If not, the ordinary Learner is left on the host."""
        device = self.job.backend.device
        try:
            torch.empty(sum(tensor.nbytes for tensor in tensors) * 11 // 10, dtype=torch.uint8, device=device)
            fits = True
        except torch.OutOfMemoryError:
            fits = False
        return all(self.job.all_gather("the gathering of sharded state", fits))
