"""The patches of torch that last for a pass or a part of one. Each affects only the thread that trains."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable_collectives
import torch.nn.functional as F
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from .patching import replaced_on_this_thread

original_batch_norm = F.batch_norm


@contextmanager
def batch_norm_replaced(replacement: Callable[..., Tensor]) -> Iterator[None]:
    """Replace `F.batch_norm`, which every batch-norm layer calls, timm's subclasses too.

    `convert_sync_batchnorm` refuses the CPU, and makes layers that fastai no longer takes for batch norm.
    `replacement` has to check the thread and the model by itself, in a way that torch.compile can trace.
    """
    before = F.batch_norm
    F.batch_norm = replacement
    try:
        yield
    finally:
        F.batch_norm = before


def backward_intercepted(replacement: Callable[..., None]) -> AbstractContextManager[None]:
    """Wrap `torch.autograd.backward`, which `Tensor.backward` calls. No hook can scale a backward pass at its root."""
    return replaced_on_this_thread(torch.autograd, "backward", replacement)


def compiling_in_buckets(bucket_bytes: int) -> AbstractContextManager[None]:
    """Have torch.compile split its graph at the gradient buckets, as it does inside DistributedDataParallel.

    Otherwise the whole backward pass is one node, and no all-reduce can begin before its end.
    """
    stand_in = SimpleNamespace(bucket_bytes_cap=max(bucket_bytes, 1 << 20))  # it refuses less
    return replaced_on_this_thread(DistributedDataParallel, "_get_active_ddp_module", lambda _: stand_in)


def all_gather_replaced(gather: Callable[[Tensor], tuple[Tensor, ...]]) -> AbstractContextManager[None]:
    """Replace the differentiable `all_gather` on the default group. torch's aborts if the ranks' rows differ."""

    def apply(original: Callable[..., Any], group: Any, tensor: Tensor) -> Any:
        return gather(tensor) if group in (None, dist.group.WORLD) else original(group, tensor)

    return replaced_on_this_thread(differentiable_collectives._AllGather, "apply", apply)


def process_group_hidden() -> AbstractContextManager[None]:
    """Have `dist.is_initialized()` say no."""
    return replaced_on_this_thread(dist, "is_initialized", lambda _: False)
