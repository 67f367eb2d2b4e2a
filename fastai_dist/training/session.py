"""Preparing a Learner for one fit or evaluation on the ranks, and making it an ordinary Learner again afterwards.

A `Session` holds what lasts for that long. `loop` and `passes` have what happens in between.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from fastai.learner import Learner
from fastcore.imports import noop
from torch import Tensor

from ..compat import fastai_callbacks as quirks
from ..compat.patching import patched_attributes
from ..consistency import agreement
from ..consistency.replicas import ReplicaChecks
from ..data.own_gpu import move_to_own_gpu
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
from ..step.base import CheckpointHooks, Step
from ..step.callbacks.caller import CallbackCaller
from ..step.callbacks.cancels import CANCELS
from .announcement import announce
from .wrapped_loaders import WrappedLoaders, has_stream_without_length

_sessions: dict[int, "Session"] = {}


def session_of(learn: Learner) -> "Session | None":
    """Return the Learner's open session, if it has one."""
    return _sessions.get(id(learn))


def open_sessions() -> list["Session"]:
    """Return the open sessions of all Learners."""
    return list(_sessions.values())


class Session:
    """The state of one fit or evaluation of one Learner. `job` is None if the Learner is not distributed.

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
        self.is_quiet = self._job is not None and self._job.rank > 0
        self.options.check_shares(self._job.world_size if self._job else 1)
        self.placement = self._choose_placement() if options else Placement(learn)
        self.callbacks = CallbackCaller(learn, self.backend, self.is_quiet)
        self.loaders = WrappedLoaders(learn, self.backend, self.options, self.callbacks)
        self.state = GlobalBatchState(learn, collectives_of(self._job), self.placement) if self._job else None
        if self.state:
            self.callbacks.fields = self.state.fields
            self.state.verdicts.compares_results = self.options.checks
        self.is_announcing = False  # the summary of the first batch is yet to be logged
        self.recomputation = Recomputation(learn, self.backend) if self.options.recompute else None
        self.reducers = ReducerCache(self._make_reducer)
        self.replicas = ReplicaChecks(learn, self.options)
        self.checkpoints = make_checkpoints(self) if make_checkpoints else None
        self.first_epoch = 0  # a resumed fit begins later
        self.error: BaseException | None = None  # the last one that the loop has raised, other than a cancel
        # A single process is left to fastai, unless it needs something that fastai lacks.
        needs_solo_step = self.checkpoints or isinstance(self.placement, OnBackend) or has_stream_without_length(learn)
        self.runs_steps = bool(self._job or needs_solo_step)

    def _choose_placement(self) -> Placement:
        what = self.options.shard
        prepare(self.learn, self._job, self.backend, what, self.options.shard_units, self.options.weights)
        if placement := shard(self.learn, self._job, self.backend, what, self.options.shard_units):
            return placement
        return OnBackend(self.learn, self.backend) if self.backend.hosts_model else Placement(self.learn)

    def _make_reducer(self, params: list[Tensor]) -> GradientReducer:
        assert self._job is not None
        options = self.options
        tables = large_tables(self.learn.model)
        return GradientReducer(
            collectives_of(self._job), params, options.bucket_bytes, options.comm_hook, tables, self.placement.owners
        )

    @property
    def job(self) -> Job | None:
        """The job that the Learner works in now. None in a single process, and while this rank works by itself."""
        return None if state.is_alone() else self._job

    @property
    def is_suspended(self) -> bool:
        """Whether the session has a job, but this rank works by itself for now, as inside `run_alone`."""
        return self.job is not self._job

    @property
    def step(self) -> Step | None:
        """What runs the batches of the current pass. None between passes, and while this rank works by itself."""
        return None if self.is_suspended else self._step

    def using_step(self, step: Step | None) -> AbstractContextManager[None]:
        """Have `step` run the batches inside this context. With None, fastai runs them by itself."""
        return patched_attributes(self, _step=step)

    @contextmanager
    def recording_error(self) -> Iterator[None]:
        """Keep in `error` what the body raises, so that the events on its way out call no collective."""
        try:
            yield
        except BaseException as error:
            if not isinstance(error, CANCELS):
                self.error = error
            raise

    def on_this_rank(self) -> AbstractContextManager[None]:
        """Let this rank use the Learner by itself inside this context, in the middle of the session."""
        return patched_attributes(self, _job=None, _step=None, runs_steps=self.runs_steps and self._job is None)

    # Opening and closing

    @contextmanager
    def open(self, what: str) -> Iterator["Session"]:
        """Open the session for the Learner's method `what`, such as "fit". Every rank must call this."""
        with ExitStack() as stack:
            if self._job:
                stack.enter_context(self._job.running(what))
                stack.enter_context(self._in_agreement(self._job, what))
                stack.enter_context(patched_attributes(collectives_of(self._job), shares=self.options.shares))
            stack.enter_context(self._restoring())
            stack.enter_context(self._placed())
            stack.callback(self.reducers.close)
            if self.checkpoints:
                stack.callback(self.checkpoints.close)
            _sessions[id(self.learn)] = self
            stack.callback(_sessions.pop, id(self.learn))
            if what == "fit" and self.runs_steps:
                self.loaders.install(self.job)
            if what == "fit" and self._job:
                self.is_announcing = announce(self._job, self.learn, self.options)
            yield self

    @contextmanager
    def _in_agreement(self, job: Job, what: str) -> Iterator[None]:
        """Check that the ranks have the same Learner, and give them all rank 0's random state until the end."""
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
        """Silence the ranks above 0. At the end undo that, and after an exception do what `after_fit` would."""
        learn = self.learn
        before = {name: vars(learn)[name] for name in ("model", "loss_func")}
        progress = None
        if self.is_quiet:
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
        """Put the model and the loaders on this rank's device, or the model into shards."""
        if self._job:
            move_to_own_gpu(self.learn.dls, self.backend.device)
        self.placement.enter()
        self.callbacks.model_device = self.placement.device or (self.backend.device if self._job else None)
        self.callbacks.uses_backend_autocast = self.placement.device is not None
        try:
            yield
        except BaseException:
            self.placement.abandon()
            raise
        self.placement.leave()
