"""Routing the stages and events of fastai's loop while a session is open.

fastai's own loop drives. The patches of `Learner._with_events` and `Learner._call_one` bring each stage and each event
here. Those within a batch go on to the session's current step.
"""

import sys
from functools import partial
from typing import Any

from ..compat import fastai_callbacks as quirks
from ..consistency import agreement
from ..step.base import CheckpointHooks, WithEvents
from ..step.callbacks.caller import BATCH_EVENTS
from ..step.callbacks.cancels import Call, call_between_batches
from .passes import run_pass
from .session import Session


def run_stage(session: Session, stage: str, with_events: WithEvents, body: Call) -> None:
    """Run a stage of the loop, such as "epoch" or "batch", in place of `Learner._with_events`."""
    checkpoints = session.checkpoints
    step = session.step
    if stage == "fit" and checkpoints:
        checkpoints.before_fit()
        with_events(partial(_resume_and_fit, session, checkpoints, body))
        checkpoints.after_fit()
    elif stage == "epoch" and checkpoints:
        if session.learn.epoch >= session.first_epoch:
            with_events(body)
            checkpoints.after_epoch()
    elif stage in ("train", "validate"):
        run_pass(session, with_events, body, training=stage == "train")
    elif stage == "batch":
        _run_batch(session, with_events, body)
    elif stage == "backward" and step and step.in_batch:
        with_events(partial(step.backward, body))
    elif stage == "step" and step and step.in_batch:
        with_events(partial(step.step, body))
    else:
        with_events(body)


def _resume_and_fit(session: Session, checkpoints: CheckpointHooks, body: Call) -> None:
    session.first_epoch = checkpoints.before_epochs()
    if session.first_epoch:
        quirks.start_master_bar(session.learn)
    body()


def _run_batch(session: Session, with_events: WithEvents, body: Call) -> None:
    recomputation = session.recomputation
    if recomputation and session.learn.training and not recomputation.is_running:
        divider = session.state.divider if session.state and session.job else None
        with recomputation.intercepting():
            _give_batch_to_step(session, with_events, partial(recomputation.run_batch, body, divider))
    else:
        _give_batch_to_step(session, with_events, body)


def _give_batch_to_step(session: Session, with_events: WithEvents, body: Call) -> None:
    step = session.step
    if step is None:
        with_events(body)
    elif step.in_batch:  # a callback runs a batch of its own
        with session.using_step(None):
            with_events(body)
    else:
        step.batch(with_events, body)


def call_event(session: Session, event: str) -> None:
    """Call the callbacks of an event, in place of `Learner._call_one`."""
    if event not in BATCH_EVENTS:
        _call_between_batches(session, event)
    elif (step := session.step) and step.in_batch:
        step.event(event)
    else:
        session.callbacks.call(event)


def _call_between_batches(session: Session, event: str) -> None:
    """Call the callbacks, and have all ranks follow any rank's cancel. After validation all get rank 0's log."""
    callbacks = session.callbacks
    callbacks.forget()
    job = session.job
    is_unwinding = session.error is not None and sys.exc_info()[1] is session.error
    if job is None or is_unwinding:  # the other ranks may know nothing of that error
        callbacks.call(event)
        return
    with session.recording_error():
        cancel, log = call_between_batches(job, event, callbacks.handlers(event), partial(_log_to_send, session, event))
    if log is not None and job.rank and (recorder := callbacks.recorder) is not None:
        agreement.adopt_log(job, recorder, log)
    if cancel is not None:
        raise cancel


def _log_to_send(session: Session, event: str) -> list[Any] | None:
    recorder = session.callbacks.recorder
    if event != "after_validate" or session.is_quiet or recorder is None:
        return None
    log = list(vars(recorder).get("log", ()))
    return log if log and all(isinstance(value, int | float | None) for value in log) else None
