"""`Session`: one fit or evaluation of one Learner, from the moment it begins until the Learner is ordinary again.

fastai's own loop drives. The patches of `Learner._with_events` and `_call_one` bring each stage and event here. For
each pass over a loader the session makes a step, which is where the work of a batch is: see `train_step`.
"""

import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from fastai.learner import Learner
from fastcore.imports import noop

from ..compat import fastai_callbacks as quirks
from ..compat.patching import patched_attributes
from ..consistency import agreement, data_agreement
from ..consistency.replicas import ReplicaChecks
from ..data.feed import Feed, Plan
from ..data.loader import DistributedDL
from ..data.own_card import move_to_own_card
from ..errors import DistributedError
from ..global_batch.state import GlobalBatchState
from ..model.embeddings import large_tables
from ..model.placement import OnBackend, Placement
from ..model.reducer import GradientReducer, ReducerCache
from ..options import Options
from ..process import rng, state
from ..process.collectives import collectives_of
from ..process.job import Job
from ..recomputing.blocks import Recomputation
from ..sharding import prepare, shard
from ..step.base import CheckpointHooks, PassSetup, Step, WithEvents
from ..step.callbacks import BATCH_EVENTS, CallbackCaller
from ..step.cancels import CANCELS, Call, call_between_batches
from ..step.eval_step import EvalStep
from ..step.solo_step import SoloStep
from ..step.train_step import TrainStep
from .announcement import announce, log
from .wrapped_loaders import WrappedLoaders, has_stream_without_length, length

_sessions: dict[int, "Session"] = {}


def session_of(learn: Learner) -> "Session | None":
    """The Learner's open session, if it has one."""
    return _sessions.get(id(learn))


def open_sessions() -> list["Session"]:
    """The sessions of all Learners."""
    return list(_sessions.values())


class Session:
    """Opens and restores a Learner, and routes its loop's stages and events. `job` is None if it is not distributed.

    Without `options` the Learner is outside `distrib_ctx`, and the session is only there for its checkpoints.
    """

    def __init__(
        self,
        learn: Learner,
        options: Options | None,
        make_checkpoints: Callable[["Session"], CheckpointHooks] | None = None,
    ) -> None:
        self.learn = learn
        self.options = options or Options()
        self.backend = state.backend()
        self.logger = learn.logger
        self._step: Step | None = None
        self._job = state.current_job() if options else None
        self._is_quiet = self._job is not None and self._job.rank > 0
        self.options.check_shares(self._job.world_size if self._job else 1)
        self.placement = self._choose_placement() if options else Placement(learn)
        self._callbacks = CallbackCaller(learn, self.backend, self._is_quiet)
        self.loaders = WrappedLoaders(learn, self.backend, self.options, self._callbacks)
        self.state = GlobalBatchState(learn, collectives_of(self._job), self.placement) if self._job else None
        self._callbacks.fields = self.state.fields if self.state else None
        self._is_announcing = False
        self._recomputation = Recomputation(learn, self.backend) if self.options.recompute else None
        self._reducers = ReducerCache(self._make_reducer)
        self._replicas = ReplicaChecks(learn, self.options)
        self._checkpoints = make_checkpoints(self) if make_checkpoints else None
        self._first_epoch = 0  # a resumed fit begins later
        self._error: BaseException | None = None
        # A world of one is left to fastai, unless it needs something that fastai lacks.
        needs_solo_step = self._checkpoints or isinstance(self.placement, OnBackend) or has_stream_without_length(learn)
        self.runs_steps = bool(self._job or needs_solo_step)

    def _choose_placement(self) -> Placement:
        what = self.options.shard
        prepare(self.learn, self._job, self.backend, what, self.options.shard_units, self.options.weights)
        if placement := shard(self.learn, self._job, self.backend, what, self.options.shard_units):
            return placement
        return OnBackend(self.learn, self.backend) if self.backend.hosts_model else Placement(self.learn)

    def _make_reducer(self, params: list[Any]) -> GradientReducer:
        assert self._job is not None
        options = self.options
        tables = large_tables(self.learn.model)
        return GradientReducer(
            collectives_of(self._job), params, options.bucket_bytes, options.comm_hook, tables, self.placement.owners
        )

    @property
    def job(self) -> Job | None:
        """The job that the Learner works in now. None in a world of one, and while this rank works by itself."""
        return None if state.is_alone() else self._job

    @property
    def step(self) -> Step | None:
        """What runs the batches of the current pass. None between passes, and while this rank works by itself."""
        return self._step if self.job is self._job else None

    @contextmanager
    def on_this_rank(self) -> Iterator[None]:
        """Let this rank use the Learner by itself, in the middle of the session."""
        outer = self._job, self._step, self.runs_steps
        self.runs_steps &= self._job is None
        self._job = None
        self._step = None
        try:
            yield
        finally:
            self._job, self._step, self.runs_steps = outer

    # Opening and closing

    @contextmanager
    def open(self, what: str) -> Iterator["Session"]:
        """The context of the whole fit or evaluation. `what` is the name of the Learner's method."""
        with ExitStack() as stack:
            if self._job:
                stack.enter_context(self._job.running(what))
                stack.enter_context(self._in_agreement(self._job, what))
                stack.enter_context(patched_attributes(collectives_of(self._job), shares=self.options.shares))
            stack.enter_context(self._restoring())
            stack.enter_context(self._placed())
            stack.callback(self._reducers.close)
            if self._checkpoints:
                stack.callback(self._checkpoints.close)
            _sessions[id(self.learn)] = self
            stack.callback(_sessions.pop, id(self.learn))
            if what == "fit" and self.runs_steps:
                self.loaders.install(self.job)
            if what == "fit" and self._job:
                self._is_announcing = announce(self._job, self.learn, self.options)
            yield self

    @contextmanager
    def _in_agreement(self, job: Job, what: str) -> Iterator[None]:
        """Check that the ranks have the same Learner, and lend them all the random state of rank 0."""
        names = "sync_bn", "split_batches", "shares", "recompute", "shard", "checks"
        settings = {name: getattr(self.options, name) for name in names}
        if what == "fit":
            settings["the number of epochs"] = self.learn.n_epoch
        own = rng.get_state(job.backend)
        job.ensure_group(what)
        first = last = agreement.agree_on_learner(job, self.learn, what, settings)
        rng.set_state(first, job.backend)
        try:
            yield
            last = job.broadcast_object(f"the end of {what}", rng.get_state(job.backend))
        finally:
            rng.set_state(rng.follow(own, first, last), job.backend)

    @contextmanager
    def _restoring(self) -> Iterator[None]:
        learn = self.learn
        before = {name: vars(learn)[name] for name in ("model", "loss_func")}
        progress = None
        if self._is_quiet:
            progress = vars(learn).pop("progress", None)  # tta would draw a bar with it
            learn.logger = noop
        try:
            yield
        except BaseException:
            quirks.clean_up(learn)
            vars(learn).update(before)
            raise
        finally:
            learn.logger = self.logger
            self.loaders.restore()
            if progress in learn.cbs.items:
                learn.progress = progress

    @contextmanager
    def _placed(self) -> Iterator[None]:
        if self._job:
            move_to_own_card(self.learn.dls, self.backend.device)
        self.placement.enter()
        self._callbacks.model_device = self.placement.device or (self.backend.device if self._job else None)
        self._callbacks.uses_backend_autocast = self.placement.device is not None
        try:
            yield
        except BaseException:
            self.placement.abandon()
            raise
        self.placement.leave()

    # Events

    def call(self, event: str) -> None:
        """In place of `Learner._call_one`."""
        if event not in BATCH_EVENTS:
            self._call_between_batches(event)
        elif (step := self.step) and step.in_batch:
            step.event(event)
        else:
            self._callbacks.call(event)

    def _call_between_batches(self, event: str) -> None:
        self._callbacks.forget()
        job = self.job
        is_unwinding = self._error is not None and sys.exc_info()[1] is self._error
        if job is None or is_unwinding:  # the other ranks may know nothing of that error
            self._callbacks.call(event)
            return
        with self._noting_errors():
            handlers = self._callbacks.handlers(event)
            cancel, log = call_between_batches(
                job.all_gather_object, job.is_unanimous, event, handlers, partial(self._log_to_share, event)
            )
        if log is not None and job.rank and (recorder := self._callbacks.recorder) is not None:
            agreement.adopt_log(job, recorder, log)
        if cancel is not None:
            raise cancel

    def _log_to_share(self, event: str) -> list[Any] | None:
        recorder = self._callbacks.recorder
        if event != "after_validate" or self._is_quiet or recorder is None:
            return None
        log = list(vars(recorder).get("log", ()))
        return log if log and all(isinstance(value, int | float | None) for value in log) else None

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if not isinstance(error, CANCELS):
                self._error = error
            raise

    # Stages

    def run_stage(self, stage: str, with_events: WithEvents, body: Call) -> None:
        """In place of `Learner._with_events`."""
        recomputation = self._recomputation
        if recomputation and stage == "batch" and self.learn.training and not recomputation.is_running:
            divider = self.state.divider if self.state and self.job else None
            with recomputation.intercepting():
                self._run_stage(stage, with_events, partial(recomputation.run_batch, body, divider))
        else:
            self._run_stage(stage, with_events, body)

    def _run_stage(self, stage: str, with_events: WithEvents, body: Call) -> None:
        step = self.step
        if stage in ("train", "validate"):
            self._run_pass(with_events, body, training=stage == "train")
        elif stage == "fit" and self._checkpoints:
            self._checkpoints.before_fit()
            with_events(partial(self._resume_and_fit, self._checkpoints, body))
            self._checkpoints.after_fit()
        elif stage == "epoch" and self._checkpoints:
            if self.learn.epoch >= self._first_epoch:
                with_events(body)
                self._checkpoints.after_epoch()
        elif step is None:
            with_events(body)
        elif stage == "batch" and not step.in_batch:
            step.batch(with_events, body)
        elif stage == "batch":  # a callback runs a batch of its own
            with self._stepping_with(None):
                with_events(body)
        elif stage == "backward" and step.in_batch:
            with_events(partial(step.backward, body))
        elif stage == "step" and step.in_batch:
            with_events(partial(step.step, body))
        else:
            with_events(body)

    def _resume_and_fit(self, checkpoints: CheckpointHooks, body: Call) -> None:
        self._first_epoch = checkpoints.before_epochs()
        if self._first_epoch:
            quirks.start_master_bar(self.learn)
        body()

    @contextmanager
    def _stepping_with(self, step: Step | None) -> Iterator[None]:
        outer = self._step
        self._step = step
        try:
            yield
        finally:
            self._step = outer

    def _run_pass(self, with_events: WithEvents, all_batches: Call, training: bool) -> None:
        learn = self.learn
        if not self.runs_steps or self.job is not self._job:
            learn.dl = self.loaders.original(learn.dl)
            with self._stepping_with(None):
                with_events(all_batches)
            return
        learn.dl = self.loaders.wrap(learn.dl, training, self.job)  # a progress bar asks for its length first
        batches = partial(self._run_batches, all_batches, training)
        with self._noting_errors():
            with_events(partial(self._checkpoints.run_training, batches) if training and self._checkpoints else batches)

    def _run_batches(self, all_batches: Call, training: bool) -> None:
        learn = self.learn
        job = self.job
        checkpoints = self._checkpoints
        if checkpoints and not (training or checkpoints.can_stop_evaluation):
            checkpoints = None
        dl = learn.dl = self.loaders.wrap(learn.dl, training, job)  # a callback may have replaced it by now
        feed = self._open_feed(dl, training, checkpoints.resumed_plan() if checkpoints else None)
        try:
            if checkpoints:
                checkpoints.before_batches()
            setup = PassSetup(learn, self.options, dl, feed, self._callbacks, self.placement, self.state, checkpoints)
            step: Step
            if job is None:
                step = SoloStep(setup, self.backend, training)
            else:
                step = (
                    TrainStep(setup, job, self._reducers, self._replicas, self._after_first_step)
                    if training
                    else EvalStep(setup, job)
                )
            with self._stepping_with(step), self._callbacks.suspended():
                step.run(all_batches)
        finally:
            feed.close()

    def _after_first_step(self) -> None:
        """Say what the step has run whole, gathered and drawn."""
        if self._is_announcing and self.state and (text := self.state.summary.describe(self.learn.model)):
            with patched_attributes(self.learn, logger=self.logger):
                log(self.learn, f"fastai_dist: {text}")
        self._is_announcing = False

    def _open_feed(self, dl: DistributedDL, training: bool, resumed: Plan | None) -> Feed:
        """Lay out the pass by rank 0's plan, or by that of the checkpoint."""
        job = self.job
        source = dl.source(training)
        source.is_exact = job is not None
        source.divides = self.state is None or self.state.divides
        source.may_read_ahead = not self._callbacks.has_unknown_code
        plan = resumed or Plan.of(source, self.backend)
        if job:
            plan = resumed or _agree_on_plan(job, plan, source.size)
            source.agree_on_order = partial(data_agreement.agree_on_order, job, self.options.checks)
            if self.options.checks:
                source.agree_on_stream = partial(data_agreement.agree_on_stream, job)
        source.set_state(plan.loader)
        rng.set_state(plan.random, self.backend)
        salt = repr((vars(self.learn).get("epoch"), [*map(zlib.crc32, plan.loader.get("generators", ()))]))
        pass_rng = (rng.EpochRng if job else rng.UntouchedRng)(self.backend, source.rank, plan.random, salt)
        feed = Feed(source, plan, pass_rng, None if self.placement.device is None else self.backend.put)
        if resumed and length(source) is not None:
            feed.index = max(0, len(dl) - source.remaining(resumed.start)) - 1
        return feed


def _agree_on_plan(job: Job, own: Plan, batch_size: int | None) -> Plan:
    """Rank 0's plan. The other ranks send only what they must have alike."""
    posts = job.all_gather_object("the plan of a pass", (batch_size, own if job.rank == 0 else None))
    if len({size for size, _ in posts}) > 1:
        raise DistributedError("The ranks' loaders have different batch sizes. Give every rank the same bs.")
    plan: Plan = posts[0][1]
    return plan
