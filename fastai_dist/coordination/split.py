"""Splitting a collection between the ranks."""

import dis
import sys
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from copy import copy
from types import FrameType
from typing import Any

import numpy as np
import pandas as pd
import torch
from fastcore.foundation import L

from ..common.batching import rank_slice
from ..process.state import process_state
from . import gathers
from .alone import suspended_job

_SLICEABLE = (list, tuple, range, L, torch.Tensor, np.ndarray, pd.DataFrame, pd.Series)


def split_between_processes(inputs: Any, apply_padding: bool = False) -> Any:
    """Return this rank's part of `inputs`. The parts are contiguous, and differ in size by at most one.

    `with split_between_processes(x) as part:` works too, as in accelerate.

    Args:
        inputs: A list, tuple, range, `L`, tensor, array, DataFrame or Series, or a dict of these.
        apply_padding: Whether to fill up the shorter parts with the last item of `inputs`.

    Returns:
        The part, of the same type as `inputs`.

    Example:
        split_between_processes([1, 2, 3])  # [1, 2] on rank 0, and [3] on rank 1
    """
    if suspended_job():
        warnings.warn(
            "Inside run_alone() each rank is a world of one, so split_between_processes gives it all the inputs. To "
            "share them out, call it before entering run_alone().",
            stacklevel=2,
        )
    state = process_state()
    if gathers.is_needless():  # no gather would join the parts
        part = split(inputs, 0, 1, apply_padding)
    else:
        part = split(inputs, state.rank, state.world_size, apply_padding)
    return nullcontext(part) if _opens_a_with(sys._getframe(1)) else part  # noqa: SLF001


def _opens_a_with(caller: FrameType) -> bool:
    """Return whether the caller uses the result in a `with`. A list, which it may be, is no context manager."""
    ahead = [i.opname for i in dis.get_instructions(caller.f_code) if i.offset > caller.f_lasti and i.opname != "CALL"]
    return ahead[0] in ("SETUP_WITH", "BEFORE_WITH") or ahead[:2] == ["COPY", "LOAD_SPECIAL"]


def split(inputs: Any, rank: int, world_size: int, pad: bool = False) -> Any:
    """Return the part of `inputs` that `split_between_processes` gives to `rank`."""
    lengths = _lengths(inputs, "inputs")
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise ValueError(f"split_between_processes needs the values of a dict to be equally long, but {listed}.")
    count = next(iter(lengths.values()), 0)
    part = rank_slice(count, rank, world_size)
    longest = len(rank_slice(count, 0, world_size))
    return _take(inputs, part, padding=longest - len(part) if pad else 0)


def _lengths(inputs: Any, name: str) -> dict[str, int]:
    if isinstance(inputs, Mapping):
        return {n: size for key, value in inputs.items() for n, size in _lengths(value, f"{name}[{key!r}]").items()}
    if not isinstance(inputs, _SLICEABLE) or getattr(inputs, "ndim", 1) == 0:
        raise TypeError(
            f"split_between_processes cannot split {name}, of type {type(inputs).__name__}. Pass a list, tuple, "
            "range, L, tensor, array, DataFrame or Series, or a dict of these."
        )
    return {name: len(inputs)}


def _take(inputs: Any, part: range, padding: int) -> Any:
    if isinstance(inputs, Mapping):
        parts = {key: _take(value, part, padding) for key, value in inputs.items()}
        if not hasattr(inputs, "update"):
            return type(inputs)(parts)  # type: ignore[call-arg]
        result: Any = copy(inputs)
        result.update(parts)
        return result
    rows = getattr(inputs, "iloc", inputs) if isinstance(inputs, pd.DataFrame | pd.Series) else inputs
    if not padding:
        return rows[part.start : part.stop]
    picks = [*part, *[len(inputs) - 1] * padding]
    if isinstance(inputs, list | tuple | range):  # a range cannot repeat an item
        return (tuple if isinstance(inputs, tuple) else list)(inputs[i] for i in picks)
    return rows[picks]
