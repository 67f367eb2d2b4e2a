"""Which submodules FSDP2 gathers one at a time. What is in none of them is gathered for the whole forward pass."""

from collections import Counter
from typing import Any

from torch import nn

_LARGE = 1_000_000


def choose_units(model: nn.Module, wanted: Any) -> list[nn.Module]:
    """Innermost first. `wanted` is None, or classes, names or modules, or a function of a module."""
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))

    def is_closed(module: nn.Module) -> bool:
        """A tied weight must be in one unit with all its users."""
        own = Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))
        return all(uses[key] == count for key, count in own.items())

    inner = [(name, module) for name, module in model.named_modules() if module is not model][::-1]
    if wanted is None:
        return _blocks(model, [module for _, module in inner if is_closed(module) and _has_forward(module)])
    wishes = list(wanted) if isinstance(wanted, list | tuple | set) else [wanted]
    for wish in wishes:
        if not any(_matches(wish, name, module) for name, module in inner):
            raise ValueError(
                f"shard_units: {wish!r} matches no submodule. Give classes, or names from named_modules()."
            )
    chosen = {name: module for name, module in inner if any(_matches(wish, name, module) for wish in wishes)}
    for name, module in chosen.items():
        if not _has_forward(module):
            raise ValueError(f"shard_units: {name} is never called, so it cannot be a unit. Name the modules in it.")
        if not is_closed(module):
            raise ValueError(f"shard_units: {name} shares a weight with a module outside it. Name one that has both.")
    return list(chosen.values())


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward and not isinstance(module, nn.ParameterList)


def _matches(wish: Any, name: str, module: nn.Module) -> bool:
    if isinstance(wish, type):
        return isinstance(module, wish)
    return bool(wish(module)) if callable(wish) and not isinstance(wish, nn.Module) else wish in (name, module)


def _blocks(model: nn.Module, candidates: list[nn.Module]) -> list[nn.Module]:
    """The entries of Sequentials and ModuleLists: unlike other submodules, they are sure to be called, not read.

    One that adds few weights to the units inside it is not worth its own collectives.
    """
    listed = {child for m in model.modules() if isinstance(m, nn.Sequential | nn.ModuleList) for child in m.children()}
    least = min(_LARGE, sum(p.numel() for p in model.parameters()) // 16)
    units = []
    taken: set[int] = set()
    for module in candidates:
        rest = {id(p): p.numel() for p in module.parameters() if id(p) not in taken}
        if module in listed and sum(rest.values()) > least:
            units.append(module)
            taken.update(rest)
    return units
