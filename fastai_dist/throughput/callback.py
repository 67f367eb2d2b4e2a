"""`ThroughputCallback`, and the timing of a fit's stages for it.

The callback handles no event within a batch. It could not time the other callbacks from there, and a handler that may
cancel or read the loss costs collectives. The stages are timed around `Learner._with_events`.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd
from fastai.callback.core import Callback
from fastai.callback.progress import ProgressCallback
from fastai.callback.schedule import LRFinder
from fastai.learner import Learner
from fastai.torch_core import find_bs
from matplotlib.axes import Axes

from ..process.state import backend, process_state
from ..process.timing import COMPUTING, DATA, Stopwatch
from ..step.callbacks.cancels import Call
from ..step.train_step import TrainStep
from ..training.announcement import log
from ..training.session import session_of
from . import report
from .report import RankTimes

_fits: dict[int, "_TimedFit"] = {}  # by the id of the Learner


class ThroughputCallback(Callback):
    """After a fit, log items/s, where each rank's time went, its peak memory, and what to try.

    The figures stay on the callback, which is `learn.throughput`, and are the same on every rank. It adds no
    collective and no wait for the device to a step. Works in one process too.

    Attributes:
        df: A row for each rank: its items, its seconds of `data`, `computing` and `waiting`, and its peak memory.
        items_per_second: The rate of all ranks together, in training.
        bottleneck: The report's last sentence, which says what to try.

    Example:
        throughput = ThroughputCallback()
        with learn.distrib_ctx():
            learn.fit(1, cbs=throughput)
        throughput.df  # a row for each rank, with its seconds of `data`, `computing` and `waiting`
        throughput.plot()
    """

    order = ProgressCallback.order + 10  # by then the Learner has its own logger again
    df: pd.DataFrame | None = None
    items_per_second: float | None = None
    bottleneck: str | None = None

    def after_fit(self) -> None:
        """Collect the ranks' timings, and log the report."""
        fit = _fits.get(id(self.learn))
        if fit is None or fit.seconds is None:  # an evaluation fires this event too
            return
        session = session_of(self.learn)
        job = session.job if session else None
        ranks = [fit.times()]
        notes = []
        if job and job.is_unanimous("ThroughputCallback"):
            ranks = job.all_gather_object("ThroughputCallback", ranks[0])
        elif job:
            notes.append("Only this rank is shown: add ThroughputCallback on every rank to see them all.")
        if not any(rank.items for rank in ranks):
            self.df = self.items_per_second = self.bottleneck = None
            return
        self.df = report.to_frame(ranks)
        self.items_per_second = report.items_per_second(ranks)
        self.bottleneck = report.bottleneck(ranks, sharded=session is not None and session.placement.owns_gradients)
        log(self.learn, "\n".join([report.headline(ranks), report.table(ranks), *notes, self.bottleneck]))

    def plot(
        self,
        ax: Axes | None = None,  # The matplotlib axes to draw on; by default, those of a new figure
    ) -> Axes:
        """Draw a bar for each rank, divided into its seconds of data, computing and waiting. Returns the axes."""
        if self.df is None:
            raise ValueError("ThroughputCallback has nothing to plot yet. Train with it first.")
        colors = ["tab:orange", "tab:blue", "lightgray"]
        ax = self.df[report.ACTIVITIES].plot.barh(stacked=True, ax=ax, color=colors, width=0.7)
        ax.invert_yaxis()
        ax.set_xlabel(f"seconds of training, at {self.items_per_second:,.0f} items/s")
        ax.legend(ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
        return ax


class _TimedFit:
    """The timings of one fit on this rank. In a training pass, all that is not a batch counts as waiting for data."""

    def __init__(self, learn: Learner) -> None:
        self.learn = learn
        self.stopwatch = Stopwatch(backend().clock)
        self.items = 0
        self.seconds: float | None = None  # of all the epochs, once they are over

    def epochs(self, body: Call) -> None:
        began = time.perf_counter()
        try:
            body()
        finally:
            self.seconds = time.perf_counter() - began

    def training_pass(self, body: Call) -> None:
        with self.stopwatch.running(DATA):
            body()

    def batch(self, run: Call) -> None:
        self.items += self._rows()
        self.stopwatch.switch(COMPUTING)
        try:
            run()
        finally:
            self.stopwatch.switch(DATA, ends_step=True)

    def _rows(self) -> int:
        session = session_of(self.learn)
        if session and isinstance(step := session.step, TrainStep):
            return step.lockstep.current.partition.rows
        return int(find_bs(self.learn.yb or self.learn.xb))

    def times(self) -> RankTimes:
        """Return all that was measured. This waits for the device."""
        self.stopwatch.finish()
        waits = dict(self.stopwatch.seconds)
        return RankTimes(
            rank=process_state().rank,
            items=self.items,
            data=waits.pop(DATA, 0.0),
            computing=waits.pop(COMPUTING, 0.0),
            waits=waits,
            waits_by_step=list(self.stopwatch.waits_by_step),
            whole_fit=self.seconds or 0.0,
            peak_bytes=backend().peak_memory(),
        )


def time_stage(
    original: Callable[..., None], learn: Learner, body: Call, stage: str, *args: Any, **kwargs: Any
) -> None:
    """Wrap `Learner._with_events`, to time the stages of a fit that has a ThroughputCallback.

    It goes around the Session's work too. Otherwise a checkpoint after a batch would count as waiting for data.
    """
    fit = _fits.get(id(learn))
    if fit is None and stage == "fit" and _is_timed(learn):
        fit = _fits[id(learn)] = _TimedFit(learn)
        try:
            original(learn, partial(fit.epochs, body), stage, *args, **kwargs)
        finally:
            del _fits[id(learn)]
    elif fit and stage == "train":
        original(learn, partial(fit.training_pass, body), stage, *args, **kwargs)
    elif fit and stage == "batch" and fit.stopwatch.activity == DATA:  # not of validation, nor one inside another
        fit.batch(partial(original, learn, body, stage, *args, **kwargs))
    else:
        original(learn, body, stage, *args, **kwargs)


def _is_timed(learn: Learner) -> bool:
    has_callback = any(isinstance(cb, ThroughputCallback) for cb in learn.cbs)
    return has_callback and not any(isinstance(cb, LRFinder) for cb in learn.cbs)
