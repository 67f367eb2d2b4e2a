"""Checkpointing a call so that its recomputation sees the state that the call saw, and has no side effects.

torch restores its own random state and autocast. The rest is restored here: the arguments, which may have been changed
in place; the modules' buffers and attributes, such as batch norm's running statistics and an RNN's hidden state; and
the other random generators.
"""

import random
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from copy import copy, deepcopy
from enum import Enum
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..common.generators import Generator
from ..common.nested import SEQUENCES, leaves, rebuild, tensors_in
from ..common.user_code import is_user_module
from ..compat.pytorch.recomputing_internals import attributes_replaced, changing_attributes

_CONSTANTS = (bool, int, float, str, type(None), Enum, slice, torch.dtype, torch.device, torch.Size, FunctionType)
_DEPTH = 6  # of nested containers and objects


def can_recompute(value: Any) -> bool:
    """Return whether the arguments are only tensors and constants. The call might change an object, such as a cache."""
    found = leaves(value, is_leaf=lambda inner: not isinstance(inner, (dict, *SEQUENCES)))
    return all(isinstance(leaf, (Tensor, *_CONSTANTS)) for leaf in found)


def call_checkpointed(
    func: Callable[..., Any],
    layers: Sequence[nn.Module],  # those that `func` calls
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    recompute_context: Callable[[], AbstractContextManager[Any]],  # returns a further context for the recomputation
) -> Any:
    """Call `func`, and keep a copy of its arguments in place of its activations."""
    modules = list(dict.fromkeys(module for layer in layers for module in layer.modules()))
    before = _copied([args, kwargs, *map(changing_attributes, modules)], {})
    host_random = random.getstate(), np.random.get_state()
    originals = [(args, kwargs)]  # for the first call only, so that they are not kept

    def run(_: Tensor) -> Any:
        if originals:
            args, kwargs = originals.pop()
            return func(*args, **kwargs)
        args, kwargs, *attributes = _copied(before, {})
        with attributes_replaced(modules, attributes), _host_random_state(*host_random), recompute_context():
            return func(*args, **kwargs)

    tensors = [*tensors_in((args, kwargs)), *(param for layer in layers for param in layer.parameters())]
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))
    return checkpoint(run, torch.empty(0, device=device), use_reentrant=False)  # the empty tensor names the device


@contextmanager
def _host_random_state(of_python: Any, of_numpy: Any) -> Iterator[None]:
    present = random.getstate(), np.random.get_state()
    random.setstate(of_python)
    np.random.set_state(of_numpy)
    try:
        yield
    finally:
        random.setstate(present[0])
        np.random.set_state(present[1])


def _copied(value: Any, memo: dict[int, Any], depth: int = _DEPTH) -> Any:
    """Return a copy of all that a forward pass may change in `value`. What occurs twice in it is copied once."""
    if not depth or isinstance(value, (*_CONSTANTS, nn.Parameter, nn.Module, type)):
        return value
    if id(value) not in memo:
        memo[id(value)] = _copy_of(value, lambda inner: _copied(inner, memo, depth - 1))
    return memo[id(value)]


def _copy_of(value: Any, copied: Callable[[Any], Any]) -> Any:
    if isinstance(value, Tensor):
        return value.clone() if _keeps_strides(value) else value
    if isinstance(value, Generator | np.ndarray):
        return deepcopy(value)
    if type(value) in (dict, OrderedDict):
        return type(value)((key, copied(entry)) for key, entry in value.items())
    if type(value) in SEQUENCES or (isinstance(value, tuple) and hasattr(value, "_fields")):
        return rebuild(value, [copied(entry) for entry in value])
    if isinstance(value, dict | list | set | deque):
        return copy(value)
    if hasattr(value, "__dict__") and (isinstance(value, SimpleNamespace) or is_user_module(type(value).__module__)):
        new = copy(value)
        vars(new).update(copied(vars(value)))
        return new
    return value


def _keeps_strides(tensor: Tensor) -> bool:
    """Return whether a clone would have the same strides. With others, torch may choose another kernel."""
    if tensor.layout is not torch.strided or tensor.is_nested or nn.parameter.is_lazy(tensor):
        return False
    return tensor.is_contiguous() or torch.empty_like(tensor, device="meta").stride() == tensor.stride()
