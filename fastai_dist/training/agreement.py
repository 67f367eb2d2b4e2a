"""Making sure that the ranks have the same data and the same model."""

import math
import warnings
from typing import Any

from ..data import fingerprint
from ..data.source import loader_state, set_loader_state
from ..errors import DistributedError
from ..model import weights
from ..model.optimizers import all_parameters
from ..process import rng
from ..process.job import Job

_CURES = {
    "model": "Build the same model on every rank.",
    "trainable": "Call freeze and unfreeze on every rank.",
    "setting": "Give every rank the same value.",
    "data": (
        "Import fastai_dist before building the data, use one seed on all ranks, and sort lists of files. If each "
        "rank is meant to have data of its own, set `presharded = True` on the dataset."
    ),
}


def _compare(prints: list[dict[str, fingerprint.Fingerprint]]) -> None:
    for rank, theirs in enumerate(prints):
        for topic, found in theirs.items():
            if different := fingerprint.difference(prints[0][topic], found):
                name, first, other = different
                raise DistributedError(
                    f"The ranks disagree on {name}: rank 0 has {first} and rank {rank} has {other}. {_CURES[topic]}"
                )


def of_data(learn: Any) -> fingerprint.Fingerprint:
    named = zip(getattr(learn.dls, "loaders", ()), ("training set", "validation set"))
    return {key: value for dl, name in named for key, value in fingerprint.of_loader(dl, name).items()}


def agree_on_learner(job: Job, learn: Any, what: str, settings: dict[str, Any]) -> rng.State:
    """Refuse ranks that differ, give all rank 0's weights, and return its random state."""
    found = {"model": fingerprint.of_model(learn.model), "setting": settings}
    if what == "fit":
        frozen = [f"parameter {index} frozen" for index, p in enumerate(all_parameters(learn)) if not p.requires_grad]
        found.update(data=of_data(learn), trainable={"what is frozen": frozen})
    checksum = weights.checksum([*all_parameters(learn), *learn.model.buffers()], job)
    state = rng.get_state(job.backend) if job.rank == 0 else None
    prints, checksums, states = zip(*job.all_gather(what, (found, checksum, state)))
    _compare(list(prints))
    if len(set(checksums)) > 1:
        weights.adopt_rank0(learn, job)
    return dict(states[0])


def agree_on_loader(job: Job, dl: Any, what: str) -> None:
    """Before an evaluation, which fixes its order before any callback runs."""
    found = {"data": fingerprint.of_loader(dl, f"data given to {what}")}
    states = (rng.get_state(job.backend), loader_state(dl)) if job.rank == 0 else None
    prints, posts = zip(*job.all_gather(what, (found, states)))
    _compare(list(prints))
    rng.set_state(posts[0][0], job.backend)
    set_loader_state(dl, posts[0][1])


def agree_on_order(job: Job, order: list[Any]) -> list[Any]:
    """A sampler may draw from a generator of its own, which differs between ranks. Only then is the order sent."""
    samples = job.all_gather("the order of the items", (len(order), repr(order[:: max(1, len(order) // 256)])))
    if len(set(samples)) == 1:
        return order
    if job.rank == 0:
        warnings.warn(
            "The loader orders its items differently on each rank, and all follow rank 0's order. Have it draw from "
            "torch's, NumPy's or Python's global generator or, if it gives each rank its own part of the data, set "
            "`presharded = True` on the loader.",
            stacklevel=1,
        )
    return list(job.broadcast("rank 0's order", order))


def realign(job: Job, learn: Any) -> None:
    """After a training pass. Buffers drift by design without sync_bn; weights only if a callback makes them."""
    groups = all_parameters(learn), list(learn.model.buffers())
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


def adopt_log(job: Job, recorder: Any, log: list[Any]) -> None:
    """A ValueMetric may differ between ranks, and trackers decide on it, so all take rank 0's."""
    for name, own, first in zip(recorder.metric_names, recorder.log, log) if job.rank == 1 else ():
        if isinstance(own, int | float) and not math.isnan(own) and not math.isclose(own, first or 0, rel_tol=1e-5):
            warnings.warn(
                f"The metric {name} differs between the ranks, and all take rank 0's value. If a callback works it out "
                "from batches, it sees only its rank's slices: collect them with gather_objects, or subclass Metric.",
                stacklevel=1,
            )
    recorder.log.items[:] = log
