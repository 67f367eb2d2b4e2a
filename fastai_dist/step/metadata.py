"""What the ranks tell each other once a step, and its layout as a vector that can join the gradients' all-reduce."""

from typing import NamedTuple

import numpy as np

_NONE = -1  # stands for None in the vector


class SliceInfo(NamedTuple):
    """What a rank has prefetched for one global batch. The default says that its data has ended."""

    exists: bool = False
    rows: int = 0
    denominator: float | None = None  # of its loss, if that can be counted in advance
    digest: int = 0  # of its `LocalBatch`
    needs_whole: bool = False  # what it has loaded is no slice, so the ranks must make the global batch
    is_short: bool = False  # the dataset skipped an item
    needs_dummy: bool = False  # this rank has never loaded a batch, so it has none to use as a dummy
    cancel: int | None = None  # the scope of a Cancel exception that loading raised


class CheckpointRequest(NamedTuple):
    """A rank's reasons to save after this step."""

    is_due: bool = False
    signal: int = 0  # the number of the signal that asks to stop


class StepMetadata(NamedTuple):
    """One rank's message. Every rank sends the same number of `slices`, for the global batches that come next."""

    request: CheckpointRequest
    slices: list[SliceInfo]

    def to_vector(self, rank: int, world_size: int) -> np.ndarray:
        """Return a flat table that is zero but for this rank's row, so that summing over the ranks all-gathers it."""
        row = [*self.request, *(_NONE if value is None else value for info in self.slices for value in info)]
        table = np.zeros((world_size, len(row)))
        table[rank] = row
        return table.reshape(-1)

    @classmethod
    def from_sum(cls, vector: np.ndarray, world_size: int) -> list["StepMetadata"]:
        """Return every rank's metadata, from the sum of their vectors."""
        width = len(SliceInfo._fields)
        by_rank = []
        for is_due, signal, *values in vector.reshape(world_size, -1).tolist():
            slices = [_slice_info(values[start : start + width]) for start in range(0, len(values), width)]
            by_rank.append(cls(CheckpointRequest(bool(is_due), int(signal)), slices))
        return by_rank


def _slice_info(values: list[float]) -> SliceInfo:
    exists, rows, denominator, digest, needs_whole, is_short, needs_dummy, cancel = values
    return SliceInfo(
        bool(exists),
        int(rows),
        None if denominator == _NONE else denominator,
        int(digest),
        bool(needs_whole),
        bool(is_short),
        bool(needs_dummy),
        None if cancel == _NONE else int(cancel),
    )
