"""Correcting a known loss of this rank's slice, so that it counts as it would in one process.

The result obeys one rule. Weight each rank's loss by its share of the batch's rows: then the values add up to the
global batch's loss, and the gradients to its gradient. A mean over rows does so by itself. A sum, or a mean with a
denominator of its own, is corrected.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from fastai.learner import Learner
from torch import Tensor

from ..common.nested import plain
from ..common.rows import Partition, distance
from ..compat.pytorch.torch_internals import version_of
from ..data.fastai_loaders import ResampledMask
from ..process.collectives import Collectives
from ..process.timing import profiled
from .known import Kind, Reduction, compute_terms, reduction_of, terms_of_value
from .terms import Term, class_count, divide


class GlobalLoss:
    """Corrects the loss during one pass. In each batch call `begin`, and then `corrected` if it `needs_correction`."""

    def __init__(self, learn: Learner, collectives: Collectives) -> None:
        self._learn = learn
        self._collectives = collectives
        # Denominators are counted when a batch is loaded, by the loss as it is at the start of the pass.
        self._counted_by = reduction_of(learn.loss_func)
        self._counted_key = _key(self._counted_by)
        weight = self._counted_by.weight if self._counted_by else None
        self._host_weight = None if weight is None else plain(weight).detach().cpu()

        self.partition = Partition((), 0)
        self._reduction: Reduction | None = None
        self._denominators: list[float] | None = None
        self._whole_targets: Sequence[Any] | None = None
        self._is_independent = False
        self._terms: list[Term] | None = None

    def denominator_of(self, targets: Tensor | None, rows: int) -> float | None:
        """Return the denominator of a slice's loss from its loaded `targets`, or None if they do not tell it."""
        reduction = self._counted_by
        if reduction is None or targets is None or targets.ndim == 0:
            return None
        is_resampled = isinstance(targets, ResampledMask)
        targets = plain(targets)
        if reduction.kind is not Kind.CLASS_MEAN or targets.is_floating_point():
            return rows
        count = class_count(targets, self._host_weight, reduction.ignore_index).item()
        if is_resampled and not (reduction.weight is None and reduction.ignore_index < 0 and count == targets.numel()):
            return None
        return count

    def begin(
        self,
        partition: Partition,
        denominators: list[float] | None,
        whole_targets: Sequence[Any] | None,
        is_independent: bool,
    ) -> None:
        """Prepare for a call of the loss on slices. Ranks that evaluate independently know only their own rows."""
        self.partition = partition
        self._reduction = reduction_of(self._learn.loss_func)
        self._denominators = denominators if self._counts_as_before() else None
        self._whole_targets = whole_targets
        self._is_independent = is_independent
        self._terms = None

    def _counts_as_before(self) -> bool:
        """Return whether the denominators that were counted on loading hold for the loss as it is now."""
        key = _key(self._reduction)
        old = self._counted_key
        weight = self._reduction.weight if self._reduction else None
        # On XLA, a probe or a checkpoint takes the class weights to the host and back, as a new tensor.
        may_have_moved = key and old and key != old and key[:2] == old[:2] and self._collectives.job.backend.lazy
        if may_have_moved and weight is not None and not distance(plain(weight).cpu(), self._host_weight):
            self._counted_key = key
        return key == self._counted_key

    def needs_correction(self) -> bool:
        """Return whether the loss function's own result breaks the module's rule. In most steps it does not."""
        kind = self._reduction.kind if self._reduction else Kind.MEAN
        if kind in (Kind.MEAN, Kind.NONE) or self._is_independent:
            return kind is Kind.CLASS_MEAN
        if kind is not Kind.CLASS_MEAN or self._denominators is None:
            return True
        own = self._denominators[self._collectives.rank]
        return not (own > 0 and math.isclose(own, sum(self._denominators) * self.partition.share, rel_tol=1e-7))

    @profiled("the loss of the global batch")
    def corrected(self, func: Callable[..., Tensor], pred: Any, *targets: Any, **kwargs: Any) -> Tensor:
        """Return the slice's loss, with this rank's share of the global denominator in place of its own.

        Every rank must call this, unless the denominators were counted on loading.
        """
        assert self._reduction is not None
        share = self.partition.share
        *row_terms, last = compute_terms(
            self._reduction, partial(func, **kwargs), pred, targets, self.partition.rows or 1
        )
        rest = sum(term.local_value() for term in row_terms)
        if self._is_independent:  # each batch's terms are kept, and added up over the ranks at the end of the pass
            self._terms = [*row_terms, last]
            return rest + last.local_value()
        count = self._global_count(self._reduction, last)
        scalar = self._collectives.job.backend.scalar
        if isinstance(count, Tensor):
            return rest + divide(last.total * scalar(1 / share if share else 0), count)
        if not count:
            return rest + last.total * 0 + math.nan  # a mean of nothing, with gradients of zero
        return rest + last.total * scalar(1 / (count * share) if share else 0)

    def _global_count(self, reduction: Reduction, term: Term) -> Tensor | float:
        if term.count is None:
            return 1.0
        if reduction.denominator is None:
            if not isinstance(term.count, Tensor):
                return self.partition.total
            if self._denominators:
                return sum(self._denominators)
            if self._whole_targets is not None:
                weight = None if reduction.weight is None else plain(reduction.weight)
                return class_count(plain(self._whole_targets[0]), weight, reduction.ignore_index)
        own = torch.as_tensor(term.count).to(term.total.device, torch.float32, non_blocking=True).reshape(1)
        # On a GPU the host does not wait for this.
        return self._collectives.all_reduce("the denominator of the loss", own * bool(self.partition.rows))[0]

    def evaluation_terms(self, rows: int, is_independent: bool) -> list[Term]:
        """Return the part that this rank's `rows` rows have in the loss of the batch that has just run."""
        learn = self._learn
        if not is_independent or self._reduction is None:
            return [Term.of_mean(plain(learn.loss).mean(), rows)]
        return self._terms or terms_of_value(self._reduction, learn.loss, learn.pred, learn.yb, rows)


def _key(reduction: Reduction | None) -> tuple[Any, ...] | None:
    """Return a key that changes whenever the same targets would give another denominator."""
    if reduction is None:
        return None
    weight = reduction.weight
    return reduction.kind, reduction.ignore_index, None if weight is None else (id(weight), version_of(weight))
