"""The private names of torch that `verify_distributed` uses to watch and to change single operations."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode", "argument_names", "hidden_from_function_modes"]


def argument_names(op: Any) -> list[str]:
    """The names of an operator's arguments, in order."""
    return [argument.name for argument in op._schema.arguments]


def hidden_from_function_modes() -> AbstractContextManager[Any]:
    """A context whose operations are seen by no `TorchFunctionMode`, and in which fastai's tensor types are plain."""
    return torch._C.DisableTorchFunction()
