"""A short run of a Learner for `verify_distributed`: a few small batches of training with no step, and of validation.

Each run opens its own `Session`. So it is not the job's first fit, and writes and resumes no checkpoint.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from fastai.callback.core import Callback, CancelStepException, CancelTrainException, CancelValidException
from fastai.callback.core import event as events
from fastai.imports import noop
from fastai.learner import AvgMetric, Learner
from fastcore.foundation import L
from torch import Tensor, nn

from ..common.nested import plain
from ..common.snapshot import Snapshot
from ..compat.pytorch.torch_internals import uncompiled_name
from ..compat.pytorch.torch_patches import all_gather_replaced, exact_float32
from ..data.torch_loaders import fresh_workers
from ..global_batch.summary import Summary
from ..identity.isolation import Guard, ReachesOutside, guarding, silenced
from ..model import optimizers
from ..options import Options
from ..process import rng
from ..process.job import Job
from ..step.callbacks.caller import has_user_handler, is_fastai_handler
from ..step.metrics import is_shown_global_batch
from ..training.session import Session

_BATCHES = 3
_ROUNDING = 2e-7  # by this share the weights are moved, to see what rounding does
# Of fastai's callbacks, those without which a batch would be computed otherwise.
_FASTAI_CALLBACKS = (
    *("TrainEvalCallback", "Recorder", "CastToTensor", "BnFreeze", "ChannelsLast", "MCDropoutCallback"),
    *("ModelResetter", "RNNCallback", "RNNRegularizer", "GANTrainer", "FixedGANSwitcher", "AdaptiveGANSwitcher"),
)
_SHAPING_EVENTS = ("before_batch", "after_pred", "after_loss", "before_backward")
_CLOSING_EVENTS = ("after_train", "after_validate", "after_epoch", "after_fit")


@dataclass
class RunResult:
    """What a run has computed, by the line of the table and then by name."""

    values: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    summary: Summary = field(default_factory=Summary)
    rows: tuple[int, ...] = ()
    has_drawn_privately: bool = False  # declared code has drawn random numbers, which the whole batch would not get

    def add(self, line: str, name: str, value: Any) -> None:
        """Add to a value, which begins at 0."""
        tensor = value.full_tensor() if optimizers.is_sharded(value) else torch.as_tensor(value)
        values = self.values.setdefault(line, {})
        values[name] = values.get(name, 0) + plain(tensor).detach().to_dense().cpu().float()


class _RecordValues(Callback):
    """Records what each batch computes, and keeps the optimizer from stepping, so that rounding does not add up."""

    order = 45

    def __init__(self, result: RunResult, session: Session, without_dropout: Iterable[nn.Module]) -> None:
        self.__dict__.update(result=result, session=session, without_dropout=without_dropout)

    def before_train(self) -> None:
        for module in self.without_dropout:
            module.training = False

    def before_batch(self) -> None:
        """Stop before a short last batch. It could give batch norm a single row, which the fit itself may never do."""
        step: Any = self.session.step
        if self.training and step.fields.partition.total < sum(self.result.rows):
            raise CancelTrainException

    def before_step(self) -> None:
        for name, param in self.model.named_parameters():
            if param.grad is not None:
                self.result.add("gradients", uncompiled_name(name), param.grad)
        raise CancelStepException

    def after_batch(self) -> None:
        step: Any = self.session.step
        self.result.has_drawn_privately |= step.setup.prefetcher.has_drawn_privately
        if self.training:
            self.result.rows = self.result.rows or step.fields.partition.counts
            self.result.add("training loss", f"batch {self.iter}", self.loss)

    def after_validate(self) -> None:
        for metric in (self.recorder.loss, *self.metrics):
            name = "valid_loss" if metric is self.recorder.loss else metric.name
            if getattr(metric, "count", 0):
                self.result.add(name, name, metric.value)
        for name, buffer in self.model.named_buffers():
            self.result.add("buffers", uncompiled_name(name), buffer)


class _StopEarly(Callback):
    """Ends each pass after a few batches."""

    order = 60  # after the Recorder

    def after_batch(self) -> None:
        if self.iter + 1 >= _BATCHES:
            raise CancelTrainException if self.training else CancelValidException


def _takes_part(callback: Callback) -> bool:
    """Return whether the callback may change what a batch computes."""
    if any(has_user_handler(callback, event) for event in _SHAPING_EVENTS):
        return type(callback).__name__ not in ("MixUp", "CutMix")
    return any(kind.__name__ in _FASTAI_CALLBACKS for kind in type(callback).__mro__)


def start(learn: Learner, options: Options, what: str) -> None:
    """Begin as the Learner's method `what` would: load the `weights` option, whole, and take rank 0's weights."""
    learn.logger = noop
    learn.n_epoch = 1
    if learn.opt is None:
        learn.create_opt()
    rng.seed_host("the weights of a model on meta")
    with Session(learn, replace(options, shard=None, shard_units=None)).open(what):
        pass


def run(
    learn: Learner,
    options: Options,
    job: Job,
    snapshot: Snapshot,
    divides: bool,
    disturbance: int = 0,
    without_dropout: Iterable[nn.Module] = (),
) -> RunResult:
    """Run the Learner from the state of `snapshot`. Every rank must call this.

    Without `divides`, every rank computes all of each batch. `disturbance` moves the weights by that many roundings.
    """
    snapshot.restore()
    start(learn, options, "verify_distributed")
    job.backend.seed(rng.seed_host("a check"))
    for param in optimizers.all_parameters(learn):
        param.grad = None
        if disturbance and param.is_floating_point():
            wave = torch.arange(param.numel(), device=param.device).sin().view(param.shape)
            param.data.mul_(1 + disturbance * _ROUNDING * wave)
    learn.metrics = [m for m in learn.metrics if isinstance(m, AvgMetric) and not is_shown_global_batch(m)]
    learn.cbs = L(filter(_takes_part, learn.cbs))
    result = RunResult()
    with ExitStack() as stack:
        learn.path = Path(stack.enter_context(TemporaryDirectory()))
        stack.enter_context(exact_float32())
        stack.enter_context(silenced())
        stack.enter_context(fresh_workers())
        if not divides:  # a loss may gather by itself
            stack.enter_context(all_gather_replaced(lambda tensor: (tensor,)))
        guard = stack.enter_context(guarding())
        for callback in learn.cbs:
            _confine(callback, guard)
        session = Session(learn, options if divides else replace(options, shard=None, shard_units=None))
        assert session.state is not None
        session.state.divides = divides
        session.loaders.most_rows = (3 if job.world_size <= 4 else 2) * job.world_size + 1
        with session.open("verify_distributed"):
            learn.fit(1, cbs=[_RecordValues(result, session, without_dropout), _StopEarly()])
        result.summary = session.state.summary
    return result


def _confine(callback: Callback, guard: Guard) -> None:
    """Stop a handler of the user's where it would log or save. Those that close a pass do not run."""

    def call(handler: Callable[[], object]) -> None:
        try:
            guard.call(handler)
        except ReachesOutside:
            return

    for event in (name for name in vars(events) if name.startswith(("before_", "after_"))):
        is_own = event in vars(callback) or hasattr(type(callback), event)
        if is_own and not is_fastai_handler(callback, event):
            vars(callback)[event] = noop if event in _CLOSING_EVENTS else partial(call, getattr(callback, event))
