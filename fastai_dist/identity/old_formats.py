"""Comparing a fit with a checkpoint of format 1 or 2. Those hold no dry run, and have phrases for their keys.

This file recomputes what those formats stored, so what it computes must never change.
"""

import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd
from fastai.callback.core import Callback
from fastai.learner import Learner
from fastcore.foundation import L
from torch import Tensor

from ..common.compare import Description, differences
from ..compat.pytorch.torch_internals import uncompiled, uncompiled_name
from ..description.items import length
from ..description.loaders import is_presharded, statistics, stored_digest
from ..model.owned import is_stock
from .comparison import FitDifferences, compare_facts
from .labels import label
from .record import FitInspector

# Where format 1 looked for a dataset's data.
_DATA_ATTRIBUTES = (
    *("items", "tls", "indices", "dataset", "datasets", "tensors", "samples", "imgs", "files", "paths"),
    *("data", "targets", "labels", "df", "x", "y", "X", "xs", "ys"),
)
_MAX_NAMES, _MAX_ROWS, _MAX_OBJECTS = 100_000, 4096, 128


def by_key(saved: Description, keys: Iterable[str]) -> Description:
    """Return what an old checkpoint has for these keys of today's."""
    return {key: saved[label(key)] for key in keys if label(key) in saved}


def compare(state: dict[str, Any], now: FitInspector) -> FitDifferences:
    """Compare the fit with the checkpoint whose `state` this is."""
    return _compare_format_1(state["fingerprint"], now) if state["format"] == 1 else _compare_format_2(state, now)


def _compare_format_2(state: dict[str, Any], now: FitInspector) -> FitDifferences:
    saved = {name: value for name, value in state["experiment"].items() if name not in state["volatile"]}
    saved_facts = by_key(saved, now.facts)
    if any(not is_stock(cb) and Callback not in type(cb).__bases__ for cb in now.learn.cbs):
        saved_facts.pop("callbacks", None)  # it has the names of the user's subclasses
    result = compare_facts(saved_facts, now.facts, state["circumstances"], now.circumstances)
    has_other_ranks = state["circumstances"]["world_size"] != now.circumstances["world_size"]
    for difference in differences(saved, _format_2_settings(now.learn)):
        result.add(difference, is_tolerated=has_other_ranks and not isinstance(difference.found, str))
    return result


def _format_2_settings(learn: Learner) -> Description:
    """Describe the classes and the numeric attributes of the layers and the loss."""
    modules = {uncompiled_name(name): m for name, m in learn.model.named_modules() if uncompiled(m) is m}
    named = {f"the model's layer {name}" if name else "the model": module for name, module in modules.items()}
    found: Description = {}
    for name, obj in {**named, "the loss function": learn.loss_func}.items():
        if name in named:
            found[name] = type(obj).__name__.removeprefix("FSDP")
        attributes = getattr(obj, "__dict__", {})
        found.update({f"{key} of {name}": value for key, value in attributes.items() if type(value) in (int, float)})
    return found


def _compare_format_1(saved: Description, now: FitInspector) -> FitDifferences:
    found = {label(key): value for key, value in now.facts.items()}
    for name, dl in now.loaders.items():
        found[f"the vocab of the {name} set"] = _format_1_vocab(dl)
        found[f"the Normalize statistics of the {name} set"] = statistics(dl)
        if not is_presharded(dl):
            dataset = getattr(dl, "dataset", dl)
            hashed = hashlib.blake2b(digest_size=6)
            _hash_format_1_data(hashed, dataset, depth=0)
            found[f"the size of the {name} set"] = length(dataset)
            found[f"the items of the {name} set, or their order"] = hashed.hexdigest()
    result = FitDifferences([], [])
    for difference in differences(saved, found):
        result.add(difference, is_tolerated=difference.key.startswith("the Normalize statistics"))  # may be measured
    return result


def _format_1_vocab(dl: object) -> str | None:
    try:
        vocab, classes = getattr(dl, "vocab", None), getattr(dl, "classes", None)
    except Exception:  # these are looked up through every transform, the user's too
        return None
    parts = [*(vocab if isinstance(vocab, Iterable) else ()), *(classes.values() if isinstance(classes, dict) else ())]
    words = [
        word for part in parts for word in ([part] if isinstance(part, str) or not isinstance(part, Iterable) else part)
    ]
    return f"{len(words)} words, {stored_digest(map(str, words))}" if words else None


def _hash_format_1_data(hashed: hashlib.blake2b, obj: Any, depth: int) -> None:
    if isinstance(obj, Tensor | np.ndarray) and obj.dtype != object:
        hashed.update(repr(tuple(obj.shape)).encode())
        limits = [_MAX_NAMES if obj.ndim == 1 else _MAX_ROWS, *[3] * obj.ndim]
        some = obj[tuple(_spacing(size, limit) for size, limit in zip(obj.shape, limits))]
        hashed.update((some.detach().cpu().double().numpy() if isinstance(some, Tensor) else some).tobytes())
    elif isinstance(obj, pd.DataFrame):
        rows = obj.iloc[_spacing(len(obj), _MAX_ROWS)]
        for column in (rows.index, *(rows.iloc[:, i] for i in range(rows.shape[1]))):
            _hash_format_1_data(hashed, column.to_numpy(), depth)
    elif isinstance(obj, str | PurePath | int | float | np.generic):
        hashed.update((obj.name if isinstance(obj, PurePath) else str(obj)).encode(errors="replace"))
    elif depth > 5:
        return
    elif isinstance(obj, Mapping):
        _hash_format_1_data(hashed, list(obj.values()), depth + 1)
    elif isinstance(obj, list | tuple | range | np.ndarray) or type(obj) is L:
        items = obj.items if isinstance(obj, L) else obj
        if isinstance(items, list) and type(items) is not list:  # a dataset, whose own indexing would load items
            items = list.copy(items)
        hashed.update(str(len(items)).encode())
        if len(items) and isinstance(items[0], str | PurePath | int | np.integer) and not isinstance(obj, tuple):
            names = [str(item) for item in items[_spacing(len(items), _MAX_NAMES)]]
            root = os.path.commonprefix(names).rfind(os.sep) + 1
            hashed.update("\0".join(name[root:] for name in names).encode(errors="replace"))
        else:
            for item in items[_spacing(len(items), _MAX_OBJECTS if depth < 3 else 8)]:
                _hash_format_1_data(hashed, item, depth + 1)
    else:
        for name in _DATA_ATTRIBUTES:
            if name in getattr(obj, "__dict__", ()):
                _hash_format_1_data(hashed, vars(obj)[name], depth + 1)


def _spacing(count: int, limit: int) -> slice:
    return slice(None, None, max(1, count // limit))
