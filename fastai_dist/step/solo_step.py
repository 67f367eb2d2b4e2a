"""A batch in a single process that needs something which fastai lacks.

That is a checkpoint, a stream without a length, or an XLA device. Otherwise a single process is left to fastai.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from ..backends.base import Backend
from ..model.batchnorm import BatchNormSync
from .base import PassSetup, WithEvents
from .callbacks.cancels import Call


class SoloStep:
    """Runs the batches of one pass, of training or of evaluation."""

    def __init__(self, setup: PassSetup, backend: Backend, training: bool) -> None:
        self.setup = setup
        self.backend = backend
        self.in_batch = False
        self._has_stepped = False
        self._evaluation_checkpoints = None if training else setup.checkpoints

    def run(self, all_batches: Call) -> None:
        """Run the pass. `all_batches` is fastai's loop over `learn.dl`."""
        with ExitStack() as stack:
            if self.backend.lazy:  # XLA's own batch norm keeps the biased variance as its running one
                batch_norm = BatchNormSync(None)
                stack.enter_context(batch_norm.installed())
                stack.enter_context(batch_norm.syncing((1,)))
            stack.enter_context(self.setup.dl.serving(self.setup.prefetcher, self._batches()))
            all_batches()
        if self._evaluation_checkpoints:
            self._evaluation_checkpoints.after_evaluation()

    def _batches(self) -> Iterator[Any]:
        prefetcher = self.setup.prefetcher
        prefetcher.prefetch(1)
        while prefetcher.prefetched:
            if self._evaluation_checkpoints and self._evaluation_checkpoints.has_signal():
                return
            if prefetcher.prefetched[0].short:
                prefetcher.refill(lambda loaded: [loaded])
            elif (local := prefetcher.pop()).rows:
                yield prefetcher.put(prefetcher.source.finish(local.batch))
            prefetcher.prefetch(1)
        prefetcher.source.close()

    def batch(self, with_events: WithEvents, body: Call) -> None:
        """Run one batch."""
        self.setup.learn.iter = self.setup.prefetcher.index
        self._has_stepped = False
        self.in_batch = True
        try:
            with_events(body)
        finally:
            self.in_batch = False
        if self._has_stepped and not self._evaluation_checkpoints and (checkpoints := self.setup.checkpoints):
            checkpoints.after_step(self.setup.prefetcher, checkpoints.request(), lambda: None)

    def event(self, name: str) -> None:
        """Call the callbacks for an event within the batch."""
        if name == "after_batch" and self.backend.lazy:
            self.backend.flush()
            if not self.setup.checkpoints:  # a checkpoint holds the random state from before the next batch
                self.setup.prefetcher.prefetch(1)  # loaded while the device works
        self.setup.callbacks.call(name)

    def backward(self, body: Call) -> None:
        """Run the backward pass."""
        body()

    def step(self, body: Call) -> None:
        """Step the optimizer."""
        self.setup.placement.step(body)
        self._has_stepped = True
