"""A lazy tensor of the global batch, which is gathered only when code computes with it.

A model that has computed its own loss returns its logits too. Code that only picks the loss out of that result must
not cause the logits to be gathered.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..common.nested import map_leaves
from ..compat.pytorch.torch_internals import ignoring_subclasses

_METADATA = {"shape", "dtype", "device", "ndim", "size", "dim", "numel", "__len__", "is_cuda", "is_floating_point"}


class Deferred(Tensor):
    """A proxy with the whole tensor's shape and no memory. `fetch` must gather the tensor, and set `whole`."""

    slice: Tensor
    whole: Tensor | None
    fetch: Callable[[], None] | None

    @staticmethod
    def of(part: Tensor, shape: list[int], fetch: Callable[[], None]) -> "Deferred":
        """Return the proxy for this rank's `part`. Code that reads its memory without torch's knowledge finds NaN."""
        filler = torch.full((), torch.nan if part.is_floating_point() else -1, device=part.device).to(part.dtype)
        deferred = _Link.apply(part.as_subclass(Tensor), filler.expand(shape)).as_subclass(Deferred)
        vars(deferred).update(slice=part, whole=None, fetch=fetch)
        return deferred

    def resolve(self) -> Tensor:
        """Return the whole tensor, gathering it if need be."""
        if self.whole is None and self.fetch is not None:
            self.fetch()
        assert self.whole is not None
        return self.whole

    def as_subclass(self, kind: type) -> Any:
        return self.resolve().as_subclass(kind)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(getattr(func, "__self__", func) if func.__name__ == "__get__" else func, "__name__", "")
        if name in _METADATA:
            with ignoring_subclasses():
                return func(*args, **(kwargs or {}))
        args, kwargs = resolved((args, kwargs or {}))
        return func(*args, **kwargs)


def resolved(value: Any) -> Any:
    """Return `value` with each `Deferred` in it replaced by the whole tensor."""
    return map_leaves(lambda leaf: leaf.resolve() if isinstance(leaf, Deferred) else leaf, value)


class _Link(torch.autograd.Function):
    """Raises if a gradient reaches a proxy, which happens when an autograd function bypasses `__torch_function__`."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, filler: Tensor) -> Tensor:
        return filler.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise RuntimeError(
            "The outputs of a model that computes its own loss are gathered when torch first uses them, which an "
            "autograd.Function does not count as. Pass it `output.clone()`."
        )
