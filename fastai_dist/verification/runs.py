"""The second half of the check: a fit on the loaded batches, as one process or on the ranks, from the same start."""

import io
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from fastai.callback.core import Callback
from fastai.callback.fp16 import MixedPrecision
from fastai.callback.training import GradientAccumulation
from fastai.learner import Learner
from fastcore.foundation import L
from fastcore.imports import noop

from ..compat.fastai_internals import naming_device
from ..errors import DistributedError
from ..evaluation.metrics import as_one_process
from ..model import optimizers
from ..process import rng
from ..process.job import Job
from ..training.options import Options
from ..training.session import Session
from ..training.trainer import DistributedTrainer
from .callbacks import mute_closing_handlers, own_handlers
from .operations import Operations
from .probe import Notes, Probe
from .replay import Batch, Replay
from .snapshot import Snapshot

_LOSS_SCALE = 256.0  # for fp16. The usual first scale overflows, and the first steps are skipped until it has shrunk.


@dataclass
class Runs:
    """Makes the runs of one check. Every rank makes each of them, those of one process too."""

    learn: Learner
    options: Options
    job: Job
    snapshot: Snapshot
    batches: dict[bool, list[Batch]]  # by whether they are for training
    callbacks: list[Callback]  # those that take part
    failed_metrics: list[str] = field(default_factory=list)
    random_callbacks: list[Callback] = field(default_factory=list)  # they drew from Python's or NumPy's generators

    def reference(self, layers: bool = False) -> Notes:
        """Fit as one process."""
        notes = self._fit(None, None, Operations(), layers)
        if notes.failed_metrics:
            self.failed_metrics += notes.failed_metrics
            return self._fit(None, None, Operations(), layers)
        return notes

    def disturbed(self, reference: Notes, noise_seed: int) -> Notes:
        """Fit as one process that rounds otherwise."""
        return self._fit(None, reference, Operations(noise_seed), layers=False)

    def on_ranks(self, reference: Notes, layers: bool = False) -> Notes:
        """Fit on all the ranks."""
        return self._fit(self.job, reference, Operations(), layers)

    def _fit(self, job: Job | None, reference: Notes | None, operations: Operations, layers: bool) -> Notes:
        learn = self.learn
        backend = self.job.backend
        self.snapshot.restore()
        with ExitStack() as stack:
            self._prepare(self.options if job else Options())
            learn.path = Path(stack.enter_context(TemporaryDirectory()))
            stack.enter_context(redirect_stdout(io.StringIO()))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            if not backend.hosts_model:
                stack.enter_context(naming_device(learn.dls, backend.device))
            if job is None:
                stack.enter_context(as_one_process())
                self._watch_for_random_callbacks()
            probe = Probe(learn, self.batches, job, operations, self.snapshot, reference)
            stack.enter_context(probe.watching(layers))
            backend.seed(rng.seed_host("a fit"))
            try:
                with operations:
                    learn.fit(1)
            except Exception as error:
                if job is None:
                    raise self._failed_alone(error) from error
                raise
        if job is None and operations.made_collective:
            raise DistributedError(
                "verify_distributed cannot run this Learner as one process: its model, its loss or a callback calls "
                "a collective of torch.distributed even then. Use gather_tensors, or call the collective only if "
                "torch.distributed.is_initialized()."
            )
        return probe.notes

    def _prepare(self, options: Options) -> None:
        """Give the Learner rank 0's weights, the loaded batches, and the callbacks that take part."""
        learn = self.learn
        if learn.opt is None:
            learn.create_opt()
        with Session(learn, Options()).open("verify_distributed"):  # as at the start of any fit
            pass
        for param in optimizers.all_parameters(learn):
            param.grad = None
        learn.dls.loaders = [Replay(learn.dls[0], self.batches[True]), Replay(learn.dls[1], self.batches[False])]
        learn.metrics = [metric for metric in learn.metrics if metric.name not in self.failed_metrics]
        learn.logger = noop
        trainer = DistributedTrainer()
        trainer.distrib_options = replace(options, split_batches=True)  # so that n_acc means the same both ways
        learn.cbs = L(self.callbacks)
        learn.add_cb(trainer)
        mute_closing_handlers(self.callbacks)
        for callback in self.callbacks:
            if isinstance(callback, GradientAccumulation):
                callback.n_acc = self.batches[True][0].rows + (len(self.batches[True]) > 1)  # a step for two batches
            elif isinstance(callback, MixedPrecision):
                callback.kwargs["init_scale"] = _LOSS_SCALE

    def _watch_for_random_callbacks(self) -> None:
        def call(callback: Callback, handler: Callable[[], Any]) -> Any:
            before = self.snapshot.host_random_state()
            try:
                return handler()
            finally:
                if self.snapshot.host_random_state() != before and callback not in self.random_callbacks:
                    self.random_callbacks.append(callback)

        for callback in self.callbacks:
            for event, handler in own_handlers(callback).items():
                vars(callback)[event] = partial(call, callback, handler)

    def _failed_alone(self, error: Exception) -> DistributedError:
        if isinstance(error, torch.OutOfMemoryError):
            advice = "One device must hold the whole model and that batch: verify a smaller model of the same kind."
        else:
            advice = (
                "See whether learn.fit works without distrib_ctx, and whether the model takes any number of rows. "
                "Callbacks that only report, or that write anywhere, take no part in the check."
            )
        cause = f"{type(error).__name__}: {str(error).strip()}"
        rows = self.batches[True][0].rows
        return DistributedError(
            f"verify_distributed could not run this Learner as one process, on batches of {rows} rows. {advice}\n{cause}"
        )
