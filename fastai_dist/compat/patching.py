"""Ways to replace a function or an attribute of another library."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from typing import Any

Function = Callable[..., Any]


def rebind(old: Function, new: Function, name: str = "") -> None:
    """Replace `old` with `new` in every loaded module that has it under its name. Our own modules keep `old`."""
    name = name or old.__name__
    for module_name, module in list(sys.modules.items()):
        names = getattr(module, "__dict__", {})
        if names.get(name) is old and not module_name.startswith("fastai_dist."):
            names[name] = new


def around(owner: object, name: str) -> Callable[[Function], Function]:
    """Decorate a function to replace `owner.name` for good. It is given the original as its first argument."""

    def install(ours: Function) -> Function:
        original = getattr(owner, name)

        @wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return ours(original, *args, **kwargs)

        if isinstance(owner, type):
            setattr(owner, name, replacement)
        else:
            rebind(original, replacement)  # star imports have copied it into many modules
        return ours

    return install


@contextmanager
def patched_attributes(obj: object, **values: Any) -> Iterator[None]:
    """Set attributes of `obj` for the length of a block, bypassing any property or `__setattr__`."""
    attributes = vars(obj)
    before = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            if name not in before:
                attributes.pop(name, None)
        attributes.update(before)


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Set `owner.name` for the length of a block. Unlike `patched_attributes`, this works on a class."""
    inherited = name not in vars(owner)
    stored = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, stored)


def replaced_on_this_thread(owner: object, name: str, replacement: Function) -> AbstractContextManager[None]:
    """Replace the function `owner.name` for a while. Other threads still get the original.

    `replacement` is given the original as its first argument.
    """
    original = getattr(owner, name)
    thread = threading.get_ident()

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return replacement(original, *args, **kwargs)
        return original(*args, **kwargs)

    return replaced(owner, name, staticmethod(dispatch) if isinstance(owner, type) else dispatch)
