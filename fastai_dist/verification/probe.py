"""`Probe`: notes what each batch of a run computes. The same probe watches one process and a rank."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from fastai.callback.core import Callback
from fastai.learner import Learner, Recorder, ValueMetric
from torch import Tensor, nn

from ..compat.patching import holding
from ..compat.torch_internals import in_backward_pass, local_shard, uncompiled_name
from ..model import optimizers, weights
from ..nested import map_tensors, tensors_in
from ..process import rng
from ..process.job import Job
from ..snapshot import Snapshot
from .operations import Operations, is_writable_float
from .replay import Batch
from .sketches import RowSketches, Sketch, sketch, sketch_rows


class LayerCall(NamedTuple):
    """One call of a module."""

    inputs: RowSketches
    outputs: RowSketches


@dataclass
class BatchNotes:
    """What one batch computed."""

    training: bool
    index: int
    rows: range  # of the global batch, that this process had
    predictions: RowSketches = field(default_factory=dict)
    whole_predictions: list[Tensor] = field(default_factory=list)  # in the reference run
    loss: float | None = None
    gradients: dict[str, Sketch] | None = None  # if the optimizer was stepped
    buffers: dict[str, Sketch] = field(default_factory=dict)
    checksums: dict[str, int] = field(default_factory=dict)  # of a rank's weights
    draws: Any = None  # equal between two runs if their random numbers were held equal
    layers: dict[tuple[str, int], LayerCall] = field(default_factory=dict)  # in the order in which they returned


@dataclass
class Notes:
    """What one run computed."""

    batches: dict[tuple[bool, int], BatchNotes] = field(default_factory=dict)  # by whether in training, and index
    metrics: dict[str, Sketch] = field(default_factory=dict)
    failed_metrics: list[str] = field(default_factory=list)
    precision: float = 0.0


class Probe:
    """Watches one fit on `batches`, which holds those of training and of validation. `job` is None in one process.

    Two things keep rounding from growing into a difference. The weights are put back after each step. And once the
    predictions are noted, they are replaced with those of the `reference` run, so that no argmax falls otherwise.
    """

    def __init__(
        self,
        learn: Learner,
        batches: dict[bool, list[Batch]],
        job: Job | None,
        operations: Operations,
        snapshot: Snapshot,
        reference: Notes | None,
    ) -> None:
        self.learn = learn
        self.notes = Notes()
        self._batches = batches
        self._job = job
        self._operations = operations
        self._snapshot = snapshot
        self._reference = reference
        self._current = BatchNotes(True, -1, range(0))
        self._weights: list[Tensor] = []

    @contextmanager
    def watching(self, layers: bool) -> Iterator[None]:
        """Note what the Learner computes inside this context; with `layers`, in each of its modules too."""
        learn = self.learn
        with ExitStack() as stack:
            stack.enter_context(learn.added_cbs([_First(self), _Last(self)]))
            stack.enter_context(holding(learn.opt, step=partial(self._step, learn.opt.step)))
            for name, module in learn.model.named_modules() if layers else ():
                if not isinstance(module, torch.jit.ScriptModule):
                    self._watch_layer(name, module, stack)
            yield
        self.notes.precision = self._operations.precision

    def _parameters(self) -> dict[str, Tensor]:
        names = {id(param): uncompiled_name(name) for name, param in self.learn.model.named_parameters()}
        every = optimizers.all_parameters(self.learn)
        return {names.get(id(param), f"parameter {index} of the optimizer"): param for index, param in enumerate(every)}

    def before_train(self) -> None:
        with self._operations.paused():
            self._weights = [local_shard(param).to("cpu", copy=True) for param in self._parameters().values()]

    def before_batch(self) -> None:
        training, index = bool(self.learn.training), self.learn.iter
        batch = self._batches[training][index]
        rows = batch.span(self._job.rank) if self._job else range(batch.rows)
        self._current = self.notes.batches[training, index] = BatchNotes(training, index, rows)
        rng.seed_host("a batch", index)
        self._operations.begin_batch()

    def after_pred(self) -> None:
        current = self._current
        with self._operations.paused():
            current.predictions = sketch_rows(self.learn.pred, len(current.rows))
            tensors = [tensor.data for tensor in tensors_in(self.learn.pred)]
            if self._reference is None:
                current.whole_predictions = map_tensors(lambda tensor: tensor.to("cpu", copy=True), tensors)
                return
            theirs = self._reference.batches.get((current.training, current.index))
            if theirs is not None and len(theirs.whole_predictions) == len(tensors):
                for tensor, whole in zip(tensors, theirs.whole_predictions):
                    _replace_rows(tensor, whole, current.rows, len(theirs.rows))

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._operations.paused():
            grads = {name: param.grad for name, param in self._parameters().items() if param.grad is not None}
            self._current.gradients = {
                name: sketch(grad.full_tensor() if optimizers.is_sharded(grad) else grad)  # type: ignore[attr-defined]
                for name, grad in grads.items()
            }
        return step(*args, **kwargs)

    def after_batch(self) -> None:
        learn = self.learn
        current = self._current
        current.draws = self._snapshot.host_random_state(), self._operations.loose_draws
        with self._operations.paused():
            if current.training and len(learn.yb):
                current.loss = float(learn.loss.float().mean())
            current.buffers = {uncompiled_name(name): sketch(buffer) for name, buffer in learn.model.named_buffers()}
            if not current.training:
                return
            for (name, param), first in zip(self._parameters().items(), self._weights):
                if self._job and not optimizers.is_sharded(param):
                    current.checksums[name] = weights.checksum([param], self._job)
                local_shard(param).data.copy_(first)

    def drop_failing_metrics(self) -> None:
        """A metric may refuse so few items, as ROC AUC does if they are of one class."""
        if self._reference is not None:
            return
        for metric in list(self.learn.metrics):
            try:
                _ = metric.value
            except Exception:
                self.notes.failed_metrics.append(metric.name)
                self.learn.metrics.remove(metric)

    def after_validate(self) -> None:
        recorder = next((callback for callback in self.learn.cbs if isinstance(callback, Recorder)), None)
        if recorder is None or self.notes.failed_metrics:
            return
        # A ValueMetric may be anything, a time as well.
        skipped = [metric.name for metric in self.learn.metrics if isinstance(metric, ValueMetric)]
        skipped += [f"{stage}_{name}" for name in skipped for stage in ("train", "valid")] + ["train_loss"]
        with self._operations.paused():
            for position, (name, value) in enumerate(zip(recorder.metric_names[1:], recorder.log[1:])):
                if name not in skipped and isinstance(value, int | float | Tensor | np.ndarray):
                    unique = f"{name} (column {position + 1})" if name in self.notes.metrics else name
                    self.notes.metrics[unique] = sketch(torch.as_tensor(value))

    def _watch_layer(self, name: str, module: nn.Module, stack: ExitStack) -> None:
        open_calls: list[RowSketches] = []

        def before(_: nn.Module, args: Any, kwargs: Any) -> None:
            if not in_backward_pass():
                with self._operations.paused():
                    open_calls.append(sketch_rows((args, kwargs), len(self._current.rows)))

        def after(_: nn.Module, args: Any, output: Any) -> None:
            if not in_backward_pass():
                layers = self._current.layers
                count = sum(called == name for called, _ in layers)
                with self._operations.paused():
                    layers[name, count] = LayerCall(open_calls.pop(), sketch_rows(output, len(self._current.rows)))

        stack.callback(module.register_forward_pre_hook(before, with_kwargs=True).remove)
        stack.callback(module.register_forward_hook(after).remove)


def _replace_rows(tensor: Tensor, whole: Tensor, rows: range, total: int) -> None:
    """Overwrite a slice's predictions with its rows of `whole`, if that is what they are."""
    is_slice = whole.ndim and len(whole) == total and tensor.shape == (len(rows), *whole.shape[1:])
    if is_slice and is_writable_float(tensor):
        tensor.copy_(whole[rows.start : rows.stop])


# A session takes these handlers for fastai's own, so they do not change the path that a step takes.


class _First(Callback):
    order = -(10**9)

    def __init__(self, probe: Probe) -> None:
        self.probe = probe

    def before_batch(self) -> None:
        self.probe.before_batch()

    def after_validate(self) -> None:
        self.probe.drop_failing_metrics()


class _Last(Callback):
    order = 10**9

    def __init__(self, probe: Probe) -> None:
        self.probe = probe

    def before_train(self) -> None:
        self.probe.before_train()

    def after_pred(self) -> None:
        self.probe.after_pred()

    def after_batch(self) -> None:
        self.probe.after_batch()

    def after_validate(self) -> None:
        self.probe.after_validate()
