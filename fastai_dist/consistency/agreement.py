"""Making sure, before a fit or an evaluation, that the ranks have the same model and settings."""

import math
import warnings
from typing import Any

from fastai.learner import Learner, Recorder

from ..errors import DistributedError
from ..model import weights
from ..model.optimizers import all_parameters, replicated_parameters
from ..process import rng
from ..process.job import Job
from ..process.notices import warn_once
from ..process.timing import profiled
from . import fingerprint, hyperparameters
from .data_agreement import agree_on_loaders
from .fingerprint import Fingerprint

_SAME_VALUE = (
    "Give every rank the same value. If a search such as Optuna's chooses it, seed that, or choose with rank0_first."
)
_FIXES = {
    "model": "Build the same model on every rank.",
    "trainable": "Call freeze and unfreeze on every rank.",
    "option": "Give every rank the same value.",
    "certain": _SAME_VALUE,
    "likely": _SAME_VALUE,
}
_WHERE_BOTH_HAVE_IT = ("certain", "likely")  # a callback may be on some ranks only


def named_loaders(learn: Learner) -> dict[str, Any]:
    """The training loader and the validation loader, by what a message calls them."""
    return dict(zip(("training set", "validation set"), getattr(learn.dls, "loaders", ())))


@profiled("comparing the Learners")
def agree_on_learner(job: Job, learn: Learner, what: str, options: dict[str, Any]) -> rng.State:
    """Refuse ranks that differ, give all rank 0's weights, and return its random state.

    With `options["checks"]` off, only that is compared without which the ranks could not work together.
    """
    found = {"model": fingerprint.of_model(learn.model), "option": options}
    if what == "fit":
        frozen = [f"parameter {index} frozen" for index, p in enumerate(all_parameters(learn)) if not p.requires_grad]
        found["trainable"] = {"what is frozen": frozen}
        if options["checks"]:
            found.update(hyperparameters.of_parts(learn)._asdict())
    checksum = weights.checksum([*replicated_parameters(learn), *learn.model.buffers()], job)
    posts = job.all_gather_object(what, (checksum, (found, rng.get_state(job.backend)) if job.rank == 0 else None))
    first_found, first_state = posts[0][1]
    _compare(job, what, first_found, found)
    if what == "fit" and options["checks"]:
        agree_on_loaders(job, named_loaders(learn), what)
    if len({checksum for checksum, _ in posts}) > 1:
        weights.adopt_rank0(learn, job)
    return dict(first_state)


def _compare(job: Job, what: str, first: dict[str, Fingerprint], own: dict[str, Fingerprint]) -> None:
    """Each rank compares its fingerprints with rank 0's, and all raise if any has found a difference."""
    messages = {}
    for topic, found in own.items():
        expected = first.get(topic, {})
        if topic in _WHERE_BOTH_HAVE_IT:
            expected = {name: value for name, value in expected.items() if name in found}
            found = {name: found[name] for name in expected}
        if difference := fingerprint.difference(expected, found, tolerance=1e-6):
            messages[topic] = f"{fingerprint.describe(difference, job.rank)} {_FIXES[topic]}"
    posts = job.all_gather_object(f"the checks before {what}", messages)
    for topic in _FIXES:
        for post in posts:
            if topic == "likely" and topic in post:
                warn_once(job, post[topic], post[topic].partition(":")[0])
            elif topic in post:
                raise DistributedError(post[topic])


def require_same(job: Job, what: str, values: Fingerprint) -> None:
    """Raise on all ranks if their `values`, which must be few, differ."""
    posts = job.all_gather_object(what, values)
    for rank, post in enumerate(posts):
        if difference := fingerprint.difference(posts[0], post, tolerance=1e-9):
            raise DistributedError(f"{fingerprint.describe(difference, rank)} {_SAME_VALUE}")


def adopt_log(job: Job, recorder: Recorder, log: list[Any]) -> None:
    """Take rank 0's line of the log. A ValueMetric may differ between ranks, and trackers decide on it."""
    for name, own, first in zip(recorder.metric_names, recorder.log, log):
        is_number = isinstance(own, int | float) and not math.isnan(own)
        if job.rank == 1 and is_number and not math.isclose(own, first or 0, rel_tol=1e-5):
            warnings.warn(
                f"The metric {name} differs between the ranks, and all take rank 0's value. If a `per_rank` callback "
                "works it out from its slices, collect those with gather_objects, or take the declaration away.",
                stacklevel=1,
            )
    recorder.log.items[:] = log
