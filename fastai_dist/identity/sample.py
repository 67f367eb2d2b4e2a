"""Taking a seeded sample of a loader's items and batches, which depends on neither the ranks nor the batch size."""

import io
import queue
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from fastai.data.load import DataLoader
from fastai.text.data import LMDataLoader
from fastai.torch_core import TensorImageBase, TensorMask, to_device
from torch import Tensor
from torch.utils import data as torch_data

from ..common.nested import map_tensors, tensors_in, typed_like
from ..common.snapshot import Snapshot
from ..compat.fastai_internals import worker_settings
from ..compat.patching import patched_attributes
from ..data import fastai_loaders, torch_loaders
from ..data.loader import source_for
from ..description.loaders import is_presharded, normalizers, stored_digest
from ..description.sketch import sketch_fields, table
from ..process.rng import seed_host
from .isolation import ReversibleMode

_MAX_ITEMS = 256
_SECONDS = 0.5  # after which no more items are loaded than the batches need
_MAX_BATCHES = 8
_MAX_SKETCHES = 768
_MAX_INDICES = 4096


class LoaderSample(NamedTuple):
    """The sampled batches, and the sketches and digests that a checkpoint keeps of the loader."""

    batches: list[Any]
    evidence: dict[str, Any]  # by kind: "loaded", "batches", "pattern" and "sampler"


def is_indexed(dl: Any) -> bool:
    """Return whether the loader can make a batch of items that we choose."""
    if isinstance(dl, DataLoader):
        return fastai_loaders.is_sliceable(dl) and not isinstance(dl, LMDataLoader)
    return torch_loaders.is_indexed(dl)


def depends_on_ranks(dl: Any) -> bool:
    """Return whether the loader's sample may differ on another number of ranks, as ready-made batches do."""
    attributes = getattr(dl, "__dict__", {})
    return is_presharded(dl) or not any(attributes.get(name) for name in ("bs", "batch_size", "batch_sampler"))


def spread(count: int) -> list[int]:
    """Return indices from all over a dataset of `count` items, in a fixed random order."""
    positions = np.linspace(0, count - 1, min(count, _MAX_ITEMS)).round().astype(int)
    return list(np.random.RandomState(0).permutation(positions).tolist())


def take(dl: Any, positions: list[int], rows: int, count: int) -> LoaderSample:
    """Make at least `count` batches of `rows` items, if the loader has any, and leave it as it was."""
    snapshot = Snapshot(data=[dl])

    def seed(number: int) -> None:
        seed_host("the sample of a loader", number)  # stored records depend on this text
        snapshot.seed_generators(number)

    with snapshot, _measured_statistics_fixed(dl):
        if is_indexed(dl):
            try:
                return _by_position(dl, positions, rows, count, seed)
            except (LookupError, TypeError):  # its indices are no positions
                snapshot.restore()
        return _from_the_start(dl, rows, count, seed)


@contextmanager
def _measured_statistics_fixed(dl: Any) -> Iterator[None]:
    """Use constants in place of the statistics that `Normalize` took from a random batch."""
    with ExitStack() as stack:
        for transform, _, is_measured in normalizers(dl):
            if is_measured:
                stack.enter_context(patched_attributes(transform, mean=0.5, std=0.25))
        yield


def _by_position(dl: Any, positions: list[int], rows: int, count: int, seed: Callable[[int], None]) -> LoaderSample:
    """Load the items at `positions` one by one, and collate them."""
    is_fastai = isinstance(dl, DataLoader)
    is_prebatched = (dl.bs if is_fastai else dl.batch_sampler) is None
    rows = 1 if is_prebatched else rows
    seed(0)
    if is_fastai:
        dl.before_iter()
    evidence: dict[str, Any] = {} if is_presharded(dl) else {"sampler": _order(dl, rows)}
    items: list[Any] = []
    loaded: list[np.ndarray] = []
    deadline = time.monotonic() + _SECONDS
    for number, position in enumerate(positions):
        if len(items) >= rows * count and (time.monotonic() > deadline or len(loaded) > _MAX_SKETCHES):
            break
        seed(number)
        item = dl.do_item(position) if is_fastai else dl.dataset[position]
        is_position = isinstance(item, int) and item == position  # a table's rows are read when they are collated
        loaded += [] if is_position else sketch_fields(item)
        if item is not None and len(items) < rows * _MAX_BATCHES:
            items.append(item)
    batches = []
    for number in range(max(count, len(items) // rows) if items else 0):
        chosen = [items[index % len(items)] for index in range(number * rows, (number + 1) * rows)]
        seed(number)
        with _drawing_on_the_cpu():
            batches.append(_collate(dl, chosen[0] if is_prebatched else chosen, rows))
    if batches and is_fastai and any(isinstance(field, TensorImageBase) for field in tensors_in(batches[0])):
        seed(0)
        with _drawing_on_the_cpu():
            evidence["pattern"] = _sketches(
                [_collate(dl, items[0] if is_prebatched else items[:rows], rows, _pattern) for _ in range(2)]
            )
    return LoaderSample(batches, {**evidence, "loaded": table(loaded), "batches": _sketches(batches)})


def _pattern(field: Tensor) -> Tensor:
    """Return noise in place of images. Any crop or rotation shows in that, however plain the real ones are."""
    if not isinstance(field, TensorImageBase) or isinstance(field, TensorMask):
        return field
    noise = torch.rand(field.shape) * (1 if field.is_floating_point() else 127)
    return typed_like(noise.to(field.device, field.dtype), field)


def _collate(dl: Any, items: Any, rows: int, change: Callable[[Tensor], Tensor] | None = None) -> Any:
    if not isinstance(dl, DataLoader):
        return dl.collate_fn(items)
    with fastai_loaders.resized(dl, dl.bs and rows):
        batch = dl.do_batch(items)
        batch = map_tensors(change, batch) if change else batch
        return dl.after_batch(batch if dl.device is None else to_device(batch, dl.device))


def _order(dl: Any, rows: int) -> str:
    """Return a digest of an epoch's first indices. It begins with "in batches" if they may depend on the batch size."""
    if isinstance(dl, DataLoader):
        with fastai_loaders.resized(dl, dl.bs and rows):
            return _digest_indices(dl.get_idxs())
    if dl.batch_sampler is None or torch_loaders.has_batch_size(dl):
        return _digest_indices(dl.sampler if dl.batch_sampler is None else dl.batch_sampler.sampler)
    return f"in batches {_digest_indices(dl.batch_sampler)}"


def _digest_indices(indices: Any) -> str:
    flat = (index for entry in indices for index in (entry if isinstance(entry, list) else [entry]))
    plain = [
        index.tolist() if isinstance(index, Tensor | np.generic) else index for index in islice(flat, _MAX_INDICES)
    ]
    return stored_digest([repr(plain)])


def _from_the_start(dl: Any, rows: int, count: int, seed: Callable[[int], None]) -> LoaderSample:
    """Take the first batches of a stream, a language model's loader or a loader of any other kind."""
    dataset = getattr(dl, "dataset", dl)
    for part in (dl, dataset, *getattr(dataset, "__dict__", {}).values()):
        if isinstance(part, Iterator | io.IOBase | queue.Queue) or hasattr(type(part), "get_nowait"):
            raise ValueError("it reads from an iterator, a file or a queue, which a sample would use up")
    with ExitStack() as stack:
        if isinstance(dl, LMDataLoader):  # epochs shuffle its documents in place
            source_for(dl, 0, 1, False, True).set_state({"documents": sorted(dl.items.idxs)})
            dl.make_chunks()
        if isinstance(dl, DataLoader):
            stack.enter_context(fastai_loaders.resized(dl, dl.bs and rows))
            stack.enter_context(worker_settings(dl).no_multiproc())
        elif isinstance(dl, torch_data.DataLoader):
            is_resized = isinstance(dataset, torch_data.IterableDataset) and dl.batch_size
            size = {"batch_sampler": torch_data.BatchSampler(dl.sampler, rows, False)} if is_resized else {}
            stack.enter_context(patched_attributes(dl, num_workers=0, persistent_workers=False, timeout=0, **size))
        seed(0)
        with _drawing_on_the_cpu():
            batches = list(islice(dl, count))
    return LoaderSample(batches, {"batches": _sketches(batches)})


@contextmanager
def _drawing_on_the_cpu() -> Iterator[None]:
    with torch.no_grad(), ReversibleMode(undoes=False):
        yield


def _sketches(batches: list[Any]) -> Tensor:
    return table(sketch_fields(batches)[:_MAX_SKETCHES])
