"""Putting together what `get_preds` has collected on each rank."""

import ctypes
from collections import defaultdict
from contextlib import suppress
from typing import Any

import torch
from fastai.callback.core import GatherPredsCallback
from torch import Tensor

from ..nested import join_rows, map_tensors, tensors_in
from ..process.job import Job

_FIELDS = ("inputs", "preds", "targets", "losses")
_ROUND_BYTES = 4 << 20  # sent by a rank at a time, so that the copies in transit stay small


class PredictionCollector:
    """Takes the slices out of a GatherPredsCallback as they come, and leaves it the global batches at the end."""

    def __init__(self, job: Job, callback: GatherPredsCallback) -> None:
        self.job = job
        self.callback = callback
        self._slices: list[tuple[int, int, dict[str, Any]]] = []
        self._settings = {
            name: vars(callback)[name] for name in ("save_preds", "save_targs", "with_preds", "with_targs")
        }
        # Each rank would write its slice to the same file, so rank 0 writes them at the end.
        callback.with_preds |= callback.save_preds is not None
        callback.with_targs |= callback.save_targs is not None
        callback.save_preds = callback.save_targs = None

    def take(self, step: int, rows: int) -> None:
        """Take the batch that the callback has just collected. A dummy has no rows, and is dropped."""
        held = vars(self.callback)
        fields = {name: held[name].pop() for name in _FIELDS if held.get(name)}
        if rows and fields:
            self._slices.append((step, rows, map_tensors(_own_storage, fields)))

    def finish(self, last: float) -> None:
        """Every rank calls this. Steps after `last` are left out."""
        vars(self.callback).update(self._settings)
        self._slices = [entry for entry in reversed(self._slices) if entry[0] <= last]
        steps: dict[int, dict[int, Any]] = defaultdict(dict)
        more = True
        while more:
            message = []
            size = 0
            while self._slices and size < _ROUND_BYTES:
                message.append(self._slices.pop())
                size += sum(tensor.nbytes for tensor in tensors_in(message[-1][2]))
            messages = self.job.all_gather_user_object("the predictions", (message, bool(self._slices)))
            more = any(left for _, left in messages)
            for rank, (slices, _) in enumerate(messages):
                for step, rows, fields in slices:
                    steps[step][rank] = rows, fields
        for step in sorted(steps):
            counts, slices = zip(*(part for _, part in sorted(steps.pop(step).items())))
            for name in slices[0]:
                self._hand_over(name, step, [fields[name] for fields in slices if name in fields], counts)

    def _hand_over(self, name: str, step: int, batches: list[Any], counts: tuple[int, ...]) -> None:
        callback = self.callback
        folder = {"preds": callback.save_preds, "targets": callback.save_targs}.get(name)
        if folder is not None or callback.concat_dim or any(t.ndim == 0 for t in tensors_in(batches[0])):
            with suppress(RuntimeError):  # padded to different lengths: fastai then returns a list of rows
                batches = [join_rows(batches, counts, callback.concat_dim)]
        if folder is not None and self.job.rank == 0:
            saved = batches[0] if name == "preds" else batches[0][0]
            torch.save(saved, folder / str(step), pickle_protocol=callback.pickle_protocol)
        if {"preds": callback.with_preds, "targets": callback.with_targs}.get(name, True):
            getattr(callback, name).extend(batches)


def release_batches(callback: GatherPredsCallback) -> None:
    """Once the batches are joined, drop them and the raw predictions: get_preds makes two more copies of its result."""
    callback.preds = []
    with suppress(AttributeError, OSError):  # glibc would keep the batches' many small blocks for itself
        ctypes.CDLL(None).malloc_trim(0)


def _own_storage(tensor: Tensor) -> Tensor:
    """A view is pickled with all that it is a view of."""
    return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor
