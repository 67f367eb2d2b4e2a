"""Making sure, before a fit or an evaluation, that the ranks have the same model, settings and data."""

import math
import warnings
from typing import Any

from fastai.learner import Learner, Recorder

from ..common.compare import Description
from ..data.source import loader_state, set_loader_state
from ..description import facts, hyperparameters
from ..model import weights
from ..model.optimizers import replicated_parameters
from ..process import rng
from ..process.job import Job
from ..process.timing import profiled
from .comparing import SAME_VALUE, Check
from .loaders import require_same_data


@profiled("comparing the Learners")
def agree_on_learner(job: Job, learn: Learner, what: str, options: Description) -> rng.State:
    """Refuse ranks that differ, give all rank 0's weights, and return its random state. Every rank must call this.

    `what` is the name of the Learner's method. With `options["checks"]` off, this compares only what the ranks need in
    order to work together at all.
    """
    checks = [Check({"the model's layers": facts.layers(learn.model)}, "Build the same model on every rank.")]
    if what == "fit":
        frozen = {"what is frozen": facts.frozen_parameters(learn)}
        checks.append(Check(frozen, "Call freeze and unfreeze on every rank."))
    checks.append(Check(options, "Give every rank the same value."))
    loaders = {}
    if what == "fit" and options["checks"]:
        checks.append(Check(hyperparameters.of_components(learn), SAME_VALUE))
        loaders = dict(zip(("training set", "validation set"), getattr(learn.dls, "loaders", ())))
    own_digest = weights.digest_replicated([*replicated_parameters(learn), *learn.model.buffers()])
    own_state = rng.get_state(job.backend) if job.rank == 0 else None
    digests, states = zip(*require_same_data(job, what, loaders, checks, (own_digest, own_state)))
    if len(set(digests)) > 1:
        weights.adopt_rank0(learn, job)
    return dict(states[0])


def agree_on_evaluation(job: Job, dl: Any, what: str, checks: bool) -> None:
    """Give all ranks rank 0's random state, the loader's too, and with `checks` refuse a loader that differs.

    Every rank must call this before `get_preds` and the like, which fix the order of the items before any callback.
    """
    loaders = {f"data given to {what}": dl} if checks else {}
    own = (rng.get_state(job.backend), loader_state(dl)) if job.rank == 0 else None
    first = require_same_data(job, what, loaders, [], own)[0]
    assert first is not None
    rng.set_state(first[0], job.backend)
    set_loader_state(dl, first[1])


def adopt_log(job: Job, recorder: Recorder, log: list[Any]) -> None:
    """Replace this epoch's log line with rank 0's. A ValueMetric may differ between ranks, and trackers act on it."""
    for name, own, first in zip(recorder.metric_names, recorder.log, log):
        is_number = isinstance(own, int | float) and not math.isnan(own)
        if job.rank == 1 and is_number and not math.isclose(own, first or 0, rel_tol=1e-5):
            warnings.warn(
                f"The metric {name} differs between the ranks, and all take rank 0's value. If a `per_rank` callback "
                "works it out from its slices, collect those with gather_objects, or take the declaration away.",
                stacklevel=1,
            )
    recorder.log.items[:] = log
