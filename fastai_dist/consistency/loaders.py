"""Making sure that the ranks' loaders have the same data.

The ranks compare a summary of what torch's and fastai's dataset classes hold. Any other code may keep its data
anywhere, so they also load a few items and compare those.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, finalize

import numpy as np
from torch.utils.data import IterableDataset, TensorDataset

from ..common.compare import differences
from ..common.snapshot import Snapshot
from ..compat.fastai_internals import is_fastai_code
from ..data.loader import unwrap
from ..data.source import loader_state, set_loader_state
from ..description import items
from ..description.loaders import is_presharded, statistics, vocab
from ..errors import DistributedError
from ..process import rng
from ..process.job import Job
from ..process.notices import warn_once
from ..process.state import as_one_process
from . import samples
from .comparing import Check, require_same

T = TypeVar("T")

_ITEMS = "the items of the {}, or their order"
_STATISTICS = "the Normalize statistics of the {}"
_FIX = (
    "Import fastai_dist before building the data, use one seed on all ranks, and sort lists of files. If each "
    "rank is meant to have data of its own, set `presharded = True` on the dataset."
)
_STATISTICS_RTOL = 1e-4  # they may have been computed on different devices
_SUMMARY_RTOL = 1e-10  # of sums in float64
_ITEMS_TO_LOAD = 16
_FASTAI_ITEMS_TO_LOAD = 4  # the summary covers fastai's datasets, but for what their transforms look up
_matched_before: WeakKeyDictionary[Job, set[int]] = WeakKeyDictionary()  # the ids of datasets


def require_same_data(
    job: Job, what: str, loaders: dict[str, Any], other_checks: Sequence[Check], payload: T
) -> list[T]:
    """Refuse ranks whose loaders or `other_checks` differ, and all-gather `payload`. Every rank must call this.

    The keys of `loaders` name them in a message. Ranks that agree need one collective, or two if items are loaded.
    """
    loaders = {name: unwrap(dl) for name, dl in loaders.items()}
    checks = [*other_checks, Check({"the loaders": list(loaders)}, _FIX)]
    to_load: dict[str, bool] = {}  # by the name of a loader, whether its items have matched before
    if loaders:
        with as_one_process():  # a stream may look at the rank, and it is read in this way too
            for name, dl in loaders.items():
                dataset = None if is_presharded(dl) else _dataset(dl)
                summary = _summarise(dataset)
                preprocessing = {f"the vocab of the {name}": vocab(dl), _STATISTICS.format(name): statistics(dl)}
                contents = {f"the size of the {name}": items.length(dataset), _ITEMS.format(name): summary}
                checks += [Check(preprocessing, _FIX, _STATISTICS_RTOL), Check(contents, _FIX, _SUMMARY_RTOL)]
                has_matched = id(dataset) in _matched_before.get(job, ())
                if _needs_loading(dataset, bool(summary), has_matched):
                    to_load[name] = has_matched

    @cache
    def is_harmless(key: str) -> bool:
        named = (dl for name, dl in loaders.items() if key == _STATISTICS.format(name))
        return any(_statistics_follow_the_batch(job, dl) for dl in named)

    payloads, choices = zip(*require_same(job, what, checks, (payload, to_load), is_harmless))
    if to_load := choices[0]:  # rank 0's choice, since the others may remember less
        _require_same_loaded_items(job, {name: _dataset(loaders[name]) for name in to_load}, to_load)
    return list(payloads)


def _dataset(dl: Any) -> Any:
    return getattr(dl, "dataset", dl)


def _summarise(dataset: object) -> list[object]:
    """Return the checksums and sums of the dataset's columns, as a flat list."""
    try:
        values = items.summarise(items.columns_of(dataset, items.QUICK)).values()
    except Exception:  # odd contents must not stop the fit, and the items are loaded instead
        return []
    return [part for value in values for part in (value if isinstance(value, list) else [value])]


def _needs_loading(dataset: object, has_summary: bool, has_matched: bool) -> bool:
    """Return whether to compare loaded items too. A stream is compared as it is read."""
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        return False
    if type(dataset) in (list, TensorDataset):
        return not has_summary
    return not (has_matched and is_fastai_code(type(dataset)))


@contextmanager
def _seeded_alike(job: Job) -> Iterator[None]:
    """Seed the global generators as every other rank does, and restore them afterwards."""
    with rng.forked(job.backend):
        job.backend.seed(rng.seed_host("a sample of the data"))
        yield


def _statistics_follow_the_batch(job: Job, dl: Any) -> bool:
    """Return whether the ranks' statistics are equal once all have loaded the same batch. Every rank must call this.

    That is so for a transform that standardises each batch, and keeps the last one's statistics.
    """
    own_state = loader_state(dl)
    set_loader_state(dl, job.broadcast_object("the loader's random state", own_state))
    try:
        with _seeded_alike(job), suppress(ValueError):  # which an empty loader raises
            dl.one_batch()
    finally:
        set_loader_state(dl, own_state)
    by_rank = job.all_gather_object("the statistics of a batch", {"statistics": statistics(dl)})
    return not any(differences(by_rank[0], found, _STATISTICS_RTOL, _STATISTICS_RTOL / 100) for found in by_rank)


def _require_same_loaded_items(job: Job, datasets: dict[str, Any], has_matched: dict[str, bool]) -> None:
    def load() -> dict[str, np.ndarray]:
        return {name: _load_sample(job, dataset) for name, dataset in datasets.items()}

    for name in samples.find_differing(job, "a sample of the items", load(), load, no_timeout=True):
        if not has_matched[name]:
            raise DistributedError(f"The ranks disagree on {_ITEMS.format(name)}: they load other ones. {_FIX}")
        warn_once(
            job,
            f"The items of the {name} were the same on all ranks, and are no longer. That does no harm if the "
            "dataset keeps randomly augmented items. If your code has changed it, do so on every rank.",
        )
    matched = _matched_before.setdefault(job, set())
    for dataset in datasets.values():
        if id(dataset) not in matched:
            with suppress(TypeError):  # some cannot be referred to weakly
                finalize(dataset, matched.discard, id(dataset))
                matched.add(id(dataset))


def _load_sample(job: Job, dataset: Any) -> np.ndarray:
    """Load a few evenly spaced items, return their sketches, and leave the dataset as it was."""
    count = _FASTAI_ITEMS_TO_LOAD if is_fastai_code(type(dataset)) else _ITEMS_TO_LOAD
    indices = range(0, len(dataset), max(1, len(dataset) // count))
    sketches = [samples.summarise(None)]  # an empty table, in case no item loads
    with Snapshot(data=[dataset]) as snapshot, _seeded_alike(job), as_one_process():
        snapshot.seed_generators(0)  # an augmentation may have one with no seed
        for index in indices:
            with suppress(Exception):  # unless the loader skips the item, the fit will raise this error
                sketches.append(samples.summarise(dataset[index]))
    return np.concatenate(sketches)
