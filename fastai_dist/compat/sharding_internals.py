"""The private names of torch that sharding uses: a module's parameter table, and what FSDP2 leaves on modules."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn
from torch.distributed import _composable_state


class ParameterSlot(NamedTuple):
    """A place where a module keeps a parameter. A tied parameter has several."""

    module: nn.Module
    name: str

    def get(self) -> nn.Parameter:
        """The parameter that is there now."""
        param = self.module._parameters[self.name]
        assert param is not None
        return param

    def set(self, param: nn.Parameter) -> None:
        """Put a parameter there, without running the module's `__setattr__` or any registration hook."""
        self.module._parameters[self.name] = param


def parameter_slots(model: nn.Module) -> Iterator[ParameterSlot]:
    """Every place in the model that holds a parameter."""
    for module in model.modules():
        for name, _ in module.named_parameters(recurse=False, remove_duplicate=False):
            yield ParameterSlot(module, name)


class FsdpUndo:
    """Takes off a model what `fully_shard` put on it, apart from the parameters. FSDP2 has no undo of its own.

    Make it before `fully_shard`, call `note_changes` right after, and `undo` at the end.
    """

    def __init__(self, model: nn.Module) -> None:
        self._classes = {module: type(module) for module in model.modules()}
        self._attributes = {module: set(vars(module)) for module in model.modules()}
        self._added: dict[nn.Module, set[str]] = {}

    def note_changes(self) -> None:
        """Note the attributes that FSDP2 has added. Those that the user's code adds later are to stay."""
        self._added = {module: set(vars(module)) - before for module, before in self._attributes.items()}

    def undo(self) -> None:
        """Give each module back its class, and remove FSDP2's state, hooks and attributes."""
        for module, original_class in self._classes.items():
            module.__class__ = original_class
            _composable_state._module_state_mapping.pop(module, None)
            _remove_fsdp_hooks(module)
            for name in self._added[module]:
                vars(module).pop(name, None)


def _remove_fsdp_hooks(module: nn.Module) -> None:
    """FSDP2 keeps no handles for some of its hooks, and adds others only at the first forward pass."""
    tables = [table for name, table in vars(module).items() if "_hooks" in name and isinstance(table, dict)]
    hook_ids = [hook_id for table in tables for hook_id, hook in table.items() if _is_fsdp_hook(hook)]
    for table in tables:  # a hook's options are kept in other tables, under the same id
        for hook_id in hook_ids:
            table.pop(hook_id, None)


def _is_fsdp_hook(hook: object) -> bool:
    unwrapped = getattr(hook, "hook", hook)
    return str(getattr(unwrapped, "__module__", "")).startswith("torch.distributed.fsdp")
