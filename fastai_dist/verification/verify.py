"""The whole check: the loaders first, and then a fit on the batches that they gave."""

import math
from typing import Any

from fastai.callback.fp16 import MixedPrecision, NonNativeMixedPrecision
from fastai.callback.progress import ProgressCallback
from fastai.learner import Learner

from ..data.loader import unwrap
from ..data.own_card import move_to_own_card
from ..errors import DistributedError
from ..model import optimizers
from ..process import rng
from ..process.job import Job
from ..process.state import current_job
from ..training.entry_points import options_of
from ..training.options import Options
from ..training.session import session_of
from ..training.trainer import DistributedTrainer
from . import loading, report
from .callbacks import takes_part
from .comparison import GRADIENTS, LOSS, METRICS, PREDICTIONS, WEIGHTS, Comparison, Measurement, Place, compare_weights
from .operations import exact_float32
from .probe import Notes
from .replay import Batch
from .runs import Runs
from .snapshot import Snapshot

_NOISE_ROUNDS = 3  # a difference stands once this many pairs of runs with imitated rounding have not explained it
_GAPS = {
    PREDICTIONS: "they have no dimension for the rows",
    LOSS: "it is not finite in one process",
    GRADIENTS: "the optimizer took no step",
}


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
    if any(param.is_meta or optimizers.is_sharded(param) for param in learn.model.parameters()):
        raise DistributedError(
            "verify_distributed compares with one process, which has to hold the whole model, and this one is on the "
            "meta device or in shards. Verify a smaller model of the same kind, built with its weights, with the same "
            "shard options."
        )
    random_state = rng.get_state(job.backend)
    snapshot = Snapshot(learn, options)
    try:
        with job.running("verify_distributed"), exact_float32():
            check = _Check(learn, options, job, snapshot)
            message = check.run()
    finally:
        snapshot.restore()
        rng.set_state(random_state, job.backend)
    if job.rank == 0:
        print(check.table, flush=True)
    job.all_gather("the end of verify_distributed")  # the table is out before any rank can end the job
    if message:
        raise DistributedError(message)


class _Check:
    """One call of `verify_distributed` on one rank. All ranks come to the same table and the same message."""

    def __init__(self, learn: Learner, options: Options, job: Job, snapshot: Snapshot) -> None:
        self.learn = learn
        self.options = options
        self.job = job
        self.snapshot = snapshot
        self.table = report.Table(f"verify_distributed: {job.world_size} ranks against one process")

    def run(self) -> str | None:
        """Fill in the table, and return the message for the first difference."""
        batches = {}
        for index, name in enumerate(("training batches", "validation batches")):
            sample = self._load(index)
            self.table.add_sample(name, sample)
            if sample.difference:
                return report.explain_batches(name, *sample.difference)
            batches[index == 0] = _usable(sample.batches)
        if not batches[True]:
            raise DistributedError("verify_distributed got no batch from the training set. It needs a few items.")
        slices = " + ".join(map(str, batches[True][0].rows_by_rank))
        self.table.title += f", on batches of {slices if self.job.world_size <= 8 else batches[True][0].rows} rows"
        return self._compare_fits(batches)

    def _load(self, index: int) -> loading.Sample:
        move_to_own_card(self.learn.dls, self.job.backend.device)
        dl = unwrap(self.learn.dls[index])
        size = loading.global_size(dl, self.job, self.options.split_batches)
        return loading.load(dl, size, self.job, self.options.split_batches, self.snapshot)

    def _compare_fits(self, batches: dict[bool, list[Batch]]) -> str | None:
        everyone = list(self.learn.cbs)
        runs = Runs(self.learn, self.options, self.job, self.snapshot, batches, list(filter(takes_part, everyone)))
        while True:
            reference = runs.reference()
            notes = runs.on_ranks(reference)
            comparison, found = self._measure(runs, reference, notes)
            first = min(
                ((m, rank) for rank, own in enumerate(found) for m in own if m.differs), default=None, key=_order
            )
            is_random = first is not None and self._drew_otherwise(reference, notes, first[0].place)
            random = [callback for callback in runs.random_callbacks if callback in runs.callbacks]
            if not (is_random and all(self.job.all_gather("the random callbacks", bool(random)))):
                break
            runs.callbacks = [callback for callback in runs.callbacks if callback not in random]

        left_out = [cb for cb in everyone if cb not in runs.callbacks]
        names = [type(cb).__name__ for cb in left_out if not isinstance(cb, DistributedTrainer | ProgressCallback)]
        if names:
            self.table.remarks.append(f"Callbacks that took no part: {', '.join(names)}")
        if is_random:
            self.table.add_gap(
                "training and validation", "random numbers in the model or the loss cannot be held equal"
            )
            return None
        self.table.add_measurements([measurement for own in found for measurement in own], _GAPS)
        for name in runs.failed_metrics:
            self.table.add_gap(name, "it fails on so few items")
        if first is None:
            return None
        measurement, rank = first
        layer = self._find_layer(runs, comparison, measurement)
        self.snapshot.restore()
        return report.explain(self.learn, self.options, rank, measurement, layer)

    def _measure(self, runs: Runs, reference: Notes, notes: Notes) -> tuple[Comparison, list[list[Measurement]]]:
        """Every rank's measurements, with tolerances as wide as rounding turns out to need."""
        scales_loss = any(isinstance(cb, MixedPrecision | NonNativeMixedPrecision) for cb in runs.callbacks)
        comparison = Comparison(reference, self.options.shard == "optimizer", scales_loss)
        checksums = {place: batch.checksums for place, batch in notes.batches.items()}
        weights = list(compare_weights(notes, self.job.all_gather("the weights after each step", checksums)))
        for seed in range(1, _NOISE_ROUNDS + 1):
            if not any(self.job.all_gather("the comparison", any(m.differs for m in comparison.measure(notes)))):
                break
            comparison.allow_for(runs.disturbed(reference, seed))
            comparison.allow_for(runs.disturbed(reference, -seed))
        if self.options.shard == "model":
            weights = [measurement for measurement in weights if measurement.differs]  # shards have no copies
        return comparison, self.job.all_gather("the measurements", comparison.measure(notes) + weights)

    def _drew_otherwise(self, reference: Notes, notes: Notes, until: Place | None) -> bool:
        """Whether a rank drew other random numbers than one process did, in a batch up to `until`."""
        differs = False
        for place, expected in reference.batches.items():
            got = notes.batches.get(place)
            differs |= got is not None and len(got.rows) > 0 and got.draws != expected.draws
            if place == until:
                break
        return any(self.job.all_gather("the random numbers", differs))

    def _find_layer(self, runs: Runs, comparison: Comparison, first: Measurement) -> str | None:
        """Run both ways again, with every module watched."""
        if first.place is None or first.kind in (METRICS, WEIGHTS):
            return None
        reference = runs.reference(layers=True)
        got = runs.on_ranks(reference, layers=True).batches.get(first.place)
        own = comparison.mixing_layer(reference.batches[first.place], got) if got else None
        return min(filter(None, self.job.all_gather("the layers", own)), default=(math.inf, None))[1]


def _usable(batches: list[Batch]) -> list[Batch]:
    """Without a last batch of one row, which many models refuse, and which a fit at the real size may never meet."""
    return batches[:1] + [batch for batch in batches[1:] if batch.rows > 1]


def _order(found: tuple[Measurement, int]) -> tuple[int, ...]:
    return found[0].order
