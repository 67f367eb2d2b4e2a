"""Sharding a tensor into a DTensor, and gathering it again. As in FSDP2, a rank's shard is a range of rows."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from ..common.nested import map_tensors
from ..compat.pytorch.torch_internals import base_of


def own_rows(count: int, mesh: DeviceMesh) -> slice:
    """Return this rank's rows of a tensor that has `count`. The last ranks may have fewer than the others, or none."""
    size = -(-count // mesh.size())
    start = mesh.get_local_rank() * size
    return slice(min(start, count), min(start + size, count))


def from_rows(rows: Tensor, shape: torch.Size, mesh: DeviceMesh) -> DTensor:
    """Return the DTensor of this `shape` whose local shard is `rows`."""
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(rows, mesh, [Shard(0)], shape=shape, stride=stride)


def shard(whole: Tensor, mesh: DeviceMesh, device: torch.device) -> DTensor:
    """Return a DTensor with a copy of this rank's rows of `whole`. No other row is read."""
    rows = whole.detach()[own_rows(len(whole), mesh)]
    return from_rows(rows.to(device, copy=True, memory_format=torch.contiguous_format), whole.shape, mesh)


def shard_like(like: Tensor, tensor: Tensor) -> Tensor:
    """Shard `tensor` if `like` is a DTensor of its shape, and otherwise return it as it is."""
    if not isinstance(like, DTensor) or isinstance(tensor, DTensor) or tensor.shape != like.shape:
        return tensor
    return shard(tensor, like.device_mesh, like.to_local().device)


def gather(tensor: Tensor) -> Tensor:
    """All-gather a DTensor, and return any other tensor as it is. Every rank must call this.

    Uneven shards are padded, and torch returns a view of that. fastai's `zero_grad` fails on a gradient that is a view.
    """
    if not isinstance(tensor, DTensor):
        return tensor
    with torch.no_grad():
        whole = cast(DTensor, tensor.detach()).full_tensor()
        return whole if base_of(whole) is None else whole.clone()


def gather_on_rank0(state: Any, rank: int) -> Any:
    """Return `state` with whole host tensors on rank 0, and empty ones elsewhere. Every rank must call this."""
    done: dict[int, Tensor] = {}  # tied weights are gathered once, and stay tied

    def on_host(tensor: Tensor) -> Tensor:
        if id(tensor) not in done:
            whole = gather(tensor).detach()
            done[id(tensor)] = whole.cpu() if rank == 0 else torch.empty(0, dtype=whole.dtype)
        return done[id(tensor)]

    return map_tensors(on_host, state)
