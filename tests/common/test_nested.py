"""The walk over nested values enters every kind of container, and gives each its type back."""

from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from dataclasses import make_dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from fastcore.basics import fastuple
from fastcore.foundation import L
from torch.utils import _pytree

from fastai_dist.common.nested import leaves, map_leaves, map_tensors, tensor_leaves, tensors_in

Pair = namedtuple("Pair", "z a")


class Items(list):
    pass


class Fields(dict):
    pass


Slotted = make_dataclass("Slotted", ["first", "second"], slots=True, frozen=True)
SEQUENCES = [list, tuple, L, fastuple, Items, Pair._make, torch.return_types.max]
MAPPINGS = [dict, OrderedDict, UserDict, Fields, lambda entries: defaultdict(list, entries)]
CONTAINERS = [*SEQUENCES, *(lambda values, kind=kind: kind(zip("za", values)) for kind in MAPPINGS)]
OBJECTS = [deque, lambda values: Slotted(*values), lambda values: SimpleNamespace(**dict(zip("za", values)))]


@pytest.mark.parametrize("make", CONTAINERS + OBJECTS)
def test_a_container_keeps_its_type_and_its_order(make):
    value = make([torch.tensor(1), torch.tensor(2)])
    walks = [(map_leaves, tensor_leaves), *([(map_tensors, tensors_in)] if make in CONTAINERS else [])]
    for mapped, tensors in walks:
        (new,) = mapped(torch.neg, [value])
        assert type(new) is type(value)
        assert [int(tensor) for tensor in tensors((new, value))] == [-1, -2, 1, 2]
    assert map_leaves(lambda leaf: leaf, value) is value


@pytest.mark.parametrize("make", OBJECTS)
def test_the_walks_of_containers_leave_objects_alone(make):
    value = make([torch.tensor(1), torch.tensor(2)])
    assert tensors_in([value]) == []
    assert map_tensors(torch.neg, [value])[0] is value


def test_a_state_dict_keeps_its_metadata():
    state = torch.nn.BatchNorm1d(2).state_dict()
    assert map_tensors(torch.clone, state)._metadata == state._metadata


def test_a_path_is_a_leaf_and_a_cycle_ends():
    node = SimpleNamespace(path=Path("a/b"))
    node.parent = node
    assert leaves(node)[0] is node.path


def test_no_type_is_registered_with_torch():
    assert not {L, fastuple} & _pytree.SUPPORTED_NODES.keys()
