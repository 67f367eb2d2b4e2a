"""What the check tells the user: a table, and for a difference, its likely cause and the fix."""

import math
from dataclasses import dataclass, field

from fastai.learner import Learner

from ..compat.torch_internals import BatchNorm, uncompiled_name
from ..losses.known import DECLARATION, declared_reduction, name_of
from ..training.options import Options
from .comparison import BUFFERS, GRADIENTS, LOSS, METRICS, PREDICTIONS, WEIGHTS, Measurement
from .held_loaders import ITEMS
from .loading import TOLERANCE, Sample

_SAME = "same"
_DIFFERENT = "DIFFERENT"
_WHY_MISSING = {
    PREDICTIONS: "they have no dimension for the rows",
    LOSS: "it is not finite in one process",
    GRADIENTS: "the optimizer took no step",
}


@dataclass
class Table:
    """A line for each thing that is compared. Differences are relative."""

    title: str
    lines: list[tuple[str, str, str, str]] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # callbacks

    def add_sample(self, name: str, sample: Sample) -> None:
        """Add the line for a loader's batches."""
        if sample.difference is None and sample.not_compared:
            self.add_gap(name, sample.not_compared)
        else:
            self.lines.append(
                (name, _short(sample.distance), _short(TOLERANCE), _DIFFERENT if sample.difference else _SAME)
            )

    def add_gap(self, name: str, reason: str) -> None:
        """Add a line for something that was not compared."""
        self.lines.append((name, "", "", f"not compared: {reason}"))

    def add_measurements(self, measurements: list[Measurement]) -> None:
        """Add a line for each kind of value, and for each metric."""
        groups: dict[str, list[Measurement]] = {kind: [] for kind in (PREDICTIONS, LOSS, GRADIENTS, BUFFERS, WEIGHTS)}
        for found in measurements:
            groups.setdefault(found.name if found.kind == METRICS else found.kind, []).append(found)
        for name, group in groups.items():
            if group:
                self._add_group(name, group)
            elif name in _WHY_MISSING:
                self.add_gap(name, _WHY_MISSING[name])

    def _add_group(self, name: str, group: list[Measurement]) -> None:
        differing = [found for found in group if found.differs]
        if name == WEIGHTS:
            self.lines.append((name, "", "", f"{_DIFFERENT if differing else _SAME} on each rank"))
            return
        shown = differing or group
        size = math.hypot(*(found.size for found in shown)) or 1.0
        distance = math.hypot(*(found.distance for found in shown)) / size
        allowed = math.hypot(*(found.allowed for found in shown)) / size
        if not differing and allowed >= 1:
            self.add_gap(name, "rounding alone changes as much as a fault would")
        else:
            self.lines.append((name, _short(distance), _short(allowed), _DIFFERENT if differing else _SAME))

    def __str__(self) -> str:
        lines = [("", "difference", "allowed", ""), *self.lines]
        width = max(len(name) for name, *_ in lines)
        body = [
            f"  {name:<{width}}  {found:>10}  {allowed:>7}  {verdict}".rstrip()
            for name, found, allowed, verdict in lines
        ]
        if self.left_out:
            body.append(f"  Callbacks that took no part: {', '.join(self.left_out)}")
        return "\n".join([self.title, *body])


def _short(number: float) -> str:
    return f"{number:.0e}" if number else "0"


def explain_batches(name: str, rank: int, stage: str) -> str:
    """The message for a loader whose slices are not the rows of one process's batch."""
    start = f"rank {rank}'s slice of the {name} differs from its rows in one process"
    if stage != ITEMS:
        return (
            f"{start}, after {stage}. That uses the other rows of the batch, and a rank has only its own. Give it "
            "fixed statistics, as in Normalize.from_stats, or compute them in a callback from gather_tensors(x)."
        )
    return (
        f"{start}, as soon as it is loaded. Either the items depend on the rank, or the loader or its collate function "
        "makes a row from more than its own item. Build the same data on every rank, and let the loader use no other "
        "items than those it is asked for. If each rank is meant to have data of its own, set `presharded = True` on "
        "the dataset."
    )


def explain(learn: Learner, options: Options, first: Measurement, layer: str | None) -> str:
    """The message for the first difference. `layer` is the module in which a slice first parts from the whole."""
    if layer is not None:
        return _explain_layer(learn, options, layer)
    where = ""
    if first.place is not None:
        where = f" in {'training' if first.place[0] else 'validation'} batch {first.place[1]}"
    amount = f"by {100 * first.distance / (first.size or 1):.2g}%" if math.isfinite(first.distance) else "altogether"
    if first.values:
        amount = f"({first.values[1]:.6g} on the ranks, {first.values[0]:.6g} in one process)"
    differs = f"from one process's{where} {amount}"
    if first.kind == PREDICTIONS:
        text = (
            f"rank {first.rank}'s predictions differ {differs}. The model or a callback uses the other rows of the "
            "batch, their number, or the rank. A rank has only its own rows: get the others with gather_tensors."
        )
    elif first.kind == LOSS:
        text = f"the loss differs {differs}, though the predictions do not. {_advice_on_loss(learn)}"
    elif first.kind == GRADIENTS:
        text = f"the gradient of {first.name} differs {differs}, though the loss does not. "
        text += _advice_on_gradients(learn, options)
    elif first.kind == BUFFERS:
        text = (
            f"the buffer {first.name} differs {differs}. It is updated from the batch, of which a rank has only a "
            "slice. Update it from gather_tensors(x), which is the global batch."
        )
    elif first.kind == WEIGHTS:
        text = (
            f"the ranks' copies of {first.name} differ after the step{where}. The optimizer, a callback or the model "
            "changes it by the rank's slice or by a setting of the rank's. Give every rank the same hyperparameters, "
            "and use gather_tensors for the global batch."
        )
    elif first.name in ("valid_loss", "loss"):
        text = f"the validation loss differs {differs}, though the predictions do not. {_advice_on_loss(learn)}"
    else:
        text = f"the metric {first.name} differs {differs}, though the predictions do not. "
        text += _advice_on_metric(learn, first.name)
    return text


def _explain_layer(learn: Learner, options: Options, name: str) -> str:
    module = learn.model.get_submodule(name)
    kind = type(module).__name__
    layer = f"the layer {uncompiled_name(name)} ({kind})" if uncompiled_name(name) else f"the model ({kind})"
    if isinstance(module, BatchNorm) and not options.sync_bn:
        return f"{layer} normalises each rank's slice by itself, because of sync_bn=False. Leave that out."
    place = ", in its own forward," if next(module.children(), None) is not None else ""
    return (
        f"{layer}{place} mixes the rows of a batch: for the same input, a rank's output differs from its rows in one "
        "process. Have it treat each row by itself, or give it the global batch with gather_tensors. The same happens "
        "if it depends on the number of rows, on the rank, or on state that it keeps from earlier batches."
    )


def _wrong_declaration(func: object) -> str | None:
    if (declared := declared_reduction(func)) is None:
        return None
    return (
        f"{name_of(func)} is declared to be {declared.kind.value}, and is not that. Correct its {DECLARATION}, or "
        "remove it, and it is computed on the global batch."
    )


def _advice_on_loss(learn: Learner) -> str:
    return _wrong_declaration(learn.loss_func) or (
        f"{name_of(learn.loss_func)}, the model or a callback computes it from a rank's slice in a way that does not "
        "add up. Have the model return all that the loss needs as tensors, and compute it in loss_func."
    )


def _advice_on_gradients(learn: Learner, options: Options) -> str:
    if options.comm_hook is not None:
        return "A comm_hook that compresses gradients changes them. Verify without it."
    return (
        "A hook or a custom backward after that parameter, or a callback that changes learn.loss_grad or the "
        "gradients, uses the other rows of the batch or their number. A rank has only its own rows: get the others "
        "with gather_tensors."
    )


def _advice_on_metric(learn: Learner, column: str) -> str:
    names = column, column.removeprefix("train_").removeprefix("valid_")
    for metric in learn.metrics:
        advice = _wrong_declaration(getattr(metric, "func", None)) or _wrong_declaration(metric)
        if advice and metric.name in names:
            return advice
    return (
        "It reads something other than learn.pred, learn.xb and learn.yb, which holds only a rank's slice. Have the "
        "model return that, or collect it with gather_objects."
    )
