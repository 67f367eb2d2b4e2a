"""The first half of the check: a few small global batches from the user's loaders, as one process and on the ranks."""

import inspect
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import torch
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastcore.imports import noop
from torch import nn

from ..batching import rank_slice
from ..data.loader import source_for
from ..data.source import loader_state, set_loader_state
from ..errors import DistributedError
from ..nested import count_rows, take_rows
from ..process.job import Job
from ..process.once import rank0_first
from ..training.session import session_of
from ..training.train_step import TrainStep
from ..training.trainer import DistributedTrainer
from .held_loaders import ITEMS, Stage, Stages, held_equal
from .replay import Batch, copied
from .sketches import relative_distance, sketch_rows
from .snapshot import Snapshot

BATCHES = 3  # of training, and of validation
TOLERANCE = 1e-4


class _Loaded(NamedTuple):
    """A batch, or a rank's slice of one."""

    batch: Any
    rows_by_rank: list[int]
    stages: list[Stage]


@dataclass
class Sample:
    """What came of loading a few batches from one loader. It is the same on every rank, except for the slices."""

    batches: list[Batch] = field(default_factory=list)
    distance: float = 0.0  # the largest, of a slice from its rows in one process
    not_compared: str = ""  # why not
    difference: tuple[int, str] | None = None  # a rank whose slice differs, and the first stage at which it does


def global_size(dl: Any, job: Job, split_batches: bool) -> int | None:
    """A batch size that one device can hold, and that does not divide among the ranks. None if `dl` has none."""
    usual = source_for(dl, 0, job.world_size, split_batches, True).size
    if usual is None:
        return None
    most_rows = 3 if job.world_size <= 4 else 2
    return max(1, min(usual // job.world_size, most_rows)) * job.world_size + 1


def load(dl: Any, size: int | None, job: Job, split_batches: bool, snapshot: Snapshot) -> Sample:
    """Load global batches of `size` rows both ways, and compare them. Every rank must call this."""
    if inspect.isgenerator(dl) or inspect.isgenerator(getattr(dl, "dataset", None)):
        raise DistributedError(
            "verify_distributed would use up the items of a generator. Make it in an IterableDataset's __iter__."
        )
    presharded = source_for(dl, job.rank, job.world_size, split_batches, True).presharded
    is_dealt = size is None and not split_batches  # a step is one whole batch for each rank
    count = BATCHES * (job.world_size if is_dealt and not presharded else 1)
    wholes, repeats = rank0_first(_load_alone_twice, dl, size, count, snapshot)
    snapshot.restore()
    sample = Sample([_cut(whole, job) for whole in wholes[:BATCHES]])
    if presharded:
        sample.not_compared = "each rank has data of its own"
        return sample
    with held_equal(dl, size, snapshot) as (held, stages):
        parts = _load_on_ranks(held, stages, split_batches=not is_dealt)
    snapshot.restore()

    verdicts = []
    for step, part in enumerate(parts):
        index = step * job.world_size + job.rank if is_dealt else step
        if part.rows_by_rank[job.rank]:
            start = 0 if is_dealt else sum(part.rows_by_rank[: job.rank])
            rows = range(start, start + part.rows_by_rank[job.rank])
            total = len(rows) if is_dealt else sum(part.rows_by_rank)
            verdicts.append(_compare(wholes[index : index + 1], repeats[index : index + 1], part, rows, total))
    if not is_dealt and len(parts) < len(wholes):
        verdicts.append(_Verdict(1.0, ITEMS))
    for rank, found in enumerate(job.all_gather("the comparison of batches", verdicts)):
        for verdict in found:
            if verdict.is_random:
                sample.not_compared = f"randomness in {verdict.stage} cannot be held equal"
                continue
            sample.distance = max(sample.distance, verdict.distance)
            if verdict.stage and sample.difference is None:
                sample.difference = rank, verdict.stage
    if not (is_dealt or sample.not_compared):
        sample.batches = [Batch(whole.batch, part.batch, part.rows_by_rank) for whole, part in zip(wholes, parts)]
    return sample


def _cut(whole: _Loaded, job: Job) -> Batch:
    """A batch and its slice, where the loader gives no slices that could be used."""
    count = count_rows(whole.batch)
    slices = [rank_slice(count, rank, job.world_size) for rank in range(job.world_size)]
    return Batch(whole.batch, take_rows(whole.batch, slices[job.rank] or range(count), count), [*map(len, slices)])


class _Verdict(NamedTuple):
    """How a slice compares with its rows in one process."""

    distance: float
    stage: str = ""  # the first at which they differ
    is_random: bool = False


def _compare(wholes: list[_Loaded], repeats: list[_Loaded], part: _Loaded, rows: range, total: int) -> _Verdict:
    """`wholes` and `repeats` hold the batch from two loadings in one process, unless that has run out before."""
    if not wholes:
        return _Verdict(1.0, ITEMS)
    whole = wholes[0]
    expected = sketch_rows(whole.batch, total)
    distance = relative_distance(expected, sketch_rows(part.batch, len(rows)), rows)
    is_miscounted = (count_rows(whole.batch) == total) != (count_rows(part.batch) == len(rows))
    if distance is None:
        distance = float(is_miscounted)
    if distance <= TOLERANCE:
        return _Verdict(distance)
    for index, (stage, own) in enumerate(zip(whole.stages, part.stages)):
        theirs = stage.rows
        if (relative_distance(theirs, own.rows, rows) or 0) > TOLERANCE:
            again = repeats[0].stages[index].rows if repeats else {}
            varies = (relative_distance(theirs, again, range(total)) or 0) > TOLERANCE
            return _Verdict(distance, stage.name, stage.drew or varies)
    again = sketch_rows(repeats[0].batch, total) if repeats else {}
    return _Verdict(distance, ITEMS, (relative_distance(expected, again, range(total)) or 0) > TOLERANCE)


# Loading


def _load_alone_twice(dl: Any, size: int | None, count: int, snapshot: Snapshot) -> list[list[_Loaded]]:
    """As plain fastai would. The second time shows what is random in spite of our seeds, or in the collate function."""
    order = loader_state(dl)
    loadings = []
    for collate_seed in range(2):
        set_loader_state(dl, order)
        with held_equal(dl, size, snapshot, collate_seed) as (held, stages):
            loadings.append([_Loaded(copied(batch), [], stages.take()) for batch in islice(held, count)])
    return loadings


class _Reader(Learner):
    """A Learner that only reads batches, so that they come by the path that they take in a fit."""

    def __init__(self, dl: Any, stages: Stages, split_batches: bool) -> None:
        dls = DataLoaders(dl, [])
        dls.n_inp = 1
        model = nn.ParameterList([torch.zeros(1)])
        super().__init__(dls, model, noop, cbs=DistributedTrainer(split_batches=split_batches), default_cbs=False)
        self.stages = stages
        self.loaded: list[_Loaded] = []

    def all_batches(self) -> None:
        session = session_of(self)
        assert session is not None and isinstance(session.step, TrainStep)
        for batch in islice(self.dl, BATCHES):
            self.loaded.append(_Loaded(copied(batch), session.step.lockstep.current.rows_by_rank, self.stages.take()))


def _load_on_ranks(dl: Any, stages: Stages, split_batches: bool) -> list[_Loaded]:
    reader = _Reader(dl, stages, split_batches)
    reader.fit(1)
    return reader.loaded
