"""Comparing a few batches that are divided as in a fit with the same batches run whole on every rank."""

import math
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import psutil
import torch
from fastai.learner import Learner

from ..common.snapshot import Snapshot
from ..data.loader import unwrap
from ..errors import DistributedError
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
from .report import MOST_FOR_SAME, TableLine, explain, format_table

_TOLERANCE = 1e-4
_NOISE_FACTOR = 4  # times what rounding has been seen to change is allowed as well
_DISTURBANCES = (1, -2, 4, -8)  # of the weights, in roundings. Only some flip the ReLU that the ranks' rounding has.
_COPIES = 5  # of the weights on the host: to put them back, and the gradients of each run
_ORDER = ("training loss", "gradients", "buffers")


class _NotComparable(Exception):
    """The Learner cannot be checked. The message says why."""


def verify(learn: Learner, keywords: dict[str, Any]) -> None:
    """Run `Learner.verify_distributed`, with these keywords of `distrib_ctx`. Every rank must call this."""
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
        print(format_table(title, lines), flush=True)
    job.all_gather_object("the end of verify_distributed")  # the table is out before any rank can end the job
    if first := next((line for line in lines if line.verdict == "DIFFERENT"), None):
        raise DistributedError(f"verify_distributed: {explain(learn, options, first)}")


def _compare(learn: Learner, options: Options, job: Job) -> tuple[str, list[TableLine]]:
    """Return the table's title and its lines, which are the same on every rank."""
    _check_comparable(learn, job)
    snapshot = Snapshot.of_learner(learn, options)
    with job.running("verify_distributed"), rng.forked(job.backend), warnings_suppressed(), snapshot:
        runs.start(learn, options, "fit")  # for the checks with which every fit begins
        run = partial(_run_or_give_up, learn, options, job, snapshot)
        divided = run(divides=True)
        if divided.summary.exact_draws is False:
            run = partial(run, without_dropout=divided.summary.drawing)
            divided = run(divides=True)
        draws_by_rank = divided.has_drawn_privately or divided.summary.exact_draws is False
        if any(job.all_gather_object("verify_distributed", draws_by_rank)):
            raise _NotComparable("each rank draws its own random numbers in it. Switch those off for the check.")
        if not divided.rows:
            raise _NotComparable("the training set gave no batch.")
        whole = run(divides=False)
        lines = _measure(job, divided, whole, whole)
        for attempt, size in enumerate(_DISTURBANCES):
            open_lines = [line for line in lines if line.verdict != "same"]
            if not open_lines or (attempt and not all(line.difference <= MOST_FOR_SAME for line in open_lines)):
                break
            lines = _measure(job, divided, whole, run(divides=False, disturbance=size))
    slices = " + ".join(map(str, divided.rows)) if job.world_size <= 8 else sum(divided.rows)
    return f"verify_distributed: {job.world_size} ranks against one process, on batches of {slices} rows", lines


def _run_or_give_up(learn: Learner, options: Options, job: Job, snapshot: Snapshot, **how: Any) -> runs.RunResult:
    """Make one run. If every rank raises the same error, which the small batches may have caused, give up the check."""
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


def _measure(job: Job, divided: runs.RunResult, whole: runs.RunResult, disturbed: runs.RunResult) -> list[TableLine]:
    """Return the worst of the ranks' comparisons for each line. `disturbed` shows how much rounding can change."""
    own = []
    for name, expected in whole.values.items():
        difference, where = _difference(divided.values.get(name, {}), expected)
        noise, _ = _difference(disturbed.values.get(name, {}), expected)
        own.append(TableLine(name, difference, _TOLERANCE + _NOISE_FACTOR * noise, where))
    worst = [
        max(lines, key=lambda line: line.difference - line.allowed)
        for lines in zip(*job.all_gather_object("the comparison", own))
    ]
    return sorted(worst, key=lambda line: _ORDER.index(line.name) if line.name in _ORDER else len(_ORDER))


def _difference(got: dict[str, torch.Tensor], expected: dict[str, torch.Tensor]) -> tuple[float, str]:
    """Return the largest relative difference, and its name. A tensor near zero is measured against the others."""
    typical = math.hypot(*(tensor.norm().nan_to_num().item() for tensor in expected.values())) / len(expected) ** 0.5
    worst = 0.0, ""
    for name, tensor in expected.items():
        other = got.get(name)
        if other is None or other.shape != tensor.shape or not torch.equal(other.isfinite(), tensor.isfinite()):
            return math.inf, name
        gap, size = ((values.nan_to_num(0, 0, 0).norm().item()) for values in (other - tensor, tensor))
        worst = max(worst, (gap / max(size, 0.05 * typical, 1e-30), name))
    return worst
