"""Making sure that the ranks have the same data, in the same order.

They compare a fingerprint of what torch's and fastai's classes hold in a loader, and what a few of its items load to.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary, finalize

from torch.utils.data import TensorDataset

from ..common.snapshot import Snapshot
from ..compat.fastai_internals import is_fastai_code
from ..data.loader import unwrap
from ..data.source import loader_state, set_loader_state
from ..errors import DistributedError
from ..process import rng
from ..process.job import Job
from ..process.notices import warn_once
from ..process.state import as_one_process
from . import fingerprint, samples
from .samples import Sample, Verdict

_FIX = (
    "Import fastai_dist before building the data, use one seed on all ranks, and sort lists of files. If each "
    "rank is meant to have data of its own, set `presharded = True` on the dataset."
)
_ITEMS_TO_LOAD = 16
_ITEMS_OF_FASTAI = 4  # the fingerprint has covered its datasets, but for what their transforms look up
_agreed_before: WeakKeyDictionary[Job, set[int]] = WeakKeyDictionary()  # the ids of datasets, which rank 0 goes by


def agree_on_loaders(job: Job, loaders: dict[str, Any], what: str) -> None:
    """Refuse loaders that differ between the ranks. Their keys are what to call them in a message."""
    with as_one_process():  # as a stream is read
        own = {name: fingerprint.of_loader(dl, name) for name, dl in loaders.items()}
    first = job.broadcast_object(f"the data of {what}", own)
    found = {
        (name, key): fingerprint.describe(difference, job.rank)
        for name in own
        for key in own[name]
        if (difference := fingerprint.difference({key: first.get(name, {}).get(key)}, {key: own[name][key]}))
    }
    differences: dict[tuple[str, str], str] = {}
    for of_rank in reversed(job.all_gather_object(f"the checks of the data of {what}", found)):
        differences.update(of_rank)
    for (name, key), message in differences.items():
        dl = unwrap(loaders[name])
        if key == fingerprint.STATISTICS.format(name) and _statistics_follow_the_batch(job, dl):
            continue
        raise DistributedError(f"{message} {_FIX}")
    for name, dl in loaders.items():
        if fingerprint.ITEMS.format(name) in first.get(name, {}):  # else it is presharded
            _agree_on_loaded_items(job, unwrap(dl), name)


@contextmanager
def _same_randomness(job: Job, dl: Any) -> Iterator[None]:
    """Load as every other rank does, and leave no trace in the generators."""
    own = rng.get_state(job.backend), loader_state(dl)
    set_loader_state(dl, job.broadcast_object("the loader's random state", own[1]))
    job.backend.seed(rng.seed_host("a sample of the data"))
    try:
        yield
    finally:
        rng.set_state(own[0], job.backend)
        set_loader_state(dl, own[1])


def _statistics_follow_the_batch(job: Job, dl: Any) -> bool:
    """A transform that standardises each sample may keep the last batch's statistics. One common batch resets those."""
    with _same_randomness(job, dl), suppress(ValueError):  # which an empty loader raises
        dl.one_batch()
    posts = job.all_gather_object("the statistics of a batch", {"statistics": fingerprint.statistics(dl)})
    return not any(fingerprint.difference(posts[0], post) for post in posts)


def _agree_on_loaded_items(job: Job, dl: Any, name: str) -> None:
    """Refuse a dataset whose items differ between the ranks, wherever it keeps them."""
    dataset = getattr(dl, "dataset", dl)
    is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and not fingerprint.is_stream(dataset)
    if not is_indexed or type(dataset) in (list, TensorDataset):  # a stream is compared as it is read
        return
    agreed = _agreed_before.setdefault(job, set())
    is_known = job.broadcast_object("whether the dataset is known", id(dataset) in agreed)
    if is_known and is_fastai_code(type(dataset)):
        return
    count = _ITEMS_OF_FASTAI if is_fastai_code(type(dataset)) else _ITEMS_TO_LOAD
    indices = range(0, len(dataset), max(1, len(dataset) // count))

    def read() -> Sample:
        snapshot = Snapshot(data=[dataset])
        snapshot.seed_generators(0)  # an augmentation may have one with no seed
        with _same_randomness(job, dl), as_one_process():
            sample = [field for index in indices for field in _load(dataset, index)]
        snapshot.restore()
        return sample

    first = read()
    if not samples.all_match(job.all_gather_object("a sample of the items", first, no_timeout=True)):
        readings = job.all_gather_object("a sample of the items, again", (first, read()), no_timeout=True)
        if samples.judge(readings) is Verdict.DIFFERENT_ITEMS:
            if not is_known:
                raise DistributedError(
                    f"The ranks disagree on {fingerprint.ITEMS.format(name)}: they load other ones. {_FIX}"
                )
            warn_once(
                job,
                f"The items of the {name} were the same on all ranks, and are no longer. That does no harm if the "
                "dataset keeps randomly augmented items. If your code has changed it, do so on every rank.",
            )
    if id(dataset) not in agreed:
        with suppress(TypeError):  # some cannot be referred to weakly
            finalize(dataset, agreed.discard, id(dataset))
            agreed.add(id(dataset))


def _load(dataset: Any, index: int) -> Sample:
    try:
        return samples.summarise(dataset[index])
    except Exception:  # if the item is not just skipped, the fit will meet this error and report it
        return []


def share_loader_state(job: Job, dl: Any, what: str) -> None:
    """Give all ranks rank 0's random state, the loader's too: an evaluation fixes its order at once."""
    random_state, dl_state = job.broadcast_object(what, (rng.get_state(job.backend), loader_state(dl)))
    rng.set_state(random_state, job.backend)
    set_loader_state(dl, dl_state)


def agree_on_order(job: Job, checks: bool, order: list[Any], items: int | None) -> list[Any]:
    """Rank 0's order of a dataset's `items`. It is sent only if the ranks' digests differ."""
    sample = repr(order[:: max(1, len(order) // 256)])
    posts = job.all_gather_object("the order of the items", (len(order), hashlib.blake2b(sample.encode()).digest()))
    if len(set(posts)) == 1:
        return order
    first = list(job.broadcast_object("rank 0's order", order))
    if checks and (items is None or len(first) < items):  # a longer one is no rank's part, only shuffled in its own way
        _report_split(job, order, first, sum(length for length, _ in posts), items)
    return first


def _report_split(job: Job, order: list[Any], first: list[Any], total: int, items: int | None) -> None:
    """Refuse orders that together are the dataset once, and warn of any that may be meant as the ranks' parts."""
    adds_up = items is not None and abs(total - items) < job.world_size  # a few items may even out the lengths
    if items and adds_up:
        distinct = {str(index) for part in job.all_gather_object("the ranks' orders", order) for index in part}
        if len(distinct) == min(total, items):
            raise DistributedError(
                "The loader's sampler gives each rank its own part of the dataset, and distrib_ctx would split that "
                "part again. Take the sampler away, or set `presharded = True` on the loader."
            )
    overlap = len({*map(str, order)} & {*map(str, first)})
    if min(job.all_gather_object("the overlap of the ranks' orders", overlap)) <= 1 or adds_up:
        warn_once(
            job,
            "The loader draws other items on each rank, and all follow rank 0's. If each rank is meant to have its own "
            "part of the data, set `presharded = True` on the loader.",
        )


def agree_on_stream(job: Job, first_batch: Any, read_again: Callable[[], Any]) -> None:
    """Refuse a stream that gives each rank other items. `read_again` starts it anew, and gives its first batch.

    Of a stream that is never the same twice, all ranks will take rank 0's batches.
    """
    first = samples.summarise(first_batch)
    if samples.all_match(job.all_gather_object("the first batch of the stream", first)):
        return
    readings = job.all_gather_object("the first batch of the stream, again", (first, samples.summarise(read_again())))
    verdict = samples.judge(readings)
    if verdict is Verdict.DIFFERENT_ITEMS:
        raise DistributedError(
            "The stream gives each rank other items, and distrib_ctx would keep only a part of them. If it splits "
            "itself by rank, set `presharded = True` on the dataset or the loader. Otherwise give it one seed, and the "
            "same files, on all ranks."
        )
