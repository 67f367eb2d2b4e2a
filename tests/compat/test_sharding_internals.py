"""The private names of torch behind sharding and saving are where we expect them, and mean what we expect."""

from importlib import import_module

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.harness import ranks

NAMES = {
    "Module._parameters": lambda: nn.Linear(1, 1)._parameters["weight"],
    "OptimizedModule._orig_mod": lambda: torch.compile(nn.Linear(1, 1), backend="eager")._modules["_orig_mod"],
    "_module_state_mapping": lambda: import_module("torch.distributed._composable_state")._module_state_mapping,
}


@pytest.mark.parametrize("name", NAMES)
def test_the_name_exists(name):
    assert NAMES[name]() is not None


def test_undoing_fully_shard_leaves_no_class_hook_attribute_or_state():
    def traits(module):
        return type(module).__name__, {name: len(held) for name, held in vars(module).items() if isinstance(held, dict)}

    def scenario(w):
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard

        from fastai_dist.compat.pytorch.sharding_internals import FsdpUndo, parameter_slots

        model = nn.Linear(2, 2)
        before = traits(model), sorted(vars(model))
        originals = {slot: slot.get() for slot in parameter_slots(model)}
        for _ in range(2):  # FSDP2 refuses a module that it still has a state for
            undo = FsdpUndo(model)
            fully_shard(model, mesh=DeviceMesh.from_group(dist.group.WORLD, "cpu"))
            undo.record_changes()
            model(torch.ones(1, 2)).sum().backward()
            assert traits(model) != before[0]
            undo.undo()
            for slot, param in originals.items():
                slot.set(param)
            assert (traits(model), sorted(vars(model))) == before

    ranks(scenario)
