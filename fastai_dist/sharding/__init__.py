"""Placements in which each rank keeps only its part of the optimizer's state, or of the model too."""

from typing import Any

from ..backends.base import Backend
from ..model.placement import Placement
from ..process.job import Job


def shard(learn: Any, job: Job | None, backend: Backend, what: str, units: Any) -> Placement | None:
    """The placement for `shard=what`; None in a world of one. Refuses what cannot work, before anything changes."""
    raise NotImplementedError
