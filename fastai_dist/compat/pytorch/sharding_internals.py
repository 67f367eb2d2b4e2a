"""The private names of torch that sharding uses: a module's parameter table, and what FSDP2 leaves on modules."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import _composable_state


class ParameterSlot(NamedTuple):
    """A place where a module keeps a parameter. A tied parameter has several."""

    module: nn.Module
    name: str

    def get(self) -> nn.Parameter:
        """Return the parameter that is there now."""
        param = self.module._parameters[self.name]
        assert param is not None
        return param

    def set(self, param: nn.Parameter) -> None:
        """Put a parameter there, without running the module's `__setattr__` or any registration hook."""
        self.module._parameters[self.name] = param


def parameter_slots(model: nn.Module) -> Iterator[ParameterSlot]:
    """Yield every place in the model that holds a parameter."""
    for module in model.modules():
        for name, _ in module.named_parameters(recurse=False, remove_duplicate=False):
            yield ParameterSlot(module, name)


def initialize_fsdp_root(model: Any) -> None:
    """Make `model` FSDP2's root, unless it is already. Otherwise the first unit to be called takes that place."""
    model._get_fsdp_state()._lazy_init()


def view_base(tensor: Tensor) -> Tensor:
    """Return the non-leaf tensor that `tensor` is a view of, or else `tensor` itself."""
    with torch._C.DisableTorchFunctionSubclass():  # fastai's tensors would give a new view
        base = tensor._base
        return tensor if base is None or base.is_leaf else base


class FsdpUndo:
    """Removes what FSDP2 has put on a model, apart from the parameters. FSDP2 has no undo of its own.

    Make it before `fully_shard`, call `record_changes` right after, and `undo` at the end.
    """

    def __init__(self, model: nn.Module) -> None:
        self._classes = {module: type(module) for module in model.modules()}
        self._attributes = {module: set(vars(module)) for module in model.modules()}
        self._hooks = self._hook_ids()
        self._added_attributes: dict[nn.Module, set[str]] = {}
        self._added_hooks: set[int] = set()

    def _hook_tables(self) -> list[dict[int, Any]]:
        """Return the modules' tables of hooks, and of the hooks' options, which are kept under the same ids."""
        attributes = (item for module in self._classes for item in vars(module).items())
        return [table for name, table in attributes if "_hooks" in name and isinstance(table, dict)]

    def _hook_ids(self) -> set[int]:
        return {hook_id for table in self._hook_tables() for hook_id in table}

    def record_changes(self) -> None:
        """Record the attributes and hooks that have been added. Those that the user's code adds later are to stay."""
        self._added_attributes = {module: set(vars(module)) - before for module, before in self._attributes.items()}
        self._added_hooks = self._hook_ids() - self._hooks

    def undo(self) -> None:
        """Give each module back its class, and remove FSDP2's state, hooks and attributes."""
        self._remove()
        for module in self._classes:
            _composable_state._module_state_mapping.pop(module, None)

    def _remove(self) -> None:
        for module, original_class in self._classes.items():
            module.__class__ = original_class
            for name in self._added_attributes[module]:
                vars(module).pop(name, None)
        tables = self._hook_tables()
        # FSDP2 adds some of its hooks only at the first forward pass.
        self._added_hooks.update(key for table in tables for key, hook in table.items() if _is_fsdp_hook(hook))
        for table in tables:
            for hook_id in self._added_hooks.intersection(table):
                del table[hook_id]

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Like `undo`, for a while. FSDP2's state is kept, so this works between a forward and a backward pass."""
        classes = {module: type(module) for module in self._classes}
        attributes = {
            module: {name: vars(module)[name] for name in names} for module, names in self._added_attributes.items()
        }
        tables = [(table, dict(table)) for table in self._hook_tables() if table]
        self._remove()
        try:
            yield
        finally:
            for module, sharded_class in classes.items():
                module.__class__ = sharded_class
                vars(module).update(attributes[module])
            for table, before in tables:
                in_order = {key: hook for key, hook in before.items() if key in table or key in self._added_hooks}
                in_order.update(table)
                table.clear()
                table.update(in_order)


def _is_fsdp_hook(hook: object) -> bool:
    unwrapped = getattr(hook, "hook", hook)
    return str(getattr(unwrapped, "__module__", "")).startswith("torch.distributed.fsdp")
