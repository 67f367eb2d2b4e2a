"""Looking through a user's function or module for names that it mentions, without running it.

This gives hints only: the caller must still be right when a hint is wrong.
"""

from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import nn

from .compat.torch_internals import forward_hooks, plain_attributes

_LIBRARIES = ("torch", "torchvision", "fastai", "fastcore", "fasttransform", "fastai_dist", "builtins", "numpy")
_MAX_DEPTH = 4


def mentions(target: Any, is_wanted: Callable[[str], bool]) -> bool:
    """Whether the code that calling `target` may run uses a wanted name, or holds an object of a class so named."""
    seen: set[int] = set()

    def search(obj: Any, depth: int) -> bool:
        if id(obj) in seen or depth > _MAX_DEPTH:
            return False
        seen.add(id(obj))
        kind = obj if isinstance(obj, type) else type(obj)
        if is_wanted(obj.__name__ if isinstance(obj, FunctionType) else kind.__name__):
            return True
        if isinstance(obj, FunctionType) and not _is_library(obj) and any(map(is_wanted, _names(obj.__code__))):
            return True
        return any(search(part, depth + step) for part, step in _parts(obj))

    return search(target, 0)


def _is_library(obj: Any) -> bool:
    return str(getattr(obj, "__module__", "")).partition(".")[0] in _LIBRARIES


def _names(code: CodeType) -> set[str]:
    nested = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names(constant))
    return {*code.co_names, *nested}


def _parts(obj: Any) -> Iterator[tuple[Any, int]]:
    """What a call of `obj` may call in turn, each with 1 if that is a call deeper."""
    if isinstance(obj, partial):
        yield obj.func, 0
    elif isinstance(obj, MethodType):
        yield obj.__func__, 0
        if isinstance(obj.__self__, nn.Module):
            yield obj.__self__, 0
    elif isinstance(obj, FunctionType):
        if not _is_library(obj):
            yield from ((obj.__globals__[name], 1) for name in _names(obj.__code__) if name in obj.__globals__)
            for cell in obj.__closure__ or ():
                try:
                    yield cell.cell_contents, 1
                except ValueError:  # not assigned yet
                    continue
    elif isinstance(obj, type):
        for kind in obj.__mro__:
            if not _is_library(kind):
                yield from ((getattr(member, "__func__", member), 0) for member in vars(kind).values())
    elif isinstance(obj, nn.Module):
        yield type(obj), 0
        yield from ((part, 0) for part in (*obj.children(), *forward_hooks(obj)))
        yield from ((value, 1) for _, value in plain_attributes(obj))
    elif callable(obj) and not _is_library(type(obj)):
        yield type(obj), 0
        yield from ((value, 1) for value in getattr(obj, "__dict__", {}).values())
