"""fastai saves on rank 0 only. So a model that another rank has trained by itself would be lost without a word.

The public functions wrap methods of Learner, which they are given as `original`.
"""

import warnings
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from fastai.callback.schedule import LRFinder
from fastai.learner import Learner
from fastai.torch_core import rank_distrib

from ..process.alone import job_left
from ..process.state import current_job
from .entry_points import options_of

_trained_separately: WeakSet[Learner] = WeakSet()


def note_fit(learn: Learner) -> None:
    """A fit begins. Note whether it leaves this rank with weights of its own."""
    if current_job() and options_of(learn):
        _trained_separately.discard(learn)
    elif (current_job() or job_left()) and not any(isinstance(cb, LRFinder) for cb in learn.cbs):
        _trained_separately.add(learn)


def load(original: Callable[..., Any], learn: Learner, *args: Any, **kwargs: Any) -> Any:
    """After a `load` outside `run_alone`, the weights are no longer this rank's own."""
    if current_job():
        _trained_separately.discard(learn)
    return original(learn, *args, **kwargs)


def save(original: Callable[..., Any], learn: Learner, *args: Any, **kwargs: Any) -> Any:
    """Warn of a `save` or an `export` that drops this rank's own weights."""
    if learn in _trained_separately and rank_distrib():
        call = f"{original.__name__}({repr(str(args[0])) if args else ''})"
        warnings.warn(
            f"{call} writes nothing on rank {rank_distrib()}, which has trained this model by itself: only rank 0 "
            "saves. For a model on each rank, fit and save inside `with run_alone():`. For one model, fit inside "
            "`with learn.distrib_ctx():`.",
            stacklevel=3,
        )
    return original(learn, *args, **kwargs)
