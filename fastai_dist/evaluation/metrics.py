"""Giving every metric the value that it has in one process.

A metric whose `accumulate` is one of fastai's is worked out on each slice, and small notes are exchanged once, at the
end. Nothing is assumed of any other: it is shown the whole global batch, which costs an exchange for each batch.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import Any

import torch
from fastai import metrics as stock
from fastai.learner import AvgLoss, AvgMetric, Metric
from torch import Tensor

from ..errors import DistributedError
from ..model.loss import global_loss
from ..nested import join_rows, map_tensors, to_host
from ..process.job import Job

# By `accumulate`: the attributes to which each batch adds.
_SUMS = {
    Metric.accumulate: (),
    stock.LossMetric.accumulate: ("total", "count"),
    stock.AccumMetric.accumulate: ("preds", "targs"),
    stock.Dice.accumulate: ("inter", "union"),
    stock.DiceMulti.accumulate: ("inter", "union"),
    stock.CorpusBLEUMetric.accumulate: ("pred_len", "targ_len", "corrects", "counts"),
}
_LISTED = ("preds", "targs")
_ROW_MEANS = (
    stock.accuracy,
    stock.error_rate,
    stock.top_k_accuracy,
    stock.accuracy_multi,
    stock.mse,
    stock.mae,
    stock.msle,
)


def _kind(metric: Any) -> str:
    accumulate = getattr(metric.accumulate, "__func__", None)
    if accumulate is AvgLoss.accumulate:
        return "loss"
    if accumulate is AvgMetric.accumulate:
        func = metric.func.func if isinstance(metric.func, partial) else metric.func
        return (
            "mean"
            if any(func is known for known in _ROW_MEANS)
            else "foreground"
            if func is stock.foreground_acc
            else "other"
        )
    return "sums" if accumulate in _SUMS else "other"


def _add(name: str, held: Any, new: Any) -> Any:
    if isinstance(new, dict):
        return {key: held.get(key, 0) + new.get(key, 0) for key in {**held, **new}}
    if isinstance(new, list) and name not in _LISTED:
        return [a + b for a, b in zip(held, new)]
    held += new
    return held


class Meter:
    """Stands between the Recorder and its metrics for one pass."""

    def __init__(self, job: Job, learn: Any, metrics: Sequence[Any]) -> None:
        self.job, self.learn = job, learn
        self._metrics = [(metric, _kind(metric)) for metric in metrics]
        self._others = [metric for metric, kind in self._metrics if kind == "other"]
        self._notes: dict[int, tuple[int, list[Any]]] = {}  # by step: the rows, and a note for each metric
        self._batch: dict[str, Any] | None = None

    @property
    def needs_batches(self) -> bool:
        return bool(self._others)

    def gather_batch(self, rows: int) -> None:
        """Collect the global batch, for the metrics that must see all of it. Every rank calls this."""
        learn = self.learn
        simple = all(getattr(m.accumulate, "__func__", None) is AvgMetric.accumulate for m in self._others)
        names = ("pred", "yb") if simple else ("pred", "yb", "xb")
        mine = (rows, to_host([getattr(learn, name) for name in names])) if rows else None
        parts = [part for part in self.job.all_gather_user_object("a batch for the metrics", mine) if part]
        self._batch = {} if parts else None
        device = self.job.backend.comm_device if self.job.backend.lazy else next(learn.model.parameters()).device
        for index, name in enumerate(names if parts else ()):
            try:
                whole = join_rows([fields[index] for _, fields in parts], [count for count, _ in parts])
            except RuntimeError as error:
                if name == "xb":
                    continue  # padded to other lengths on other ranks; few metrics look at the inputs
                raise DistributedError(
                    f"The metric {self._others[0].name} needs the whole batch, but the ranks' slices have different "
                    f"shapes ({error}). Pad every batch to one length."
                ) from None
            self._batch[name] = map_tensors(lambda tensor: tensor.to(device), whole)  # type: ignore[index]

    def accumulate(self, step: int, rows: int, tally: list[float]) -> None:
        """In place of each metric's `accumulate`. A dummy batch has no rows."""
        if self._batch is not None:
            with _showing(self.learn, self._batch):
                for metric in self._others:
                    metric.accumulate(self.learn)
            self._batch = None
        if rows:
            self._notes[step] = rows, [self._note(metric, kind, rows, tally) for metric, kind in self._metrics]

    def _note(self, metric: Any, kind: str, rows: int, tally: list[float]) -> Any:
        learn = self.learn
        if kind == "loss":
            return tally
        if kind == "mean":
            return float(metric.func(learn.pred, *learn.yb).cpu()) * rows, rows
        if kind == "foreground":
            count = int((learn.yb[0] != getattr(metric.func, "keywords", {}).get("bkg_idx", 0)).sum().cpu())
            return (float(metric.func(learn.pred, *learn.yb)) * count if count else 0.0), count
        if kind == "sums" and (names := _SUMS[metric.accumulate.__func__]):
            scratch = copy(metric)
            vars(scratch).update({name: copy(vars(metric)[name]) for name in names})
            scratch.reset()
            scratch.accumulate(learn)
            return {name: getattr(scratch, name) for name in names}
        return None

    def take_notes(self) -> dict[int, Any]:
        notes, self._notes = self._notes, {}
        return notes

    def fold(self, notes_by_rank: Sequence[dict[int, Any]]) -> None:
        """Add every rank's notes to the metrics, one global batch after another."""
        steps: dict[int, list[Any]] = defaultdict(list)
        for notes in notes_by_rank:
            for step, note in notes.items():
                steps[step].append(note)
        for step in sorted(steps):
            rows = sum(count for count, _ in steps[step])
            for index, (metric, kind) in enumerate(self._metrics):
                parts = [note[index] for _, note in steps[step]]
                if kind == "sums":
                    for part in filter(None, parts):
                        for name, value in part.items():
                            setattr(metric, name, _add(name, getattr(metric, name), value))
                elif kind != "other":
                    total = [sum(column) for column in zip(*parts)]
                    value = global_loss(total) if kind == "loss" else total[0] / total[1] if total[1] else torch.nan
                    metric.total += torch.tensor(value) * rows
                    metric.count += rows


class LossParts:
    """What the loss function notes on itself for a LossMetric. Validation may report one from training, as GANs do."""

    def __init__(self, job: Job, learn: Any) -> None:
        self.job, self.func = job, learn.loss_func
        self._last = {m.attr: (None, 0) for m in learn.metrics if isinstance(m, stock.LossMetric)}  # value and rows

    def look(self, rows: Callable[[], int]) -> None:
        for name, (seen, _) in self._last.items():
            if (value := getattr(self.func, name, None)) is not seen:
                self._last[name] = value, rows()

    def share(self) -> None:
        """Replace each with its mean over the global batch in which it was last set."""
        if self._last:
            mine = {
                name: (to_host(v), rows) for name, (v, rows) in self._last.items() if isinstance(v, Tensor) and rows
            }
            posts = self.job.all_gather("the parts of the loss", mine)
            for name in self._last:
                parts = [post[name] for post in posts if name in post and post[name][0].ndim == 0]
                if parts:
                    setattr(self.func, name, join_rows([value for value, _ in parts], [rows for _, rows in parts]))


@contextmanager
def _showing(learn: Any, batch: dict[str, Tensor]) -> Iterator[None]:
    own = {name: getattr(learn, name) for name in batch}
    vars(learn).update(batch)
    try:
        yield
    finally:
        vars(learn).update(own)
