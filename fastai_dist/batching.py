"""Batch arithmetic: pure functions, and constant in time whatever the number of items or ranks."""


def rank_slice(count: int, rank: int, world_size: int) -> range:
    """Which of `count` items `rank` takes. The first ranks take one more if it does not divide."""
    size, extra = divmod(count, world_size)
    start = rank * size + min(rank, extra)
    return range(start, start + size + (rank < extra))


def batch_count(count: int, size: int, drop_last: bool = False) -> int:
    """How many batches of `size` come from `count` items."""
    return count // size if drop_last else -(-count // size)


def batch_span(count: int, size: int, step: int, start: int = 0) -> range:
    """The positions of the items in batch `step`, when the first batch begins at `start`."""
    first = min(start + step * size, count)
    return range(first, min(first + size, count))
