"""Comparing the data that the ranks have loaded, some fields of which may be random."""

from collections.abc import Callable

import numpy as np
import torch

from ..common.nested import plain
from ..description.sketch import distance, numeric_fields, sketch, table
from ..process.job import Job

Samples = dict[str, np.ndarray]  # tables of sketches, by the name of the data

_MAX_VALUES = 1 << 14  # of each field
_ROUNDING = 1e-4  # the ranks may have different devices


def summarise(data: object) -> np.ndarray:
    """Return a table with a sketch of each dense field of an item or a batch. Of a large field, it samples values."""
    fields = [plain(field).flatten() for field in numeric_fields(data) if field.layout is torch.strided]
    return table([sketch(field[:: len(field) // _MAX_VALUES | 1]) for field in fields]).numpy()


def find_differing(
    job: Job, what: str, own: Samples, load_again: Callable[[], Samples], no_timeout: bool = False
) -> list[str]:
    """Return the names of the samples that differ between the ranks, and not by chance. Every rank must call this.

    If any differ, every rank loads them a second time, to find the fields that are random whatever the seed.
    """
    firsts = job.all_gather_object(what, own, no_timeout=no_timeout)
    names = [name for name in own if not _all_match([first[name] for first in firsts])]
    if not names:
        return []
    seconds = job.all_gather_object(f"{what}, again", load_again(), no_timeout=no_timeout)
    return [name for name in names if _differ_repeatably([(a[name], b[name]) for a, b in zip(firsts, seconds)])]


def _all_match(tables: list[np.ndarray]) -> bool:
    return all(distance(tables[0], other) <= _ROUNDING for other in tables[1:])


def _differ_repeatably(readings: list[tuple[np.ndarray, np.ndarray]]) -> bool:
    """Return whether the ranks differ in a field that each has read the same twice. `readings` has a pair per rank."""
    if any(len(first) != len(second) for first, second in readings):
        return False
    if len({len(first) for first, _ in readings}) > 1:
        return all(_all_match([first, second]) for first, second in readings)
    fields = range(len(readings[0][0]))
    repeatable = [i for i in fields if all(_all_match([first[i], second[i]]) for first, second in readings)]
    return not _all_match([first[repeatable] for first, _ in readings])
