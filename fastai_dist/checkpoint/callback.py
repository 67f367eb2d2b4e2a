"""The public `CheckpointCallback`. It only holds options: `fit.py` does the work."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from fastai.callback.core import Callback
from fastai.callback.schedule import LRFinder
from fastai.learner import Learner

from ..identity import initial_weights
from ..training.session import Session
from .files.storage import Location, locate
from .fit import FitCheckpoints
from .manager import CheckpointOptions


class CheckpointCallback(Callback):
    """Save the whole state of a fit in the folder `path`, and resume from there when the script is run again.

    One folder serves all the fits of a script or a notebook. A checkpoint of another experiment is refused. SIGTERM or
    SIGUSR1 makes all ranks save and exit. Works in one process too.

    Example:
        with learn.distrib_ctx():
            learn.fit(3, cbs=CheckpointCallback("checkpoints"))
    """

    def __init__(
        self,
        path: Location,  # A folder for the script's checkpoints, or an fsspec URL such as "s3://bucket/run"
        every: int | None = None,  # Optimizer steps between saves; by default, five minutes and each epoch's end
        keep: int = 2,  # How many checkpoints of a fit are kept
        *,
        storage_options: dict[str, Any] | None = None,  # For the URL's driver: credentials or an endpoint, say
    ) -> None:
        for name, value in (("every", 1 if every is None else every), ("keep", keep)):
            if not hasattr(value, "__index__") or value < 1:
                raise ValueError(f"CheckpointCallback: {name} must be a whole number from 1 up, not {value!r}.")
        location = locate(path)
        if isinstance(location, Path) and location.exists() and not location.is_dir():
            raise ValueError(f"CheckpointCallback: {path} is a file. Name a folder; it is made if need be.")
        self.checkpoint_options = CheckpointOptions(location, every, keep, storage_options)


def checkpoints_for(learn: Learner) -> Callable[[Session], FitCheckpoints] | None:
    """Return a factory of the fit's checkpoint hooks; None without a CheckpointCallback, or in `lr_find`."""
    callbacks = [cb for cb in learn.cbs if isinstance(cb, CheckpointCallback)]
    if len(callbacks) > 1:
        raise ValueError("The Learner has two CheckpointCallbacks. Give it one, either to Learner or to fit.")
    if any(isinstance(cb, LRFinder) for cb in learn.cbs):
        return None
    if not callbacks:
        initial_weights.mark_trained(learn.model, has_checkpoints=False)
        return None
    return partial(FitCheckpoints, callbacks[0].checkpoint_options)
