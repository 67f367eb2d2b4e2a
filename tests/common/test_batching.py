from hypothesis import given, settings
from hypothesis import strategies as st

from fastai_dist.common.batching import batch_count, batch_span, rank_slice

seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)


@seeded
@given(st.integers(0, 3000), st.integers(1, 1024))
def test_shares_cover_everything_once_in_order_and_differ_by_at_most_one(count, world_size):
    parts = [rank_slice(count, rank, world_size) for rank in range(world_size)]
    assert [item for part in parts for item in part] == list(range(count))
    sizes = [len(part) for part in parts]
    assert sizes == sorted(sizes, reverse=True) and sizes[0] - sizes[-1] <= 1


@seeded
@given(st.integers(0, 500), st.integers(1, 70), st.integers(0, 500), st.booleans())
def test_batches_from_any_start_are_those_of_slicing_a_list(count, size, start, drop_last):
    start = min(start, count)
    expected = [list(range(count))[first : first + size] for first in range(start, count, size)]
    expected = [batch for batch in expected if len(batch) == size or not drop_last]
    steps = range(batch_count(count - start, size, drop_last))
    assert [list(batch_span(count, size, step, start)) for step in steps] == expected


@seeded
@given(st.integers(0, 3000), st.lists(st.floats(0.01, 100), min_size=1, max_size=9))
def test_slices_in_proportion_cover_everything_and_leave_out_no_rank_that_equal_ones_would_not(count, shares):
    parts = [rank_slice(count, rank, len(shares), tuple(shares)) for rank in range(len(shares))]
    assert [item for part in parts for item in part] == list(range(count))
    assert [bool(part) for part in parts] == [rank < count for rank in range(len(shares))]
    assert all(abs(len(part) - count * share / sum(shares)) <= len(shares) for part, share in zip(parts, shares))
