"""Making sure that the ranks have the same data and the same model."""

import hashlib
import math
import warnings
from typing import Any

from fastai.learner import Learner, Recorder

from ..data import fingerprint
from ..data.source import loader_state, set_loader_state
from ..errors import DistributedError
from ..model import weights
from ..model.optimizers import all_parameters, replicated_parameters
from ..process import rng
from ..process.job import Job

Fingerprints = dict[str, fingerprint.Fingerprint]  # by topic

_FIXES = {
    "model": "Build the same model on every rank.",
    "trainable": "Call freeze and unfreeze on every rank.",
    "setting": "Give every rank the same value.",
    "data": (
        "Import fastai_dist before building the data, use one seed on all ranks, and sort lists of files. If each "
        "rank is meant to have data of its own, set `presharded = True` on the dataset."
    ),
}


def _compare(job: Job, what: str, first: Fingerprints, own: Fingerprints) -> None:
    """Each rank compares its fingerprints with rank 0's, and all raise if any has found a difference."""
    message = None
    for topic in own:
        if different := fingerprint.difference(first[topic], own[topic]):
            name, expected, found = different
            message = f"The ranks disagree on {name}: rank 0 has {expected} and rank {job.rank} has {found}. "
            message += _FIXES[topic]
            break
    if messages := list(filter(None, job.all_gather(f"the checks before {what}", message))):
        raise DistributedError(messages[0])


def of_data(learn: Learner) -> fingerprint.Fingerprint:
    """The fingerprint of the training set and the validation set."""
    named = zip(getattr(learn.dls, "loaders", ()), ("training set", "validation set"))
    return {key: value for dl, name in named for key, value in fingerprint.of_loader(dl, name).items()}


def agree_on_learner(job: Job, learn: Learner, what: str, settings: dict[str, Any]) -> rng.State:
    """Refuse ranks that differ, give all rank 0's weights, and return its random state."""
    found = {"model": fingerprint.of_model(learn.model), "setting": settings}
    if what == "fit":
        frozen = [f"parameter {index} frozen" for index, p in enumerate(all_parameters(learn)) if not p.requires_grad]
        found.update(data=of_data(learn), trainable={"what is frozen": frozen})
    checksum = weights.checksum([*replicated_parameters(learn), *learn.model.buffers()], job)
    posts = job.all_gather(what, (checksum, (found, rng.get_state(job.backend)) if job.rank == 0 else None))
    first_found, first_state = posts[0][1]
    _compare(job, what, first_found, found)
    if len({checksum for checksum, _ in posts}) > 1:
        weights.adopt_rank0(learn, job)
    return dict(first_state)


def agree_on_loader(job: Job, dl: Any, what: str) -> None:
    """Refuse loaders that differ, and give all rank 0's random state: an evaluation fixes its order at once."""
    found = {"data": fingerprint.of_loader(dl, f"data given to {what}")}
    first_found, random_state, dl_state = job.broadcast(what, (found, rng.get_state(job.backend), loader_state(dl)))
    _compare(job, what, first_found, found)
    rng.set_state(random_state, job.backend)
    set_loader_state(dl, dl_state)


def agree_on_order(job: Job, order: list[Any]) -> list[Any]:
    """Rank 0's order of the items. It is sent only if the ranks' digests differ, as a sampler's own generator may."""
    sample = repr((len(order), order[:: max(1, len(order) // 256)]))
    if len(set(job.all_gather("the order of the items", hashlib.blake2b(sample.encode()).digest()))) == 1:
        return order
    if job.rank == 0:
        warnings.warn(
            "The loader orders its items differently on each rank, and all follow rank 0's order. Have it draw from "
            "torch's, NumPy's or Python's global generator or, if it gives each rank its own part of the data, set "
            "`presharded = True` on the loader.",
            stacklevel=1,
        )
    return list(job.broadcast("rank 0's order", order))


def realign(job: Job, learn: Learner) -> None:
    """Give all ranks rank 0's weights and buffers after a training pass, if they differ.

    Buffers drift by design without sync_bn; weights only if a callback makes them.
    """
    groups = replicated_parameters(learn), list(learn.model.buffers())
    checksums = job.all_gather("the end of training", [weights.checksum(group, job) for group in groups])
    drifted = [len(set(column)) > 1 for column in zip(*checksums)]
    if drifted[0] and job.rank == 0:
        warnings.warn(
            "The ranks' weights differed at the end of the epoch, and all now have rank 0's. A callback or an "
            "optimizer changes them by something that differs between ranks, such as random numbers.",
            stacklevel=1,
        )
    for group, differs in zip(groups, drifted):
        if differs:
            weights.broadcast(group, job)


def adopt_log(job: Job, recorder: Recorder, log: list[Any]) -> None:
    """Take rank 0's line of the log. A ValueMetric may differ between ranks, and trackers decide on it."""
    for name, own, first in zip(recorder.metric_names, recorder.log, log):
        is_number = isinstance(own, int | float) and not math.isnan(own)
        if job.rank == 1 and is_number and not math.isclose(own, first or 0, rel_tol=1e-5):
            warnings.warn(
                f"The metric {name} differs between the ranks, and all take rank 0's value. If a callback works it out "
                "from batches, it sees only its rank's slices: collect them with gather_objects, or subclass Metric.",
                stacklevel=1,
            )
    recorder.log.items[:] = log
