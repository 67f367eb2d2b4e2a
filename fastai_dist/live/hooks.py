"""The hooks that bring the workers into each fit and evaluation of a Learner that has `nprocs`."""

from functools import partial
from typing import Any

from fastai.learner import Learner

from ..compat.loop_hooks import hook
from ..compat.patching import Function
from ..options import Options
from ..patches import fastai_patches  # noqa: F401 - these hooks go around its own
from ..training.entry_points import is_one_batch, options_of
from ..training.session import session_of
from . import stopping
from .caller import call_with_workers
from .ranks import log_idle_gpus, ranks_to_start


def _call(
    name: str,
    options: Options | None,
    original: Function,
    learn: Learner,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Call a method with workers if `nprocs` asks for some, or else as it is.

    With workers, every rank calls the method again. It is then inside a job, and so takes the second way.
    """
    if options and not session_of(learn) and (ranks := ranks_to_start(options)) > 1:
        return call_with_workers(ranks, learn, name, args, kwargs)
    return original(learn, *args, **kwargs)


@hook("_with_events")
def _with_events(original: Function, learn: Learner, body: Function, stage: str, *args: Any, **kwargs: Any) -> Any:
    """Start a fit with workers, and run the stages inside it through the `Stopper`.

    Every kind of fit comes here, with its callbacks added and its optimizer set up.
    """
    if stage == "fit":
        options = options_of(learn)
        if options and options.nprocs is None:
            log_idle_gpus(learn)
        return _call("_with_events", options, original, learn, (body, stage, *args), kwargs)
    if stopper := stopping.current:
        return stopper.run_stage(lambda inner: original(learn, inner, stage, *args, **kwargs), body, stage, learn)
    return original(learn, body, stage, *args, **kwargs)


def _evaluate(name: str, original: Function, learn: Learner, /, *args: Any, **kwargs: Any) -> Any:
    dl = args[1] if len(args) > 1 else kwargs.get("dl")
    options = options_of(learn, kwargs.get("cbs"))
    is_shared_out = options and options.nprocs and not is_one_batch(dl, name)
    return _call(name, options if is_shared_out else None, original, learn, args, kwargs)


for _name in ("validate", "get_preds", "tta"):
    hook(_name)(partial(_evaluate, _name))


@hook("lr_find")
def _lr_find(original: Function, learn: Learner, /, *args: Any, **kwargs: Any) -> Any:
    """Run all of `lr_find` with workers: before its fit it reads the loader's length, which depends on the ranks."""
    return _call("lr_find", options_of(learn), original, learn, args, kwargs)


def verify_with_workers(verify: Function, learn: Learner, keywords: dict[str, Any]) -> None:
    """Call `verify`, on as many ranks as the keywords or the Learner's context ask for."""
    asked = Options(nprocs=keywords.get("nprocs"), shard=keywords.get("shard"))
    options = asked if asked.nprocs else options_of(learn)
    _call("verify_distributed", options, lambda _, **given: verify(learn, given), learn, (), keywords)
