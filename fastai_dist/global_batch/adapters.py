"""Adapts fastai's code that is right on slices only with a correction: its text layers, and ActivationStats."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from fastai.callback.hook import ActivationStats
from fastai.text.models.awdlstm import AWD_LSTM
from fastai.text.models.core import SentenceEncoder
from torch import Tensor

from ..common.rows import Partition, Rows, Sliced
from ..compat.fastai_internals import resize_hidden_state
from ..gathering.boundary import gather, split
from ..process.collectives import Collectives
from . import context


def encode_sentences(original: Callable[..., Any], encoder: SentenceEncoder, input: Tensor) -> Any:
    """Replace `SentenceEncoder.forward`, which runs each chunk on as many of the batch's top rows as have text in it.

    A slice has to take that number from the global batch, so every rank must call this.
    """
    call = context.current
    if call is None:
        return original(encoder, input)
    is_padding = input == encoder.pad_idx
    starts = range(0, input.shape[1], encoder.bptt)
    active = [call.partition.total] * len(starts)
    if call.collectives is not None:
        own = (~is_padding[:, :: encoder.bptt]).sum(0).cpu().double() * bool(call.partition.rows)
        active = [int(count) for count in call.collectives.all_reduce("a text classifier", own.as_subclass(Tensor))]
    encoder.reset()
    kept = []
    for start, count in zip(starts, active):
        top = call.partition.first(count)
        with context.on_slice(context.OnSlice(top, call.collectives, call.activation_stats)):
            states = encoder.module(input[: top.local_rows, start : start + encoder.bptt])
        if not top.rows:
            encoder.reset()
        if encoder.max_len is None or input.shape[1] - start <= encoder.max_len:
            kept.append(F.pad(states[: top.rows], (0, 0, 0, 0, 0, len(input) - top.rows)))
    joined = torch.cat(kept, dim=1)
    return joined, is_padding[:, input.shape[1] - joined.shape[1] :]


def follow_rows(collectives: Collectives, rnn: AWD_LSTM, current: Partition | None, wanted: Partition | None) -> None:
    """Move the hidden state from one partition of the rows to another; None stands for the whole batch.

    Row i of a batch goes on from row i of the last, on whichever rank that was. Every rank must call this.
    """
    layout: Any = {layer: {0: Rows(1), 1: Rows(1)} for layer in range(rnn.n_layers)}
    if current is not None:
        resize_hidden_state(rnn, current.local_rows)
        exchange = collectives.all_gather_object
        rnn.hidden = gather(collectives, exchange, "AWD_LSTM", rnn.hidden, Sliced(current, layout)).value
        rnn.bs = current.total
    if wanted is not None and (current is not None or rnn.bs != wanted.local_rows):  # a resumed one is a slice already
        resize_hidden_state(rnn, wanted.total)
        hidden = split(collectives, rnn.hidden, Sliced(wanted, layout))
        rnn.hidden = [tuple(state.contiguous() for state in states) for states in hidden]
        rnn.bs = rnn.hidden[0][0].shape[1]


def record_activation_stats(original: Callable[..., Any], callback: ActivationStats, *args: Any) -> Any:
    """Replace `ActivationStats.hook`, and keep what it finds on a slice for `merge_activation_stats`."""
    stats = original(callback, *args)
    if context.current is not None and isinstance(output := args[2], Tensor):
        context.current.activation_stats.append((stats, output.numel()))
    return stats


def merge_activation_stats(call: context.OnSlice, collectives: Collectives) -> None:
    """Turn the statistics of a slice's activations into the global batch's, in place. Every rank must call this."""
    own = [({**stats, "hist": _listed(stats.get("hist"))}, size) for stats, size in call.activation_stats]
    everyone = collectives.all_gather_object("ActivationStats", own if call.partition.rows else None)
    for (stats, _), parts in zip(call.activation_stats, zip(*(found for found in everyone if found is not None))):
        size = sum(size for _, size in parts)
        mean = sum(part["mean"] * size for part, size in parts) / size
        spread = sum(part["std"] ** 2 * (size - 1) for part, size in parts if size > 1)
        spread += sum((part["mean"] - mean) ** 2 * size for part, size in parts)
        near_zero = sum(part["near_zero"] * size for part, size in parts) / size
        stats.update(mean=mean, std=math.sqrt(spread / (size - 1)) if size > 1 else math.nan, near_zero=near_zero)
        if "hist" in stats:
            stats["hist"] = stats["hist"].new_tensor([part["hist"] for part, _ in parts]).sum(0)


def _listed(histogram: Tensor | None) -> list[float] | None:
    return None if histogram is None else histogram.tolist()
