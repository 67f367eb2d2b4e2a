"""Giving every metric the value that it has in one process.

A metric that is known to add up over rows is computed on each slice, and the partial results are exchanged once, at the
end. Nothing is assumed of any other: it runs on every rank, and what it reads of the batch is gathered.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import torch
from fastai import metrics as fastai_metrics
from fastai.learner import AvgLoss, AvgMetric, Learner, Metric
from fastai.torch_core import find_bs
from torch import Tensor

from ..common.nested import plain
from ..compat.fastai_internals import is_fastai_code
from ..global_batch.fields import Fields
from ..losses.global_loss import GlobalLoss
from ..losses.known import Kind, Reduction, declared_reduction
from ..losses.terms import Term, global_value, read_terms
from ..process.state import as_one_process

# By the `accumulate` method of fastai's metrics: the attributes to which each batch adds.
_ADDITIVE_STATE = {
    Metric.accumulate: (),
    fastai_metrics.AccumMetric.accumulate: ("preds", "targs"),
    fastai_metrics.Dice.accumulate: ("inter", "union"),
    fastai_metrics.DiceMulti.accumulate: ("inter", "union"),
    fastai_metrics.CorpusBLEUMetric.accumulate: ("pred_len", "targ_len", "corrects", "counts"),
}
_CONCATENATED = ("preds", "targs")
_ROW_MEANS = (
    *(fastai_metrics.accuracy, fastai_metrics.error_rate, fastai_metrics.top_k_accuracy),
    *(fastai_metrics.accuracy_multi, fastai_metrics.mse, fastai_metrics.mae, fastai_metrics.msle),
)


class _SliceResult(NamedTuple):
    """One slice's part in the metrics."""

    rows: int
    parts: list[Any]  # one for each metric that adds up


PartialResults = dict[int, _SliceResult]  # by the index of the batch


class _Additive:
    """A metric that adds up over slices. `measure` reads this rank's slice, and `add` takes all of one batch's."""

    reads_predictions = True
    is_declared = False  # if not, it takes the rows of its tensors to be in dimension 0

    def __init__(self, metric: Metric) -> None:
        self.metric = metric

    def measure(self, learn: Learner, terms: Callable[[], list[Term]], rows: int) -> Any:
        raise NotImplementedError

    def add(self, parts: list[Any], batch_size: int) -> None:
        """Add a batch to a running average. Each of the `parts` has a slice's total and count for every term."""
        self.metric.total += torch.as_tensor(sum(map(global_value, zip(*parts)))) * batch_size
        self.metric.count += batch_size


class _AverageLoss(_Additive):
    """`AvgLoss`, and its subclass `Perplexity`."""

    reads_predictions = False

    def measure(self, learn: Learner, terms: Callable[[], list[Term]], rows: int) -> Any:
        return read_terms(terms())


class _FunctionMetric(_Additive):
    """An `AvgMetric` whose function has a known reduction, or a `LossMetric`."""

    def __init__(self, metric: Metric, reduction: Reduction) -> None:
        super().__init__(metric)
        self.reduction = reduction
        self.reads_predictions = not isinstance(metric, fastai_metrics.LossMetric)
        self.is_declared = bool(declared_reduction(metric) or declared_reduction(getattr(metric, "func", None)))

    def measure(self, learn: Learner, terms: Callable[[], list[Term]], rows: int) -> Any:
        if isinstance(self.metric, fastai_metrics.LossMetric):
            value = getattr(learn.loss_func, self.metric.attr, 0)
        else:
            value = self.metric.func(learn.pred, *learn.yb)
        if isinstance(value, Tensor):
            value = plain(value).detach().cpu()
            value = value if value.ndim else value.item()
        if self.reduction.kind is Kind.SUM:
            return [(value, None)]
        denominator = self.reduction.denominator
        count = rows if denominator is None else float(denominator(learn.pred, *learn.yb))
        return [(value * count if count else 0.0, count)]  # a mean of nothing is NaN


class _StatefulMetric(_Additive):
    """One of fastai's metrics whose state is sums or lists. A slice is accumulated in an empty copy of it."""

    def __init__(self, metric: Metric) -> None:
        super().__init__(metric)
        self.reads_predictions = bool(_ADDITIVE_STATE[metric.accumulate.__func__])

    def measure(self, learn: Learner, terms: Callable[[], list[Term]], rows: int) -> Any:
        names = _ADDITIVE_STATE[self.metric.accumulate.__func__]
        if not names:
            return {}
        scratch = copy(self.metric)
        vars(scratch).update({name: copy(vars(self.metric)[name]) for name in names})
        scratch.reset()
        scratch.accumulate(learn)
        return {name: getattr(scratch, name) for name in names}

    def add(self, parts: list[Any], batch_size: int) -> None:
        for part in parts:
            for name, new in part.items():
                setattr(self.metric, name, _add_state(name, getattr(self.metric, name), new))


def _add_state(name: str, held: Any, new: Any) -> Any:
    if isinstance(new, dict):
        return {key: held.get(key, 0) + new.get(key, 0) for key in {**held, **new}}
    if isinstance(new, list) and name not in _CONCATENATED:
        return [a + b for a, b in zip(held, new)]
    held += new
    return held


def _foreground_pixels(background: int, pred: Tensor, target: Tensor) -> Tensor:
    return (target != background).sum()


def _reduction_of(metric: AvgMetric) -> Reduction | None:
    if declared := declared_reduction(metric) or declared_reduction(metric.func):
        return None if declared.kind is Kind.GATHER else declared
    func = metric.func.func if isinstance(metric.func, partial) else metric.func
    if func is fastai_metrics.foreground_acc:
        background = getattr(metric.func, "keywords", {}).get("bkg_idx", 0)
        return Reduction(Kind.RATIO, partial(_foreground_pixels, background))
    return Reduction(Kind.MEAN) if any(func is known for known in _ROW_MEANS) else None


def _accumulates_as_fastai_does(metric: Metric) -> bool:
    """Return whether a subclass has left alone all the methods of fastai's that take part in accumulating."""
    inherited = {name for kind in type(metric).__mro__ if is_fastai_code(kind) for name in vars(kind)}
    overridden = {name for kind in type(metric).__mro__[:-1] if not is_fastai_code(kind) for name in vars(kind)}
    changed = {name for name in inherited & overridden if not name.startswith("_")} - {"value", "name"}
    return not changed or getattr(metric.accumulate, "__func__", None) is Metric.accumulate


def _as_additive(metric: Metric) -> _Additive | None:
    """Return how the metric adds up over slices, or None if it has to be shown the global batch."""
    accumulate = getattr(metric.accumulate, "__func__", None)
    if not _accumulates_as_fastai_does(metric):
        return None
    if accumulate is AvgLoss.accumulate:
        return _AverageLoss(metric)
    if accumulate is fastai_metrics.LossMetric.accumulate:
        return _FunctionMetric(metric, Reduction(Kind.MEAN))
    if accumulate is AvgMetric.accumulate:
        reduction = _reduction_of(metric)
        return _FunctionMetric(metric, reduction) if reduction else None
    return _StatefulMetric(metric) if accumulate in _ADDITIVE_STATE else None


def is_shown_global_batch(metric: Metric) -> bool:
    """Return whether every rank's copy of the metric accumulates all the data, as the smoothed loss does."""
    return _as_additive(metric) is None


class MetricAccumulator:
    """Accumulates the Recorder's metrics in its place, for one pass. Every rank must make each call."""

    def __init__(
        self,
        learn: Learner,
        metrics: Sequence[Metric],
        fields: Fields,
        loss: GlobalLoss,
        run_unknown: Callable[[str, Callable[[], None]], None],
    ) -> None:
        self._learn = learn
        self._fields = fields
        self._loss = loss
        self._run_unknown = run_unknown
        additive = [_as_additive(metric) for metric in metrics]
        self._additive = [found for found in additive if found]
        self._others = [metric for metric, found in zip(metrics, additive) if not found]
        self._results: PartialResults = {}
        self.has_metrics = bool(metrics)
        self.needs_global_batch = bool(self._others)

    def measure(self, is_independent: bool = False) -> _SliceResult | None:
        """Return this rank's part in the metrics that add up. If the batch is whole, rank 0's part is all of it."""
        if not self._additive:
            return None
        learn = self._learn
        fields = self._fields
        readers = [additive for additive in self._additive if additive.reads_predictions]
        needs_plain_rows = readers and fields.align("A metric") and not all(reader.is_declared for reader in readers)
        if needs_plain_rows and not (fields.has_plain_rows("pred") and fields.has_plain_rows("yb")):
            fields.gather(["pred", "yb"], "A metric")
        if targets := fields.sliced.get("yb"):
            has_length = isinstance(learn.yb[0], Tensor) and learn.yb[0].ndim and targets.partition.rows
            rows = len(learn.yb[0]) if has_length else targets.partition.rows
        else:
            fields.gather(["loss"], "A metric")
            rows = 0 if fields.partition.rank else int(find_bs(learn.yb))
        if not rows:
            return None
        terms = partial(self._loss.evaluation_terms, rows, is_independent)
        return _SliceResult(rows, [additive.measure(learn, terms, rows) for additive in self._additive])

    def accumulate(self, index: int, result: _SliceResult | None, only: Sequence[Metric] | None = None) -> None:
        """Keep the `result` of `measure` for the batch `index`, and accumulate the other metrics; or `only` those."""

        def is_wanted(metric: Metric) -> bool:
            return only is None or any(metric is wanted for wanted in only)

        if result is not None:
            parts = [
                part if is_wanted(additive.metric) else None for additive, part in zip(self._additive, result.parts)
            ]
            self._results[index] = result._replace(parts=parts)
        if others := list(filter(is_wanted, self._others)):
            self._run_unknown(f"the metric {others[0].name}", partial(self._accumulate_whole, others))

    def _accumulate_whole(self, metrics: list[Metric]) -> None:
        with as_one_process():
            for metric in metrics:
                metric.accumulate(self._learn)

    def take_partial_results(self) -> PartialResults:
        """Return this rank's partial results since the last call."""
        results = self._results
        self._results = {}
        return results

    def merge(self, by_rank: Sequence[PartialResults]) -> None:
        """Add every rank's partial results to the metrics, one global batch after another."""
        batches: dict[int, list[_SliceResult]] = defaultdict(list)
        for results in by_rank:
            for index, result in results.items():
                batches[index].append(result)
        for _, slices in sorted(batches.items()):
            for position, additive in enumerate(self._additive):
                if slices[0].parts[position] is not None:
                    additive.add([result.parts[position] for result in slices], sum(result.rows for result in slices))
