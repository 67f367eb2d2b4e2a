"""The private names that are needed to copy a Learner to another process: torch's and plum's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from plum import Function
from torch import Tensor, nn
from torch.storage import TypedStorage, UntypedStorage


def untyped(storage: TypedStorage | UntypedStorage) -> UntypedStorage:
    """Return the memory under a storage. `TypedStorage.untyped` would warn that the class is deprecated."""
    return storage._untyped_storage if isinstance(storage, TypedStorage) else storage


def typed(storage: UntypedStorage, dtype: torch.dtype) -> TypedStorage:
    """Wrap a storage in the form from which torch rebuilds a pickled tensor."""
    return TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def address_of(storage: UntypedStorage) -> int:
    """Return a number that all the wrappers of one storage share."""
    return int(storage._cdata)


def reduce_dispatcher(dispatcher: Function) -> Any:
    """Reduce a plum function, such as a transform's `encodes`, to its methods: from 2.10 on, plum cannot pickle one."""
    if not hasattr(dispatcher, "_lock") or not dispatcher.methods:
        return NotImplemented
    methods = [(method.implementation, method.signature.precedence) for method in dispatcher.methods]
    return _new_dispatcher, (methods[0][0],), methods, None, None, _add_methods


def _new_dispatcher(first: Callable[..., Any]) -> Function:
    return Function(first)


def _add_methods(dispatcher: Function, methods: list[tuple[Callable[..., Any], int]]) -> None:
    for implementation, precedence in methods:
        dispatcher.dispatch(implementation, precedence=precedence)


@dataclass
class ModelExtras:
    """What pickling leaves out of a model: gradients, the hooks of parameters, and `Module.compile`."""

    parameters: list[tuple[Tensor, Tensor | None, list[Callable[..., Any]], list[Callable[..., Any]]]]
    compiled: list[nn.Module]

    @classmethod
    def of(cls, parameters: list[Tensor], model: nn.Module) -> "ModelExtras":
        """Collect the extras, to be pickled together with the model."""
        found = [
            (p, p.grad, [*(p._backward_hooks or {}).values()], [*(p._post_accumulate_grad_hooks or {}).values()])
            for p in parameters
        ]
        return cls(found, [module for module in model.modules() if module._compiled_call_impl is not None])

    def restore(self) -> None:
        """Put the extras back on the unpickled model."""
        for parameter, grad, hooks, late_hooks in self.parameters:
            parameter.grad = grad
            for hook in hooks if parameter.requires_grad else ():
                parameter.register_hook(hook)
            for hook in late_hooks if parameter.requires_grad else ():
                parameter.register_post_accumulate_grad_hook(hook)
        for module in self.compiled:
            module.compile()
