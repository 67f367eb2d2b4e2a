"""The first half of the check: a few small global batches from the user's loaders, as one process and on the ranks."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import torch
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastcore.imports import noop
from torch import nn

from ..batching import rank_slice
from ..data.fingerprint import is_stream
from ..data.loader import source_for, unwrap
from ..data.own_card import move_to_own_card
from ..data.source import loader_state, set_loader_state
from ..nested import count_rows, take_rows
from ..process.hiding import as_one_process
from ..process.job import Job
from ..process.once import rank0_first
from ..snapshot import Snapshot
from ..training.options import Options
from ..training.session import Session
from ..training.train_step import TrainStep
from .held_loaders import ITEMS, Stage, Stages, held_equal
from .replay import Batch, copied
from .sketches import relative_distance, sketch_rows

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


def _global_size(dl: Any, job: Job, split_batches: bool) -> int | None:
    """A batch size that one device can hold, and that does not divide among the ranks. None if `dl` has none."""
    usual = source_for(dl, 0, job.world_size, split_batches, True).size
    if usual is None:
        return None
    most_rows = 3 if job.world_size <= 4 else 2
    return max(1, min(usual // job.world_size, most_rows)) * job.world_size + 1


def _can_be_read_once(dl: Any) -> bool:
    """Whether it is, or its dataset holds, a generator or another iterator whose position cannot be put back."""
    dataset = getattr(dl, "dataset", dl)
    parts = dl, dataset, *(getattr(dataset, "__dict__", {}).values() if is_stream(dataset) else ())
    return any(isinstance(part, Iterator) and not hasattr(part, "__dict__") for part in parts)


def load(dls: DataLoaders, index: int, job: Job, options: Options, snapshot: Snapshot) -> Sample:
    """Load a few small global batches of `dls[index]` both ways, and compare them. Every rank must call this."""

    def rewind() -> None:
        snapshot.restore()
        move_to_own_card(dls, job.backend.device)

    rewind()
    dl = unwrap(dls[index])
    if _can_be_read_once(dl):
        return Sample(not_compared="reading would use up the items of a generator")
    split_batches = options.split_batches
    size = _global_size(dl, job, split_batches)
    presharded = source_for(dl, job.rank, job.world_size, split_batches, True).presharded
    is_dealt = size is None and not split_batches  # a step is one whole batch for each rank
    count = BATCHES * (job.world_size if is_dealt and not presharded else 1)
    wholes, repeats = rank0_first(_load_alone_twice, dl, size, count, snapshot)
    rewind()
    sample = Sample([_cut(whole, job) for whole in wholes[:BATCHES]])
    if not wholes:
        sample.not_compared = "there are none"
        return sample
    if presharded:
        sample.not_compared = "each rank has data of its own"
        return sample
    with held_equal(dl, size, snapshot) as (held, stages):
        parts = _load_on_ranks(held, stages, Options(split_batches=not is_dealt, checks=options.checks))
    rewind()

    verdicts = []
    for step, part in enumerate(parts):
        position = step * job.world_size + job.rank if is_dealt else step
        same = slice(position, position + 1)
        if part.rows_by_rank[job.rank]:
            start = 0 if is_dealt else sum(part.rows_by_rank[: job.rank])
            rows = range(start, start + part.rows_by_rank[job.rank])
            total = len(rows) if is_dealt else sum(part.rows_by_rank)
            verdicts.append(_compare(wholes[same], repeats[same], part, rows, total))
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
        with as_one_process(), held_equal(dl, size, snapshot, collate_seed) as (held, stages):
            loadings.append([_Loaded(copied(batch), [], stages.take()) for batch in islice(held, count)])
    return loadings


def _load_on_ranks(dl: Any, stages: Stages, options: Options) -> list[_Loaded]:
    """A stand-in Learner reads the batches, so that they come by the path that they take in a fit."""
    dls = DataLoaders(dl)
    dls.n_inp = 1
    reader = Learner(dls, nn.ParameterList([torch.zeros(1)]), noop, default_cbs=False)
    reader.dl = dl
    loaded: list[_Loaded] = []

    def read() -> None:
        assert isinstance(step := session.step, TrainStep)
        for batch in islice(reader.dl, BATCHES):
            loaded.append(_Loaded(copied(batch), step.lockstep.current.rows_by_rank, stages.take()))

    with Session(reader, options).open("verify_distributed") as session:
        session.run_stage("train", lambda body: body(), read)
    return loaded
