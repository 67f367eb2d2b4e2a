"""The fixed weights that a dry run uses in place of the real ones.

They depend on a tensor's name and shape alone. So a dry run gives the same whether the real weights are unseeded, half
trained or sharded. A checkpoint holds what they gave, so later releases must make the same.
"""

import math
import zlib

import numpy as np
import torch
from torch import Tensor

_ROW_SHIFT = 7
_LARGE_TENSOR = 1 << 16  # elements
_LARGE_MODEL = 1 << 26


def install(tensors: dict[str, Tensor], device: torch.device | None) -> list[Tensor]:
    """Point each tensor's `data` at fixed values. Its own memory is not touched, and a `Snapshot` points it back.

    The large matrices of a large model become views with overlapping rows, which take next to no memory, and get no
    gradient. Those are returned: nothing may be written to them.
    """
    is_large_model = sum(tensor.numel() for tensor in tensors.values()) > _LARGE_MODEL
    views = []
    for name, tensor in tensors.items():
        if not tensor.is_floating_point():  # a permutation, say
            tensor.data = tensor.detach().flatten().sort().values.view(tensor.shape)
            continue
        values = _values(name, tensor, device or tensor.device)
        if is_large_model and tensor.ndim > 1 and tensor.numel() > _LARGE_TENSOR:
            tensor.data = values
            tensor.requires_grad_(False)
            views.append(tensor)
        else:
            tensor.data = values.clone(memory_format=torch.contiguous_format)
    return views


def _values(name: str, like: Tensor, device: torch.device) -> Tensor:
    """Return numbers of a size that keeps a deep network's activations finite, and its rounding errors from growing."""
    generator = np.random.RandomState(zlib.crc32(name.encode()))
    if like.ndim < 2:
        low, high = (-0.2, 0.6) if "bias" in name.rpartition(".")[2] else (0.3, 0.7)
        return torch.from_numpy(generator.uniform(low, high, like.numel())).to(device, like.dtype).view(like.shape)
    fan_in = max(1, math.prod(like.shape[1:]))
    numbers = generator.uniform(-1, 1, fan_in + _ROW_SHIFT * len(like)) * math.sqrt(3 / fan_in)
    strides = [math.prod(like.shape[dim + 1 :]) for dim in range(1, like.ndim)]
    return torch.from_numpy(numbers).to(device, like.dtype).as_strided(like.shape, (_ROW_SHIFT, *strides))
