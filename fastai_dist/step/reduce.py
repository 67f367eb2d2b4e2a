"""The all-reduce that ends a training batch: the last bucket of gradients, the loss and the next batch's metadata.

Over gloo these are one collective. Through shared memory, the loss and the metadata follow the bucket. On a GPU the
metadata goes from host to host, and the loss stays on the device.
A batch that only accumulates gradients may skip it: its loss is deferred, and sent with a later batch's.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..common.nested import plain
from ..compat import fastai_callbacks as quirks
from ..errors import DistributedError
from ..model.reducer import ReducerCache
from .forward import ForwardStep
from .metadata import CheckpointRequest

_LOSS_TOLERANCE = 0.01  # between the ranks' values of a loss that each has computed on the global batch


class _DeferredBatch(NamedTuple):
    """A batch that only accumulated, and whose loss has not been all-reduced."""

    weighted_loss: Tensor | float
    lr: float


class StepReducer:
    """Ends the batches of a training pass, and leaves the global batch's loss in `learn.loss`."""

    def __init__(self, step: ForwardStep, reducers: ReducerCache) -> None:
        self.deferred: list[_DeferredBatch] = []
        self.loss_is_sent = False  # this batch's loss has been all-reduced or deferred
        self._step = step
        self._job = step.job
        self._fields = step.fields
        self._reducers = reducers
        self._unrecorded: list[tuple[Tensor, list[float]]] = []  # deferred batches' global losses and learning rates

    @property
    def has_local_loss(self) -> bool:
        """Whether the current batch has a loss that is yet to be all-reduced."""
        return self._step.in_batch and self._step.has_loss and not self.loss_is_sent

    @property
    def has_local_gradients(self) -> bool:
        """Whether some gradients are yet to be averaged."""
        return self._reducers.current is not None and self._reducers.current.has_unreduced

    def all_reduce(self, with_gradients: bool = True) -> None:
        """All-reduce the gradients, the losses that are still local, and the metadata. Every rank must call this."""
        step = self._step
        has_loss = self.has_local_loss
        losses: list[Any] = [batch.weighted_loss for batch in self.deferred]
        if has_loss:
            losses.append(self._weighted_loss())
        on_device = torch.stack(losses) if losses and isinstance(losses[0], Tensor) else None
        checkpoints = step.setup.checkpoints
        metadata = step.lockstep.pack_metadata(checkpoints.request() if checkpoints else CheckpointRequest())
        message = metadata if on_device is not None else np.concatenate([metadata, losses])

        if with_gradients and self._reducers.current is not None:
            total = self._reducers.current.finish(message)
        else:
            total = step.collectives.all_reduce("the end of the batch", torch.from_numpy(message)).numpy()
        step.lockstep.unpack_metadata(total[: len(metadata)])
        if on_device is not None:
            global_losses = step.collectives.all_reduce("the loss", on_device)
        else:
            is_double = has_loss and self._fields.get("loss").dtype == torch.float64
            global_losses = torch.tensor(total[len(metadata) :], dtype=torch.float64 if is_double else torch.float32)

        if self.deferred:
            self._unrecorded.append((global_losses, [batch.lr for batch in self.deferred]))
            self.deferred = []
        if has_loss:
            if "loss" not in self._fields.sliced:
                self._check_whole_loss(global_losses[-1])
            self._fields.set_whole("loss", global_losses[-1])
            self.loss_is_sent = True

    def defer_loss(self) -> None:
        """Keep this batch's loss for the next `all_reduce`."""
        self.deferred.append(_DeferredBatch(self._weighted_loss(), self._step.learn.opt.hypers[-1]["lr"]))
        self.loss_is_sent = True

    def record_deferred(self) -> None:
        """Give the Recorder the deferred losses that have been all-reduced by now."""
        if (recorder := self._step.recorder) is not None:
            for losses, lrs in self._unrecorded:
                for loss, lr in zip(losses.cpu(), lrs):
                    quirks.record_late(recorder, loss, lr)
        self._unrecorded = []

    def _weighted_loss(self) -> Tensor | float:
        """Return this rank's part of the global batch's loss. It stays on the device, if there is one."""
        sliced = self._fields.sliced.get("loss")
        share = sliced.partition.share if sliced else 1 / self._job.world_size
        loss = plain(self._fields.get("loss")).detach()
        loss = loss.mean() if loss.ndim else loss
        backend = self._job.backend
        if backend.device.type == "cpu":
            return loss.item() * share if share else 0.0
        loss = loss.to(backend.device, torch.promote_types(loss.dtype, torch.float32), non_blocking=True)
        return loss * backend.scalar(share) if share else torch.zeros_like(loss)

    def _check_whole_loss(self, mean: Tensor) -> None:
        """Raise if the ranks disagree on a loss that each has computed on the global batch."""
        own = plain(self._fields.get("loss")).detach().mean().to(mean)
        if self._step.setup.options.checks and ((own - mean).abs() > _LOSS_TOLERANCE * mean.abs() + 1e-4).item():
            raise DistributedError(
                f"Rank {self._job.rank}'s loss is {own.item():.4g} and the ranks' mean is {mean.item():.4g}, though "
                "each has computed it on the same global batch. Some code in the model, the loss or a callback depends "
                "on the rank, the clock, or a random generator that it makes anew with no seed. Give that a seed. If "
                "the code is meant for a rank's slice, declare so with `per_rank = True` or `batch_reduction`."
            )
