"""Sums and means over the global batch, from each rank's part of them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..common.nested import plain

Numbers = tuple[float, float | None]  # a Term's total and count, on the host


class Term(NamedTuple):
    """This rank's part of a mean, which is all the totals over all the counts; or, with no count, of a sum."""

    total: Tensor
    count: Tensor | float | None  # type: ignore[assignment]

    @classmethod
    def of_mean(cls, mean: Tensor, count: Tensor | float) -> "Term":
        """Return the term for a slice's mean. That of an empty slice is NaN, and adds nothing."""
        mean = plain(mean).to(torch.promote_types(mean.dtype, torch.float32))
        if isinstance(count, Tensor):
            return cls(torch.where(count != 0, mean, 0) * count, count)
        return cls(mean * count if count else mean[None][:0].sum(), count)

    def local_value(self) -> Tensor:
        """Return the sum or the mean of this slice alone."""
        return self.total if self.count is None else self.total / self.count


def read_terms(terms: Sequence[Term]) -> list[Numbers]:
    """Return the terms' numbers, with one transfer from the device."""
    tensors = [plain(value).detach() for term in terms for value in term if isinstance(value, Tensor)]
    on_device = [tensor for tensor in tensors if not tensor.is_cpu]
    dtype = torch.float32 if on_device and not on_device[0].is_cuda else torch.float64
    transferred = iter(torch.stack([tensor.to(dtype) for tensor in on_device]).cpu().tolist() if on_device else ())
    values = iter([tensor.item() if tensor.is_cpu else next(transferred) for tensor in tensors])
    return [(next(values), next(values) if isinstance(term.count, Tensor) else term.count) for term in terms]


def global_value(parts: Sequence[Numbers]) -> float:
    """Return a term's sum or mean over the global batch, from the slices' parts. A mean of nothing is NaN."""
    total = sum(total for total, _ in parts)
    if parts[0][1] is None:
        return total
    count = sum(count or 0 for _, count in parts)
    return total / count if count else math.nan


def divide(total: Tensor, count: Tensor) -> Tensor:
    """Return `total / count`. For a count of 0 that is NaN with no gradient, like cross-entropy's mean of no labels."""
    is_empty = count == 0
    return torch.where(is_empty, math.nan, total / torch.where(is_empty, 1, count))


def class_count(labels: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    """Return cross-entropy's denominator: the number of labels that are not ignored, or the sum of their weights."""
    counted = labels != ignore_index
    return (counted if weight is None else weight[labels.long() * counted] * counted).sum()


def class_mean_term(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Term | None:
    """Return the term for a call, as a TorchFunctionMode sees it, if that is cross-entropy's mean over class labels."""
    if getattr(func, "__name__", "") not in ("cross_entropy", "nll_loss"):
        return None
    scores, labels = plain(args[0]), plain(args[1])
    deprecated = kwargs.get("size_average"), kwargs.get("reduce")
    if kwargs["reduction"] != "mean" or deprecated != (None, None) or labels.is_floating_point():
        return None
    weight = None if kwargs["weight"] is None else plain(kwargs["weight"])
    losses = func(scores, labels, **{**kwargs, "weight": weight, "reduction": "none"})
    total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    return Term(total, class_count(labels, weight, kwargs["ignore_index"]))
