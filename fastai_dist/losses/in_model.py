"""Correcting torch's losses when a model calls them on a slice, as Hugging Face's do if they are given `labels`.

Each such scalar is made the global batch's by adding up its total and its denominator, so that no logits are gathered.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.nested import plain
from ..compat.patching import replaced_on_this_thread
from ..gathering.boundary import as_slice, sum_over_ranks
from ..process.collectives import Collectives
from .terms import Term, class_mean_term, divide

_CLASS_LOSSES = ("cross_entropy", "nll_loss")
_ELEMENTWISE_LOSSES = (
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
)
Replacement = Callable[[Callable[..., Tensor], list[Tensor], dict[str, Any]], Tensor]
_signature = cache(signature)


@contextmanager
def losses_intercepted(replacement: Replacement) -> Iterator[None]:
    """Give `replacement` each call that reduces rows to a scalar: the function, its two tensors, and its options."""

    def intercept(name: str, func: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        bound = _signature(func).bind(*args, **kwargs)
        bound.apply_defaults()
        options = dict(bound.arguments)
        arguments = [plain(options.pop("input")), plain(options.pop("target"))]
        is_current = options.get("size_average") is None and options.get("reduce") is None
        is_usual = name in _CLASS_LOSSES or (arguments[0].shape == arguments[1].shape and options.get("weight") is None)
        if options["reduction"] in ("mean", "sum") and is_current and is_usual and arguments[0].ndim:
            return replacement(func, arguments, options)
        return func(*args, **kwargs)

    with ExitStack() as stack:
        for name in (*_CLASS_LOSSES, *_ELEMENTWISE_LOSSES):
            stack.enter_context(replaced_on_this_thread(F, name, partial(intercept, name)))
        yield


def global_loss(
    collectives: Collectives,
    is_real: bool,
    func: Callable[..., Tensor],
    arguments: list[Tensor],
    options: dict[str, Any],
) -> Tensor:
    """Return the value that `func` has on the global batch. Every rank must call this.

    A dummy batch is not `is_real`, and adds nothing.
    """
    term = class_mean_term(func, arguments, options)
    if term is None:
        losses = func(*arguments, **{**options, "reduction": "none"})
        term = Term(losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32)), losses.numel())
    count = term.count if isinstance(term.count, Tensor) else term.total.new_full((), term.count or 0)
    own = torch.stack([term.total, count.to(term.total.dtype)])
    own = torch.where(own.new_full((), is_real, dtype=torch.bool), own, 0)
    total, count = sum_over_ranks(collectives, "a loss in the model", own)
    loss = divide(total, count.detach()) if options["reduction"] == "mean" else total
    return as_slice(collectives, loss.to(torch.promote_types(arguments[0].dtype, torch.float32)))
