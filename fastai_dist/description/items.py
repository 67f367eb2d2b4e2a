"""Summarising what a dataset holds without loading an item, which is slow and may be random.

The dataset is taken apart into columns, each with one number for each item. Floats are summarised by sums, which can be
compared with a tolerance, since another machine may round their preprocessing differently.
"""

import math
import os
import sys
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from fastcore.foundation import L
from torch import Tensor

from ..common.compare import Description

_MAX_DEPTH = 4
_MAX_PARTS = 8  # a sequence of up to this length may be the fields of an item, or the parts of a dataset
_MAX_FILES = 1 << 10
_BYTES_PER_FILE = 1 << 16
_NUMBERS = (int, float, np.integer, np.floating, np.bool_)


class Scope(NamedTuple):
    """How much of a dataset is looked at. Beyond a limit, evenly spaced rows are taken."""

    numbers: int  # of an array
    per_dimension: int  # of a row of an array
    scalars: int  # of a list of numbers or names
    objects: int  # of any other list
    table_rows: int  # of a DataFrame
    packages: tuple[str, ...] | None  # whose dataset classes are looked into; None for all


THOROUGH = Scope(1 << 25, sys.maxsize, 1 << 21, 1 << 12, sys.maxsize, None)  # what checkpoints store
# For each fit and evaluation. A dataset class of any other package may hold a cache, which differs between ranks.
QUICK = Scope(1 << 17, 4, 1 << 17, 1 << 7, 1 << 12, ("torch", "torchvision", "fastai", "fastcore", "fasttransform"))


class Column(NamedTuple):
    """A part of a dataset that has an entry for every item."""

    name: str  # the expression that leads to it, such as "dataset.tensors[0]"
    rows: np.ndarray  # a number for each entry: floats, or integers that must be equal
    texts: Any = None  # the entries themselves, if they are text or paths


def length(sized: Any) -> int | None:
    """Return `len(sized)`, or None if it has no length."""
    try:
        return len(sized)
    except TypeError:
        return None


def columns_of(dataset: object, scope: Scope = THOROUGH) -> list[Column]:
    """Return the columns of a dataset."""
    return list(_columns(dataset, "dataset", scope, depth=0))


def summarise(columns: list[Column]) -> Description:
    """Describe each column's values as "items/<column>" and, unless they are all equal, their order as "order/..."."""
    found = {}
    for name, rows, _ in columns:
        found[f"items/{name}"], order = _summarise(rows)
        if len(rows) and rows.min() != rows.max():
            found[f"order/{name}"] = order
    return found


def summarise_files(columns: list[Column]) -> Description:
    """Describe each column of file names as "files/<column>": a digest of the sizes and first bytes of some files."""
    found = {}
    for name, rows, texts in columns:
        if texts is not None and os.path.isfile(str(texts[0])[:1024]):
            files = _spaced(texts, THOROUGH.scalars)
            chosen = [str(files[index]) for index in np.argsort(rows, kind="stable")[:_MAX_FILES]]  # in any order
            with ThreadPoolExecutor(16) as pool:  # a network disk is slow to answer
                summaries = list(pool.map(_summarise_file, chosen))
            found[f"files/{name}"] = f"{zlib.crc32(repr(summaries).encode()):08x}"
    return found


def row_keys(columns: list[Column], count: int) -> np.ndarray | None:
    """Return a number for each of `count` items, by which it can be found when the dataset is in another order."""
    complete = [column.rows.astype(float) for column in columns if len(column.rows) == count]
    scaled = [rows / (abs(rows).max() or 1) for rows in complete]
    return _weights(len(complete)) @ np.array(scaled) if complete else None


def _columns(value: Any, name: str, scope: Scope, depth: int) -> Iterator[Column]:
    value = value.items if type(value) is L else value
    if _is_numeric(value):
        yield Column(name, _row_sums(value, scope))
    elif isinstance(value, pd.DataFrame):
        table = value.iloc[:: _stride(len(value), scope.table_rows)]
        for index, label in enumerate(table.columns):
            yield from _columns(table.iloc[:, index], f"{name}[{label!r}]", scope, depth)
    elif isinstance(value, pd.Series):
        yield from _columns(value.to_numpy(), name, scope, depth)
    elif depth > _MAX_DEPTH:
        return
    elif isinstance(value, list | tuple | range | np.ndarray):
        if isinstance(value, list) and type(value) is not list:  # a dataset, whose own indexing would load items
            value = list.copy(value)
        if len(value):
            yield from _columns_of_items(value, name, scope, depth)
    elif _is_dataset(value) and (scope.packages is None or type(value).__module__.partition(".")[0] in scope.packages):
        for attribute in _data_attributes(value):
            yield from _columns(vars(value)[attribute], f"{name}.{attribute}", scope, depth + 1)


def _columns_of_items(items: Any, name: str, scope: Scope, depth: int) -> Iterator[Column]:
    first = items[0]
    if isinstance(first, str | PurePath):
        yield Column(name, _text_checksums(_spaced(items, scope.scalars)), items)
        return
    if isinstance(first, _NUMBERS):
        numbers = [item if isinstance(item, _NUMBERS) else 0 for item in _spaced(items, scope.scalars)]
        yield Column(name, _row_sums(np.array(numbers), scope))
        return
    some = _spaced(items, scope.objects)
    if any(type(item) is not type(first) for item in some):  # a cache that is partly filled, say
        return
    if len(items) <= _MAX_PARTS and (isinstance(items, tuple) or _is_dataset(first)):
        for index, item in enumerate(items):
            yield from _columns(item, f"{name}[{index}]", scope, depth + 1)
    elif _is_numeric(first):
        width = math.prod(min(size, scope.per_dimension) for size in first.shape)
        some = _spaced(some, scope.numbers // max(1, width))
        yield Column(name, np.array([_row_sums(item[None], scope).sum() for item in some]))
    elif isinstance(first, Mapping) and all(item.keys() == first.keys() for item in some):
        for key in first:
            yield from _columns([item[key] for item in some], f"{name}[:, {key!r}]", scope, depth + 1)
    elif isinstance(first, tuple | list) and len(first) <= _MAX_PARTS and {len(item) for item in some} == {len(first)}:
        for index in range(len(first)):
            yield from _columns([item[index] for item in some], f"{name}[:, {index}]", scope, depth + 1)
    elif isinstance(first, list) and all(isinstance(token, int | float) for item in some for token in item[:64]):
        sums = [len(item) + _row_sums(np.array([item[:64]], dtype=float), scope).sum() for item in some]
        yield Column(name, np.array(sums))


def _is_numeric(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.layout is torch.strided and not (value.is_complex() or value.is_meta or value.is_quantized)
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def _is_dataset(value: object) -> bool:
    is_data = isinstance(value, Tensor | np.ndarray | Mapping | list | tuple | str)
    is_stream = isinstance(value, torch.utils.data.IterableDataset)
    return not is_data and hasattr(value, "__dict__") and (is_stream or hasattr(type(value), "__getitem__"))


def _data_attributes(dataset: object) -> list[str]:
    """Return the names of the attributes that have an entry for each item, or are a few such parts."""
    count = length(dataset) or 0

    def is_data(value: object) -> bool:
        if isinstance(value, str | torch.nn.Module) or (size := length(value)) is None:
            return False
        return size >= count or (_is_dataset(value) and type(value) is not L)

    def has_data_parts(value: Any) -> bool:
        return type(value) in (list, tuple, L) and 0 < len(value) <= _MAX_PARTS and is_data(value[0])

    # fastai's `splits` are those of the other sets too.
    attributes = {name: value for name, value in vars(dataset).items() if name != "splits"}
    return sorted(name for name, value in attributes.items() if is_data(value) or has_data_parts(value))


def _stride(count: int, limit: int) -> int:
    return max(1, -(-count // max(1, limit)))


def _spaced(rows: Any, limit: int) -> Any:
    """Return up to `limit` evenly spaced rows."""
    return rows[:: _stride(len(rows), limit)]


def _weights(count: int) -> np.ndarray:
    """Return fixed numbers from 1 to 2, without a period."""
    return 1 + (np.arange(count) * 0.6180339887498949) % 1


def _row_sums(array: Any, scope: Scope) -> np.ndarray:
    """Return a weighted sum of each row. That of integers is exact, so that one label among millions counts."""
    array = array if array.ndim else array[None]
    strides = [_stride(size, scope.per_dimension) for size in array.shape[1:]]
    if any(stride > 1 for stride in strides):
        array = array[tuple(slice(None, None, stride) for stride in (1, *strides))]
    width = max(1, math.prod(array.shape[1:]))
    array = _spaced(array, scope.numbers // width)
    is_exact = not (array.is_floating_point() if isinstance(array, Tensor) else array.dtype.kind == "f")
    weights = (_weights(width) * (1 << 24)).astype(np.int64) if is_exact else _weights(width)
    step = max(1, (1 << 20) // width)
    sums = [np.zeros(0, weights.dtype)]
    for start in range(0, len(array), step):
        block = array[start : start + step]
        if isinstance(block, Tensor):
            block = block.detach().cpu().to(torch.int64 if is_exact else torch.float64).numpy()
        block = block.astype(weights.dtype, copy=False)
        if not is_exact:
            block = np.where(np.isfinite(block), block, 0)
        sums.append(block.reshape(len(block), -1) @ weights[: block[0].size])
    return np.concatenate(sums)


def _text_checksums(values: Any) -> np.ndarray:
    texts = [str(value)[:1024] for value in values]
    root = os.path.commonprefix(texts).rfind(os.sep) + 1  # machines may keep the data in different folders
    return np.array([zlib.crc32(text[root:].encode(errors="replace")) for text in texts], dtype=np.int64)


def _summarise(rows: np.ndarray) -> tuple[Any, Any]:
    """Return one value that does not depend on the order of the rows, and one that does."""
    if rows.dtype.kind == "i":
        return f"{zlib.crc32(np.sort(rows).tobytes()):08x}", f"{zlib.crc32(rows.tobytes()):08x}"
    sides = np.stack([rows.clip(min=0), -rows.clip(max=0)])  # sums without cancellation have a small relative error
    return [*sides.sum(1).tolist(), float(rows @ rows)], (sides @ _weights(len(rows))).tolist()


def _summarise_file(path: str) -> tuple[int, int] | None:
    try:
        with open(path, "rb") as file:
            return os.fstat(file.fileno()).st_size, zlib.crc32(file.read(_BYTES_PER_FILE))
    except (OSError, ValueError):  # the loader may skip it
        return None
