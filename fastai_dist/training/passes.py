"""One pass over a loader. This is all that a world of one needs; a job builds on it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from fastcore.imports import noop

from ..data.source import LocalBatch, Start
from ..model import batchnorm
from ..nested import map_tensors
from ..process import rng
from .cancels import Call
from .loaders import length

if TYPE_CHECKING:
    from .run import Run, Stock


@dataclass
class Plan:
    """All that decides the order of an epoch, and where in it to begin."""

    random: rng.State
    loader: dict[str, Any]
    start: Start = Start()


class Keeper(Protocol):
    """Keeps the checkpoints of a fit. All ranks call each method together, except `wishes` and `close`."""

    def before_epochs(self, run: "Run") -> None: ...
    def resumed_plan(self) -> Plan | None: ...
    def before_batches(self, run: "Run") -> None: ...
    def wishes(self) -> tuple[bool, int]: ...
    def after_batch(self, run: "Run", current: "Pass") -> None: ...
    def after_epoch(self, run: "Run") -> None: ...
    def after_fit(self, run: "Run") -> None: ...
    def close(self) -> None: ...


class Pass:
    """Feeds the Learner's own loop through `learn.dl`, and is told of each stage of each batch."""

    def __init__(self, run: "Run", training: bool) -> None:
        self.run, self.learn, self.training = run, run.learn, training
        self.keeper = run.keeper if training else None
        self.started = self.expects_batch = self.in_batch = self.stepped = False
        self.real = True  # not a dummy batch
        self.index = -1  # of the current batch in the epoch
        self.ahead: LocalBatch | None = None

    def loop(self, all_batches: Call) -> None:
        dl = self.learn.dl = self.run.loaders.wrap(self.learn.dl, self.training)
        self.source = dl.source(self.training)
        resumed = self.keeper.resumed_plan() if self.keeper else None
        self.plan = resumed or self.make_plan()
        self.source.set_state(self.plan.loader)
        rng.set_state(self.plan.random, self.run.backend)
        self.streams = self.make_streams()
        self.pieces = self.open()
        self.position = self.plan.start.position
        if resumed and length(self.source) is not None:
            self.index = max(0, len(dl) - self.source.remaining(resumed.start)) - 1
        if self.keeper:
            self.keeper.before_batches(self.run)
        outer, dl.feed = dl.feed, self
        try:
            self.run_batches(all_batches)
        finally:
            dl.feed = outer
            getattr(self.pieces, "close", lambda: None)()  # ends the loader's workers
            self.streams.close()

    def make_plan(self) -> Plan:
        return Plan(rng.get_state(self.run.backend), self.source.get_state(), Start(0, self.source.size))

    def make_streams(self) -> rng.PassRng:
        return rng.UntouchedRng(self.run.backend, 0, self.plan.random)

    def open(self) -> Iterator[LocalBatch]:
        return self.source.open(self.streams, self.plan.start, self.training)

    def run_batches(self, all_batches: Call) -> None:
        all_batches()

    def __iter__(self) -> Iterator[Any]:
        self.started = True
        for piece in self.read():
            self.index += 1
            self.real, self.position = piece.real, piece.end
            self.streams.private("step", piece.end, device=True)
            batch = self.source.finish(piece.batch)
            self.expects_batch = True
            yield batch if self.run.placement.device is None else map_tensors(self.run.backend.put, batch)
        self.source.close()

    def read(self) -> Iterator[LocalBatch]:
        while piece := self.ahead or next(self.pieces, None):
            self.ahead = None
            if piece.short:
                self.pieces = self.source.refill(self.position, lambda got: [got])
            elif piece.batch is not None:
                yield piece

    def batch(self, stock: "Stock", body: Call) -> None:
        self.learn.iter = self.index
        self.expects_batch, self.in_batch, self.stepped = False, True, False
        try:
            stock(body)
        finally:
            self.in_batch = False
        if self.keeper:
            self.keeper.after_batch(self.run, self)

    def on(self, event: str) -> None:
        self.run.callbacks.call(event)

    def backward(self, body: Call) -> None:
        body()

    def step(self, body: Call) -> None:
        self.run.placement.step(body)
        self.stepped = True

    def measure(self, recorder: Any) -> bool:
        """Take the batch's metrics in place of `recorder`, or return False to leave them to it."""
        return False

    def wishes(self) -> tuple[bool, int]:
        """Whether any rank's keeper wanted a checkpoint in this step, and the signal that asks to stop after it."""
        return self.keeper.wishes() if self.keeper else (False, 0)

    def pause(self) -> None:
        """Between two batches: bring the ranks to one point, with nothing pending."""


class LazyPass(Pass):
    """A world of one on a device that traces and compiles."""

    def __init__(self, run: "Run", training: bool) -> None:
        super().__init__(run, training)
        # XLA's own batch norm keeps the biased variance as its running one. Ours, with no other rank, is torch's.
        self.norm = batchnorm.SharedNorm(batchnorm.widest_layer(self.learn.model), noop, noop, precise=False)
        self.norm.weight = 1

    def run_batches(self, all_batches: Call) -> None:
        with self.norm.installed():
            all_batches()

    def on(self, event: str) -> None:
        if event == "after_batch":
            self.norm.commit()
            self.run.backend.flush()
            if not self.keeper:  # a checkpoint holds the random state from before the next batch
                self.ahead = self.ahead or next(self.pieces, None)  # loaded while the device works
        super().on(event)
