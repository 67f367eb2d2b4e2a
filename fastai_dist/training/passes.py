"""One pass over a loader: agreeing on its order, opening this rank's prefetcher, and choosing the step that runs it."""

import zlib
from functools import partial

from ..compat.patching import patched_attributes
from ..consistency.order import agree_on_order, agree_on_stream
from ..data.loader import DistributedDL
from ..data.prefetcher import EpochPlan, Prefetcher
from ..description.items import length
from ..errors import DistributedError
from ..process import rng
from ..process.job import Job
from ..step.base import PassSetup, Step, WithEvents
from ..step.callbacks.cancels import Call
from ..step.eval_step import EvalStep
from ..step.solo_step import SoloStep
from ..step.train_step import TrainStep
from .announcement import log
from .session import Session


def run_pass(session: Session, with_events: WithEvents, all_batches: Call, training: bool) -> None:
    """Run the training or the validation of one epoch. Every rank must call this, unless it works alone."""
    learn = session.learn
    if not session.runs_steps or session.is_suspended:
        learn.dl = session.loaders.original(learn.dl)
        with session.using_step(None):
            with_events(all_batches)
        return
    learn.dl = session.loaders.wrap(learn.dl, training, session.job)  # a progress bar asks for its length first
    batches = partial(_run_batches, session, all_batches, training)
    if training and session.checkpoints:
        batches = partial(session.checkpoints.run_training, batches)
    with session.recording_error():
        with_events(batches)


def _run_batches(session: Session, all_batches: Call, training: bool) -> None:
    learn = session.learn
    checkpoints = session.checkpoints
    if checkpoints and not (training or checkpoints.can_stop_evaluation):
        checkpoints = None
    dl = learn.dl = session.loaders.wrap(learn.dl, training, session.job)  # a callback may have replaced it by now
    prefetcher = _open_prefetcher(session, dl, training, checkpoints.resumed_plan() if checkpoints else None)
    try:
        if checkpoints:
            checkpoints.before_batches()
        setup = PassSetup(
            learn, session.options, dl, prefetcher, session.callbacks, session.placement, session.state, checkpoints
        )
        step = _make_step(session, setup, training)
        with session.using_step(step), session.callbacks.suspended():
            step.run(all_batches)
    finally:
        prefetcher.close()


def _make_step(session: Session, setup: PassSetup, training: bool) -> Step:
    job = session.job
    if job is None:
        return SoloStep(setup, session.backend, training)
    if training:
        return TrainStep(setup, job, session.reducers, session.replicas, partial(_log_summary, session))
    return EvalStep(setup, job)


def _log_summary(session: Session) -> None:
    """Say once, after the job's first batch, what ran on the global batch and what was gathered."""
    learn = session.learn
    if session.is_announcing and session.state and (text := session.state.summary.describe(learn.model)):
        with patched_attributes(learn, logger=session.logger):
            log(learn, f"fastai_dist: {text}")
    session.is_announcing = False


def _open_prefetcher(session: Session, dl: DistributedDL, training: bool, resumed: EpochPlan | None) -> Prefetcher:
    """Return this rank's prefetcher, in the order of rank 0's sampler or, if `resumed`, of the checkpoint's."""
    job = session.job
    backend = session.backend
    source = dl.source(training)
    source.in_learner_loop = job is not None
    source.divides = session.state is None or session.state.divides
    source.may_read_ahead = not session.callbacks.unknown()
    plan = resumed or EpochPlan.of(source, backend)
    if job:
        plan = resumed or _broadcast_plan(job, plan, source.size)
        source.agree_on_order = partial(agree_on_order, job, session.options.checks)
        if session.options.checks:
            source.agree_on_stream = partial(agree_on_stream, job)
    source.set_state(plan.loader)
    rng.set_state(plan.random, backend)
    salt = repr((vars(session.learn).get("epoch"), [*map(zlib.crc32, plan.loader.get("generators", ()))]))
    epoch_rng = (rng.EpochRng if job else rng.UntouchedRng)(backend, source.rank, plan.random, salt)
    prefetcher = Prefetcher(source, plan, epoch_rng, None if session.placement.device is None else backend.put)
    if resumed and length(source) is not None:
        prefetcher.index = max(0, len(dl) - source.remaining(resumed.start)) - 1
    return prefetcher


def _broadcast_plan(job: Job, own: EpochPlan, batch_size: int | None) -> EpochPlan:
    """Return rank 0's plan, and raise if the ranks' batch sizes differ. Every rank must call this."""
    sizes, plans = zip(*job.all_gather_object("the plan of a pass", (batch_size, own if job.rank == 0 else None)))
    if len(set(sizes)) > 1:
        raise DistributedError("The ranks' loaders have different batch sizes. Give every rank the same bs.")
    return plans[0]
