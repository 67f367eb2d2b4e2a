"""Sketches: a few random projections that stand for a tensor. Unlike digests, they tell how far apart two tensors are.

A sketch is a row of numbers: the count of the values, their sum, the sum of their squares, and some sums with random
signs. A table has one such row for each of several tensors.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from ..common.nested import SEQUENCES, plain

COUNT, SUM, SQUARES = 0, 1, 2
PROJECTIONS = slice(3, None)
_PERIOD = 1021
_SIGNS = np.random.RandomState(0).choice([-1.0, 1.0], (_PERIOD, 8))
_WIDTH = 3 + _SIGNS.shape[1]
_CHUNK = _PERIOD << 12


def sketch(tensor: Tensor, offset: int = 0) -> np.ndarray:
    """Return the sketch of a tensor. Those of its parts add up to it, if each is given its `offset` in the whole."""
    tensor = plain(tensor.detach()).to_dense()
    flat = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1)
    totals = np.zeros((2, _PERIOD))
    for chunk in flat.split(_CHUNK):
        rows = F.pad(chunk.float().nan_to_num(0, 0, 0), (0, -len(chunk) % _PERIOD)).view(-1, _PERIOD)
        totals += torch.stack([rows.sum(0), rows.square().sum(0)]).cpu().numpy()
    return np.array([len(flat), *totals.sum(1), *(np.roll(totals[0], offset) @ _SIGNS)])


def sketch_together(tensors: list[Tensor]) -> np.ndarray:
    """Return the sketch of the tensors, laid end to end."""
    total = np.zeros(_WIDTH)
    for tensor in tensors:
        total += sketch(tensor, int(total[COUNT]))
    return total


def numeric_fields(data: Any) -> list[Tensor]:
    """Return each tensor, array, image or number in an item or a batch. Text is left out, since paths may differ."""
    if isinstance(data, Tensor):
        return [] if data.is_nested or data.is_quantized or data.is_meta else [data]
    if isinstance(data, Mapping):
        data = list(data.values())
    if isinstance(data, SEQUENCES) and not all(isinstance(part, int | float) for part in data):
        return [field for part in data for field in numeric_fields(part)]
    is_numeric = isinstance(data, (int, float, *SEQUENCES)) or hasattr(data, "__array_interface__")
    if is_numeric and (array := np.asarray(data)).dtype.kind in "biuf":
        return [torch.from_numpy(array.astype(np.float32))]
    return []


def sketch_fields(data: object) -> list[np.ndarray]:
    """Return a sketch of each of the `numeric_fields` of an item or a batch."""
    return [sketch(field) for field in numeric_fields(data)]


def table(rows: list[np.ndarray]) -> Tensor:
    """Return sketches as one tensor, which a checkpoint can hold."""
    return torch.from_numpy(np.array(rows).reshape(-1, _WIDTH))


def distance(one: ArrayLike, other: ArrayLike, by_norm_only: bool = False) -> float:
    """Estimate the relative distance between the tensors of two sketches. For two tables, return the largest."""
    first, second = np.atleast_2d(np.asarray(one)), np.atleast_2d(np.asarray(other))
    if first.shape != second.shape or (first[:, COUNT] != second[:, COUNT]).any():
        return math.inf
    first, second = (np.nan_to_num(rows, posinf=0, neginf=0) for rows in (first, second))
    norms = np.sqrt([first[:, SQUARES], second[:, SQUARES]])
    apart = abs(norms[0] - norms[1])
    if not by_norm_only:
        apart = np.maximum(apart, np.sqrt(np.square(first - second)[:, PROJECTIONS].mean(1)))
    return float((apart / norms.max(0).clip(min=1e-30)).max(initial=0))
