"""Finding, cutting and joining the rows of nested values."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastai_dist.common.rows import (
    EACH,
    NotRowWise,
    Partition,
    Rows,
    distance,
    infer_layout,
    join_parts,
    parts_of,
    take,
)


def batch(rows):
    ids = torch.arange(rows)
    time_first = ids[None, :, None] + torch.zeros(4, 1, 4)
    extras = SimpleNamespace(flat=ids.repeat_interleave(3), table=torch.ones(4), array=ids.numpy())
    return {"time first": time_first, "names": [f"item {i}" for i in range(rows)], "extras": extras}


def test_the_rows_are_found_by_two_sizes_even_where_another_length_is_the_same():
    layout = infer_layout(batch(4), 4, batch(3), 3)
    assert layout == {"time first": Rows(1), "names": EACH, "extras": {"flat": Rows(0), "array": Rows(0)}}
    for square in (torch.eye, lambda rows: torch.zeros(rows + 1)):
        with pytest.raises(NotRowWise):
            infer_layout(square(4), 4, square(3), 3)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 9), st.integers(2, 5))
def test_the_slices_join_to_the_batch(total, world_size):
    whole, layout = batch(total), infer_layout(batch(4), 4, batch(3), 3)
    partition = Partition.even(total, 0, world_size)
    slices = [parts_of(take(whole, layout, partition.span(rank), total), layout) for rank in range(world_size)]
    for index, (part, kind) in enumerate(parts_of(whole, layout)):
        assert distance(join_parts([parts[index][0] for parts in slices], kind, partition.counts), part) == 0
    assert partition.first(total - 1).total == total - 1


def test_a_join_keeps_the_order_in_memory():
    make = lambda rows: torch.rand(5, rows, 2).transpose(0, 1)
    whole = make(3)
    assert join_parts(whole.split(1), infer_layout(whole, 3, make(2), 2), [1, 1, 1]).stride() == whole.stride()


def test_distance_is_relative_and_tells_nan_from_a_number():
    assert distance([torch.tensor([100.0, 1])], [torch.tensor([100.0, 2])]) == pytest.approx(0.01)
    assert distance(torch.tensor([torch.nan]), torch.ones(1)) == distance(np.array(["a"]), np.array(["b"])) == np.inf
