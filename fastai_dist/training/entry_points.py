"""The ways into a session other than `fit`. Each takes fastai's own method as its first argument."""

from collections.abc import Callable
from contextlib import nullcontext
from inspect import signature
from typing import Any

from fastai.data.load import DataLoader
from fastai.learner import Learner
from fastai.text.data import LMDataLoader
from fastcore.foundation import L

from ..consistency import data_agreement
from ..data.loader import source_for, unwrap
from ..options import Options
from .session import Session, open_sessions, session_of
from .trainer import DistributedTrainer

Method = Callable[..., Any]


def options_of(learn: Learner, more_callbacks: Any = None) -> Options | None:
    """The options of the Learner's `DistributedTrainer`; None if it has none."""
    callbacks = [DistributedTrainer() if cb is DistributedTrainer else cb for cb in (*learn.cbs, *L(more_callbacks))]
    return next((cb.distrib_options for cb in reversed(callbacks) if isinstance(cb, DistributedTrainer)), None)


def evaluate(original: Method, learn: Learner, *args: Any, **kwargs: Any) -> Any:
    """`validate`, `get_preds` and `tta`."""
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
            data_agreement.share_loader_state(session.job, dl, what)
            if session.options.checks:
                data_agreement.agree_on_loaders(session.job, {f"data given to {what}": dl}, what)
            presharded = _is_presharded(dl)
            if what == "get_preds" and (presharded or isinstance(dl, LMDataLoader)):
                arguments["reorder"] = False  # their indices are not those of the global batches
            if presharded and given is None and "presharded" in vars(dl) and what != "validate":
                arguments["dl"] = dl.new(shuffle=False, drop_last=False)
                arguments["dl"].presharded = True
        return original(learn, **arguments)


def _is_presharded(dl: Any) -> bool:
    return source_for(dl, 0, 1, split_batches=False, training=False).presharded


def is_one_batch(dl: Any, what: str) -> bool:
    """Ready-made batches come from show_results and summary, and a single item from a subclass's `predict`."""
    is_single_item = what == "get_preds" and isinstance(dl, DataLoader) and dl.n == 1
    return isinstance(dl, list | tuple) or (is_single_item and not _is_presharded(dl))


def _is_alone_in_a_callback(session: Session, what: str) -> bool:
    """Loggers fetch predictions on rank 0 only. Between passes the other ranks can be asked, as they come to wait."""
    job = session.job
    if job is None or session.step is not None or session.placement.owns_gradients:
        return False
    return not job.is_unanimous(what)


def on_this_rank(original: Method, learn: Learner, *args: Any, **kwargs: Any) -> Any:
    """Call a method as on an ordinary Learner, with no other rank taking part."""
    if session := session_of(learn):
        with session.on_this_rank():
            return original(learn, *args, **kwargs)
    with learn.removed_cbs([cb for cb in learn.cbs if isinstance(cb, DistributedTrainer)]):
        return original(learn, *args, **kwargs)


def lr_find(original: Method, learn: Learner, *args: Any, **kwargs: Any) -> Any:
    """`lr_find`, which reads the loader's length before its fit begins."""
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
