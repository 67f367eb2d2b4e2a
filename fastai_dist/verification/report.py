"""What `verify_distributed` prints: its table, and the message that names the first difference and its likely cause."""

import math
from typing import NamedTuple

from fastai.learner import Learner

from ..common.declarations import is_per_rank
from ..compat.pytorch.torch_internals import uncompiled_name
from ..data.loader import unwrap
from ..losses.known import DECLARATION, declared_reduction, name_of
from ..options import Options

MOST_FOR_SAME = 0.05  # a larger difference is never called the same, even if rounding could explain it


class TableLine(NamedTuple):
    """One line of the table. Differences are relative."""

    name: str
    difference: float
    allowed: float
    where: str  # the value that differs most

    @property
    def verdict(self) -> str:
        """The last column of the table."""
        if not self.difference <= self.allowed:
            return "DIFFERENT"
        return "same" if self.difference <= MOST_FOR_SAME else "not compared: rounding alone changes as much"


def format_table(title: str, lines: list[TableLine]) -> str:
    """Return the table, with a line for each comparison."""
    width = max(len(line.name) for line in lines)
    rows = [("", "difference", "allowed", "")]
    rows += [(line.name, _short(line.difference), _short(line.allowed), line.verdict) for line in lines]
    return "\n".join([title, *(f"  {a:<{width}}  {b:>10}  {c:>7}  {d}".rstrip() for a, b, c, d in rows)])


def _short(number: float) -> str:
    return f"{number:.0e}" if number else "0"


def explain(learn: Learner, options: Options, line: TableLine) -> str:
    """Return the message for a line that differs: by how much, and the declarations that may be the cause."""
    what = {"gradients": f"the gradient of {line.where}", "buffers": f"the buffer {line.where}"}.get(line.name)
    metric = next((metric for metric in learn.metrics if metric.name == line.name), None)
    what = what if metric is None else f"the metric {line.name}"
    amount = f"by {100 * line.difference:.2g}%" if math.isfinite(line.difference) else "altogether"
    start = f"{what or 'the ' + line.name} differs from one process's {amount}."
    functions = [learn.loss_func] if metric is None else [getattr(metric, "func", metric)]
    suspects = [
        f"{name_of(func)} is declared to be {reduction.kind.value} ({DECLARATION})"
        for func in functions
        if (reduction := declared_reduction(func))
    ]
    if metric is None:
        suspects += [f"{name} is declared per_rank" for name in _declared_code(learn)]
        if not options.sync_bn:
            suspects.append("sync_bn=False has each rank normalise by its own slice")
        if options.comm_hook is not None:
            suspects.append("a comm_hook may compress the gradients")
    if suspects:
        return (
            f"{start} Take away whichever of these is wrong, and the code sees the global batch: {'; '.join(suspects)}."
        )
    return (
        f"{start} Nothing is declared, so the probe has taken a layer or a transform for row-wise that is not, or some "
        "code depends on the rank. To have a module run whole, register a forward hook on one of its layers."
    )


def _declared_code(learn: Learner) -> list[str]:
    layers = [
        f"the layer {uncompiled_name(name) or 'model'} ({type(module).__name__})"
        for name, module in learn.model.named_modules()
        if is_per_rank(module)
    ]
    transforms = [
        step for dl in learn.dls.loaders for step in getattr(getattr(unwrap(dl), "after_batch", None), "fs", ())
    ]
    others = [type(code).__name__ for code in (*learn.cbs, *transforms) if is_per_rank(code)]
    return list(dict.fromkeys([*layers, *others]))
