"""A user's loader, made to give small batches that are the same whether they are loaded whole or in slices.

Each item is seeded by its index. The collate function and the batch transforms get constant draws from torch, and one
seed for Python's and NumPy's generators.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import partial
from typing import Any, NamedTuple

from fastai.data.load import DataLoader as FastaiLoader
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler, default_collate

from ..backends.cpu import CpuBackend
from ..compat.fastai_internals import is_fastai_code, worker_settings
from ..compat.patching import holding
from ..compat.torch_internals import reconfigure
from ..data.fastai_loaders import is_sliceable, resized
from ..data.torch_loaders import has_batch_size, is_indexed
from ..nested import count_rows, tensors_in
from ..process import rng, state
from ..snapshot import Snapshot
from .operations import Operations
from .sketches import RowSketches, sketch_rows

ITEMS = "the items"  # the stage of a loader that comes before its batch transforms
_MANY_ITEMS = 10_000  # shuffling more takes time, so a sample of this many stands for the epoch


class Stage(NamedTuple):
    """A batch after one stage of its loading."""

    name: str
    rows: RowSketches
    drew: bool  # from a generator that cannot be held equal


class Stages:
    """Notes what each batch transform makes of a batch."""

    def __init__(self, snapshot: Snapshot | None) -> None:
        self._snapshot = snapshot
        self._stages: list[Stage] = []

    def __reduce__(self) -> Any:
        return Stages, (None,)  # for a loader's worker, which runs no batch transform

    def run(self, position: int, transform: Any, batch: Any, **kwargs: Any) -> Any:
        """Call the batch transform that has this `position` in the loader's pipeline."""
        assert self._snapshot is not None
        if position == 0:
            self._stages = [Stage(ITEMS, _sketch(batch), False)]
        with _seeded(position), Operations() as operations:
            before = self._snapshot.host_random_state()
            batch = transform(batch, **kwargs)
            drew = self._snapshot.host_random_state() != before or bool(operations.loose_draws)
        name = getattr(transform, "__name__", None) or _name_of(transform)
        self._stages.append(Stage(f"the batch transform {name}", _sketch(batch), drew))
        return batch

    def take(self) -> list[Stage]:
        """The stages of the last batch."""
        return self._stages


def _name_of(transform: Any) -> str:
    kind = type(transform).__name__
    return transform.name if kind == "Transform" else kind  # fastai wraps a function in one


def _sketch(batch: Any) -> RowSketches:
    return sketch_rows(batch, count_rows(batch)) if tensors_in(batch) else {}


@contextmanager
def _seeded(seed: Any) -> Iterator[None]:
    """Seed the host's generators for a moment. A sampler may be in the middle of drawing from them."""
    host = CpuBackend()
    before = rng.get_state(host)
    rng.seed_host(str(seed))
    try:
        yield
    finally:
        rng.set_state(before, host)


def _load_item(load: Callable[[Any], Any], index: Any) -> Any:
    with _seeded(index):
        return load(index)


def _collate(collate: Callable[[Any], Any], seed: int, items: Any) -> Any:
    with _seeded(seed), Operations():
        return collate(items)


class _Proxy:
    """Stands for `dataset`, which may be any object, in all that it does not define itself."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getattr__(self, name: str) -> Any:
        if name == "dataset" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.dataset, name)


class _HeldTransform(_Proxy):
    def __init__(self, transform: Any, position: int, stages: Stages) -> None:
        super().__init__(transform)
        self._run = partial(stages.run, position, transform)

    def __call__(self, batch: Any, **kwargs: Any) -> Any:
        return self._run(batch, **kwargs)


class _HeldDataset(_Proxy):
    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        return _load_item(self.dataset.__getitem__, index)


class _HeldBatchedDataset(_HeldDataset):
    """For a dataset that loads a batch's items at once, which counts as collating."""

    def __init__(self, dataset: Any, seed: int) -> None:
        super().__init__(dataset)
        self.seed = seed

    def __getitems__(self, indices: list[Any]) -> Any:
        return _collate(self.dataset.__getitems__, self.seed, indices)


@contextmanager
def held_equal(dl: Any, size: int | None, snapshot: Snapshot, collate_seed: int = 0) -> Iterator[tuple[Any, Stages]]:
    """A loader of `dl`'s data at batch size `size`, seeded for one pass, and the notes on its batch transforms."""
    stages = Stages(snapshot)
    with ExitStack() as stack:
        if isinstance(dl, FastaiLoader):
            _hold_fastai_loader(dl, size, collate_seed, stages, stack)
        elif isinstance(dl, DataLoader):
            dl = _held_torch_loader(dl, size, collate_seed)
        state.backend().seed(rng.seed_host("a pass"))
        yield dl, stages


def _some_indices(count: int) -> list[int]:
    """In a random order for validation too, whose first items are often all of one class.

    Not for an unshuffled loader that makes its batches in its own way: that may read consecutive items at once.
    """
    return random.Random(0).sample(range(count), min(count, _MANY_ITEMS))


def _hold_fastai_loader(dl: Any, size: int | None, collate_seed: int, stages: Stages, stack: ExitStack) -> None:
    stack.enter_context(resized(dl, size))
    workers = worker_settings(dl)
    stack.enter_context(holding(workers, num_workers=min(workers.num_workers, 1), persistent_workers=False))
    if not is_sliceable(dl):  # every rank reads the whole of each batch
        return
    changes: dict[str, Any] = {
        "do_item": partial(_load_item, dl.do_item),
        "do_batch": partial(_collate, dl.do_batch, collate_seed),
    }
    ordering = (getattr(getattr(dl, name), "__func__", None) for name in ("get_idxs", "shuffle_fn"))
    takes_any_order = dl.shuffle or is_fastai_code(dl.create_batch)
    if takes_any_order and tuple(ordering) == (FastaiLoader.get_idxs, FastaiLoader.shuffle_fn):
        changes["get_idxs"] = partial(_some_indices, dl.n)
    if (transforms := getattr(dl.after_batch, "fs", None)) is None:
        changes["after_batch"] = _HeldTransform(dl.after_batch, 0, stages)
    else:
        held = [_HeldTransform(transform, position, stages) for position, transform in enumerate(transforms)]
        stack.enter_context(holding(dl.after_batch, fs=type(transforms)(held)))
    stack.enter_context(holding(dl, **changes))


def _held_torch_loader(original: DataLoader[Any], size: int | None, collate_seed: int) -> DataLoader[Any]:
    dl: Any = copy(original)
    reconfigure(dl, num_workers=min(dl.num_workers, 1), persistent_workers=False)
    if has_batch_size(dl):
        sampler = dl.batch_sampler.sampler
        is_usual = dl.collate_fn is default_collate and not _loads_batches(dl.dataset)
        if type(sampler) is RandomSampler or (type(sampler) is SequentialSampler and is_usual):
            sampler = _some_indices(len(sampler.data_source))
        batches = BatchSampler(sampler, size or dl.batch_sampler.batch_size, dl.batch_sampler.drop_last)
        reconfigure(dl, sampler=sampler, batch_size=batches.batch_size, batch_sampler=batches)
    if is_indexed(dl):
        is_batched = _loads_batches(dl.dataset)
        reconfigure(
            dl, dataset=_HeldBatchedDataset(dl.dataset, collate_seed) if is_batched else _HeldDataset(dl.dataset)
        )
        if dl.collate_fn is not default_collate:
            reconfigure(dl, collate_fn=partial(_collate, dl.collate_fn, collate_seed))
    return dl


def _loads_batches(dataset: Any) -> bool:
    """torch's Subset has `__getitems__` only to pass it on."""
    if type(dataset).__name__ == "Subset":
        return _loads_batches(dataset.dataset)
    return getattr(type(dataset), "__getitems__", None) is not None
