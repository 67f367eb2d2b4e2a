"""A call of a Learner's method, and the device set-up around it, which the caller and the workers share."""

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
class LearnerCall:
    """The method with its arguments, and what the caller has set up around it."""

    learn: Learner
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    extras: ModelExtras
    autocast: dict[str, torch.dtype]  # by the type of device, where it is on
    has_grad: bool
    wandb_config: dict[str, Any] | None  # if the caller has a run

    @classmethod
    def of(cls, learn: Learner, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "LearnerCall":
        """Capture a call, with this thread's autocast and gradient modes."""
        extras = ModelExtras.of(all_parameters(learn), learn.model)
        autocast = {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}
        run = getattr(sys.modules.get("wandb"), "run", None)
        config = None if run is None else dict(run.config)
        return cls(learn, method, args, kwargs, extras, autocast, torch.is_grad_enabled(), config)

    @contextmanager
    def worker_context(self) -> Iterator[None]:
        """In a worker: complete the copy of the Learner, and set up what the caller had around the call."""
        learn = self.learn
        self.extras.restore()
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
        """Make the call. `process.files` knows this method by name: the ranks' stacks are alike from here on."""
        return getattr(self.learn, self.method)(*self.args, **self.kwargs)


def backend_for(gpu: int | None, over_gloo: bool) -> Backend:
    """Return a new back end for one call, which has not initialised its device yet."""
    backend = backends.choose()
    backend.requested_gpu = gpu
    if gpu is not None:
        backend.device = torch.device("cuda", gpu)
    if over_gloo:
        backend.name = backend.group = "gloo"
    return backend


@contextmanager
def device_and_threads(backend: Backend, threads: int) -> Iterator[None]:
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
