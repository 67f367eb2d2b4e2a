"""A digest of what a dataset holds, which is stored in checkpoints, so later releases must compute the same.

No item is loaded: that is slow, and may be random. Floats are summarised by sums, which can be compared with a
tolerance, since another machine may round their preprocessing differently.
"""

import os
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

_MAX_NUMBERS = 1 << 25  # of an array; beyond these limits, evenly spaced rows are taken
_MAX_NAMES = 1 << 21
_MAX_OBJECTS = 1 << 12
_MAX_DEPTH = 4
_MAX_FILES = 1 << 10
_FILE_BYTES = 1 << 16  # that are read of each
_NUMBERS = (int, float, np.integer, np.floating, np.bool_)
_Rows = np.ndarray  # a number for each row: floats, or integers that must be equal


class Column(NamedTuple):
    """A part of some data that has an entry for every item."""

    name: str  # the way to it, such as "dataset.tensors[0]"
    rows: _Rows
    names: Any = None  # the entries themselves, if they are text or paths


def _spaced(rows: Any, most: int) -> Any:
    return rows[:: max(1, -(-len(rows) // max(1, most)))]


def _weights(count: int) -> np.ndarray:
    """Fixed numbers from 1 to 2, without a period."""
    return 1 + (np.arange(count) * 0.6180339887498949) % 1


def _of_array(array: Any) -> _Rows:
    """A weighted sum of each row. That of integers is exact, so that one label among millions counts."""
    width = max(1, int(np.prod(array.shape[1:])))
    array = _spaced(array if array.ndim else array[None], _MAX_NUMBERS // width)
    is_exact = not (array.is_floating_point() if isinstance(array, Tensor) else array.dtype.kind == "f")
    weights = (_weights(width) * (1 << 24)).astype(np.int64) if is_exact else _weights(width)
    step = max(1, (1 << 20) // width)
    sums = [np.zeros(0, weights.dtype)]
    for start in range(0, len(array), step):
        block = array[start : start + step]
        if isinstance(block, Tensor):
            block = block.detach().cpu().to(torch.int64 if is_exact else torch.float64).numpy()
        block = np.nan_to_num(block.astype(weights.dtype, copy=False), posinf=0, neginf=0)
        sums.append(block.reshape(len(block), -1) @ weights[: block[0].size])
    return np.concatenate(sums)


def _is_numeric(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.layout is torch.strided and not (value.is_complex() or value.is_meta or value.is_quantized)
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def _of_names(values: Any) -> _Rows:
    names = [str(value)[:1024] for value in _spaced(values, _MAX_NAMES)]
    root = os.path.commonprefix(names).rfind(os.sep) + 1  # machines may keep the data in different folders
    return np.array([zlib.crc32(name[root:].encode(errors="replace")) for name in names], dtype=np.int64)


def _columns(value: Any, name: str, depth: int = 0) -> Iterator[Column]:
    """Each part of some data that has an entry for every item."""
    value = value.items if type(value) is L else value
    if _is_numeric(value):
        yield Column(name, _of_array(value))
    elif isinstance(value, pd.DataFrame):
        for index, label in enumerate(value.columns):
            yield from _columns(value.iloc[:, index], f"{name}[{label!r}]", depth)
    elif isinstance(value, pd.Series):
        yield from _columns(value.to_numpy(), name, depth)
    elif isinstance(value, list | tuple | range | np.ndarray):
        is_dataset = isinstance(value, list) and type(value) is not list  # whose own indexing would load items
        if depth <= _MAX_DEPTH and len(items := list.copy(value) if is_dataset else value):  # type: ignore[arg-type]
            yield from _columns_of_items(items, name, depth)
    elif depth <= _MAX_DEPTH and _is_dataset(value):
        for attribute in _data_attributes(value):
            yield from _columns(vars(value)[attribute], f"{name}.{attribute}", depth + 1)


def _columns_of_items(items: Any, name: str, depth: int) -> Iterator[Column]:
    first = items[0]
    if isinstance(first, str | PurePath):
        yield Column(name, _of_names(items), items)
        return
    if isinstance(first, _NUMBERS):
        numbers = [item if isinstance(item, _NUMBERS) else 0 for item in _spaced(items, _MAX_NAMES)]
        yield Column(name, _of_array(np.array(numbers)))
        return
    some = _spaced(items, _MAX_OBJECTS)
    if any(type(item) is not type(first) for item in some):  # a cache that is partly filled, say
        return
    if len(items) <= 8 and (isinstance(items, tuple) or _is_dataset(first)):  # the parts of a dataset
        for index, item in enumerate(items):
            yield from _columns(item, f"{name}[{index}]", depth + 1)
    elif _is_numeric(first):
        most = _MAX_NUMBERS // max(1, int(np.prod(first.shape)))
        yield Column(name, np.array([_of_array(item[None]).sum() for item in _spaced(some, most)]))
    elif isinstance(first, Mapping) and all(item.keys() == first.keys() for item in some):
        for key in first:
            yield from _columns([item[key] for item in some], f"{name}[:, {key!r}]", depth + 1)
    elif isinstance(first, tuple | list) and len(first) <= 8 and all(len(item) == len(first) for item in some):
        for index in range(len(first)):
            yield from _columns([item[index] for item in some], f"{name}[:, {index}]", depth + 1)
    elif isinstance(first, list) and all(isinstance(token, int | float) for item in some for token in item[:64]):
        sums = [len(item) + _of_array(np.array([item[:64]], dtype=float)).sum() for item in some]
        yield Column(name, np.array(sums))


def _is_dataset(value: Any) -> bool:
    is_data = isinstance(value, Tensor | np.ndarray | Mapping | list | tuple | str)
    is_stream = isinstance(value, torch.utils.data.IterableDataset)
    return not is_data and hasattr(value, "__dict__") and (is_stream or hasattr(type(value), "__getitem__"))


def _length(value: Any) -> int:
    try:
        return len(value)
    except TypeError:
        return -1


def _data_attributes(dataset: Any) -> list[str]:
    """The attributes that have an entry for each item, or hold such data."""
    count = _length(dataset)

    def is_data(value: Any) -> bool:
        if isinstance(value, str | torch.nn.Module):
            return False
        return _length(value) >= (0 if _is_dataset(value) and type(value) is not L else max(count, 0))

    def holds_data(value: Any) -> bool:
        return type(value) in (list, tuple, L) and 0 < len(value) <= 8 and is_data(value[0])

    held = {name: value for name, value in vars(dataset).items() if name != "splits"}  # fastai's, of the other sets too
    return sorted(name for name, value in held.items() if is_data(value) or holds_data(value))


def _summarise(rows: _Rows) -> tuple[Any, Any]:
    """One value that does not depend on the order of the rows, and one that does."""
    if rows.dtype.kind == "i":
        return f"{zlib.crc32(np.sort(rows).tobytes()):08x}", f"{zlib.crc32(rows.tobytes()):08x}"
    sides = np.stack([rows.clip(min=0), -rows.clip(max=0)])  # sums without cancellation have a small relative error
    return [*sides.sum(1).tolist(), float(rows @ rows)], (sides @ _weights(len(rows))).tolist()


def columns_of(dataset: Any) -> list[Column]:
    """The columns of a dataset."""
    return list(_columns(dataset, "dataset"))


def summarise(columns: list[Column]) -> dict[str, Any]:
    """Return "items/<column>", and "order/<column>" unless it is constant, and so cannot show a new order."""
    found = {}
    for name, rows, _ in columns:
        found[f"items/{name}"], order = _summarise(rows)
        if len(rows) and rows.min() != rows.max():
            found[f"order/{name}"] = order
    return found


def summarise_files(columns: list[Column]) -> dict[str, str]:
    """Return "files/<column>" for the columns that name files: a digest of the sizes and beginnings of some."""
    found = {}
    for name, rows, names in columns:
        if names is not None and os.path.isfile(str(names[0])[:1024]):
            files = _spaced(names, _MAX_NAMES)
            chosen = [str(files[index]) for index in np.argsort(rows, kind="stable")[:_MAX_FILES]]  # in any order
            with ThreadPoolExecutor(16) as pool:  # a network disk is slow to answer
                found[f"files/{name}"] = f"{zlib.crc32(repr(list(pool.map(_of_file, chosen))).encode()):08x}"
    return found


def _of_file(path: str) -> tuple[int, int] | None:
    try:
        with open(path, "rb") as file:
            return os.fstat(file.fileno()).st_size, zlib.crc32(file.read(_FILE_BYTES))
    except (OSError, ValueError):  # the loader may skip it
        return None


def row_keys(columns: list[Column], count: int) -> np.ndarray | None:
    """A number for each item, by which it can be found again when the dataset is in another order."""
    whole = [column.rows.astype(float) for column in columns if len(column.rows) == count]
    scaled = [rows / (abs(rows).max() or 1) for rows in whole]
    return _weights(len(whole)) @ np.array(scaled) if whole else None
