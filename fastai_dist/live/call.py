"""`Call`: a call of a Learner's method, as every rank makes it."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from fastai.learner import Learner
from fastcore.imports import noop

from .. import backends
from ..backends.base import Backend
from ..compat.loop_hooks import restore_hooks
from ..compat.pickling_internals import ModelExtras
from ..launchers.transfer.unsendable import Unsent
from ..model.optimizers import all_parameters


@dataclass
class Call:
    """The method with its arguments, and what the caller has set up around it."""

    learn: Learner
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    unpickled: ModelExtras
    autocast: dict[str, torch.dtype]  # by the type of device, where it is on
    has_grad: bool
    wandb_config: dict[str, Any] | None  # if the caller has a run

    @classmethod
    def of(cls, learn: Learner, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Call":
        """The call as it would be made here and now."""
        unpickled = ModelExtras.of(all_parameters(learn), learn.model)
        autocast = {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}
        run = getattr(sys.modules.get("wandb"), "run", None)
        config = None if run is None else dict(run.config)
        return cls(learn, method, args, kwargs, unpickled, autocast, torch.is_grad_enabled(), config)

    @contextmanager
    def as_in_the_caller(self) -> Iterator[None]:
        """In a worker: complete the copy of the Learner, and set up what the caller had around the call."""
        learn = self.learn
        self.unpickled.restore()
        learn.cbs.items[:] = [callback for callback in learn.cbs if not isinstance(callback, Unsent)]
        learn.logger = noop
        restore_hooks(learn)
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.has_grad))
            for kind, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(kind, dtype))
            os.environ["WANDB_MODE"] = "disabled"  # so that what a callback logs is logged once
            os.environ.pop("WANDB_SERVICE", None)
            if self.wandb_config is not None:
                stack.callback(__import__("wandb").init(mode="disabled", config=self.wandb_config).finish)
            yield

    def run_on_this_rank(self) -> Any:
        """Make the call. Ranks match their saves and loads by the stack, which `process.files` reads up to here."""
        return getattr(self.learn, self.method)(*self.args, **self.kwargs)


def backend_for(card: int | None, over_gloo: bool) -> Backend:
    """A back end for one call, which has yet to claim its device."""
    backend = backends.choose()
    backend.asked_card = card
    if card is not None:
        backend.device = torch.device("cuda", card)
    if over_gloo:
        backend.name = backend.group = "gloo"
    return backend


@contextmanager
def using(backend: Backend, threads: int) -> Iterator[None]:
    """Make the back end's GPU the current one, and limit torch's threads."""
    with ExitStack() as stack:
        if backend.device.type == "cuda":
            stack.enter_context(torch.cuda.device(backend.device))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        yield


def wait_for_device(backend: Backend) -> None:
    """Wait for all the work on a GPU. That ends only if every rank has queued the collectives that this one has."""
    if backend.device.type == "cuda":
        torch.cuda.synchronize(backend.device)
