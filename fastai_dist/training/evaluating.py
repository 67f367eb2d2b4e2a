"""An evaluation pass of a job. The ranks run free and meet at the end, unless a metric or the model needs them."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from fastai.callback.core import GatherPredsCallback

from ..data.source import LocalBatch
from ..evaluation.metrics import Meter
from ..evaluation.predictions import Collector
from ..process.job import Job
from .cancels import CANCELS, Call, widest, width
from .voting import VotingPass

if TYPE_CHECKING:
    from .run import Run, Stock


class EvaluationPass(VotingPass):
    def __init__(self, run: "Run", job: Job) -> None:
        super().__init__(run, job, False)
        if self.recorder is not None:
            self.meter = Meter(job, self.learn, self.recorder._valid_mets)
        self.fenced = run.placement.owns_gradients
        self.lockstep = self.fenced or bool(self.meter and self.meter.needs_batches)
        self._collectors = [Collector(job, cb) for cb in self.learn.cbs if isinstance(cb, GatherPredsCallback)]

    def read(self) -> Iterator[LocalBatch]:
        if self.lockstep:
            yield from super().read()
            return
        while piece := self.ahead or next(self.pieces, None):
            self.ahead = None
            if piece.batch is None:
                self.index += 1
            else:
                yield piece

    def batch(self, stock: "Stock", body: Call) -> None:
        try:
            super().batch(stock, body)
        finally:
            for collector in self._collectors:
                collector.take(self.index, self.rows)

    def run_batches(self, all_batches: Call) -> None:
        cancel = None
        try:
            super().run_batches(all_batches) if self.lockstep else all_batches()
        except CANCELS as raised:
            cancel = raised
        notes = self.meter.take_notes() if self.meter else {}
        posts = self.job.all_gather_user_object(
            "the end of the evaluation", (cancel and (self.index, width(cancel)), notes)
        )
        stops = [stop for stop, _ in posts if stop]
        last = min(stops)[0] if stops else float("inf")  # what other ranks did after that batch does not count
        if self.meter:
            self.meter.fold([{index: note for index, note in notes.items() if index <= last} for _, notes in posts])
        for collector in self._collectors:
            collector.finish(last)
        if stops:
            raise widest((wide for index, wide in stops if index == last), cancel)
