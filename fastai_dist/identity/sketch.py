"""Sketches: a few numbers that stand for a tensor. Unlike digests, they tell how far apart two tensors are.

They are stored in checkpoints, so later releases must compute the same.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.nested import SEQUENCES, plain

# A sketch is a row of the count of the values, their sum, the sum of their squares, and some sums with random signs.
COUNT, SUM, SQUARES = 0, 1, 2
PROJECTIONS = slice(3, None)
_PERIOD = 1021
_SIGNS = np.random.RandomState(0).choice([-1.0, 1.0], (_PERIOD, 8))
WIDTH = 3 + _SIGNS.shape[1]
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
    total = np.zeros(WIDTH)
    for tensor in tensors:
        total += sketch(tensor, int(total[COUNT]))
    return total


def sketch_fields(data: Any) -> list[np.ndarray]:
    """Return a sketch of each tensor, array, image or number in `data`. Text is left out, since paths may change."""
    if isinstance(data, Tensor):
        return [] if data.is_nested or data.is_quantized or data.is_meta else [sketch(data)]
    if isinstance(data, Mapping):
        data = list(data.values())
    if isinstance(data, SEQUENCES) and not all(isinstance(part, int | float) for part in data):
        return [row for part in data for row in sketch_fields(part)]
    is_numeric = isinstance(data, (int, float, *SEQUENCES)) or hasattr(data, "__array_interface__")
    if is_numeric and (array := np.asarray(data)).dtype.kind in "biuf":
        return [sketch(torch.from_numpy(array.astype(np.float32)))]
    return []


def table(rows: list[np.ndarray]) -> Tensor:
    """Return sketches as one tensor, which a checkpoint can hold."""
    return torch.from_numpy(np.array(rows).reshape(-1, WIDTH))


def distance(one: Any, other: Any, by_norm_only: bool = False) -> float:
    """Estimate the largest relative distance between the tensors of two tables of sketches, row by row."""
    one, other = np.atleast_2d(np.asarray(one)), np.atleast_2d(np.asarray(other))
    if one.shape != other.shape or (one[:, COUNT] != other[:, COUNT]).any():
        return math.inf
    one, other = (np.nan_to_num(rows, posinf=0, neginf=0) for rows in (one, other))
    norms = np.sqrt([one[:, SQUARES], other[:, SQUARES]])
    apart = abs(norms[0] - norms[1])
    if not by_norm_only:
        apart = np.maximum(apart, np.sqrt(np.square(one - other)[:, PROJECTIONS].mean(1)))
    return float((apart / norms.max(0).clip(min=1e-30)).max(initial=0))
