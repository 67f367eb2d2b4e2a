"""Batch arithmetic, as pure functions. With equal shares their time does not grow with the items or the ranks."""

from functools import lru_cache

Shares = tuple[float, ...] | None  # the proportions of the ranks' rows; None for equal ones


@lru_cache(maxsize=256)
def _apportion(count: int, shares: tuple[float, ...]) -> tuple[int, ...]:
    """Return whole numbers in proportion to `shares`, each at least 1, that add up to `count`."""
    quotas = [count * share / sum(shares) for share in shares]
    sizes = [max(1, int(quota)) for quota in quotas]
    ranks = range(len(shares))
    while sum(sizes) < count:  # to the rank that would be done first with it
        sizes[min(ranks, key=lambda rank: (sizes[rank] + 1) / shares[rank])] += 1
    while sum(sizes) > count:
        sizes[max((rank for rank in ranks if sizes[rank] > 1), key=lambda rank: sizes[rank] / shares[rank])] -= 1
    return tuple(sizes)


def rank_slice(count: int, rank: int, world_size: int, shares: Shares = None) -> range:
    """Return which of `count` items `rank` takes. Without `shares`, the first ranks take the remainder, one each.

    A rank gets none only if there are fewer items than ranks.
    """
    if shares is not None and count > world_size:
        sizes = _apportion(count, shares)
        return range(sum(sizes[:rank]), sum(sizes[: rank + 1]))
    size, extra = divmod(count, world_size)
    start = rank * size + min(rank, extra)
    return range(start, start + size + (rank < extra))


def batch_count(count: int, size: int, drop_last: bool = False) -> int:
    """Return how many batches of `size` come from `count` items."""
    return count // size if drop_last else -(-count // size)


def batch_span(count: int, size: int, step: int, start: int = 0) -> range:
    """Return the positions of the items in batch `step`, when the first batch begins at `start`."""
    first = min(start + step * size, count)
    return range(first, min(first + size, count))
