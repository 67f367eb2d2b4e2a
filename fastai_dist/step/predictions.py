"""Joining the slices that `get_preds` has collected on each rank, in the order of the batches."""

import ctypes
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fastai.callback.core import GatherPredsCallback
from torch import Tensor

from ..common.nested import map_tensors, tensors_in
from ..compat.patching import patched_attributes
from ..global_batch.fields import Fields
from ..process.job import Job

_ROUND_BYTES = 4 << 20  # sent by a rank at a time, so that the copies in transit stay small
_READER = "get_preds"


class PredictionCollector:
    """Takes each slice out of a GatherPredsCallback, and gives it back all the ranks' slices at the end of the pass.

    A batch that goes to disk is gathered at once and written by rank 0, so that no rank holds more than it is asked to.
    """

    def __init__(self, job: Job, callback: GatherPredsCallback, fields: Fields) -> None:
        self.job = job
        self.callback = callback
        self._fields = fields
        self._slices: list[tuple[int, dict[str, Any]]] = []
        self._steps: dict[int, dict[int, dict[str, Any]]] = defaultdict(lambda: defaultdict(dict))  # by step and rank

    def before_batch(self, call: Callable[[], None]) -> None:
        """Call the callback's handler, which keeps the inputs."""
        self._collect(call, ["xb"] if self.callback.with_input else [], ("inputs",), needs_whole=False)

    def after_batch(self, call: Callable[[], None]) -> None:
        """Call the callback's handler, which keeps or saves the rest."""
        callback = self.callback
        has_targets = len(self._fields.get("yb")) > 0
        names = ["pred", "yb"] if has_targets else ["pred"]
        if has_targets and callback.with_loss:
            names.append("loss")
        saves = callback.save_preds is not None or callback.save_targs is not None
        with patched_attributes(callback, **({"save_preds": None, "save_targs": None} if self.job.rank else {})):
            self._collect(call, names, ("preds", "targets", "losses"), needs_whole=saves)

    def _collect(self, call: Callable[[], None], names: list[str], lists: tuple[str, ...], needs_whole: bool) -> None:
        """Call a handler that reads the fields `names`, and take what it appends to the callback's `lists`."""
        fields = self._fields
        is_sliced = not (needs_whole or self.callback.concat_dim) and all(map(fields.has_plain_rows, names))
        if not is_sliced:
            fields.gather(names, _READER)
        call()
        held = vars(self.callback)
        taken = {name: held[name].pop() for name in lists if held.get(name)}
        step = self.callback.learn.iter
        if not is_sliced:
            self._steps[step][0].update(taken)
        elif taken and fields.sliced[names[0]].partition.rows:
            self._slices.append((step, map_tensors(_own_storage, taken)))

    def finish(self, last: float) -> None:
        """All-gather the slices, and give the callback those up to the batch `last`. Every rank must call this."""
        self._slices = [entry for entry in reversed(self._slices) if entry[0] <= last]
        more = True
        while more:
            message = []
            size = 0
            while self._slices and size < _ROUND_BYTES:
                message.append(self._slices.pop())
                size += sum(tensor.nbytes for tensor in tensors_in(message[-1][1]))
            messages = self.job.all_gather_user_object("the predictions", (message, bool(self._slices)))
            more = any(left for _, left in messages)
            for rank, (slices, _) in enumerate(messages):
                for step, taken in slices:
                    self._steps[step][rank].update(taken)
        for step in sorted(self._steps):
            for _, taken in sorted(self._steps.pop(step).items()):
                for name, batch in taken.items() if step <= last else ():
                    getattr(self.callback, name).append(batch)


def release_batches(callback: GatherPredsCallback) -> None:
    """Free the batches once they are joined, since `get_preds` then makes two more copies of its result."""
    callback.preds = []
    with suppress(AttributeError, OSError):  # glibc would keep the batches' many small blocks for itself
        ctypes.CDLL(None).malloc_trim(0)


def _own_storage(tensor: Tensor) -> Tensor:
    """Clone a view, which would otherwise be pickled with all of its base."""
    return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor
