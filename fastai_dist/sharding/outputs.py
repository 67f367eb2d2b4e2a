"""Showing FSDP2 every tensor through which the backward pass can enter a unit.

FSDP2 gathers a unit's weights for that pass from hooks on the unit's output. But it does not look into objects other
than containers, and a hook on a view is lost if the view is changed in place, as by `ReLU(inplace=True)`:
https://github.com/pytorch/pytorch/issues/181832
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..common.nested import children
from ..compat.pytorch.sharding_internals import view_base


@contextmanager
def exposing_outputs(unit: nn.Module) -> Iterator[None]:
    """Add a forward hook before, and one after, those that `fully_shard(unit)` adds inside this block."""
    unit.register_forward_hook(_expose)
    yield
    unit.register_forward_hook(_restore)


@torch.compiler.disable
def _expose(unit: nn.Module, args: Any, output: Any) -> tuple[Any, ...] | None:
    """Return a tuple of the output's tensors for FSDP2's hook to see. The real output is hidden in a closure."""
    if output is None:  # a hook cannot give that back
        return None
    tensors = _tensors_within(output, set()) if torch.is_grad_enabled() else ()
    return lambda: output, *(view_base(tensor) for tensor in tensors if tensor.requires_grad)


@torch.compiler.disable
def _restore(unit: nn.Module, args: Any, exposed: tuple[Any, ...] | None) -> Any:
    return exposed[0]() if exposed else None


def _tensors_within(obj: Any, seen: set[int]) -> Iterator[Tensor]:
    """Yield the tensors in containers and in the attributes of other objects, at any depth."""
    if id(obj) in seen:
        return
    seen.add(id(obj))
    if isinstance(obj, Tensor):
        yield obj
    for child in (children(obj) or {}).values():
        yield from _tensors_within(child, seen)
