"""The ways into a run other than `fit`. Each takes fastai's own method as its first argument."""

from collections.abc import Callable
from contextlib import nullcontext
from inspect import signature
from typing import Any

from fastai.data.load import DataLoader
from fastai.learner import Learner
from fastai.text.data import LMDataLoader
from fastcore.foundation import L

from ..data.loader import source_for, unwrap
from . import agreement
from .run import Run, active_runs, run_of
from .trainer import DistributedTrainer

Function = Callable[..., Any]


def options_of(learn: Learner, more: Any = None) -> Any:
    cbs = [DistributedTrainer() if cb is DistributedTrainer else cb for cb in (*learn.cbs, *L(more))]
    return next((cb.distrib_options for cb in reversed(cbs) if isinstance(cb, DistributedTrainer)), None)


def evaluate(stock: Function, learn: Learner, *args: Any, **kwargs: Any) -> Any:
    call = signature(stock, follow_wrapped=False).bind_partial(learn, *args).arguments | kwargs
    del call["self"]
    run, options, what = run_of(learn), options_of(learn, call.get("cbs")), stock.__name__
    given = call.get("dl")
    if run is None and options is None:
        dl = learn.dls[call.get("ds_idx", 1)] if given is None and what == "validate" else given
        for other in active_runs():  # a teacher or an averaged model may use the loaders of a Learner in mid-fit
            if (original := other.loaders.original(dl)) is not dl:
                call["dl"] = original
        return stock(learn, **call)
    if _is_one_batch(given, what) or (run and _is_alone_in_a_callback(run, what)):
        return locally(stock, learn, *args, **kwargs)
    dl = unwrap(learn.dls[call.get("ds_idx", 1)] if given is None else given)
    with nullcontext(run) if run else Run(learn, options).open(what) as run:
        if given is not None or what == "validate":
            call["dl"] = dl
        if run.job:
            agreement.agree_on_loader(run.job, dl, what)
            presharded = source_for(dl, 0, 1, False, False).presharded
            if what == "get_preds" and (presharded or isinstance(dl, LMDataLoader)):
                call["reorder"] = False  # their indices are not those of the global batches
            if presharded and given is None and "presharded" in vars(dl) and what != "validate":
                call["dl"] = dl.new(shuffle=False, drop_last=False)
                call["dl"].presharded = True
        return stock(learn, **call)


def _is_one_batch(dl: Any, what: str) -> bool:
    """Ready-made ones come from show_results and summary, and a single item from a subclass's `predict`."""
    single = what == "get_preds" and isinstance(dl, DataLoader) and dl.n == 1
    return isinstance(dl, list | tuple) or (single and not source_for(dl, 0, 1, False, False).presharded)


def _is_alone_in_a_callback(run: Run, what: str) -> bool:
    """Loggers fetch predictions on rank 0 only. Between passes the other ranks can be asked, as they come to wait."""
    job = run.job
    return bool(job and run.current is None and not run.placement.owns_gradients and not job.is_unanimous(what))


def locally(stock: Function, learn: Learner, *args: Any, **kwargs: Any) -> Any:
    if run := run_of(learn):
        with run.local():
            return stock(learn, *args, **kwargs)
    trainers = learn._grab_cbs(DistributedTrainer)
    with learn.removed_cbs(trainers):
        return stock(learn, *args, **kwargs)


def lr_find(stock: Function, learn: Learner, *args: Any, **kwargs: Any) -> Any:
    if (options := options_of(learn)) is None or run_of(learn):
        return stock(learn, *args, **kwargs)
    run = Run(learn, options)
    try:
        if run.steers:
            run.loaders.install()
        return stock(learn, *args, **kwargs)
    finally:
        run.loaders.restore()
