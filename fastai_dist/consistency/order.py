"""Making sure, at the start of an epoch, that the ranks go through the data in the same order."""

from collections.abc import Callable
from typing import Any

from ..common.digest import digest_text
from ..errors import DistributedError
from ..process.job import Job
from ..process.notices import warn_once
from . import samples


def agree_on_order(job: Job, checks: bool, order: list[Any], dataset_size: int | None) -> list[Any]:
    """Return rank 0's order of the items, which is sent only if the ranks' differ. Every rank must call this."""
    own_digest = digest_text(repr(order[:: max(1, len(order) // 256)]))
    summaries = job.all_gather_object("the order of the items", (len(order), own_digest))
    if len(set(summaries)) == 1:
        return order
    first = list(job.broadcast_object("rank 0's order", order))
    may_be_a_shard = dataset_size is None or len(first) < dataset_size
    if checks and may_be_a_shard:
        _report_sharded_sampler(job, order, first, sum(length for length, _ in summaries), dataset_size)
    return first


def _report_sharded_sampler(job: Job, order: list[Any], first: list[Any], total: int, dataset_size: int | None) -> None:
    """Refuse orders that together cover the dataset once, and warn of others that may be meant as the ranks' shards."""
    adds_up = dataset_size is not None and abs(total - dataset_size) < job.world_size  # shards may be padded
    if dataset_size and adds_up:
        distinct = {str(index) for part in job.all_gather_object("the ranks' orders", order) for index in part}
        if len(distinct) == min(total, dataset_size):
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


def agree_on_stream(job: Job, first_batch: object, read_again: Callable[[], object]) -> None:
    """Refuse a stream that gives each rank other items. Every rank must call this.

    `read_again` restarts the stream and returns its first batch. A stream that is never the same twice is accepted,
    since all ranks will take rank 0's batches.
    """
    own = {"stream": samples.summarise(first_batch)}
    what = "the first batch of the stream"
    if samples.find_differing(job, what, own, lambda: {"stream": samples.summarise(read_again())}):
        raise DistributedError(
            "The stream gives each rank other items, and distrib_ctx would keep only a part of them. If it splits "
            "itself by rank, set `presharded = True` on the dataset or the loader. Otherwise give it one seed, and the "
            "same files, on all ranks."
        )
