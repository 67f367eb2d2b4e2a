"""Wrappers that make MixUp, CutMix and the RNN callbacks right on a slice."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from fastai.callback.core import Callback
from fastai.callback.mixup import CutMix, MixUp
from fastai.callback.rnn import RNNCallback, RNNRegularizer

from ...common.rows import Rows, Sliced
from ...compat.patching import replaced_on_this_thread
from ...data.prefetcher import Prefetcher
from ...global_batch.fields import Fields
from .cancels import Call


def helper_for(callback: Callback, event: str, fields: Fields, prefetcher: Prefetcher) -> Callable[[Call], None] | None:
    """Return the function through which to call this handler of fastai's, or None if it needs none."""
    if isinstance(callback, MixUp | CutMix) and event == "before_batch":
        return partial(_mix, callback, fields, prefetcher)
    if isinstance(callback, RNNCallback) and event == "after_pred":
        return partial(_unpack_outputs, fields)
    if isinstance(callback, RNNRegularizer) and event == "after_loss":
        return partial(_regularize, callback, fields)
    return None


def _mix(callback: MixUp | CutMix, fields: Fields, prefetcher: Prefetcher, call: Call) -> None:
    """Mix the rows of this rank's slice, which is equal in distribution. All ranks draw the same box for CutMix."""
    if not (callback.run and callback.learn.training):
        return
    for name in ("yb1", "lam"):
        fields.mark(name, None)
    inputs = fields.sliced.get("xb")
    if inputs is None or not (fields.has_plain_rows("xb") and fields.split("yb", inputs.partition)):
        fields.gather(["xb", "yb"], type(callback).__name__)
        _mix_rows(callback, call)
        return

    def own_order(randperm: Callable[..., Any], *args: Any) -> Any:
        with prefetcher.private("CutMix"):
            return randperm(*args)

    if isinstance(callback, CutMix):
        with replaced_on_this_thread(torch, "randperm", own_order):
            call()
    else:
        with prefetcher.private("MixUp"):
            _mix_rows(callback, call)
    fields.mark("yb1", fields.sliced["yb"])
    fields.mark("lam", Sliced(inputs.partition, Rows() if isinstance(callback, MixUp) else None))


def _mix_rows(callback: MixUp | CutMix, call: Call) -> None:
    """Call the handler, but leave a single row unmixed: MixUp would fail on it."""
    if isinstance(callback, MixUp) and len(callback.y) == 1:
        vars(callback).update(lam=torch.ones(1, device=callback.x.device), yb1=callback.yb)
    else:
        call()


def _unpack_outputs(fields: Fields, call: Call) -> None:
    """Call RNNCallback, which takes the predictions apart, and mark the parts as the predictions were."""
    sliced = fields.sliced.get("pred")
    call()
    for name in ("pred", "raw_out", "out"):
        if sliced is None:
            fields.mark(name, None)
        else:
            fields.mark_declared(name, sliced.partition)


def _regularize(callback: RNNRegularizer, fields: Fields, call: Call) -> None:
    """Call RNNRegularizer on the slice; or on the global batch if some rank has one row, where it would skip a term."""
    outputs = fields.sliced.get("out") if callback.learn.training else None
    stays_sliced = outputs and 1 not in outputs.partition.counts and fields.split("loss_grad", outputs.partition)
    if callback.learn.training and not stays_sliced:
        fields.gather(["out", "loss_grad"], "RNNRegularizer")
    call()
