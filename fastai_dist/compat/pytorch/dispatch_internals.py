"""The private names of torch's dispatcher: dispatch modes, and the schemas of the operators that they are given."""

from typing import Any

from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

Operator = OpOverload  # what a dispatch mode is given


class EagerDispatchMode(TorchDispatchMode):
    """A dispatch mode that does not import torch.compile, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def written_arguments(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Return the arguments that an operator changes in place."""
    declared = op._schema.arguments
    given = {**{argument.name: value for argument, value in zip(declared, args)}, **kwargs}
    return [given.get(argument.name) for argument in declared if argument.alias_info and argument.alias_info.is_write]


def operator_name(op: Operator) -> str:
    """Return an operator's name, without its namespace and overload."""
    return str(op._schema.name.partition("::")[2])


def written_positions(op: Operator) -> list[int]:
    """Return the positions of the arguments that an operator changes in place."""
    return [index for index, arg in enumerate(op._schema.arguments) if arg.alias_info and arg.alias_info.is_write]
