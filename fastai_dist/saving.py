"""Saving, loading and exporting: atomic, from rank 0, and in fastai's ordinary formats."""

import os
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from fastai.callback.progress import CSVLogger
from fastai.torch_core import get_model, rank_distrib
from fastcore.foundation import L
from fastcore.xtras import join_path_file

from .process.files import reading, replacing
from .process.state import current_job
from .training.callbacks import holding
from .training.run import active_runs, run_of

_COMPILED = "_orig_mod."


@contextmanager
def whole(model: Any) -> Iterator[None]:
    """If `model` is in a run, have it and its optimizer be ordinary for a moment."""
    run = next((run for run in active_runs() if run.learn.model is model), None)
    with run.placement.whole() if run else nullcontext():
        yield


class _PlainNames:
    """A model that is compiled, in whole or in part, under the key names that it has when it is not."""

    def __init__(self, model: Any) -> None:
        self.model = get_model(model)

    @classmethod
    def of(cls, model: Any) -> Any:
        return cls(model) if any(_COMPILED in f"{name}." for name, _ in model.named_modules()) else model

    def state_dict(self) -> dict[str, Any]:
        return OrderedDict((name.replace(_COMPILED, ""), value) for name, value in self.model.state_dict().items())

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> Any:
        names = {name.replace(_COMPILED, ""): name for name in self.model.state_dict()}
        return self.model.load_state_dict({names.get(name, name): value for name, value in state.items()}, strict)


@contextmanager
def writing(file: Any) -> Iterator[Any]:
    with replacing(Path(file)) if isinstance(file, str | os.PathLike) else nullcontext(file) as draft:
        yield draft


def save_model(stock: Callable[..., Any], file: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    with whole(model):
        if not rank_distrib():
            with writing(file) as draft:
                stock(draft, _PlainNames.of(model), *args, **kwargs)


def load_model(stock: Callable[..., Any], file: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    with whole(model), reading(current_job(), file) as source:
        stock(source, _PlainNames.of(model), *args, **kwargs)


def export(stock: Callable[..., Any], learn: Any, fname: Any = "export.pkl", *args: Any, **kwargs: Any) -> None:
    """The file holds nothing of ours, and the Learner is left as it was, even in the middle of a fit."""
    with whole(learn.model), ExitStack() as stack:
        if rank_distrib():
            learn.dls.new_empty()  # rank 0's draws random numbers
            return
        before = dict(vars(learn))
        stack.callback(vars(learn).update, before)
        ours = [cb for cb in learn.cbs if type(cb).__module__.startswith("fastai_dist.")]
        learn.cbs = L(cb for cb in learn.cbs if cb not in ours)
        for cb in ours:
            vars(learn).pop(cb.name, None)
        for cb in learn.cbs:
            if isinstance(cb, CSVLogger):
                stack.enter_context(holding(cb, file=None))  # cannot be pickled, open or closed
        if run := run_of(learn):
            learn.logger = run.logger
        learn.model = get_model(getattr(learn.model, "_orig_mod", learn.model))
        with writing(learn.path / fname) as draft:
            stock(learn, draft, *args, **kwargs)


def load_learner(stock: Callable[..., Any], fname: Any, *args: Any, **kwargs: Any) -> Any:
    with reading(current_job(), fname) as source:
        return stock(source, *args, **kwargs)


def save_encoder(stock: Callable[..., Any], learn: Any, file: Any) -> None:
    with whole(learn.model):
        if not rank_distrib():
            with writing(join_path_file(file, learn.path / learn.model_dir, ext=".pth")) as draft:
                with open(draft, "wb") if draft is not file else nullcontext(file) as opened:
                    stock(learn, opened)


def load_encoder(stock: Callable[..., Any], learn: Any, file: Any, *args: Any, **kwargs: Any) -> Any:
    path = join_path_file(file, learn.path / learn.model_dir, ext=".pth")
    with whole(learn.model), reading(current_job(), path) as source:
        return stock(learn, file if source is path else source, *args, **kwargs)


def load_pretrained(stock: Callable[..., Any], learn: Any, wgts_fname: Any, *args: Any, **kwargs: Any) -> Any:
    with reading(current_job(), wgts_fname) as source:
        return stock(learn, source, *args, **kwargs)
