"""The private and undocumented names of torch with which the lookups in embedding tables are followed."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ..patching import replaced_on_this_thread

embedding_dense_backward = torch.ops.aten.embedding_dense_backward


def lookups_intercepted(replacement: Callable[..., Tensor]) -> AbstractContextManager[None]:
    """Wrap `torch.embedding`, which `F.embedding` calls once it has handled `max_norm` and tensor subclasses."""
    return replaced_on_this_thread(torch, "embedding", replacement)


def is_transformed() -> bool:
    """Return whether this code is being compiled or traced, or runs under one of `torch.func`'s transforms."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()


def accumulates_unseen(ctx: Any, param: Tensor) -> bool:
    """Return whether the gradient of `param` is only added to `.grad`: no hook or `torch.autograd.grad` sees it.

    Call it in the backward of a Function whose first input is `param`.
    """
    if param._backward_hooks or param._post_accumulate_grad_hooks:
        return False
    try:
        return bool(torch._C._will_engine_execute_node(ctx.next_functions[0][0]))
    except RuntimeError:  # as it does for a leaf that `torch.autograd.grad` has been asked for
        return False
