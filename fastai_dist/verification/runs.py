"""The second half of the check: a fit on the loaded batches, as one process or on the ranks, from the same start.

Each run opens its own `Session`. So it is not the job's first fit, and writes and resumes no checkpoint.
"""

import io
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from fastai.callback.core import Callback
from fastai.callback.fp16 import MixedPrecision
from fastai.callback.mixup import MixHandler
from fastai.callback.training import GradientAccumulation
from fastai.imports import noop
from fastai.learner import Learner
from fastcore.foundation import L

from ..compat.fastai_internals import naming_device
from ..compat.torch_patches import all_gather_replaced
from ..model import optimizers
from ..process import rng
from ..process.hiding import as_one_process
from ..process.job import Job
from ..snapshot import Snapshot
from ..training.options import Options
from ..training.session import Session
from .callbacks import mute_closing_handlers, own_handlers, takes_part
from .operations import Operations
from .probe import Notes, Probe
from .replay import Batch, NotComparable, Replay

_WHAT = "verify_distributed"
_LOSS_SCALE = 256.0  # for fp16. The usual first scale overflows, and the first steps are skipped until it has shrunk.


def start(learn: Learner, options: Options, what: str) -> None:
    """Begin as `what` would on the ranks: load the `weights` option, whole, and take rank 0's weights."""
    learn.logger = noop
    learn.n_epoch = 1
    if learn.opt is None:
        learn.create_opt()
    rng.seed_host("the weights of a model on meta")
    with Session(learn, replace(options, shard=None, shard_units=None)).open(what):
        pass


class Runs:
    """Makes the runs of one check. Every rank makes each of them, those of one process too."""

    def __init__(
        self, learn: Learner, options: Options, job: Job, snapshot: Snapshot, batches: dict[bool, list[Batch]]
    ) -> None:
        self.learn = learn
        self.options = options
        self.job = job
        self.snapshot = snapshot
        self.batches = batches  # by whether they are for training
        self.callbacks = list(filter(takes_part, learn.cbs))
        self.failed_metrics: list[str] = []
        self._random_callbacks = [callback for callback in self.callbacks if isinstance(callback, MixHandler)]

    def reference(self, layers: bool = False) -> Notes:
        """Fit as one process."""
        notes = self._fit_alone(None, 0, layers)
        if failed := next(filter(None, self.job.all_gather("the metrics that fail", notes.failed_metrics)), None):
            self.failed_metrics += failed
            return self._fit_alone(None, 0, layers)
        return notes

    def disturbed(self, reference: Notes, noise_seed: int) -> Notes:
        """Fit as one process that rounds otherwise."""
        return self._fit_alone(reference, noise_seed, layers=False)

    def on_ranks(self, reference: Notes, layers: bool = False) -> Notes:
        """Fit on all the ranks."""
        self._prepare()
        options = replace(self.options, split_batches=True)  # so that n_acc means the same both ways
        return self._fit(options, Operations(), reference, layers)

    def leave_out_random_callbacks(self) -> bool:
        """Go on without the callbacks whose random numbers cannot be held equal. False if there are none."""
        before = len(self.callbacks)
        self.callbacks = [callback for callback in self.callbacks if callback not in self._random_callbacks]
        return any(self.job.all_gather("the random callbacks", len(self.callbacks) < before))

    def _fit_alone(self, reference: Notes | None, noise_seed: int, layers: bool) -> Notes:
        self._prepare()
        operations = Operations(noise_seed, is_alone=True)
        self._watch_for_random_callbacks(operations)
        notes = Notes()
        failure = ""
        try:
            with as_one_process(), all_gather_replaced(lambda tensor: (tensor,)):
                notes = self._fit(Options(), operations, reference, layers)
        except Exception as error:  # if it is a fault, and not due to the check, the user's own fit will meet it
            failure = f"{type(error).__name__}: {str(error).strip()}"
        if failure := next(filter(None, self.job.all_gather("the run as one process", failure, no_timeout=True)), ""):
            raise NotComparable(f"as one process, on batches of {self.batches[True][0].rows} rows, it raises {failure}")
        return notes

    def _fit(self, options: Options, operations: Operations, reference: Notes | None, layers: bool) -> Notes:
        learn = self.learn
        backend = self.job.backend
        with ExitStack() as stack:
            learn.path = Path(stack.enter_context(TemporaryDirectory()))
            stack.enter_context(redirect_stdout(io.StringIO()))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            session = stack.enter_context(Session(learn, options).open(_WHAT))
            if not backend.hosts_model:
                stack.enter_context(naming_device(learn.dls, backend.device))
            probe = Probe(learn, self.batches, session.job, operations, self.snapshot, reference)
            stack.enter_context(probe.watching(layers))
            backend.seed(rng.seed_host("a fit"))
            with operations:
                learn.fit(1)
        return probe.notes

    def _prepare(self) -> None:
        """Give the Learner rank 0's weights, the loaded batches, and the callbacks that take part."""
        learn = self.learn
        self.snapshot.restore()
        start(learn, self.options, _WHAT)
        for param in optimizers.all_parameters(learn):
            param.grad = None
        learn.dls.loaders = [Replay(learn.dls[0], self.batches[True]), Replay(learn.dls[1], self.batches[False])]
        learn.metrics = [metric for metric in learn.metrics if metric.name not in self.failed_metrics]
        learn.cbs = L(self.callbacks)
        mute_closing_handlers(self.callbacks)
        for callback in self.callbacks:
            if isinstance(callback, GradientAccumulation):
                callback.n_acc = self.batches[True][0].rows + (len(self.batches[True]) > 1)  # a step for two batches
            elif isinstance(callback, MixedPrecision):
                callback.kwargs["init_scale"] = _LOSS_SCALE

    def _watch_for_random_callbacks(self, operations: Operations) -> None:
        """Note those that draw row numbers, or from Python's or NumPy's generators."""

        def call(callback: Callback, handler: Callable[[], Any]) -> Any:
            before = self.snapshot.host_random_state(), len(operations.loose_draws)
            try:
                return handler()
            finally:
                if (self.snapshot.host_random_state(), len(operations.loose_draws)) != before:
                    self._random_callbacks.append(callback)

        for callback in self.callbacks:
            for event, handler in own_handlers(callback).items():
                vars(callback)[event] = partial(call, callback, handler)
