from collections import OrderedDict
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch
from fastcore.foundation import L

from fastai_dist.coordination.split import split
from tests.harness import ranks

KINDS = {
    "list": list,
    "tuple": tuple,
    "range": lambda numbers: numbers,
    "L": L,
    "tensor": torch.tensor,
    "array": np.array,
    "Series": lambda numbers: pd.Series(numbers, index=numbers[::-1], dtype=int),
    "DataFrame": lambda numbers: pd.DataFrame({"a": numbers}, index=numbers[::-1]),
}


def numbers_in(part):
    return [int(number) for number in (part["a"] if isinstance(part, pd.DataFrame) else part)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("count, sizes", [(17, [3, 2, 2, 2, 2, 2, 2, 2]), (3, [1, 1, 1, 0, 0, 0, 0, 0]), (0, [0] * 8)])
def test_parts_are_contiguous_balanced_and_of_the_same_type(kind, count, sizes):
    whole = KINDS[kind](range(count))
    parts = [split(whole, rank, 8) for rank in range(8)]
    assert [len(part) for part in parts] == sizes
    assert all(type(part) is type(whole) for part in parts)
    assert sum(map(numbers_in, parts), []) == numbers_in(whole) == list(range(count))
    padded = [numbers_in(split(whole, rank, 8, pad=True)) for rank in range(8)]
    assert padded == [numbers_in(part) + [count - 1] * (sizes[0] - len(part)) for part in parts]


def test_dicts_keep_their_shape_and_are_not_changed():
    whole = OrderedDict(a=[1, 2, 3], inner={"b": (4, 5, 6), "deeper": {"c": range(3)}})
    before = deepcopy(whole)
    assert split(whole, 1, 2) == OrderedDict(a=[3], inner={"b": (6,), "deeper": {"c": range(2, 3)}})
    assert type(split(whole, 1, 2)) is OrderedDict and whole == before


@pytest.mark.parametrize("wrong", ["text", {1, 2}, iter([1]), 3, torch.tensor(1), {"a": [1], "b": "c"}])
def test_any_other_type_is_a_type_error(wrong):
    with pytest.raises(TypeError, match="cannot split inputs"):
        split(wrong, 0, 2)


def test_values_of_different_lengths_are_named():
    with pytest.raises(ValueError, match=r"inputs\['b'\] has 1"):
        split({"a": [1, 2], "b": [1]}, 0, 2)


def test_it_works_as_a_function_and_in_a_with_statement():
    def scenario(w):
        with w.fd.split_between_processes(list("abcd"), apply_padding=True) as padded:
            return w.fd.gather_objects((w.fd.split_between_processes(list("abcd")), padded))

    assert ranks(scenario, 3) == [[[["a", "b"]] * 2, [["c"], ["c", "d"]], [["d"], ["d", "d"]]]] * 3
