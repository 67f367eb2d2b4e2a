"""A summary of a loader's data that is stored in checkpoints, so later releases must compute the same.

No item is loaded: that is slow, and may be random. Floats are summarised by sums, which can be compared with a
tolerance, since another machine may round their preprocessing differently.
"""

import os
import re
import zlib
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd
import torch
from fastcore.foundation import L
from torch import Tensor

from ..data.loader import source_for, unwrap
from .describing import Description, class_of, describe, read_class, read_code, short_digest

ORDER = "the order of "
MEASURED = "the measured Normalize statistics"
_MAX_NUMBERS = 1 << 25  # of an array; beyond these limits, evenly spaced rows are taken
_MAX_NAMES = 1 << 21
_MAX_OBJECTS = 1 << 12
_MAX_DEPTH = 4
_USUAL_ATTRIBUTES = {"items", "tls", "samples", "data", "targets", "labels", "tensors"}
_NUMBERS = (int, float, np.integer, np.floating, np.bool_)
_Rows = np.ndarray  # a number for each row: floats, or integers that must be equal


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


def _columns(value: Any, name: str, depth: int = 0) -> Iterator[tuple[str, _Rows]]:
    """Each part of some data that has an entry for every item."""
    value = value.items if type(value) is L else value
    if _is_numeric(value):
        yield name, _of_array(value)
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


def _columns_of_items(items: Any, name: str, depth: int) -> Iterator[tuple[str, _Rows]]:
    first = items[0]
    if isinstance(first, str | PurePath):
        yield name, _of_names(items)
        return
    if isinstance(first, _NUMBERS):
        numbers = [item if isinstance(item, _NUMBERS) else 0 for item in _spaced(items, _MAX_NAMES)]
        yield name, _of_array(np.array(numbers))
        return
    some = _spaced(items, _MAX_OBJECTS)
    if any(type(item) is not type(first) for item in some):  # a cache that is partly filled, say
        return
    if len(items) <= 8 and (isinstance(items, tuple) or _is_dataset(first)):  # the parts of a dataset
        for index, item in enumerate(items):
            yield from _columns(item, f"{name}[{index}]", depth + 1)
    elif _is_numeric(first):
        most = _MAX_NUMBERS // max(1, int(np.prod(first.shape)))
        yield name, np.array([_of_array(item[None]).sum() for item in _spaced(some, most)])
    elif isinstance(first, Mapping) and all(item.keys() == first.keys() for item in some):
        for key in first:
            yield from _columns([item[key] for item in some], f"{name}[:, {key!r}]", depth + 1)
    elif isinstance(first, tuple | list) and len(first) <= 8 and all(len(item) == len(first) for item in some):
        for index in range(len(first)):
            yield from _columns([item[index] for item in some], f"{name}[:, {index}]", depth + 1)
    elif isinstance(first, list) and all(isinstance(token, int | float) for item in some for token in item[:64]):
        yield name, np.array([len(item) + _of_array(np.array([item[:64]], dtype=float)).sum() for item in some])


def _is_dataset(value: Any) -> bool:
    is_data = isinstance(value, Tensor | np.ndarray | Mapping | list | tuple | str)
    is_stream = isinstance(value, torch.utils.data.IterableDataset)
    return not is_data and hasattr(value, "__dict__") and (is_stream or hasattr(type(value), "__getitem__"))


def _data_attributes(dataset: Any) -> list[str]:
    """Where a dataset keeps its data, and not its caches."""
    info = read_class(class_of(dataset))
    may_cache = any(read_code(method.__code__).changes_containers for method in info.methods)
    wanted = info.arguments if may_cache else info.settings | info.arguments | _USUAL_ATTRIBUTES
    skipped = r"^_|cache|^splits$|^tfms$|^procs$|names$|^classes$"
    return sorted(name for name in wanted & vars(dataset).keys() if not re.search(skipped, name))


def _summarise(rows: _Rows) -> tuple[Any, Any]:
    """One value that does not depend on the order of the rows, and one that does."""
    if rows.dtype.kind == "i":
        return f"{zlib.crc32(np.sort(rows).tobytes()):08x}", f"{zlib.crc32(rows.tobytes()):08x}"
    sides = np.stack([rows.clip(min=0), -rows.clip(max=0)])  # sums without cancellation have a small relative error
    return [*sides.sum(1).tolist(), float(rows @ rows)], (sides @ _weights(len(rows))).tolist()


def _vocab(dl: Any) -> str:
    try:
        vocab, classes = getattr(dl, "vocab", None), getattr(dl, "classes", None)
        parts = [*(() if vocab is None else vocab)]
        parts += [classes[column] for column in sorted(classes)] if isinstance(classes, dict) else []
        words = [
            word for part in parts for word in (part if hasattr(part, "__iter__") and part != str(part) else [part])
        ]
    except Exception:  # these are looked up through every transform, the user's too
        return "unknown"
    return f"{len(words)} words, {short_digest(words)}"


def _transforms(dl: Any, name: str) -> Description:
    held = getattr(dl, "__dict__", {})
    dataset = getattr(held.get("dataset"), "__dict__", {})
    stages = {stage: held.get(stage) for stage in ("after_item", "before_batch", "after_batch")}
    stages.update({f"field {i}": vars(part).get("tfms") for i, part in enumerate(dataset.get("tls", ()))})
    stages["items"] = dataset.get("tfms", dataset.get("transform"))
    found: Description = {}
    for stage, pipeline in stages.items():
        parts = getattr(pipeline, "__dict__", {})
        transforms = list(parts.get("fs", parts.get("transforms", [pipeline] if callable(pipeline) else [])))
        kinds = [getattr(transform, "__name__", type(transform).__name__) for transform in transforms]
        found[f"the transforms of the {name} ({stage})"] = ", ".join(kinds) or "none"
        for index, (kind, transform) in enumerate(zip(kinds, transforms)):
            found.update(describe(transform, f"transform {index} ({kind}) of the {name} ({stage})"))
            found.update(_statistics(transform, name) if kind == "Normalize" else {})
    return found


def _statistics(normalize: Any, name: str) -> Description:
    """Those that were typed in have few digits. The others are of a batch that fastai picked at random."""
    given = (getattr(normalize, attribute, None) for attribute in ("mean", "std"))
    values = [value for part in given if part is not None for value in torch.as_tensor(part).flatten()[:8].tolist()]
    is_typed = np.allclose(values, np.round(values, 4), rtol=2e-7, atol=0)
    found = {f"the Normalize statistics of the {name}": values if is_typed else "those of a batch"}
    return found if is_typed else {**found, f"{MEASURED} of the {name}": values}


def summarise_loader(dl: Any, name: str) -> Description:
    """A loader's items, vocab and transforms. `name` is what to call it in a message."""
    dl = unwrap(dl)
    found: Description = {}
    dataset = getattr(dl, "dataset", dl)
    if not source_for(dl, 0, 1, False, True).presharded:
        try:
            found[f"the size of the {name}"] = len(dataset)
        except TypeError:
            found[f"the size of the {name}"] = "no length"
        for part, rows in _columns(dataset, "dataset"):
            items = f"the items of the {name} ({part})"
            found[items], order = _summarise(rows)
            if len(rows) and rows.min() != rows.max():  # a constant column cannot follow the others into a new order
                found[ORDER + items] = order
        if read_class(class_of(dataset)).methods:  # the user's own __getitem__
            found.update(describe(dataset, f"the {name}"))
    return {**found, f"the vocab of the {name}": _vocab(dl), **_transforms(dl, name)}
