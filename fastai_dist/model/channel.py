"""The small collectives of a step: the ranks' vote, and the statistics of batch norm in the forward pass.

All of them have one size. So a rank that has cancelled its batch can go straight to the vote, and its calls match
whatever the others make on their way there: they see a rank that adds no rows.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..process.job import Job


class Channel:
    def __init__(self, job: Job, vote_size: int, statistics_size: int) -> None:
        self.job, self._votes = job, 1 + vote_size
        self._size = self._votes + statistics_size
        self._wire = torch.device("cpu") if job.memory and not statistics_size else job.backend.comm_device

    def vote(self, values: Sequence[float], what: str) -> tuple[list[float], bool]:
        """The sums of `values` over the ranks, and whether others were still in a forward pass when we came."""
        self.job.backend.flush()
        ballot = torch.zeros(self._size, dtype=torch.float64)
        ballot.numpy()[: self._votes] = (1, *values)
        early = False
        while True:
            total = ballot.to(self._wire, non_blocking=True, copy=True)
            with self.job.waiting(what):
                self.job.all_reduce(total)
                voters, *sums = total[: self._votes].tolist()
            if voters == self.job.world_size:
                return sums, early
            early = True

    def sum(self, statistics: Tensor) -> Tensor:
        """The sum of float64 `statistics` over the ranks that are in the forward pass. The host does not wait."""
        total = statistics.new_zeros(self._size)
        place = total[self._votes : self._votes + len(statistics)]
        place.copy_(statistics)
        with self.job.waiting("batch norm"):
            self.job.all_reduce(total)
        return place
