"""The private names of fastai and torch that it takes to run a few batches of a Learner and leave no trace."""

import inspect
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

from fastai.learner import Learner
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

Operator = OpOverload  # what a dispatch mode is given
MODULE_CONTENTS = ("_parameters", "_buffers", "_modules")  # the private attributes of a module that are its state
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


class EagerDispatchMode(TorchDispatchMode):
    """A dispatch mode that does not import torch.compile, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator changes in place."""
    declared = op._schema.arguments
    given = {**{argument.name: value for argument, value in zip(declared, args)}, **kwargs}
    return [given.get(argument.name) for argument in declared if argument.alias_info and argument.alias_info.is_write]


def tensor_hooks(tensor: Tensor) -> list[dict[int, Any]]:
    """The tables of a tensor's hooks."""
    return [hooks for name in _TENSOR_HOOKS if (hooks := getattr(tensor, name)) is not None]


def module_hooks(model: nn.Module) -> Iterator[dict[int, Any]]:
    """The tables of the forward hooks of a model's modules. TorchScript's are left out."""
    for module in model.modules():
        yield from (vars(module).get(name, {}) for name in ("_forward_pre_hooks", "_forward_hooks"))


def take_over_events(learn: Learner, call: Callable[[str], None]) -> None:
    """Have this one Learner run fastai's own loop, past any session, with `call` to run the callbacks of an event."""
    vars(learn).update(_call_one=call, _with_events=MethodType(inspect.unwrap(Learner._with_events), learn))
