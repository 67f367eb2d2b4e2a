"""Cutting tensors into the ranks' parts and joining them again. As in FSDP2, a part is a range of rows."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from ..common.nested import map_tensors
from ..compat.pytorch.torch_internals import base_of


def own_rows(count: int, mesh: DeviceMesh) -> slice:
    """This rank's rows of a tensor that has `count`. The last ranks may have fewer than the others, or none."""
    size = -(-count // mesh.size())
    start = mesh.get_local_rank() * size
    return slice(min(start, count), min(start + size, count))


def from_rows(rows: Tensor, shape: torch.Size, mesh: DeviceMesh) -> DTensor:
    """The sharded tensor of which this rank has these rows."""
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(rows, mesh, [Shard(0)], shape=shape, stride=stride)


def shard(whole: Tensor, mesh: DeviceMesh, device: torch.device) -> DTensor:
    """A copy of this rank's part of a tensor. No other row is read."""
    rows = whole.detach()[own_rows(len(whole), mesh)]
    return from_rows(rows.to(device, copy=True, memory_format=torch.contiguous_format), whole.shape, mesh)


def shard_like(like: Tensor, tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, if `like` is sharded and has its shape. Any other tensor is returned as it is."""
    if not isinstance(like, DTensor) or isinstance(tensor, DTensor) or tensor.shape != like.shape:
        return tensor
    return shard(tensor, like.device_mesh, like.to_local().device)


def gather(tensor: Tensor) -> Tensor:
    """The whole of a tensor, on every rank.

    Uneven parts are padded, and torch returns a view of that. fastai's `zero_grad` fails on a gradient that is a view.
    """
    if not isinstance(tensor, DTensor):
        return tensor
    with torch.no_grad():
        whole = cast(DTensor, tensor.detach()).full_tensor()
        return whole if base_of(whole) is None else whole.clone()


def gather_on_rank0(state: Any, rank: int) -> Any:
    """`state` with its tensors whole and on the host, on rank 0. Other ranks hold one at a time, and get empty ones."""
    done: dict[int, Tensor] = {}  # tied weights are gathered once, and stay tied

    def on_host(tensor: Tensor) -> Tensor:
        if id(tensor) not in done:
            whole = gather(tensor).detach()
            done[id(tensor)] = whole.cpu() if rank == 0 else torch.empty(0, dtype=whole.dtype)
        return done[id(tensor)]

    return map_tensors(on_host, state)
