"""Choosing FSDP2's units: the submodules that it all-gathers one at a time.

Weights that are in no unit are gathered for the whole forward pass.
"""

from collections import Counter
from collections.abc import Callable

from torch import nn

# A class, a name from `named_modules`, a module, or a function that says whether a module is a unit.
UnitSelector = type | str | nn.Module | Callable[[nn.Module], bool]
UnitChoice = UnitSelector | list[UnitSelector] | tuple[UnitSelector, ...] | set[UnitSelector] | None

_LARGE_UNIT = 1_000_000  # parameters


def choose_units(model: nn.Module, choice: UnitChoice) -> list[nn.Module]:
    """Return the units that the user's `shard_units` selects, or the default ones for None. Innermost first."""
    uses_in_model = _parameter_uses(model)

    def is_self_contained(module: nn.Module) -> bool:
        """Return whether no weight of the module is tied to one outside it."""
        return all(uses_in_model[key] == count for key, count in _parameter_uses(module).items())

    submodules = {name: module for name, module in reversed(list(model.named_modules())) if module is not model}
    if choice is None:
        candidates = [module for module in submodules.values() if is_self_contained(module) and _has_forward(module)]
        return _default_units(model, candidates)
    selectors = list(choice) if isinstance(choice, list | tuple | set) else [choice]
    for selector in selectors:
        if not any(_selects(selector, name, module) for name, module in submodules.items()):
            raise ValueError(
                f"shard_units: {selector!r} matches no submodule. Give classes, or names from named_modules()."
            )
    units = []
    for name, module in submodules.items():
        if not any(_selects(selector, name, module) for selector in selectors):
            continue
        if not _has_forward(module):
            raise ValueError(f"shard_units: {name} is never called, so it cannot be a unit. Name the modules in it.")
        if not is_self_contained(module):
            raise ValueError(f"shard_units: {name} shares a weight with a module outside it. Name one that has both.")
        units.append(module)
    return units


def _parameter_uses(module: nn.Module) -> Counter[int]:
    """Count how often each parameter, by its id, occurs in the module."""
    return Counter(id(param) for _, param in module.named_parameters(remove_duplicate=False))


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward and not isinstance(module, nn.ParameterList)


def _selects(selector: UnitSelector, name: str, module: nn.Module) -> bool:
    if isinstance(selector, type):
        return isinstance(module, selector)
    if isinstance(selector, nn.Module) or not callable(selector):
        return selector in (name, module)
    return bool(selector(module))


def _default_units(model: nn.Module, candidates: list[nn.Module]) -> list[nn.Module]:
    """Return the large entries of Sequentials and ModuleLists, which unlike other submodules are sure to be called.

    An entry that adds few weights to the units inside it is not worth its own collectives.
    """
    containers = [module for module in model.modules() if isinstance(module, nn.Sequential | nn.ModuleList)]
    entries = {child for container in containers for child in container.children()}
    threshold = min(_LARGE_UNIT, sum(param.numel() for param in model.parameters()) // 16)
    units = []
    in_a_unit: set[int] = set()
    for module in candidates:
        remaining = {id(param): param.numel() for param in module.parameters() if id(param) not in in_a_unit}
        if module in entries and sum(remaining.values()) > threshold:
            units.append(module)
            in_a_unit.update(remaining)
    return units
