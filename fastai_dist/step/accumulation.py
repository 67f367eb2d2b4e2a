"""Having fastai's `GradientAccumulation` count the rows of the global batch, of which a rank has only a slice."""

import math

from fastai.callback.training import GradientAccumulation
from fastai.torch_core import find_bs

from ..compat import fastai_callbacks as quirks
from .callbacks.cancels import Call
from .forward import ForwardStep

_MAX_LOOKAHEAD = 64  # batches that are prefetched


class Accumulation:
    """Knows in each batch of a training pass whether the optimizer will step, or the gradients only accumulate."""

    def __init__(self, step: ForwardStep) -> None:
        self.callback: GradientAccumulation | None = None  # once one of its handlers has run in this batch
        self._step = step
        self._batch_size = 0

    def look_ahead(self) -> None:
        """Exchange the metadata of all the batches of an optimizer step at once, so that only the last communicates.

        Every rank must call this, before the first batch.
        """
        step = self._step
        callback = next((cb for cb in step.learn.cbs if isinstance(cb, GradientAccumulation)), None)
        if callback is not None and not step.handlers.may_read_loss:
            rows = max(1, sum(step.lockstep.exchange_metadata()))
            step.lockstep.lookahead = min(_MAX_LOOKAHEAD, max(1, math.ceil(self._global_n_acc(callback) / rows)))
            step.lockstep.exchange_metadata()

    def run_handler(self, callback: GradientAccumulation, handler: Call) -> None:
        """Run one of the callback's handlers, and have it count the global batch."""
        self.callback = callback
        sliced = self._step.fields.sliced.get("yb")
        targets = self._step.learn.yb
        self._batch_size = find_bs(targets) if sliced is None else sliced.partition.total
        with quirks.counting_global_batch(callback, self._batch_size, self._global_n_acc(callback)):
            handler()

    def will_step(self) -> bool:
        """Return whether the optimizer steps in this batch."""
        callback = self.callback
        return callback is None or callback.count + self._batch_size >= self._global_n_acc(callback)

    def _global_n_acc(self, callback: GradientAccumulation) -> int:
        return int(callback.n_acc) * (1 if self._step.setup.options.split_batches else self._step.job.world_size)
