"""Averaging the gradients of large embedding tables by exchanging only the rows that were looked up.

A table's `.grad` stays dense, so clipping and the optimizer see what they would in one process. The backward pass of a
lookup adds to its rows in place, and records them. The gradient's version counter then shows whether anything else has
written to it, such as a tied decoder, a penalty or a callback. If so on any rank, the whole table is all-reduced.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function_variadic

from ..compat.pytorch.embedding_internals import (
    accumulates_unseen,
    embedding_dense_backward,
    is_transformed,
    lookups_intercepted,
)
from ..compat.pytorch.torch_internals import version_of
from ..process.collectives import Collectives
from .buckets import Bucket
from .optimizers import AnyOptimizer, parameters

_LEAST_BYTES = 1 << 19  # a smaller table costs less in a bucket than the two collectives for its rows do
_MOST_LOOKUPS = 1 << 23  # the ranks' counts are summed in float32
_watched: list["EmbeddingBucket"] = []


def large_tables(model: nn.Module) -> list[Tensor]:
    """Return the weights of the large embedding layers, unless another layer shares them."""
    owners = Counter(id(param) for module in model.modules() for param in module.parameters(recurse=False))
    layers = [module for module in model.modules() if isinstance(module, nn.Embedding) and not module.sparse]
    weights = [param for layer in layers for param in layer.parameters(recurse=False) if param.ndim == 2]
    return [w for w in weights if owners[id(w)] == 1 and w.numel() * w.element_size() >= _LEAST_BYTES]


def _gradient_of(weight: Tensor) -> Tensor | None:
    """Return `weight.grad`, past the patch that tells when a callback reads a gradient."""
    grad: Tensor | None = Tensor.grad.__get__(weight)  # type: ignore[union-attr]
    return grad


class EmbeddingBucket(Bucket):
    """The bucket of one embedding table. It knows in which rows this rank's gradient may differ from the others'."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__([weight], 0, is_last=False)
        self.weight = weight
        # An index is as large as two values. With more lookups than this, rows would save under half of the bytes.
        self.most_lookups = min(_MOST_LOOKUPS, weight.numel() // (2 * (weight.shape[1] + 2)))
        self.looked_up: list[Tensor] = []
        self.was_zero = False  # the gradient held nothing before those lookups
        self.nonzero_rows: Tensor | None = None  # of the averaged gradient, if they are known
        self._lookups = 0
        self._known: tuple[Tensor | None, int] = None, 0  # the gradient and its version, as this object has left them

    def reset(self, is_zero: bool = False, nonzero_rows: Tensor | None = None) -> None:
        """Record that the gradient is the same on all ranks now, and what is known of it."""
        self.looked_up = []
        self.was_zero = is_zero
        self.nonzero_rows = nonzero_rows
        self._lookups = 0
        self._remember_gradient()

    def _remember_gradient(self) -> None:
        grad = _gradient_of(self.weight)
        self._known = grad, 0 if grad is None else version_of(grad)

    def require_dense(self) -> None:
        """Have the next `average` all-reduce the whole table."""
        self.looked_up = []
        self._lookups = self.most_lookups + 1

    def lookups(self) -> int:
        """Return how many rows this rank has added to; more than `most_lookups` if other code has written too."""
        grad = _gradient_of(self.weight)
        known, version = self._known
        if grad is not None and (grad is not known or version_of(grad) != version):
            self.require_dense()
        return self._lookups

    def add(self, indices: Tensor, grad: Tensor, padding_idx: int) -> bool:
        """Add the gradient of one lookup to `.grad`. Returns False, with nothing done, if autograd has to."""
        total = _gradient_of(self.weight)
        is_plain = total is None or not (total.is_sparse or total.requires_grad)
        if not is_plain or self.lookups() + indices.numel() > self.most_lookups:
            return False
        indices = indices.reshape(-1).long()
        rows = indices.sort().values
        # Each row's sum goes to its first place in `rows`, so that the result does not depend on the order of atomics.
        sums = embedding_dense_backward(grad, torch.searchsorted(rows, indices), len(rows), -1, False)
        if padding_idx >= 0:
            sums.masked_fill_((rows == padding_idx)[:, None], 0)
        if total is None:
            total = self.weight.grad = self.gradients()[0].zero_().detach()
        total.index_add_(0, rows, sums)
        self.looked_up.append(rows)
        self._lookups += len(rows)
        self._remember_gradient()
        return True


class _Lookup(torch.autograd.Function):
    """`torch.embedding`, with a backward pass that makes no gradient of the table's size unless something needs one."""

    @staticmethod
    def forward(
        ctx: Any,
        weight: Tensor,
        indices: Tensor,
        padding_idx: int,
        table: EmbeddingBucket,
        lookup: Callable[..., Tensor],
    ) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.padding_idx = padding_idx
        ctx.table = table
        result: Tensor = lookup(weight, indices, padding_idx)
        return result.detach()  # no longer a view, which could not be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (indices,) = ctx.saved_tensors
        table: EmbeddingBucket = ctx.table
        is_ordinary = not (torch.is_grad_enabled() or is_transformed()) and accumulates_unseen(ctx, table.weight)
        if is_ordinary and table.add(indices, grad.as_subclass(Tensor), ctx.padding_idx):
            return None, None, None, None, None
        table.require_dense()
        dense = embedding_dense_backward(grad, indices, len(table.weight), ctx.padding_idx, False)
        return dense, None, None, None, None


def _look_up(
    tables: dict[int, EmbeddingBucket],
    original: Callable[..., Tensor],
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """Replace `torch.embedding`."""
    table = tables.get(id(weight))
    is_special = scale_grad_by_freq or sparse or has_torch_function_variadic(weight, indices) or is_transformed()
    if table not in _watched or is_special or indices.is_nested or not torch.is_grad_enabled():
        return original(weight, indices, padding_idx, scale_grad_by_freq, sparse)
    result: Tensor = _Lookup.apply(weight, indices.as_subclass(Tensor), padding_idx, table, original)
    return result


@contextmanager
def watching(tables: Sequence[EmbeddingBucket]) -> Iterator[None]:
    """Record the lookups in these tables."""
    with lookups_intercepted(partial(_look_up, {id(table.weight): table for table in tables})):
        _watched.extend(tables)
        try:
            yield
        finally:
            for table in tables:
                _watched.remove(table)


@contextmanager
def unwatched() -> Iterator[None]:
    """Leave all lookups to torch, for code that examines the autograd graph."""
    tables = list(_watched)
    _watched.clear()
    try:
        yield
    finally:
        _watched.extend(tables)


def record_zeroed(opt: AnyOptimizer) -> None:
    """Tell the tables that the optimizer has zeroed its gradients, as it does on every rank."""
    zeroed = set(map(id, parameters(opt))) if _watched else ()
    for table in _watched:
        if id(table.weight) in zeroed:
            table.reset(is_zero=True)


def has_tables() -> bool:
    """Return whether any table's lookups are being followed."""
    return bool(_watched)


def zero_rows(weight: Tensor) -> bool:
    """Zero a table's gradient by the few rows that are not zero. Return False, with nothing done, if they are unknown.

    The caller must know that nothing has written through `.grad.data`, which the version counter misses.
    """
    table = next((table for table in _watched if table.weight is weight), None)
    if table is None or table.nonzero_rows is None or table.lookups():
        return False
    table.gradients()[0].index_fill_(0, table.nonzero_rows, 0)
    return True


def count_lookups(tables: Sequence[EmbeddingBucket], collectives: Collectives) -> np.ndarray:
    """Return this rank's lookups and whether it has a gradient, for each table. Give the ranks' sum to `average`."""
    counts = np.zeros((len(tables), collectives.world_size + 1))
    for row, table in zip(counts, tables):
        row[collectives.rank] = table.lookups()
        row[-1] = table.weight.grad is not None
    return counts.reshape(-1)


@torch.no_grad()
def average(tables: Sequence[EmbeddingBucket], summed_counts: np.ndarray, collectives: Collectives) -> None:
    """Average the tables' gradients. Every rank must call this. On a GPU the host does not wait."""
    factor = 1 / collectives.world_size
    by_rows: dict[tuple[torch.dtype, torch.device], dict[EmbeddingBucket, list[int]]] = {}
    used = []
    completions = []
    for table, (*counts, users) in zip(tables, summed_counts.reshape(len(tables), -1).astype(int).tolist()):
        if not users:
            continue
        used.append(table)
        table.collect()
        if 0 < sum(counts) <= table.most_lookups:
            by_rows.setdefault((table.flat.dtype, table.flat.device), {})[table] = counts
        else:
            completions.append(collectives.start_all_reduce(table.buffer(), factor))
    for complete in completions:
        complete()
    touched: dict[EmbeddingBucket, Tensor] = {}
    for group in by_rows.values():
        touched.update(zip(group, _average_rows(group, collectives)))
    for table in used:
        table.assign_gradients([True])
    for table in tables:
        table.reset(nonzero_rows=touched.get(table) if table.was_zero else None)


def _average_rows(counts: dict[EmbeddingBucket, list[int]], collectives: Collectives) -> list[Tensor]:
    """Average the rows that any rank has looked up, and return their indices for each table.

    Two collectives serve all the tables: one tells every rank all the rows, and one averages those.
    """
    totals = [sum(by_rank) for by_rank in counts.values()]
    indices = next(iter(counts)).flat.new_zeros(sum(totals), dtype=torch.int64)
    for (table, by_rank), part in zip(counts.items(), indices.split(totals)):
        if table.looked_up:
            part.split(by_rank)[collectives.rank].copy_(torch.cat(table.looked_up))
    collectives.start_all_reduce(indices, 1)()

    grads = [table.gradients()[0] for table in counts]
    touched = [part.sort().values for part in indices.split(totals)]
    parts = [grad.index_select(0, rows) for grad, rows in zip(grads, touched)]
    values = torch.cat([part.reshape(-1) for part in parts])
    collectives.start_all_reduce(values, 1 / collectives.world_size)()

    for grad, rows, flat in zip(grads, touched, values.split([part.numel() for part in parts])):
        first = torch.searchsorted(rows, rows)  # the copies of a row may have been summed in different orders
        grad.index_copy_(0, rows, flat.view(len(rows), -1).index_select(0, first))
    return touched
