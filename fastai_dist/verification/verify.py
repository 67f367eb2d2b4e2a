"""The check: a few batches that are divided as in a fit, against the same batches run whole on every rank."""

import math
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import psutil
import torch
from fastai.learner import Learner

from ..common.declarations import is_per_rank
from ..common.snapshot import Snapshot
from ..compat.pytorch.torch_internals import uncompiled_name
from ..data.loader import unwrap
from ..errors import DistributedError
from ..losses.known import DECLARATION, declared_reduction, name_of
from ..options import Options
from ..process import rng
from ..process.job import Job
from ..process.notices import warnings_suppressed
from ..process.state import current_job
from ..sharding import placement_of
from ..training.entry_points import options_of
from ..training.session import session_of
from ..training.trainer import DistributedTrainer
from . import runs

_TOLERANCE = 1e-4
_NOISE_FACTOR = 4  # times what rounding has been seen to change is allowed as well
_DISTURBANCES = (1, -2, 4, -8)  # of the weights, in roundings. Only some flip the ReLU that the ranks' rounding has.
_MOST_FOR_SAME = 0.05  # a larger difference is never called the same, even if rounding could explain it
_COPIES = 5  # of the weights on the host: to put them back, and the gradients of each run
_ORDER = ("training loss", "gradients", "buffers")


class _Line(NamedTuple):
    """One line of the table. Differences are relative."""

    name: str
    difference: float
    allowed: float
    where: str  # the value that differs most

    @property
    def verdict(self) -> str:
        if not self.difference <= self.allowed:
            return "DIFFERENT"
        return "same" if self.difference <= _MOST_FOR_SAME else "not compared: rounding alone changes as much"


class _NotComparable(Exception):
    """The message says why."""


def verify(learn: Learner, keywords: dict[str, Any]) -> None:
    """`Learner.verify_distributed`."""
    asked = {name: value for name, value in keywords.items() if name != "in_notebook"}
    options = DistributedTrainer(**asked).distrib_options
    if not asked:
        options = options_of(learn) or options
    if session_of(learn):
        raise DistributedError("verify_distributed cannot run inside a fit or an evaluation. Call it before the fit.")
    job = current_job()
    if job is None:
        print(
            "verify_distributed: this is one process, so there is nothing to compare. "
            "Start two with `fastai-dist launch -n 2`; with --device cpu, that needs no GPU."
        )
        return
    try:
        title, lines = _compare(learn, options, job)
    except _NotComparable as reason:
        if job.rank == 0:
            warnings.warn(f"verify_distributed has not checked the model: {reason}", stacklevel=3)
        return
    if job.rank == 0:
        print(_table(title, lines), flush=True)
    job.all_gather_object("the end of verify_distributed")  # the table is out before any rank can end the job
    if first := next((line for line in lines if line.verdict == "DIFFERENT"), None):
        raise DistributedError(f"verify_distributed: {_explain(learn, options, first)}")


def _compare(learn: Learner, options: Options, job: Job) -> tuple[str, list[_Line]]:
    """The table's title and its lines, which are the same on every rank."""
    _check_comparable(learn, job)
    snapshot = Snapshot.of_learner(learn, options)
    with job.running("verify_distributed"), rng.forked(job.backend), warnings_suppressed():
        try:
            runs.start(learn, options, "fit")  # for the checks with which every fit begins
            run = partial(_run_or_give_up, learn, options, job, snapshot)
            divided = run(divides=True)
            if divided.summary.exact_draws is False:
                run = partial(run, without_dropout=divided.summary.drawing)
                divided = run(divides=True)
            if any(
                job.all_gather_object(
                    "verify_distributed", divided.has_drawn_privately or divided.summary.exact_draws is False
                )
            ):
                raise _NotComparable("each rank draws its own random numbers in it. Switch those off for the check.")
            if not divided.rows:
                raise _NotComparable("the training set gave no batch.")
            whole = run(divides=False)
            lines = _measure(job, divided, whole, whole)
            for attempt, size in enumerate(_DISTURBANCES):
                open_lines = [line for line in lines if line.verdict != "same"]
                if not open_lines or (attempt and not all(line.difference <= _MOST_FOR_SAME for line in open_lines)):
                    break
                lines = _measure(job, divided, whole, run(divides=False, disturbance=size))
        finally:
            snapshot.restore()
    slices = " + ".join(map(str, divided.rows)) if job.world_size <= 8 else sum(divided.rows)
    return f"verify_distributed: {job.world_size} ranks against one process, on batches of {slices} rows", lines


def _run_or_give_up(learn: Learner, options: Options, job: Job, snapshot: Snapshot, **how: Any) -> runs.Result:
    """An error that every rank has is one of the Learner's, which may be due to the small batches."""
    try:
        return runs.run(learn, options, job, snapshot, **how)
    except Exception as error:
        if isinstance(error, DistributedError) and how["divides"]:  # run whole, code that communicates is refused
            raise
        cause = f"{type(error).__name__}: {str(error).strip()}"
        if not job.is_unanimous(type(error).__name__):
            raise
    raise _NotComparable(f"on batches of a few rows it raises {cause}")


def _check_comparable(learn: Learner, job: Job) -> None:
    needed = sum(param.nbytes for param in learn.model.parameters()) * _COPIES * job.nodes.count(job.node_rank)
    fits = all(job.all_gather_object("verify_distributed", needed < psutil.virtual_memory().available))
    if placement_of(learn.model):
        raise _NotComparable(
            "it is in shards already. Call verify_distributed before distrib_ctx, with the same options."
        )
    if not fits:
        raise _NotComparable(
            "the machine's memory cannot hold it whole on each rank. Verify a smaller one of its kind."
        )
    if any(isinstance(getattr(unwrap(dl), "dataset", dl), Iterator) for dl in learn.dls.loaders):
        raise _NotComparable("that would use up the items. Make the generator in an IterableDataset's __iter__.")


def _measure(job: Job, divided: runs.Result, whole: runs.Result, disturbed: runs.Result) -> list[_Line]:
    """For each line, the worst of the ranks' measurements."""
    own = []
    for name, expected in whole.values.items():
        difference, where = _difference(divided.values.get(name, {}), expected)
        noise, _ = _difference(disturbed.values.get(name, {}), expected)
        own.append(_Line(name, difference, _TOLERANCE + _NOISE_FACTOR * noise, where))
    worst = [
        max(lines, key=lambda line: line.difference - line.allowed)
        for lines in zip(*job.all_gather_object("the comparison", own))
    ]
    return sorted(worst, key=lambda line: _ORDER.index(line.name) if line.name in _ORDER else len(_ORDER))


def _difference(got: dict[str, torch.Tensor], expected: dict[str, torch.Tensor]) -> tuple[float, str]:
    """The largest relative difference, and its name. A tensor that is next to nothing is measured by the others."""
    typical = math.hypot(*(tensor.norm().nan_to_num().item() for tensor in expected.values())) / len(expected) ** 0.5
    worst = 0.0, ""
    for name, tensor in expected.items():
        other = got.get(name)
        if other is None or other.shape != tensor.shape or not torch.equal(other.isfinite(), tensor.isfinite()):
            return math.inf, name
        gap, size = ((values.nan_to_num(0, 0, 0).norm().item()) for values in (other - tensor, tensor))
        worst = max(worst, (gap / max(size, 0.05 * typical, 1e-30), name))
    return worst


def _table(title: str, lines: list[_Line]) -> str:
    width = max(len(line.name) for line in lines)
    rows = [("", "difference", "allowed", "")]
    rows += [(line.name, _short(line.difference), _short(line.allowed), line.verdict) for line in lines]
    return "\n".join([title, *(f"  {a:<{width}}  {b:>10}  {c:>7}  {d}".rstrip() for a, b, c, d in rows)])


def _short(number: float) -> str:
    return f"{number:.0e}" if number else "0"


def _explain(learn: Learner, options: Options, line: _Line) -> str:
    """The message for the first line that differs: what does, and the code whose word was taken."""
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
        suspects += ["sync_bn=False has each rank normalise by its own slice"] * (not options.sync_bn)
        suspects += ["a comm_hook may compress the gradients"] * (options.comm_hook is not None)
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
