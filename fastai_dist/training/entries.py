"""The ways into a run other than `fit`. Each takes fastai's own method as its first argument."""

from collections.abc import Callable
from contextlib import nullcontext
from inspect import signature
from typing import Any

from fastai.learner import Learner
from fastai.text.data import LMDataLoader
from fastcore.foundation import L

from ..data.loader import source_for, unwrap
from . import agreement
from .run import Run, run_of
from .trainer import DistributedTrainer

Function = Callable[..., Any]


def options_of(learn: Learner, more: Any = None) -> Any:
    cbs = [DistributedTrainer() if cb is DistributedTrainer else cb for cb in (*learn.cbs, *L(more))]
    return next((cb.distrib_options for cb in reversed(cbs) if isinstance(cb, DistributedTrainer)), None)


def evaluate(stock: Function, learn: Learner, *args: Any, **kwargs: Any) -> Any:
    call = signature(stock, follow_wrapped=False).bind_partial(learn, *args).arguments | kwargs
    del call["self"]
    run, options, what = run_of(learn), options_of(learn, call.get("cbs")), stock.__name__
    if run is None and options is None:
        return stock(learn, *args, **kwargs)
    given = call.get("dl")
    if isinstance(given, list | tuple):  # ready-made batches, from show_results or summary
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
