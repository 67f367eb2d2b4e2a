"""`GlobalLoss`: the loss of a rank's slice, made to count as it would in one process.

Whatever the path, the result obeys one rule. Weight each rank's loss by its share of the batch's rows: then the
values add up to the global batch's loss, and the gradients to its gradient.

    the loss function                     the path
    fastai's, torch's, or declared        the slice's own loss, corrected by denominators that are known in advance
    the same, under a user's callback     its terms are exchanged, so that the callback sees the global value
    makes collectives of its own          called on the slice, as it expects
    anything else                         predictions and targets are gathered, and it is called on the global batch
    too large or too irregular to gather  called on the slice under the tracer, with a warning
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from fastai.learner import Learner
from fastai.torch_core import find_bs
from torch import Tensor

from ..compat.torch_internals import is_compiled, version_of
from ..data.fastai_loaders import ResampledMask
from ..nested import count_rows, plain, tensors_in
from ..process.collectives import Collectives
from ..process.timing import profiled
from .known import Kind, Reduction, compute_terms, reduction_of, terms_of_value
from .stand_in import LossStandIn, unwrapped
from .terms import Term, add_numbers, class_count, global_term, read_terms, value_of, with_value
from .tracer import ReductionTracer
from .unknown import UnknownLossCall
from .whole_batch import LossMemory


class GlobalLoss:
    """The loss in one pass. In each batch: `begin`, then the loss function is called under `intercepting`."""

    def __init__(
        self,
        learn: Learner,
        collectives: Collectives,
        memory: LossMemory,
        training: bool,
        on_whole_batch: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        self._learn = learn
        self._collectives = collectives
        self._memory = memory
        self._training = training
        self._on_whole_batch = on_whole_batch
        self._can_trace_forward = not is_compiled(learn.model)
        self._batches = 0
        # Denominators are counted when a batch is loaded, by the loss as it is at the start of the pass.
        self._counted_by = reduction_of(learn.loss_func)
        self._counted_key = _key(self._counted_by)
        weight = self._counted_by.weight if self._counted_by and training else None
        self._host_weight = None if weight is None else plain(weight).detach().cpu()

        self.tracer: ReductionTracer | None = None
        self.terms: list[Term] | None = None  # of this slice's loss in evaluation, if it has a denominator of its own
        self.is_global = False  # the loss function was called in this batch, and returned the global batch's value
        self.batch_size = 0  # what `find_bs` gives one process
        self._rows_by_rank: list[int] = []
        self._rows = 0
        self._share = 0.0
        self._denominators: list[float] | None = None

    def measure(self, targets: Tensor | None, rows: int) -> tuple[int, float | None]:
        """A slice's rows and the denominator of its loss, from the `targets` that have been loaded for it."""
        reduction = self._counted_by
        if reduction is None or targets is None or targets.ndim == 0:
            return rows, None
        is_resampled = isinstance(targets, ResampledMask)
        targets = plain(targets)
        if reduction.kind is not Kind.CLASS_MEAN or targets.is_floating_point():
            return len(targets), len(targets)
        count = class_count(targets, self._host_weight, reduction.ignore_index).item()
        if is_resampled and not (reduction.weight is None and reduction.ignore_index < 0 and count == targets.numel()):
            return len(targets), None
        return len(targets), count

    @property
    def is_known(self) -> bool:
        """Whether the loss function's reduction is known, so that it needs nothing but the slice."""
        reduction = reduction_of(unwrapped(self._learn.loss_func))
        return reduction is not None and reduction.kind is not Kind.GATHER

    def begin(self, rows: int, rows_by_rank: list[int], denominators: list[float] | None, traced: bool) -> None:
        """Start a batch. Ranks that are not in lockstep do not know `rows_by_rank`.

        With `traced`, code of the user's may compute a part of the loss outside the loss function.
        """
        self._rows = rows
        self._rows_by_rank = rows_by_rank
        self.batch_size = sum(rows_by_rank)
        self._share = rows / self.batch_size if self.batch_size else 0.0
        self._denominators = denominators
        self.terms = None
        self.is_global = False
        self._batches += 1
        if self.tracer is not None:
            self._memory.needs_tracing |= self.tracer.was_needed
        self.tracer = None
        if traced:
            self._new_tracer()

    def _new_tracer(self) -> ReductionTracer:
        learn = self._learn
        self.tracer = ReductionTracer(self._collectives, self._rows or count_rows(learn.xb), self._share)
        self.tracer.add_batch([*learn.xb, *learn.yb])
        return self.tracer

    def forget_denominators(self) -> None:
        """A callback has had the chance to change the targets since they were counted."""
        self._denominators = None

    def tracing(self) -> AbstractContextManager[Any]:
        """The context for code of the user's that may compute a part of the loss."""
        return self.tracer.entered() if self.tracer else nullcontext()

    def not_tracing(self) -> AbstractContextManager[Any]:
        """The context for our own work, when code of the user's has called it."""
        return self.tracer.pausing() if self.tracer else nullcontext()

    def tracing_forward(self) -> AbstractContextManager[Any]:
        """The context for the forward pass. Tracing slows it, so it stops after one batch unless it was of use."""
        wanted = self._batches == 1 or self._memory.needs_tracing
        if self.tracer is None or not (wanted and self._can_trace_forward):
            return nullcontext()
        self.tracer.saw_forward = True
        return self.tracer.entered()

    def after_forward(self) -> None:
        """If the forward pass was not traced, take its predictions for rows of the batch."""
        if self.tracer is not None and not self.tracer.saw_forward:
            self.tracer.add_batch([self._learn.pred])

    def needs_no_correction(self) -> bool:
        """Whether the loss function's own result for this slice obeys the rule, as it does in most steps."""
        reduction = reduction_of(self._learn.loss_func)
        if reduction is None:
            return False
        if reduction.kind is Kind.MEAN or not self._training:
            return reduction.kind not in (Kind.CLASS_MEAN, Kind.GATHER)
        denominators = self._counted_denominators(reduction)
        if reduction.kind is not Kind.CLASS_MEAN or denominators is None:
            return False
        own = denominators[self._collectives.rank]
        return own > 0 and math.isclose(own, sum(denominators) * self._share, rel_tol=1e-7)

    def _counted_denominators(self, reduction: Reduction) -> list[float] | None:
        is_current = reduction.kind is Kind.CLASS_MEAN and _key(reduction) == self._counted_key
        return self._denominators if is_current else None

    @contextmanager
    def intercepting(self, wants_value: bool, only_with_gradient: bool = False) -> Iterator[None]:
        """Have calls of `learn.loss_func` obey the rule. With `wants_value`, each gives the global batch's value.

        A callback may call it on one rank, to log a value: with `only_with_gradient`, such a call is left alone.
        """
        learn = self._learn
        func = unwrapped(learn.loss_func)

        def call(pred: Any, *targets: Any, **kwargs: Any) -> Any:
            is_trained_on = torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in(pred))
            if vars(learn)["loss_func"] is not stand_in or (only_with_gradient and not is_trained_on):
                return func(pred, *targets, **kwargs)
            learn.loss_func = func
            try:
                return self._call(func, pred, targets, kwargs, wants_value)
            finally:
                learn.loss_func = stand_in

        stand_in = learn.loss_func = LossStandIn(func, call)
        try:
            yield
        finally:
            if learn.loss_func is stand_in:
                learn.loss_func = func

    @profiled("the loss of the global batch")
    def _call(self, func: Any, pred: Any, targets: tuple[Any, ...], kwargs: dict[str, Any], wants_value: bool) -> Any:
        reduction = reduction_of(func, kwargs)
        kind = reduction.kind if reduction else None
        if reduction and kind not in (Kind.NONE, Kind.GATHER) and not wants_value:
            return self._corrected(reduction, partial(func, **kwargs), pred, targets)
        tracer = self.tracer or self._new_tracer()
        with tracer.pausing():
            if kind is Kind.NONE:
                loss = func(pred, *targets, **kwargs)
            elif reduction and kind is not Kind.GATHER:
                loss = self._exchanged(reduction, partial(func, **kwargs), pred, targets)
            else:
                call = UnknownLossCall(
                    func=func,
                    args=[pred, *targets],
                    kwargs=kwargs,
                    has_limit=reduction is None,
                    collectives=self._collectives,
                    memory=self._memory,
                    tracer=tracer,
                    rows_by_rank=self._rows_by_rank,
                    on_whole_batch=self._on_whole_batch,
                )
                loss = call.run()
                if call.batch_size is not None:
                    self.batch_size = call.batch_size
            self.is_global = isinstance(loss, Tensor) and loss.ndim == 0
            if self.is_global:
                tracer.add_global(loss)
            else:
                tracer.add_batch([loss])  # a callback may reduce it
        return loss

    def _corrected(self, reduction: Reduction, func: Callable[..., Any], pred: Any, targets: tuple[Any, ...]) -> Tensor:
        """The slice's loss, with its denominator replaced by this rank's share of the global one."""
        *row_terms, last = compute_terms(reduction, func, pred, targets, self._rows or 1)
        rest = sum(term.local_value() for term in row_terms)
        if not self._training:  # each batch's terms are kept, and added up over the ranks at the end of the pass
            self.terms = [*row_terms, last]
            return rest + last.local_value()
        if last.count is None:
            count: Tensor | float = 1.0
        elif reduction.denominator is None and not isinstance(last.count, Tensor):
            count = self.batch_size
        elif denominators := self._counted_denominators(reduction):
            count = sum(denominators)
        else:  # on a GPU the host does not wait for this
            own = torch.as_tensor(last.count).to(last.total.device, torch.float32, non_blocking=True).reshape(1)
            count = self._collectives.all_reduce("the denominator of the loss", own * bool(self._rows))[0]
        scalar = self._collectives.job.backend.scalar
        if isinstance(count, Tensor):
            return rest + _divide(last.total * scalar(1 / self._share if self._share else 0), count)
        if not count:
            return with_value(rest + last.total * 0, math.nan)
        return rest + last.total * scalar(1 / (count * self._share) if self._share else 0)

    def _exchanged(self, reduction: Reduction, func: Callable[..., Any], pred: Any, targets: tuple[Any, ...]) -> Tensor:
        """The global batch's loss, from the terms of all the slices. A callback may have changed their rows."""
        rows = find_bs(targets) if targets and isinstance(targets[0], Tensor) else self._rows
        terms = compute_terms(reduction, func, pred, targets, rows)
        self._collectives.job.backend.flush()
        own = (rows, read_terms(terms)) if self._rows else None
        posts = [post for post in self._collectives.all_gather_object("the terms of the loss", own) if post]
        self.batch_size = sum(rows for rows, _ in posts)
        numbers = [add_numbers(parts) for parts in zip(*(numbers for _, numbers in posts))]
        return sum(global_term(term, total, self._share) for term, total in zip(terms, numbers))  # type: ignore[return-value]

    def make_global(self, values: list[Any]) -> list[Any]:
        """Replace each 0-d tensor, computed by the user's code from this slice, with the global batch's."""
        return (self.tracer or self._new_tracer()).make_global(values)

    def make_learners_loss_global(self) -> None:
        """After code of the user's that may have changed `learn.loss` or `learn.loss_grad`."""
        learn = self._learn
        if len(learn.yb):
            learn.loss_grad, learn.loss = self.make_global([learn.loss_grad, learn.loss])
            self.terms = None
            self.is_global = learn.loss.ndim == 0

    def evaluation_terms(self) -> list[Term]:
        """This slice's part in the loss of a batch that has been evaluated."""
        learn = self._learn
        if self.terms is not None:
            return self.terms
        reduction = None if self.is_global or self._training else reduction_of(learn.loss_func)
        if reduction is None:
            return [Term.of_mean(plain(learn.loss).mean(), self._rows)]
        return terms_of_value(reduction, learn.loss, learn.pred, learn.yb, self.rows_evaluated())

    def value_of_batch(self) -> Any:
        """The global batch's loss, for a metric that reads it. Every rank must call this."""
        loss = self._learn.loss
        if self._training or self.is_global or loss.ndim:
            return loss
        own = read_terms(self.evaluation_terms()) if self._rows else None
        posts = [post for post in self._collectives.all_gather_object("the loss", own) if post]
        return torch.tensor(sum(value_of(add_numbers(term)) for term in zip(*posts))).to(loss)

    def rows_evaluated(self) -> int:
        """This slice's part of what `find_bs` gives one process. A callback may have changed the targets' rows."""
        targets = self._learn.yb[0]
        return len(targets) if isinstance(targets, Tensor) and targets.ndim else self._rows


def _key(reduction: Reduction | None) -> tuple[Any, ...] | None:
    """Changes if the same targets would give another denominator."""
    if reduction is None:
        return None
    weight = reduction.weight
    return reduction.kind, reduction.ignore_index, None if weight is None else (id(weight), version_of(weight))


def _divide(total: Tensor, count: Tensor) -> Tensor:
    """`total / count`. For a count of 0 that is NaN with no gradient, like cross-entropy's mean of no labels."""
    is_empty = count == 0
    return torch.where(is_empty, math.nan, total / torch.where(is_empty, 1, count))
