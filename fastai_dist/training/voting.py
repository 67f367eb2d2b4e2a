"""A pass in which the ranks keep in step, by one small all-reduce a batch: the vote.

A rank that cancels does not leave by itself. It goes to the vote with the cancel in hand, and meets the others at
whichever vote they come to next. If it cancelled in `after_batch`, they have begun the next batch by then, and give
it up. That is why a callback's right to cancel costs nothing in the steps in which it does not.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from fastai.torch_core import find_bs

from ..data.source import LocalBatch
from ..errors import DistributedError, OutOfStepError
from ..evaluation.metrics import Meter
from ..model import optimizers
from ..model.channel import Channel
from ..model.loss import TALLY_SIZE, LossWatch
from ..nested import count_rows, to_host
from ..process import rng
from ..process.job import Job
from . import agreement
from .cancels import CANCELS, Call, finish, widest, width
from .passes import Pass, Plan

if TYPE_CHECKING:
    from .run import Run, Stock

BEGUN, PREDICTED, SCORED, OVER = range(4)  # how far a batch has come
_FLAGS = 8


@dataclass
class _Held:
    """What a rank tells of its cancel."""

    width: int
    stage: int
    by: str
    hypers: list[dict[str, Any]]


class _Overtaken(Exception):
    """Carries a cancel of the batch before out of this one, with no further event."""


class VotingPass(Pass):
    lockstep = True  # False: the ranks run free, and meet only at the end
    fenced = False  # the forward pass has collectives that a vote cannot stand in for, so one comes before it

    def __init__(self, run: "Run", job: Job, training: bool, statistics_size: int = 0) -> None:
        super().__init__(run, training)
        self.job, self.channel = job, Channel(job, _FLAGS + TALLY_SIZE, statistics_size)
        self.watch = LossWatch(run.loss_kinds)
        self.stage, self.voted = OVER, False
        self.total: list[float] = []  # the sum of the ranks' tallies
        self.recorder = run.recorder
        self.meter: Meter | None = None
        self._more = self._short = False
        self._wishes = False, 0
        self._agreed: Exception | None = None
        self._cut_off: list[tuple[Any, Call]] = []

    def make_plan(self) -> Plan:
        sizes, plans = zip(*self.job.all_gather("the start of a pass", (self.source.size, super().make_plan())))
        if len(set(sizes)) > 1:
            raise DistributedError("The ranks' loaders have different batch sizes. Give every rank the same bs.")
        first: Plan = plans[0]
        return first

    def make_streams(self) -> rng.PassRng:
        return rng.PassRng(self.job.backend, self.job.rank, self.plan.random)

    def open(self) -> Iterator[LocalBatch]:
        self.source.agree = partial(agreement.agree_on_order, self.job)
        return super().open()

    @property
    def rows(self) -> int:
        learn = self.learn
        return 0 if not self.real else int(find_bs(learn.yb)) if len(learn.yb) else count_rows(learn.xb)

    def read(self) -> Iterator[LocalBatch]:
        """Loads one piece ahead, so that the vote can tell whether any rank has more, or has come up short."""
        spare = self._begin_reading()
        while self._more:
            piece = self.ahead
            if self._short:
                self.pieces = self.source.refill(self.position, self._exchange_between_batches)
                if (piece := next(self.pieces, None)) is None:
                    return
            self.ahead = next(self.pieces, None)
            if piece is None or piece.batch is None:
                piece = LocalBatch(spare, False, piece.end if piece else self.position + 1)
            spare, self.voted = piece.batch, False
            yield piece
            if not self.voted:
                self.vote("the end of a batch")

    def _begin_reading(self) -> Any:
        """Returns a batch to use as a dummy, from another rank if this one has none."""
        first = self.ahead = next(self.pieces, None)
        own = first.batch if first else None
        posts = self.job.all_gather(
            "the first batch", (first is not None, bool(first and first.short), own is not None)
        )
        more, short, loaded = zip(*posts)
        self._more, self._short = any(more), any(short)
        if any(loaded) and not all(loaded):
            lender = loaded.index(True)
            lent = self.job.all_gather_user_object("a dummy batch", to_host(own) if self.job.rank == lender else None)[
                lender
            ]
            return lent if own is None else own
        return own

    def _exchange_between_batches(self, value: Any) -> list[Any]:
        self.vote("the next batch")
        return self.job.all_gather("the items that were loaded", value)

    def run_batches(self, all_batches: Call) -> None:
        try:
            try:
                all_batches()
            except CANCELS as cancel:
                if cancel is self._agreed:
                    raise
                self.stage = OVER
                self.vote("the other ranks to cancel", cancel)
            self.vote("the end of the pass")
        except _Overtaken as overtaken:
            raise overtaken.args[0] from None

    def batch(self, stock: "Stock", body: Call) -> None:
        self.stage, self.watch = BEGUN, LossWatch(self.run.loss_kinds)
        what, epoch = "training" if self.training else "evaluation", vars(self.learn).get("epoch", 0)
        self.job.monitor.status.doing = f"{what}, batch {self.index} of epoch {epoch}"
        super().batch(stock, lambda: self.guard(body))
        self.stage = OVER

    def guard(self, body: Call) -> None:
        """Take a cancel from before the batch's vote to that vote."""
        try:
            body()
        except CANCELS as cancel:
            self.watch.abandon()
            if self.voted or not self.lockstep:
                raise
            self.vote("the other ranks to cancel", cancel)
        finally:
            self.watch.abandon()

    def on(self, event: str) -> None:
        learn, callbacks = self.learn, self.run.callbacks
        if event == "before_batch":
            self.guard(lambda: callbacks.call(event))
            if self.fenced:
                self.vote("the forward pass", counts=False)
        elif event == "after_pred":
            self.stage = PREDICTED
            callbacks.call(event)
            if len(learn.yb):
                self.watch.start()
        elif event == "after_loss":
            if len(learn.yb):
                self.watch.abandon()
                inputs = learn.pred, *learn.yb
                learn.loss_grad = self.watch.stop(learn.loss_grad, learn.loss_func, inputs, int(find_bs(learn.yb)))
                self.stage = SCORED
            callbacks.call(event)
        elif event == "before_backward":
            self.guard(lambda: callbacks.call(event))
        elif event == "after_batch":
            self._after_batch()
        else:
            callbacks.call(event)

    def _after_batch(self) -> None:
        if self.lockstep and not self.voted:
            self.vote("the end of a batch")
        self.job.backend.flush()
        if self.meter and self.meter.needs_batches and len(self.learn.yb):
            self.meter.gather_batch(self.rows if self.stage >= SCORED else 0)
        calls = self.run.callbacks.of("after_batch")
        for index, (_, call) in enumerate(calls):
            try:
                call()
            except CANCELS:
                self._cut_off = calls[index:]
                raise

    def tally(self) -> list[float]:
        return self.watch.tally(self.learn.loss, self.rows if self.stage == SCORED and self.in_batch else 0)

    def measure(self, recorder: Any) -> bool:
        if recorder is not self.recorder or self.meter is None or not self.in_batch:
            return False
        if len(self.learn.yb) and self.stage == SCORED:
            self.meter.accumulate(self.index, self.rows, [] if self.training else self.tally())
        return True

    def fold_metrics(self) -> None:
        if self.meter:
            self.meter.fold(self.job.all_gather_user_object("the metrics", self.meter.take_notes()))

    def wishes(self) -> tuple[bool, int]:
        return self._wishes

    def vote(self, what: str, cancel: Exception | None = None, counts: bool = True, yes: bool = False) -> bool:
        """Meet the other ranks, and raise if any has cancelled. Returns whether all said `yes`.

        The first vote of a batch that `counts` adds up the losses.
        """
        due, signal = self.keeper.wishes() if self.keeper else (False, 0)
        ahead, first = self.ahead, counts and self.in_batch and not self.voted
        flags = (
            self.index,
            cancel is not None,
            ahead is not None,
            bool(ahead and ahead.short),
            yes,
            due,
            signal > 0,
            signal,
        )
        sums, early = self.channel.vote([*flags, *(self.tally() if first else [0.0] * TALLY_SIZE)], what)
        indices, cancels, more, short, yeses, dues, signalled, signals = sums[:_FLAGS]
        self._more, self._short = more > 0, short > 0 and self.training
        self._wishes = dues > 0, round(signals / signalled) if signalled else 0
        if first:
            self.total, self.voted = sums[_FLAGS:], True
        if cancels:
            self.voted = True
            raise self._follow(cancel, first)
        if early or indices != self.index * self.job.world_size:
            raise OutOfStepError(
                f"The ranks are out of step in batch {self.index}. Each must run every batch of the loader, through "
                "the same batch-norm layers (or pass sync_bn=False)."
            )
        return yeses == self.job.world_size

    def _follow(self, own: Exception | None, counted: bool) -> Exception:
        by = type(self._cut_off[0][0]).__name__ if self._cut_off else ""
        mine = own and _Held(width(own), self.stage, by, optimizers.get_hypers(self.learn.opt))
        posts = self.job.all_gather("the reason for a cancel", mine)
        held = [post for post in posts if post]
        late = [post for post in held if post.stage == OVER]
        cancel = self._agreed = widest((post.width for post in late or held), own)
        if not late:
            self.stage = min(self.stage, *(post.stage for post in held))
            self.cancelled(self.stage, counted)
            return cancel
        if mine not in late:
            self.cancelled(BEGUN, False)
            optimizers.set_hypers(self.learn.opt, late[0].hypers)
        elif any(post is None or replace(post, hypers=[]) != replace(late[0], hypers=[]) for post in posts):
            self.in_batch, self.stage = True, self._last_stage()
            finish((call for _, call in self._cut_off[1:]), cancel)
            self.in_batch = False
        return _Overtaken(cancel)

    def _last_stage(self) -> int:
        return SCORED if self.total and self.total[0] else BEGUN

    def cancelled(self, stage: int, counted: bool) -> None:
        """Undo what this rank has done in the batch beyond `stage`, at which the first rank cancelled."""
