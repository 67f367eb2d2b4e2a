"""Recognising a call that runs only torch's and fastai's code, so that its probe need not be repeated.

Such code has no switch but the modules' own attributes. The same layers on the same kind of input get the same verdict.
"""

from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ..compat.pytorch.torch_internals import hook_tables

_LIBRARIES = {"torch", "torchvision", "fastai", "fastcore"}
_CONSTANTS = (bool, int, float, str, type(None), torch.dtype, torch.Size)


class _NotStock(Exception):
    """The call involves code or an object that we cannot vouch for."""


def stock_signature(owner: object, inputs: Any) -> int | None:
    """Return a hash of a module's layers, settings and input shapes. Return None if any of it is another's code."""
    if not isinstance(owner, nn.Module) or any(hook_tables(None)):
        return None
    try:
        classes = [_describe_class(kind) for kind in dict.fromkeys(map(type, owner.modules()))]
        return hash((*classes, _describe(owner), _describe(inputs), torch.is_grad_enabled()))
    except (_NotStock, RecursionError):
        return None


def _describe_class(kind: type) -> object:
    """Return the methods of a class, which `@patch` may have replaced."""
    bases = kind.__mro__[: kind.__mro__.index(nn.Module)]
    methods = [value for base in bases for value in vars(base).values() if isinstance(value, FunctionType)]
    return *map(_describe_code, bases), *map(_describe_code, methods)


def _describe(value: Any) -> object:
    if type(value) in _CONSTANTS:
        return repr(value)
    if isinstance(value, Tensor):
        return _describe(type(value)), value.shape, value.dtype, value.device, value.requires_grad
    if isinstance(value, nn.Module) and not any(hook_tables(value)):
        return type(value), _describe(vars(value))
    if isinstance(value, dict):
        return type(value), tuple(value), *map(_describe, value.values())
    if type(value) in (tuple, list, set):
        return type(value), *map(_describe, value)
    if isinstance(value, partial) and _packages_of(value.func) == {"fastai_dist"}:
        forward = value.args[-1]  # which the Divider wraps
        return _describe_code(forward.__func__) if isinstance(forward, MethodType) else _describe(forward)
    if isinstance(value, FunctionType) and value.__closure__:  # it may hold the user's code, as `compose(f, g)` does
        raise _NotStock
    return _describe_code(value)


def _describe_code(code: object) -> object:
    if isinstance(code, type | FunctionType | BuiltinFunctionType) and _packages_of(code) <= _LIBRARIES:
        return code
    raise _NotStock


def _packages_of(code: Any) -> set[str]:
    """Return the package in which a function or a class was written and, for a decorator, that of what it wraps."""
    module = getattr(code, "__module__", None)
    return {str(name).partition(".")[0] for name in (module, getattr(code, "__globals__", {}).get("__name__", module))}
