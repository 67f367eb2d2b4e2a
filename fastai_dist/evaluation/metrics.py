"""Giving every metric the value that it has in one process.

A metric that is known to add up over rows is computed on each slice, and small notes are exchanged once, at the end.
Nothing is assumed of any other: it is shown the global batch, which costs an all-gather for each batch.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import torch
from fastai import metrics as fastai_metrics
from fastai.learner import AvgLoss, AvgMetric, Learner, Metric
from torch import Tensor

from ..compat.fastai_internals import is_fastai_code
from ..compat.patching import holding
from ..errors import DistributedError
from ..gathering.batches import BatchGather, CannotJoin, Layouts
from ..losses.global_loss import GlobalLoss
from ..losses.known import DECLARATION, Kind, Reduction, declared_reduction
from ..losses.terms import add_numbers, read_terms, value_of
from ..losses.unknown import GATHER_LIMIT
from ..nested import join_rows, plain, to_host
from ..process.collectives import Collectives
from ..process.hiding import as_one_process
from ..process.job import Job
from ..process.notices import warn_once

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


class _SliceNote(NamedTuple):
    """What a rank keeps of one slice."""

    rows: int
    batch_size: int | None  # what `find_bs` gives one process, if that is not the sum of the rows
    parts: list[Any]  # one for each metric that adds up


Notes = dict[int, _SliceNote]  # by the index of the batch


class _Additive:
    """A metric that adds up over slices. `note` reads this rank's slice, and `add` takes all of one global batch."""

    def __init__(self, metric: Metric) -> None:
        self.metric = metric

    def note(self, learn: Learner, loss: GlobalLoss, rows: int) -> Any:
        raise NotImplementedError

    def add(self, parts: list[Any], batch_size: int) -> None:
        raise NotImplementedError


class _Loss(_Additive):
    """`AvgLoss`, and its subclass `Perplexity`."""

    def note(self, learn: Learner, loss: GlobalLoss, rows: int) -> Any:
        return read_terms(loss.evaluation_terms())

    def add(self, parts: list[Any], batch_size: int) -> None:
        self.metric.total += torch.tensor(sum(value_of(add_numbers(term)) for term in zip(*parts))) * batch_size
        self.metric.count += batch_size


class _Function(_Additive):
    """An `AvgMetric` whose function has a known reduction, or a `LossMetric`."""

    def __init__(self, metric: Metric, reduction: Reduction) -> None:
        super().__init__(metric)
        self.reduction = reduction

    def note(self, learn: Learner, loss: GlobalLoss, rows: int) -> Any:
        if isinstance(self.metric, fastai_metrics.LossMetric):
            value = getattr(learn.loss_func, self.metric.attr, 0)
        else:
            value = self.metric.func(learn.pred, *learn.yb)
        if isinstance(value, Tensor):
            value = plain(value).detach().cpu()
            value = value if value.ndim else value.item()
        denominator = self.reduction.denominator
        return value, rows if denominator is None else float(denominator(learn.pred, *learn.yb))

    def add(self, parts: list[Any], batch_size: int) -> None:
        if self.reduction.kind is Kind.SUM:
            value = sum(value for value, _ in parts)
        elif count := sum(count for _, count in parts):
            value = sum(value * weight for value, weight in parts if weight) / count
        else:
            value = math.nan
        self.metric.total += torch.as_tensor(value) * batch_size
        self.metric.count += batch_size


class _State(_Additive):
    """One of fastai's metrics whose state is sums or lists. A slice is accumulated in an empty copy of it."""

    def note(self, learn: Learner, loss: GlobalLoss, rows: int) -> Any:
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
    """Whether a subclass has left alone all the methods of fastai's that take part in accumulating."""
    inherited = {name for kind in type(metric).__mro__ if is_fastai_code(kind) for name in vars(kind)}
    overridden = {name for kind in type(metric).__mro__[:-1] if not is_fastai_code(kind) for name in vars(kind)}
    changed = {name for name in inherited & overridden if not name.startswith("_")} - {"value", "name"}
    return not changed or getattr(metric.accumulate, "__func__", None) is Metric.accumulate


def _as_additive(metric: Metric) -> _Additive | None:
    """How the metric adds up over slices; None if it has to be shown the global batch."""
    accumulate = getattr(metric.accumulate, "__func__", None)
    if not _accumulates_as_fastai_does(metric):
        return None
    if accumulate is AvgLoss.accumulate:
        return _Loss(metric)
    if accumulate is fastai_metrics.LossMetric.accumulate:
        return _Function(metric, Reduction(Kind.MEAN))
    if accumulate is AvgMetric.accumulate:
        reduction = _reduction_of(metric)
        return _Function(metric, reduction) if reduction else None
    return _State(metric) if accumulate in _ADDITIVE_STATE else None


def is_shown_global_batch(metric: Metric) -> bool:
    """Whether every rank's copy of the metric accumulates all the data. The smoothed loss does, with no help."""
    return _as_additive(metric) is None


class MetricAccumulator:
    """Accumulates the Recorder's metrics in its place, for one pass."""

    def __init__(self, learn: Learner, collectives: Collectives, metrics: Sequence[Metric]) -> None:
        self._learn = learn
        self._collectives = collectives
        additive = [_as_additive(metric) for metric in metrics]
        self._additive = [found for found in additive if found]
        self._others = [metric for metric, found in zip(metrics, additive) if not found]
        self._layouts = Layouts()
        self._notes: Notes = {}
        self.has_metrics = bool(metrics)
        self.needs_global_batch = bool(self._others)

    def accumulate(self, index: int, rows: int, loss: GlobalLoss, only: Sequence[Metric] | None = None) -> None:
        """Take in a batch; a dummy has no rows. With `needs_global_batch`, every rank must call this."""

        def is_wanted(metric: Metric) -> bool:
            return only is None or any(metric is wanted for wanted in only)

        if others := list(filter(is_wanted, self._others)):
            batch = self._gather(others, rows, loss)
            with holding(self._learn, **batch), as_one_process():
                for metric in others:
                    metric.accumulate(self._learn)
        if rows:
            rows = rows if loss.is_global else loss.rows_evaluated()
            parts = [a.note(self._learn, loss, rows) if is_wanted(a.metric) else None for a in self._additive]
            self._notes[index] = _SliceNote(rows, loss.batch_size if loss.is_global else None, parts)

    def _gather(self, metrics: list[Metric], rows: int, loss: GlobalLoss) -> dict[str, Any]:
        """The Learner's attributes, as one process has them for this batch."""
        learn = self._learn
        are_functions = all(getattr(m.accumulate, "__func__", None) is AvgMetric.accumulate for m in metrics)
        inputs = () if are_functions else learn.xb
        fields = [learn.pred, *learn.yb, *inputs]
        name = metrics[0].name
        gather = BatchGather(self._collectives, "the batch for the metrics", fields, rows, self._layouts)
        is_declared = any(declared_reduction(getattr(m, "func", None)) or declared_reduction(m) for m in metrics)
        if gather.nbytes > GATHER_LIMIT and not is_declared:
            warn_once(
                self._collectives.job,
                f"The metric {name} is shown the global batch, which moves {gather.nbytes >> 20} MiB to every rank in "
                f"each batch. Set its attribute {DECLARATION} to 'mean', 'sum' or a function that returns its "
                "denominator to avoid that, or to 'gather' to accept it.",
                key=f"large metric {name}",
            )
        try:
            pred, *others = gather.join(optional_from=1 + len(learn.yb))
        except CannotJoin as error:
            raise DistributedError(
                f"The metric {name} needs the whole batch, but the ranks' slices cannot be joined: {error}. Give every "
                f"batch one shape, or declare how the metric adds up, in its attribute {DECLARATION}."
            ) from None
        batch = {"pred": pred, "yb": tuple(others[: len(learn.yb)])}
        if not are_functions:
            batch["xb"] = tuple(others[len(learn.yb) :])
            batch["loss"] = loss.value_of_batch()
        return batch

    def take_notes(self) -> Notes:
        """This rank's notes since the last call."""
        notes = self._notes
        self._notes = {}
        return notes

    def fold(self, notes_by_rank: Sequence[Notes]) -> None:
        """Add every rank's notes to the metrics, one global batch after another."""
        batches: dict[int, list[_SliceNote]] = defaultdict(list)
        for notes in notes_by_rank:
            for index, note in notes.items():
                batches[index].append(note)
        for _, slices in sorted(batches.items()):
            batch_size = sum(note.rows for note in slices) if slices[0].batch_size is None else slices[0].batch_size
            for position, additive in enumerate(self._additive):
                if slices[0].parts[position] is not None:
                    additive.add([note.parts[position] for note in slices], batch_size)


class LossAttributes:
    """What the loss function keeps on itself for a LossMetric. Validation may report one from training, as GANs do."""

    def __init__(self, job: Job, learn: Learner) -> None:
        self._job = job
        self._func = learn.loss_func
        names = [metric.attr for metric in learn.metrics if isinstance(metric, fastai_metrics.LossMetric)]
        self._last: dict[str, tuple[Any, int]] = dict.fromkeys(names, (None, 0))  # each one's value, and its rows

    def note(self, rows: int) -> None:
        """Note those that the batch has set."""
        for name, (seen, _) in self._last.items():
            if (value := getattr(self._func, name, None)) is not seen:
                self._last[name] = value, rows

    def share(self) -> None:
        """Replace each with its mean over the global batch in which it was last set."""
        if not self._last:
            return
        own = {name: (to_host(v), rows) for name, (v, rows) in self._last.items() if isinstance(v, Tensor) and rows}
        posts = self._job.all_gather("the parts of the loss", own)
        for name in self._last:
            parts = [post[name] for post in posts if name in post and post[name][0].ndim == 0]
            if parts:
                setattr(self._func, name, join_rows([value for value, _ in parts], [rows for _, rows in parts]))
