"""A cheap summary of data and models, to tell whether two processes have the same."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd
from fastcore.foundation import L
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from ..common.nested import tensors_in
from ..compat.pytorch.torch_internals import uncompiled_name
from ..data.loader import source_for, unwrap

Fingerprint = dict[str, Any]  # by a name that can stand in a sentence

ITEMS = "the items of the {}, or their order"
STATISTICS = "the Normalize statistics of the {}"

_KNOWN_LIBRARIES = ("torch", "torchvision", "fastai", "fastcore", "fasttransform")
_MOST_NAMES, _MOST_ROWS, _MOST_OBJECTS = 100_000, 4096, 128  # beyond these, evenly spaced samples
# Where datasets keep what they hold. No item is loaded: that is slow, and may be random.
_CONTENTS = (
    *("items", "tls", "indices", "dataset", "datasets", "tensors", "samples", "imgs", "files", "paths"),
    *("data", "targets", "labels", "df", "x", "y", "X", "xs", "ys"),
)


def _sample(items: Any, most: int) -> Any:
    return items[:: max(1, len(items) // most)]


def _feed(digest: Any, obj: Any, known_only: bool, depth: int = 0) -> None:
    if isinstance(obj, Tensor | np.ndarray) and obj.dtype != object:
        digest.update(repr(tuple(obj.shape)).encode())
        # A few numbers from many rows tell an order best. Strides take them without copying the rest.
        most = [_MOST_NAMES if obj.ndim == 1 else _MOST_ROWS, *[3] * obj.ndim]
        some = obj[tuple(slice(None, None, max(1, size // n)) for size, n in zip(obj.shape, most))]
        digest.update((some.detach().cpu().double().numpy() if isinstance(some, Tensor) else some).tobytes())
    elif isinstance(obj, pd.DataFrame):
        rows = obj.iloc[:: max(1, len(obj) // _MOST_ROWS)]
        for column in (rows.index, *(rows.iloc[:, i] for i in range(rows.shape[1]))):
            _feed(digest, column.to_numpy(), known_only, depth)
    elif isinstance(obj, str | PurePath | int | float | np.generic):
        digest.update((obj.name if isinstance(obj, PurePath) else str(obj)).encode(errors="replace"))
    elif depth > 5:
        return
    elif isinstance(obj, Mapping):
        _feed(digest, list(obj.values()), known_only, depth + 1)
    elif isinstance(obj, list | tuple | range | np.ndarray) or type(obj) is L:
        items = obj.items if isinstance(obj, L) else obj
        if isinstance(items, list) and type(items) is not list:  # a dataset, whose own indexing would load items
            items = list.copy(items)
        digest.update(str(len(items)).encode())
        if len(items) and isinstance(items[0], str | PurePath | int | np.integer) and not isinstance(obj, tuple):
            names = [str(item) for item in _sample(items, _MOST_NAMES)]
            root = os.path.commonprefix(names).rfind(os.sep) + 1  # machines may keep the data in different folders
            digest.update("\0".join(name[root:] for name in names).encode(errors="replace"))
        else:
            for item in _sample(items, _MOST_OBJECTS if depth < 3 else 8):
                _feed(digest, item, known_only, depth + 1)
    elif not known_only or type(obj).__module__.partition(".")[0] in _KNOWN_LIBRARIES:
        for name in _CONTENTS:
            if name in getattr(obj, "__dict__", ()):
                _feed(digest, vars(obj)[name], known_only, depth + 1)


def _digest(obj: Any, known_only: bool) -> str:
    digest = hashlib.blake2b(digest_size=6)
    _feed(digest, obj, known_only)
    return digest.hexdigest()


def is_stream(dataset: Any) -> bool:
    """Whether a dataset is torch's iterable kind, which inherits a `__getitem__` that raises."""
    return isinstance(dataset, IterableDataset)


def _exact(values: Iterable[Any]) -> str:
    return hashlib.blake2b("\0".join(map(str, values)).encode(errors="replace"), digest_size=6).hexdigest()


def _vocab(dl: Any) -> str | None:
    try:
        vocab, classes = getattr(dl, "vocab", None), getattr(dl, "classes", None)
    except Exception:  # these are looked up through every transform, the user's too
        return None
    parts = [*(vocab if isinstance(vocab, Iterable) else ()), *(classes.values() if isinstance(classes, dict) else ())]
    words = [
        word for part in parts for word in ([part] if isinstance(part, str) or not isinstance(part, Iterable) else part)
    ]
    return f"{len(words)} words, {_exact(words)}" if words else None


def statistics(dl: Any) -> list[float]:
    """Some of the means and standard deviations that the loader's batch transforms hold."""
    transforms = getattr(getattr(dl, "__dict__", {}).get("after_batch"), "fs", ())
    held = [vars(transform).get(name) for transform in transforms for name in ("mean", "std")]
    return [value for tensor in tensors_in(held) for value in _sample(tensor.flatten(), 8).tolist()]


def of_loader(dl: Any, name: str, for_format_1: bool = False) -> Fingerprint:
    """A loader's items, vocab and statistics. `name` is what to call it in a message.

    The items are only those that torch's and fastai's classes hold, which are known to be no cache. Checkpoints of
    format 1 store this fingerprint with those of any class, so what it computes must stay as it is.
    """
    dl = unwrap(dl)
    source = source_for(dl, 0, 1, False, True)
    found: Fingerprint = {
        f"the vocab of the {name}": _vocab(dl),
        STATISTICS.format(name): statistics(dl),
    }
    if not source.presharded:
        dataset = getattr(dl, "dataset", dl)
        found[f"the size of the {name}"] = _size(dataset)
        found[ITEMS.format(name)] = _digest(dataset, known_only=not for_format_1)
    return found


def _size(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except TypeError:
        return None


def of_model(model: nn.Module) -> Fingerprint:
    """The names and shapes of a model's parameters and buffers."""
    tensors = {name: found for name, found in model.state_dict().items() if isinstance(found, Tensor)}
    shapes = [
        f"{uncompiled_name(name)} {'lazy' if nn.parameter.is_lazy(t) else tuple(t.shape)}"
        for name, t in tensors.items()
    ]
    return {"the model's layers": shapes}


def difference(one: Fingerprint, other: Fingerprint, tolerance: float = 1e-4) -> tuple[str, str, str] | None:
    """The first thing that differs, and what each side has."""
    for name in {**one, **other}:
        a, b = one.get(name), other.get(name)
        if isinstance(a, list) and isinstance(b, list):
            are_numbers = a and isinstance(a[0], float) and len(a) == len(b)
            if are_numbers and np.allclose(a, b, tolerance, tolerance / 100, equal_nan=True):
                continue  # computed on different devices
            a, b = next(((x, y) for x, y in zip([*a, "nothing more"], [*b, "nothing more"]) if x != y), (0, 0))
        if a != b:
            return name, str(a), str(b)
    return None


def describe(found: tuple[str, str, str], rank: int) -> str:
    """A sentence on a `difference` between rank 0 and `rank`."""
    name, first, other = found
    return f"The ranks disagree on {name}: rank 0 has {first} and rank {rank} has {other}."
