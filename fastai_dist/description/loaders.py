"""Describing a loader's settings, vocab and normalisation statistics. A loader may be of any class."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ..common.compare import Description
from ..common.nested import tensors_in
from ..data.loader import source_for


class Normalizer(NamedTuple):
    """A `Normalize` transform of a loader."""

    transform: object
    statistics: list[float]
    is_measured: bool  # on a batch that fastai picked at random, as opposed to typed in by the user


def stored_digest(texts: Iterable[str]) -> str:
    """Return the short digest of some texts that checkpoints store. For any other use, see `common.digest`."""
    return hashlib.blake2b("\0".join(texts).encode(errors="replace"), digest_size=6).hexdigest()


def is_presharded(dl: Any, training: bool = True) -> bool:
    """Return whether the loader has this rank's data only, in training or else in an evaluation."""
    return source_for(dl, 0, 1, split_batches=False, training=training).presharded


def of_batching(dl: Any, world_size: int, split_batches: bool) -> Description:
    """Describe the global batch size of a training loader, and whether it shuffles and drops its last batch."""
    attributes = getattr(dl, "__dict__", {})
    size = source_for(dl, 0, world_size, split_batches, training=True).size
    settings = {f"loader/{setting}": str(attributes.get(setting)) for setting in ("shuffle", "drop_last")}
    return {"batch_size": int(size), **settings} if size else settings


def vocab(dl: Any) -> str:
    """Return the size and a digest of the loader's vocab, with the categories of a table's columns."""
    try:
        found, classes = getattr(dl, "vocab", None), getattr(dl, "classes", None)
        parts = [*(() if found is None else found)]
        parts += [classes[column] for column in sorted(classes)] if isinstance(classes, dict) else []
        words = [
            word for part in parts for word in (part if hasattr(part, "__iter__") and part != str(part) else [part])
        ]
    except Exception:  # these are looked up through every transform, the user's too
        return "unknown"
    return f"{len(words)} words, {stored_digest(map(str, words))}"


def statistics(dl: Any) -> list[float]:
    """Return some of the values in the `mean` and `std` tensors of any of the loader's batch transforms."""
    held = [vars(transform).get(name) for transform in _batch_transforms(dl) for name in ("mean", "std")]
    flat = [tensor.flatten() for tensor in tensors_in(held)]
    return [value for tensor in flat for value in tensor[:: max(1, len(tensor) // 8)].tolist()]


def normalizers(dl: Any) -> Iterator[Normalizer]:
    """Yield the loader's `Normalize` transforms."""
    for transform in _batch_transforms(dl):
        if type(transform).__name__ == "Normalize":
            given = [getattr(transform, name, None) for name in ("mean", "std")]
            values = [x for part in given if part is not None for x in torch.as_tensor(part).flatten()[:8].tolist()]
            has_few_digits = np.allclose(values, np.round(values, 4), rtol=2e-7, atol=0)
            yield Normalizer(transform, values, is_measured=not has_few_digits)


def of_normalize(dl: Any, name: str) -> Description:
    """Describe the statistics of the loader's `Normalize`. `name` is "training" or "validation"."""
    found: Description = {}
    for normalizer in normalizers(dl):
        if normalizer.is_measured:
            found[f"normalize/{name}"] = "those of a batch"
            found[f"measured/{name}"] = normalizer.statistics
        else:
            found[f"normalize/{name}"] = normalizer.statistics
    return found


def _batch_transforms(dl: Any) -> Iterable[object]:
    return getattr(getattr(dl, "__dict__", {}).get("after_batch"), "fs", ())
