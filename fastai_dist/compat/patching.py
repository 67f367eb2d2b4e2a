"""Replacing a function that other modules have imported by name."""

import sys
from collections.abc import Callable
from typing import Any


def rebind(old: Callable[..., Any], new: Callable[..., Any]) -> None:
    """Point every loaded module that knows `old` by its name at `new`. Our own modules keep the original."""
    name = old.__name__
    for module_name, module in list(sys.modules.items()):
        names = getattr(module, "__dict__", {})
        if names.get(name) is old and not module_name.startswith("fastai_dist."):
            names[name] = new
