"""The whole check: the loaders first, and then a fit on the batches that they gave."""

import warnings
from typing import Any

import psutil
from fastai.callback.fp16 import MixedPrecision, NonNativeMixedPrecision
from fastai.callback.progress import ProgressCallback
from fastai.learner import Learner

from ..errors import DistributedError
from ..process import rng
from ..process.job import Job
from ..process.notices import warnings_held_back
from ..process.state import current_job
from ..sharding import placement_of
from ..snapshot import Snapshot
from ..training.entry_points import options_of
from ..training.options import Options
from ..training.session import session_of
from ..training.trainer import DistributedTrainer
from . import loading, report
from .comparison import METRICS, WEIGHTS, Comparison, Measurement, Place, compare_weights, layer_gaps
from .operations import exact_float32
from .probe import Notes
from .replay import Batch, NotComparable
from .runs import Runs, start

_NOISE_ROUNDS = 3  # a difference stands once this many pairs of runs with imitated rounding have not explained it
_COPIES_ON_HOST = 3  # of the weights: to put them back after a step and after the check, and to load them
_COPIES_IN_TRAINING = 3  # the gradients and Adam's two moments, which are on the host too if that is the device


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
    check = _Check(learn, options, job)
    message = check.run()
    if job.rank == 0:
        print(check.table, flush=True)
        if check.obstacle:
            warnings.warn(f"verify_distributed has not checked the model: {check.obstacle}", stacklevel=3)
    job.all_gather("the end of verify_distributed")  # the table is out before any rank can end the job
    if message:
        raise DistributedError(f"verify_distributed: {message}")


def _why_not_whole(learn: Learner, job: Job) -> str:
    """Why not every rank can hold the whole model and its copies, if that is so. Running out would kill the job."""
    copies = _COPIES_ON_HOST + _COPIES_IN_TRAINING * (job.backend.device.type == "cpu")
    needed = sum(param.nbytes for param in learn.model.parameters()) * copies * job.nodes.count(job.node_rank)
    fits = all(job.all_gather("verify_distributed", needed < psutil.virtual_memory().available))
    if placement_of(learn.model):
        return "it is in shards already. Call verify_distributed before distrib_ctx, with the same options."
    return "" if fits else "the machine's memory cannot hold it whole on each rank. Verify a smaller one of its kind."


class _Check:
    """One call of `verify_distributed` on one rank. All ranks come to the same table and the same message."""

    def __init__(self, learn: Learner, options: Options, job: Job) -> None:
        self.learn = learn
        self.options = options
        self.job = job
        self.table = report.Table(f"verify_distributed: {job.world_size} ranks against one process")
        self.obstacle = _why_not_whole(learn, job)  # why training and validation are not compared
        self.snapshot = Snapshot.of_learner(learn, options, only_data=bool(self.obstacle))

    def run(self) -> str | None:
        """Fill in the table, and return the message for the first difference."""
        random_state = rng.get_state(self.job.backend)
        with self.job.running("verify_distributed"), exact_float32(), warnings_held_back():
            try:
                return self._compare()
            except NotComparable as error:
                self.obstacle = str(error)
                self.table.add_gap("training and validation", "see the warning")
                return None
            finally:
                self.snapshot.restore()
                rng.set_state(random_state, self.job.backend)

    def _compare(self) -> str | None:
        if not self.obstacle:
            start(self.learn, self.options, "fit")  # for the checks with which every fit begins
        batches = {}
        for index, name in enumerate(("training batches", "validation batches")):
            sample = loading.load(self.learn.dls, index, self.job, self.options, self.snapshot)
            self.table.add_sample(name, sample)
            if sample.difference:
                return report.explain_batches(name, *sample.difference)
            batches[index == 0] = _usable(sample.batches, self.options.sync_bn)
        if self.obstacle or not batches[True]:
            raise NotComparable(self.obstacle or "the training set gave no batch.")
        first = batches[True][0]
        slices = " + ".join(map(str, first.rows_by_rank))
        self.table.title += f", on batches of {slices if self.job.world_size <= 8 else first.rows} rows"
        return self._compare_fits(batches)

    def _compare_fits(self, batches: dict[bool, list[Batch]]) -> str | None:
        everyone = list(self.learn.cbs)
        runs = Runs(self.learn, self.options, self.job, self.snapshot, batches)
        while True:
            reference = runs.reference()
            notes = runs.on_ranks(reference)
            comparison, found = self._measure(runs, reference, notes)
            first = min((measurement for measurement in found if measurement.differs), default=None)
            if first is None or not self._drew_otherwise(reference, notes, first.place):
                break
            if not runs.leave_out_random_callbacks():
                raise NotComparable(
                    "it, or the loss, draws random numbers that cannot be held equal between a slice and the whole "
                    "batch, such as NumPy's. Switch those off for the check."
                )
        self.table.add_measurements(found)
        for name in runs.failed_metrics:
            self.table.add_gap(name, "it fails on so few items")
        left_out = [cb for cb in everyone if cb not in runs.callbacks]
        self.table.left_out = [
            type(cb).__name__ for cb in left_out if not isinstance(cb, DistributedTrainer | ProgressCallback)
        ]
        if first is None:
            return None
        layer = self._find_layer(runs, comparison, first)
        self.snapshot.restore()
        return report.explain(self.learn, self.options, first, layer)

    def _measure(self, runs: Runs, reference: Notes, notes: Notes) -> tuple[Comparison, list[Measurement]]:
        """All the ranks' measurements, with tolerances as wide as rounding turns out to need."""
        scales_loss = any(isinstance(cb, MixedPrecision | NonNativeMixedPrecision) for cb in runs.callbacks)
        comparison = Comparison(reference, self.job.rank, self.options.shard == "optimizer", scales_loss)
        for seed in range(1, _NOISE_ROUNDS + 1):
            if not any(self.job.all_gather("the comparison", any(m.differs for m in comparison.measure(notes)))):
                break
            comparison.allow_for(runs.disturbed(reference, seed))
            comparison.allow_for(runs.disturbed(reference, -seed))
        found = [m for of_rank in self.job.all_gather("the measurements", comparison.measure(notes)) for m in of_rank]
        checksums = {place: batch.checksums for place, batch in notes.batches.items()}
        return comparison, [*found, *compare_weights(self.job.all_gather("the weights after each step", checksums))]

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
        own = layer_gaps(reference.batches[first.place], got) if got else {}
        return comparison.mixing_layer(self.job.all_gather("the layers", own))


def _usable(batches: list[Batch], sync_bn: bool) -> list[Batch]:
    """Without a last batch in which batch norm would get one row. A fit at the real size may never meet that."""
    return batches[:1] + [batch for batch in batches[1:] if 1 not in ([batch.rows] if sync_bn else batch.rows_by_rank)]
