"""All-gather of tensors whose shapes differ between the ranks, and `gather_tensors`."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..common.nested import plain, typed_like
from ..coordination import gathers
from ..errors import DistributedError
from ..network.signed_store import forged
from ..process.collectives import Collectives, collectives_of
from ..process.state import current_job

_ALIGNMENT = 16  # bytes, so that a part of the buffer can be viewed as any dtype


class TensorSpec(NamedTuple):
    """What another rank must know of a tensor to receive it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    on_host: bool
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorSpec":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.is_cpu, tensor.requires_grad)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def all_gather_tensors(
    collectives: Collectives, what: str, own: Sequence[Tensor], specs_by_rank: Sequence[Sequence[TensorSpec]]
) -> list[list[Tensor]]:
    """All-gather tensors of known specs, and return each rank's, detached. Every rank must call this.

    One collective carries all that are on the host, and one those on the device.
    """
    backend = collectives.job.backend
    if backend.lazy:
        backend.flush()
    received: list[dict[int, Tensor]] = [{} for _ in specs_by_rank]
    for on_host in (True, False):
        layouts = [_offsets(specs, on_host) for specs in specs_by_rank]
        if not any(offsets for offsets, _ in layouts):
            continue
        length = max(_ALIGNMENT, *(length for _, length in layouts))
        buffer = torch.empty(length, dtype=torch.uint8, device="cpu" if on_host else backend.comm_device)
        for index, offset in layouts[collectives.rank][0].items():
            _view(buffer, offset, specs_by_rank[collectives.rank][index]).copy_(plain(own[index]).detach())
        table = collectives.all_gather(what, buffer)
        for tensors, row, specs, (offsets, _) in zip(received, table, specs_by_rank, layouts):
            for index, offset in offsets.items():
                tensors[index] = _view(row, offset, specs[index]).to("cpu" if on_host else backend.device)
    return [[tensors[index] for index in range(len(tensors))] for tensors in received]


def _offsets(specs: Sequence[TensorSpec], on_host: bool) -> tuple[dict[int, int], int]:
    """Return the offset in a buffer of each tensor that is on the host (or on the device), and the buffer's length."""
    offsets = {}
    length = 0
    for index, spec in enumerate(specs):
        if spec.on_host == on_host:
            offsets[index] = length
            length += -(-spec.nbytes // _ALIGNMENT) * _ALIGNMENT
    return offsets, length


def _view(buffer: Tensor, offset: int, spec: TensorSpec) -> Tensor:
    return buffer[offset : offset + spec.nbytes].view(spec.dtype).view(spec.shape)


def all_gather_bytes(collectives: Collectives, what: str, data: bytes) -> list[bytes]:
    """All-gather bytes of any length. Every rank must call this.

    They are checked against a signed digest, so they are safe to unpickle.
    """
    heads = collectives.all_gather_object(what, (len(data), hashlib.blake2b(data).digest()))
    own = torch.zeros(max(1, *(length for length, _ in heads)), dtype=torch.uint8)
    own.numpy()[: len(data)] = np.frombuffer(data, np.uint8)
    bodies = [row.numpy()[:length].tobytes() for row, (length, _) in zip(collectives.all_gather(what, own), heads)]
    if any(hashlib.blake2b(body).digest() != digest for body, (_, digest) in zip(bodies, heads)):
        raise forged("between the job's ranks")
    return bodies


class _GatherRows(torch.autograd.Function):
    """Joins the ranks' rows. A rank's gradient is the sum of what all ranks have for its rows."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, collectives: Collectives, specs: list[TensorSpec]) -> Tensor:
        ctx.collectives = collectives
        ctx.start = sum(spec.shape[0] for spec in specs[: collectives.rank])
        ctx.rows = len(tensor)
        parts = all_gather_tensors(collectives, "gather_tensors", [tensor], [[spec] for spec in specs])
        return torch.cat([part for (part,) in parts])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        flat = plain(grad).flatten().clone()
        total = ctx.collectives.all_reduce("the gradient of gather_tensors", flat).view(grad.shape)
        return total[ctx.start : ctx.start + ctx.rows], None, None


def gather_rows(collectives: Collectives, tensor: Tensor) -> tuple[Tensor, list[int]]:
    """Return the ranks' tensors joined by rows, with gradients, and each rank's rows. Every rank must call this."""
    specs = collectives.all_gather_object("gather_tensors", TensorSpec.of(tensor))
    _check_joinable(specs)
    source = plain(tensor)
    if torch.is_grad_enabled() and not source.requires_grad and any(spec.requires_grad for spec in specs):
        source = source.detach().requires_grad_()  # this rank has to take part in the others' backward pass
    joined = _GatherRows.apply(source, collectives, specs)
    return typed_like(joined, tensor), [spec.shape[0] for spec in specs]


def _check_joinable(specs: list[TensorSpec]) -> None:
    def describe(spec: TensorSpec) -> str:
        return f"{spec.dtype} of shape {spec.shape} on the {'CPU' if spec.on_host else 'device'}"

    first = specs[0]
    for rank, spec in enumerate(specs):
        if not spec.shape:
            raise DistributedError(f"gather_tensors joins rows, but rank {rank} gave a 0-d tensor. Pass t[None].")
        if (spec.shape[1:], spec.dtype, spec.on_host) != (first.shape[1:], first.dtype, first.on_host):
            raise DistributedError(
                f"gather_tensors cannot join rank 0's {describe(first)} with rank {rank}'s {describe(spec)}. "
                "Only the first dimension may differ: give every rank's tensor the same dtype, device and other sizes."
            )


def gather_tensors(t: Tensor) -> Tensor:
    """Join every rank's `t` by rows, in rank order. Every rank must call this.

    Gradients flow back, summed over the ranks, so every rank must run the backward pass too. In a Learner's dummy
    batch a rank adds no rows.

    Args:
        t: This rank's rows. Their number may differ between the ranks, or be 0; the other sizes, the dtype and the kind
            of device may not.

    Returns:
        The joined tensor, of the type of `t`. In one process, and in a callback that has seen global batches, `t`.

    Example:
        for x, y in DistributedDL(dls.train):
            features = gather_tensors(learn.model(x))  # of the global batch
    """
    if not isinstance(t, Tensor):
        raise TypeError(
            f"gather_tensors takes a tensor, not a {type(t).__name__}. For other things, use gather_objects."
        )
    job = current_job()
    if job is None or gathers.is_needless():
        return t
    collectives = collectives_of(job)
    joined, counts = gather_rows(collectives, t[:0] if collectives.in_dummy_batch and t.ndim else t)
    gathers.warn_if_counted_twice(job, lambda: all(torch.equal(part, t) for part in joined.split(counts)))
    return joined
