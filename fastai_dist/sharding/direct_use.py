"""Supporting uses of a sharded model other than its `forward`: calling a submodule, and copying or pickling it.

Calls and copies need every rank. `barrier` turns one that some rank does not make into an error instead of a hang.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from copy import deepcopy
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ..compat.pytorch.sharding_internals import ParameterSlot, initialize_fsdp_root
from ..errors import DistributedError
from . import dtensors
from .sharded import ADVICE

Barrier = Callable[[str], object]
Unsharded = Callable[[], AbstractContextManager[None]]


def install(model: nn.Module, units: list[nn.Module], barrier: Barrier, unsharded: Unsharded) -> None:
    """Add the hooks and attributes, after `fully_shard`. `FsdpUndo` takes them off."""
    gathered_by_fsdp = {model, *units}
    initialize_root = torch.compiler.disable(lambda *_: initialize_fsdp_root(model))
    for unit in units:
        unit.register_forward_pre_hook(initialize_root, prepend=True)
    for module in model.modules():
        if module not in gathered_by_fsdp and (slots := list(_slots_outside_units(module, gathered_by_fsdp))):
            call = _DirectCall(slots, barrier)
            module.register_forward_pre_hook(call.before, prepend=True)
            module.register_forward_hook(call.after, always_call=True)
        if any(isinstance(param, DTensor) for param in module.parameters()):
            vars(module).update(
                __deepcopy__=partial(_unsharded_copy, module, unsharded), __reduce_ex__=_refuse_pickling
            )


def _slots_outside_units(module: nn.Module, units: set[nn.Module]) -> Iterator[ParameterSlot]:
    for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
        if isinstance(param, DTensor):
            yield ParameterSlot(module, name)
    for child in module.children():
        if child not in units:
            yield from _slots_outside_units(child, units)


class _DirectCall:
    """Gathers a submodule's weights for one call, if that comes from outside the unit that would have gathered them."""

    def __init__(self, slots: list[ParameterSlot], barrier: Barrier) -> None:
        self._slots = slots
        self._barrier = barrier
        self._shards: dict[ParameterSlot, nn.Parameter] = {}

    def before(self, module: nn.Module, args: object) -> None:
        if isinstance(self._slots[0].get(), DTensor):
            self._gather(module)

    @torch.compiler.disable
    def _gather(self, module: nn.Module) -> None:
        self._barrier(f"a call of a sharded {type(module).__name__} outside learn.unsharded()")
        self._shards = {slot: slot.get() for slot in self._slots}
        wholes = {}
        for slot, shard in self._shards.items():
            if shard not in wholes:
                wholes[shard] = nn.Parameter(dtensors.gather(shard), shard.requires_grad)
                if shard.requires_grad:
                    wholes[shard].register_hook(partial(_refuse_gradient, type(module).__name__))
            slot.set(wholes[shard])

    def after(self, module: nn.Module, args: object, output: object) -> None:
        if self._shards:
            for slot, shard in self._shards.items():
                slot.set(shard)
            self._shards = {}


def _refuse_gradient(name: str, grad: object) -> NoReturn:
    raise DistributedError(
        f"With shard='model', a {name} that is called from outside the model's forward cannot be trained. "
        "Call it in forward, or name it in shard_units."
    )


def _unsharded_copy(module: nn.Module, unsharded: Unsharded, memo: dict[int, Any]) -> nn.Module:
    with unsharded():
        return deepcopy(module, memo)


def _refuse_pickling(protocol: int) -> NoReturn:
    raise DistributedError(f"A sharded model cannot be pickled. Use learn.save or learn.export. {ADVICE}")
