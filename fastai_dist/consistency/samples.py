"""Small summaries of loaded data, by which ranks tell whether they have read the same."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..common.nested import SEQUENCES, plain

_MOST_VALUES = 256  # of each field


class Field(NamedTuple):
    """A summary of one tensor, array or image."""

    shape: tuple[int, ...]
    values: list[float]
    tells_rows_apart: bool  # a field whose rows are all alike, such as a mask of ones, says nothing of their order

    def matches(self, other: "Field") -> bool:
        """Equal to rounding: the ranks may have different devices."""
        return self.shape == other.shape and np.allclose(self.values, other.values, 1e-4, 1e-5, equal_nan=True)


Sample = list[Field]


def summarise(data: Any) -> Sample:
    """The numbers in a batch or an item. Text is left out: paths and URLs may differ between machines."""
    if hasattr(data, "values") and hasattr(data, "keys") and callable(data.values):
        data = list(data.values())
    if isinstance(data, SEQUENCES) and not (len(data) and all(isinstance(o, int | float) for o in data)):
        return [field for part in data for field in summarise(part)]
    if not isinstance(data, Tensor):
        is_numeric = isinstance(data, (int, float, *SEQUENCES)) or hasattr(data, "__array_interface__")
        if not is_numeric or (array := np.asarray(data)).dtype.kind not in "biuf":
            return []
        data = torch.from_numpy(array.astype(np.float64))
    if data.layout is not torch.strided or data.is_nested or data.is_complex():
        return []
    tensor = torch.atleast_1d(plain(data).detach())
    places = torch.linspace(0, max(0, tensor.numel() - 1), min(tensor.numel(), _MOST_VALUES), dtype=torch.float64)
    values = tensor.flatten()[places.long()].cpu().double().tolist()
    return [Field(tuple(tensor.shape), values, bool((tensor != tensor[:1]).any()))]


def all_match(samples: Sequence[Sample]) -> bool:
    """Whether the samples are of the same data."""
    first = samples[0]
    return all(len(sample) == len(first) and all(map(Field.matches, sample, first)) for sample in samples)


class Verdict(Enum):
    """What two readings on each rank show."""

    SAME_ITEMS = auto()  # though they may be augmented from a generator of their own
    DIFFERENT_ITEMS = auto()  # something that each rank reads the same every time differs between ranks
    UNREPEATABLE = auto()  # nothing that tells the rows apart is read the same twice


def judge(readings: Sequence[tuple[Sample, Sample]]) -> Verdict:
    """Compare the ranks only in those fields which each of them has read the same twice."""
    if any(len(first) != len(second) for first, second in readings):
        return Verdict.UNREPEATABLE
    if len({len(first) for first, _ in readings}) > 1:
        return Verdict.DIFFERENT_ITEMS if all(map(all_match, readings)) else Verdict.UNREPEATABLE
    repeatable = [
        index
        for index in range(len(readings[0][0]))
        if all(first[index].matches(second[index]) for first, second in readings)
    ]
    fixed = [[first[index] for index in repeatable] for first, _ in readings]
    if not all_match(fixed):
        return Verdict.DIFFERENT_ITEMS
    is_shown = len(repeatable) == len(readings[0][0]) or any(field.tells_rows_apart for field in fixed[0])
    return Verdict.SAME_ITEMS if is_shown else Verdict.UNREPEATABLE
