"""The boundary between slices and the global batch: `gather` and `split`, with gradients of any order.

One convention makes the average of the ranks' gradients right for every parameter, whether it was used on slices, on
the global batch, or on both: a whole tensor has its true gradient on every rank, and a slice has N times its true one.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor
from torch.autograd.graph import Node

from ..common import pickling
from ..common.nested import map_leaves, plain, tensor_leaves, typed_like
from ..common.rows import DUMMY_ROWS, EACH, Partition, PartLayout, Sliced, join_parts, map_parts, parts_of, take_part
from ..compat.pytorch.torch_internals import function_of
from ..errors import DistributedError
from ..process.collectives import Collectives
from ..process.timing import profiled
from .tensors import TensorSpec, all_gather_tensors

Exchange = Callable[[str, Any], list[Any]]  # an all-gather of small objects
Parts = Sequence[Sequence[Tensor]]  # some tensors for each rank
_LARGE = 64 << 20  # bytes of a rank's slice, from which the free memory is looked up
_COPIES = 3  # of a gathered value: the ranks' parts, the joined tensor, and its gradient
ADVICE = (
    "If that code is right on a slice of the batch, declare so: `per_rank = True` on a module, a callback, a hook or a "
    "transform, and `batch_reduction` on a loss or a metric."
)


class _Gather(torch.autograd.Function):
    """Makes all the ranks' tensors, which have been received already, depend on this rank's."""

    @staticmethod
    def forward(ctx: Any, collectives: Collectives, received: Parts, *own: Tensor) -> tuple[Tensor, ...]:
        ctx.collectives = collectives
        ctx.lengths = [len(tensors) for tensors in received]
        return tuple(tensor.detach() for tensors in received for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        own = _Split.apply(ctx.collectives, ctx.lengths, *grads)
        return None, None, *(grad * ctx.collectives.world_size for grad in own)


class _Split(torch.autograd.Function):
    """Picks this rank's tensors out of all the ranks'. Its backward pass is an all-gather."""

    @staticmethod
    def forward(ctx: Any, collectives: Collectives, lengths: list[int], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.collectives = collectives
        ctx.specs = _by_rank([TensorSpec.of(tensor) for tensor in tensors], lengths)
        return tuple(tensor.clone() for tensor in _by_rank(tensors, lengths)[collectives.rank])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        received = all_gather_tensors(ctx.collectives, "the gradients of a divided module's input", grads, ctx.specs)
        everyone = _Gather.apply(ctx.collectives, received, *grads)
        return None, None, *(grad / ctx.collectives.world_size for grad in everyone)


def _by_rank(items: Sequence[Any], lengths: Sequence[int]) -> list[list[Any]]:
    remaining = iter(items)
    return [[next(remaining) for _ in range(length)] for length in lengths]


def is_boundary(node: Node) -> bool:
    """Return whether a node of an autograd graph leads from the global batch to slices, or back."""
    return function_of(node) in (_Gather, _Split)


def as_slice(collectives: Collectives, tensor: Tensor) -> Tensor:
    """Prepare a whole tensor without rows for code that runs on slices, so that its gradient is averaged."""
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor
    size = collectives.world_size
    return typed_like(_Split.apply(collectives, [1] * size, *[plain(tensor)] * size)[0], tensor)


def sum_over_ranks(collectives: Collectives, what: str, values: Tensor) -> Tensor:
    """Return the sum of the ranks' flat `values`, as a whole tensor with a gradient. Every rank must call this.

    On a GPU the host does not wait.
    """
    table = collectives.all_gather(what, values.detach())
    return torch.stack(_Gather.apply(collectives, [[row] for row in table], values)).sum(0)


def even_partition(collectives: Collectives, total: int) -> Partition:
    """Return how `total` rows are split among the ranks, as a loader's batch is."""
    return Partition.even(total, collectives.rank, collectives.world_size, collectives.shares)


def split(collectives: Collectives, value: Any, sliced: Sliced) -> Any:
    """Return this rank's slice of a whole value. A rank without rows gets the first ones, as a dummy.

    Only the backward pass communicates.
    """
    partition = sliced.partition
    spans = [partition.span(rank) or range(min(DUMMY_ROWS, partition.total)) for rank in range(collectives.world_size)]
    taken: set[int] = set()

    def split_part(part: Any, kind: PartLayout) -> Any:
        pieces = [take_part(part, kind, span, partition.total) for span in spans]
        own = pieces[partition.rank]
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensor_leaves(part)):
            tensors = [[plain(tensor) for tensor in tensor_leaves(piece)] for piece in pieces]
            flat = [tensor for of_rank in tensors for tensor in of_rank]
            own = _refill(own, _Split.apply(collectives, list(map(len, tensors)), *flat))
        if isinstance(part, Tensor) and own is not part:
            vars(own).update(vars(part))
        taken.update(map(id, tensor_leaves(own)))
        return own

    value = map_parts(split_part, value, sliced.layout)
    return map_leaves(lambda x: as_slice(collectives, x) if isinstance(x, Tensor) and id(x) not in taken else x, value)


def _refill(value: Any, tensors: Sequence[Tensor]) -> Any:
    """Return `value` with its tensors replaced by `tensors`, which take their subclasses."""
    remaining = iter(tensors)
    return map_leaves(lambda leaf: typed_like(next(remaining), leaf) if isinstance(leaf, Tensor) else leaf, value)


class _SliceHeader(NamedTuple):
    """What a rank tells the others of its slice, ahead of the tensors."""

    rows: int
    specs: list[list[TensorSpec]]  # for each part
    pickled: list[bytes | None]  # for each part that is no tensor: a pickle of it, with empty tensors
    free_bytes: int | None

    def restore(self, index: int, tensors: Sequence[Tensor], device: torch.device) -> Any:
        """Return the rank's slice of part `index`, given the tensors that were received for it."""
        pickled = self.pickled[index]
        return tensors[0] if pickled is None else _refill(pickling.loads(pickled, device), tensors)


class Gathered(NamedTuple):
    """The result of `gather`."""

    value: Any
    nbytes: int


@profiled("gathering the global batch")
def gather(collectives: Collectives, exchange: Exchange, what: str, value: Any, sliced: Sliced) -> Gathered:
    """Join the ranks' slices into the whole value. Every rank must call this. `what` is for error messages."""
    backend = collectives.job.backend
    parts = parts_of(value, sliced.layout)
    own = [[plain(tensor) for tensor in tensor_leaves(part)] for part, _ in parts]
    flat = [tensor for tensors in own for tensor in tensors]
    is_large = sum(tensor.nbytes for tensor in flat) > _LARGE
    specs = [[TensorSpec.of(tensor) for tensor in tensors] for tensors in own]
    pickled = [None if isinstance(part, Tensor) else pickling.dumps(map_leaves(_emptied, part)) for part, _ in parts]
    own_header = _SliceHeader(sliced.partition.rows, specs, pickled, _free_bytes(flat[0].device) if is_large else None)
    headers: list[_SliceHeader] = exchange("a gather", own_header)
    if len({len(header.specs) for header in headers}) > 1:
        raise _cannot_join(what, "they have different fields")

    specs_by_rank = [[spec for specs in header.specs for spec in specs] for header in headers]
    nbytes = sum(spec.nbytes for specs in specs_by_rank for spec in specs)
    _check_memory(what, nbytes, headers)
    received = all_gather_tensors(collectives, "the global batch", flat, specs_by_rank)
    by_part = zip(*(_by_rank(tensors, list(map(len, h.specs))) for tensors, h in zip(received, headers)))

    wholes = []
    for index, ((part, kind), tensors) in enumerate(zip(parts, by_part)):
        if torch.is_grad_enabled() and any(spec.requires_grad for h in headers for spec in h.specs[index]):
            tensors = _with_gradients(collectives, tensors, own[index])
        pieces = [header.restore(index, of_rank, backend.device) for header, of_rank in zip(headers, tensors)]
        try:
            joined = join_parts(pieces, kind, [header.rows for header in headers])
        except (RuntimeError, ValueError) as error:
            raise _cannot_join(what, str(error).rstrip(".")) from None
        wholes.append(joined if kind is EACH else typed_like(joined, part))
    remaining = iter(wholes)
    return Gathered(map_parts(lambda part, kind: next(remaining), value, sliced.layout), nbytes)


def _emptied(leaf: Any) -> Any:
    return typed_like(torch.empty(0), leaf) if isinstance(leaf, Tensor) else leaf


def _with_gradients(collectives: Collectives, received: Parts, own: list[Tensor]) -> Parts:
    """Connect the received tensors to this rank's autograd graph.

    A rank whose own tensors need no gradient still has to take part in the others' backward pass.
    """
    if not any(tensor.requires_grad for tensor in own):
        own = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in own]
    return _by_rank(_Gather.apply(collectives, received, *own), list(map(len, received)))


def _check_memory(what: str, nbytes: int, headers: list[_SliceHeader]) -> None:
    free = min((header.free_bytes for header in headers if header.free_bytes is not None), default=None)
    if free is not None and nbytes * _COPIES > free:
        raise DistributedError(
            f"{what} needs the global batch, which takes about {nbytes * _COPIES >> 20} MiB on each rank, and one has "
            f"{free >> 20} MiB free. {ADVICE} Otherwise lower bs."
        )


def _cannot_join(what: str, reason: str) -> DistributedError:
    return DistributedError(
        f"{what} needs the global batch, but the ranks' slices cannot be joined: {reason}. Batches that are "
        f"presharded, or that come whole from a batch sampler, need one shape for that. {ADVICE}"
    )


def _free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
