"""The private names of `nn.Module` that `recompute=True` uses. It leaves nothing on a model, which may be copied."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from typing import Any

from torch import nn

from ..patching import replaced
from .torch_internals import plain_attributes


def _wrapped(owner: type, name: str, replacement: Callable[..., Any]) -> AbstractContextManager[None]:
    original = getattr(owner, name)

    @wraps(original)
    def method(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return replacement(original, module, *args, **kwargs)

    return replaced(owner, name, method)


@contextmanager
def module_calls_intercepted(call: Callable[..., Any], sequence: Callable[..., Any]) -> Iterator[None]:
    """Wrap every module's call, outside its hooks, and `Sequential.forward`. Each is given the original first."""
    with _wrapped(nn.Module, "_call_impl", call), _wrapped(nn.Sequential, "forward", sequence):
        yield


def changing_attributes(module: nn.Module) -> dict[str, Any]:
    """Return the attributes that a forward pass may change: the module's own, its mode and its table of buffers."""
    return {**dict(plain_attributes(module)), "training": module.training, "_buffers": module._buffers}


@contextmanager
def attributes_replaced(modules: Sequence[nn.Module], attributes: Sequence[dict[str, Any]]) -> Iterator[None]:
    """Give the modules other `changing_attributes` for a while."""
    present = [vars(module) for module in modules]
    for module, own, other in zip(modules, present, attributes):
        plain = dict(plain_attributes(module))
        tables = {name: value for name, value in own.items() if name not in plain}
        object.__setattr__(module, "__dict__", {**tables, **other})
    try:
        yield
    finally:
        for module, own in zip(modules, present):
            object.__setattr__(module, "__dict__", own)
