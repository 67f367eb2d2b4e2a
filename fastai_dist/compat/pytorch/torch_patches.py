"""Temporary patches of torch, for the length of an epoch or a part of one."""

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

from ..patching import patched_attributes, replaced, replaced_on_this_thread
from .float32_precision import get_float32_precision, set_float32_precision

original_batch_norm = F.batch_norm


def batch_norm_replaced(replacement: Callable[..., Tensor]) -> AbstractContextManager[None]:
    """Replace `F.batch_norm`, which every batch-norm layer calls, timm's subclasses too.

    `convert_sync_batchnorm` refuses the CPU, and makes layers that fastai no longer takes for batch norm.
    `replacement` has to check the thread and the model by itself, in a way that torch.compile can trace.
    """
    return patched_attributes(F, batch_norm=replacement)


def backward_intercepted(replacement: Callable[..., Any]) -> AbstractContextManager[None]:
    """Wrap the function that both `backward` and `autograd.grad` end in, under whatever name they were imported.

    No hook can scale a backward pass at its root. After the original, `replacement` is given the roots, their
    gradients, `retain_graph`, `create_graph` and the inputs, and `accumulate_grad` as a keyword.
    """
    return replaced_on_this_thread(torch.autograd, "_engine_run_backward", replacement)


def collectives_intercepted(notify: Callable[[], None]) -> AbstractContextManager[None]:
    """Call `notify` ahead of each of torch.distributed's collectives of tensors or objects. All check their input."""

    def check(original: Callable[..., None], *args: Any) -> None:
        notify()
        original(*args)

    return replaced_on_this_thread(dist.distributed_c10d, "_check_single_tensor", check)


def gradient_reads_intercepted(notify: Callable[[], None]) -> AbstractContextManager[None]:
    """Call `notify` ahead of each read of a Parameter's `grad`."""
    stored: Any = Tensor.grad

    def read(param: Tensor) -> Tensor | None:
        notify()
        return stored.__get__(param)

    return replaced(torch.nn.Parameter, "grad", property(read, stored.__set__, stored.__delete__))


@contextmanager
def exact_float32() -> Iterator[None]:
    """Switch off TF32, whose rounding would hide small differences."""
    before = get_float32_precision()
    old_switches = {"matmul_precision": "highest", "cudnn_allow_tf32": False}
    set_float32_precision({name: old_switches.get(name, "ieee") for name in before})
    try:
        yield
    finally:
        set_float32_precision(before)


def compiling_in_buckets(bucket_bytes: int) -> AbstractContextManager[None]:
    """Have torch.compile split its graph at the gradient buckets, as it does inside DistributedDataParallel.

    Otherwise the whole backward pass is one node, and no all-reduce can begin before its end.
    """
    ddp = SimpleNamespace(bucket_bytes_cap=max(bucket_bytes, 1 << 20))  # it refuses less
    return replaced_on_this_thread(DistributedDataParallel, "_get_active_ddp_module", lambda _: ddp)


def all_gather_replaced(gather: Callable[[Tensor], tuple[Tensor, ...]]) -> AbstractContextManager[None]:
    """Replace the differentiable `all_gather` on the default group. torch's aborts if the ranks' rows differ."""

    def apply(original: Callable[..., Any], group: dist.ProcessGroup | None, tensor: Tensor) -> Any:
        return gather(tensor) if group in (None, dist.group.WORLD) else original(group, tensor)

    return replaced_on_this_thread(differentiable_collectives._AllGather, "apply", apply)


def process_group_hidden() -> AbstractContextManager[None]:
    """Have `dist.is_initialized()` return False on this thread."""
    return replaced_on_this_thread(dist, "is_initialized", lambda _: False)
