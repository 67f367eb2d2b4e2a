"""A run: one fit or evaluation of one Learner, from the moment it begins until the Learner is ordinary again."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from fastai.callback.progress import ProgressCallback
from fastai.learner import Recorder
from fastcore.imports import noop

from ..model.gradients import Gradients
from ..model.optimizers import all_parameters
from ..model.placement import OnBackend, Placement
from ..model.weights import is_sharded
from ..process import rng, state
from ..process.ending import format_error
from ..process.job import Job
from ..sharding import shard
from . import agreement
from .callbacks import Callbacks
from .cancels import CANCELS, Call, call_together
from .evaluating import EvaluationPass
from .loaders import Loaders
from .options import Options
from .passes import Keeper, LazyPass, Pass
from .stepping import TrainingPass

Stock = Callable[[Call], None]  # fastai's `_with_events`, lacking only the function to run between the events

_runs: dict[int, "Run"] = {}


def run_of(learn: Any) -> "Run | None":
    return _runs.get(id(learn))


def active_runs() -> list["Run"]:
    return list(_runs.values())


class Run:
    def __init__(self, learn: Any, options: Options | None, keeper: Keeper | None = None) -> None:
        """Without `options` the Learner is local, and the run is only there for the `keeper` of its checkpoints."""
        self.learn, self.options, self.keeper = learn, options or Options(), keeper
        self._job = state.current_job() if options else None
        self.backend = state.backend()
        self.quiet = self._job is not None and self._job.rank > 0
        self.placement = self._place() if options else Placement(learn)
        self.device = self.backend.device if self._job else None  # of the model, if that is not left to fastai
        self.callbacks, self.loaders = Callbacks(self), Loaders(self)
        self.current: Pass | None = None
        self.first_epoch = 0  # a resumed fit begins later
        self.loss_kinds: dict[Any, str] = {}
        self.logger = learn.logger
        self._gradients: Gradients | None = None
        self._error: BaseException | None = None
        self._local = 0
        # A world of one is left to fastai, unless it needs something that fastai lacks.
        moved = options is not None and self.backend.hosts_model
        self.steers = bool(self._job or keeper or moved or self.loaders.has_stream_without_length())

    def _place(self) -> Placement:
        what, units = self.options.shard, self.options.shard_units
        if what and (placement := shard(self.learn, self._job, self.backend, what, units)):
            return placement
        return OnBackend(self.learn, self.backend) if self.backend.hosts_model else Placement(self.learn)

    @property
    def job(self) -> Job | None:
        """None in a world of one, and while this rank does something by itself in the middle of the run."""
        return None if self._local or state.is_alone() else self._job

    @contextmanager
    def local(self) -> Iterator[None]:
        self._local += 1
        try:
            yield
        finally:
            self._local -= 1

    @contextmanager
    def open(self, what: str) -> Iterator["Run"]:
        with ExitStack() as stack:
            if self._job:
                stack.enter_context(self._together(self._job, what))
            stack.enter_context(self._restoring())
            stack.enter_context(self._placed())
            if self.keeper:
                stack.callback(self.keeper.close)
            _runs[id(self.learn)] = self
            stack.callback(_runs.pop, id(self.learn))
            if what == "fit" and self.steers:
                self.loaders.install()
            yield self

    @contextmanager
    def _together(self, job: Job, what: str) -> Iterator[None]:
        """Keep the watchdog informed, and lend every rank the random state of rank 0."""
        status, options = job.monitor.status, self.options
        outer = status.run, status.doing
        status.runs += 1
        status.run, status.doing = status.runs, what
        try:
            settings = {name: getattr(options, name) for name in ("sync_bn", "split_batches", "shard")}
            if what == "fit":
                settings["the number of epochs"] = self.learn.n_epoch
            own = rng.get_state(job.backend)
            job.ensure_group(what)
            first = agreement.agree_on_learner(job, self.learn, what, settings)
            rng.set_state(first, job.backend)
            last = first
            try:
                yield
                last = job.broadcast(f"the end of {what}", rng.get_state(job.backend))
            finally:
                rng.set_state(rng.follow(own, first, last), job.backend)
        except BaseException as error:
            status.failed_run, status.error = status.run, format_error(error)
            raise
        finally:
            status.run, status.doing = outer

    @contextmanager
    def _restoring(self) -> Iterator[None]:
        learn = self.learn
        before = {name: vars(learn)[name] for name in ("model", "loss_func")}
        progress = vars(learn).pop("progress", None) if self.quiet else None  # tta would draw a bar with it
        if self.quiet:
            learn.logger = noop
        try:
            yield
        except BaseException:
            self.callbacks.clean_up()
            vars(learn).update(before)
            raise
        finally:
            learn.logger = self.logger
            self.loaders.restore()
            if progress in learn.cbs.items:
                learn.progress = progress

    @contextmanager
    def _placed(self) -> Iterator[None]:
        self.placement.enter()
        self.device = self.placement.device or self.device
        leave: Call = self.placement.abandon
        try:
            yield
            leave = self.placement.leave
        finally:
            if self._gradients:
                self._gradients.close()
            leave()

    def gradients(self, job: Job) -> Gradients:
        """Made anew only if the trainable parameters have changed since the last pass."""
        params = [p for p in all_parameters(self.learn) if not is_sharded(p)]
        if self._gradients is None or not self._gradients.serves(params):
            if self._gradients:
                self._gradients.close()
            self._gradients = Gradients(job, params, self.options.ddp, self.options.comm_hook)
        return self._gradients

    def call(self, event: str) -> None:
        """In place of `Learner._call_one`."""
        current, job = self.current, self.job
        if event.endswith(("_batch", "_pred", "_loss", "_backward", "_step")):
            return current.on(event) if current and current.in_batch else self.callbacks.call(event)
        self.callbacks.forget()
        if job is None or (self._error is not None and sys.exc_info()[1] is self._error):
            return self.callbacks.call(event)  # the other ranks may know nothing of that error
        with self._noting_errors():
            cancel, log = call_together(job, event, self.callbacks.of(event), partial(self._log, event))
        if log is not None and job.rank and (recorder := self.recorder) is not None:
            agreement.adopt_log(job, recorder, log)
        if cancel is not None:
            raise cancel

    @property
    def recorder(self) -> Any:
        return next((cb for cb in self.learn.cbs if isinstance(cb, Recorder)), None)

    def _log(self, event: str) -> list[Any] | None:
        if event != "after_validate" or self.quiet or self.recorder is None:
            return None
        log = list(vars(self.recorder).get("log", ()))
        return log if log and all(isinstance(value, int | float | None) for value in log) else None

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if not isinstance(error, CANCELS):
                self._error = error
            raise

    def around(self, stage: str, stock: Stock, body: Call) -> None:
        """In place of `Learner._with_events`."""
        current = self.current
        if stage == "batch" and current and current.expects_batch:
            current.batch(stock, body)
        elif stage == "backward" and current and current.in_batch:
            stock(partial(current.backward, body))
        elif stage == "step" and current and current.in_batch:
            stock(partial(current.step, body))
        elif stage in ("train", "validate"):
            self._pass(stock, body, stage == "train")
        elif stage == "batch":  # a callback runs a batch of its own
            with self._passing(None):
                stock(body)
        elif stage == "epoch" and self.keeper:
            if self.learn.epoch >= self.first_epoch:
                stock(body)
                self.keeper.after_epoch(self)
        elif stage == "fit" and self.keeper:
            stock(partial(self._kept_fit, self.keeper, body))
            self.keeper.after_fit(self)
        else:
            stock(body)

    def _kept_fit(self, keeper: Keeper, body: Call) -> None:
        keeper.before_epochs(self)
        for callback in self.learn._grab_cbs(ProgressCallback) if self.first_epoch else ():
            if bar := vars(callback).get("mbar"):
                bar.update(0)  # it starts its clock in epoch 0, and fails without
        body()

    @contextmanager
    def _passing(self, current: Pass | None) -> Iterator[None]:
        outer, self.current = self.current, current
        try:
            yield
        finally:
            self.current = outer

    def _pass(self, stock: Stock, all_batches: Call, training: bool) -> None:
        job, learn = self.job, self.learn
        if job is None and self._job is not None:
            learn.dl = self.loaders.original(learn.dl)
            with self._passing(None):
                return stock(all_batches)
        learn.dl = self.loaders.wrap(learn.dl, training)  # a progress bar asks for its length first

        def loop() -> None:
            if job is None:
                current = (LazyPass if self.backend.lazy else Pass)(self, training)
            else:
                current = (TrainingPass if training else EvaluationPass)(self, job)
            with self._passing(current):
                current.loop(all_batches)

        with self._noting_errors():
            stock(loop)
