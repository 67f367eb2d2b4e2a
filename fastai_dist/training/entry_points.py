"""Opening a session for the Learner's methods other than `fit`. Each wrapper is given fastai's method as `original`."""

from contextlib import nullcontext
from inspect import signature
from typing import Any

from fastai.data.load import DataLoader
from fastai.learner import Learner
from fastai.text.data import LMDataLoader
from fastcore.foundation import L

from ..compat.patching import Function
from ..consistency import agreement
from ..data.loader import unwrap
from ..description.loaders import is_presharded
from ..options import Options
from .session import Session, open_sessions, session_of
from .trainer import DistributedTrainer


def options_of(learn: Learner, more_callbacks: Any = None) -> Options | None:
    """Return the options of the last `DistributedTrainer` among the Learner's and `more_callbacks`, or None."""
    callbacks = [DistributedTrainer() if cb is DistributedTrainer else cb for cb in (*learn.cbs, *L(more_callbacks))]
    return next((cb.distrib_options for cb in reversed(callbacks) if isinstance(cb, DistributedTrainer)), None)


def evaluate(original: Function, learn: Learner, *args: Any, **kwargs: Any) -> Any:
    """Run `validate`, `get_preds` or `tta` on all ranks, if the Learner is distributed."""
    arguments = signature(original, follow_wrapped=False).bind_partial(learn, *args).arguments | kwargs
    del arguments["self"]
    what = original.__name__
    given = arguments.get("dl")
    session = session_of(learn)
    options = options_of(learn, arguments.get("cbs"))
    if session is None and options is None:
        dl = learn.dls[arguments.get("ds_idx", 1)] if given is None and what == "validate" else given
        for other in open_sessions():  # a teacher or an averaged model may use the loaders of a Learner in mid-fit
            if (unwrapped := other.loaders.original(dl)) is not dl:
                arguments["dl"] = unwrapped
        return original(learn, **arguments)
    if is_one_batch(given, what) or (session and _is_alone_in_a_callback(session, what)):
        return on_this_rank(original, learn, *args, **kwargs)
    dl = unwrap(learn.dls[arguments.get("ds_idx", 1)] if given is None else given)
    with nullcontext(session) if session else Session(learn, options).open(what) as session:
        if given is not None or what == "validate":
            arguments["dl"] = dl
        if session.job:
            agreement.agree_on_evaluation(session.job, dl, what, session.options.checks)
            _keep_batch_order(arguments, dl, what, is_given=given is not None)
        return original(learn, **arguments)


def _keep_batch_order(arguments: dict[str, Any], dl: Any, what: str, is_given: bool) -> None:
    """Change fastai's `arguments` for a loader whose indices are not those of the global batches."""
    presharded = is_presharded(dl, training=False)
    if what == "get_preds" and (presharded or isinstance(dl, LMDataLoader)):
        arguments["reorder"] = False
    if presharded and not is_given and "presharded" in vars(dl) and what != "validate":
        arguments["dl"] = dl.new(shuffle=False, drop_last=False)  # as fastai would, but `new` drops the flag
        arguments["dl"].presharded = True


def is_one_batch(dl: Any, what: str) -> bool:
    """Return whether `dl` is too small to divide among the ranks.

    `show_results` and `summary` pass a list of ready-made batches, and a subclass's `predict` a single item.
    """
    is_single_item = what == "get_preds" and isinstance(dl, DataLoader) and dl.n == 1
    return isinstance(dl, list | tuple) or (is_single_item and not is_presharded(dl, training=False))


def _is_alone_in_a_callback(session: Session, what: str) -> bool:
    """Return whether only some ranks have called `what` between two passes, as a logger does on rank 0."""
    job = session.job
    if job is None or session.step is not None or session.placement.owns_gradients:
        return False
    return not job.is_unanimous(what)


def on_this_rank(original: Function, learn: Learner, *args: Any, **kwargs: Any) -> Any:
    """Call a method as on an ordinary Learner, with no other rank taking part."""
    if session := session_of(learn):
        with session.on_this_rank():
            return original(learn, *args, **kwargs)
    with learn.removed_cbs([cb for cb in learn.cbs if isinstance(cb, DistributedTrainer)]):
        return original(learn, *args, **kwargs)


def lr_find(original: Function, learn: Learner, *args: Any, **kwargs: Any) -> Any:
    """Run `lr_find` with the loaders wrapped already, since it reads their length before its fit begins."""
    options = options_of(learn)
    if options is None or session_of(learn):
        return original(learn, *args, **kwargs)
    session = Session(learn, options)
    try:
        if session.runs_steps:
            session.loaders.install(session.job)
        return original(learn, *args, **kwargs)
    finally:
        session.loaders.restore()
