"""The private and undocumented names of torch that training, loading and saving use."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader

# Tensors


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, or an ordinary tensor itself."""
    return tensor if type(tensor) in (Tensor, nn.Parameter) else getattr(tensor, "_local_tensor", tensor)


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of, if any."""
    return tensor._base


def version_of(tensor: Tensor) -> int:
    """A number that grows whenever the tensor is changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def ignoring_subclasses() -> AbstractContextManager[Any]:
    """A context in which fastai's tensor types act as plain tensors, at no cost for each operation."""
    return torch._C.DisableTorchFunctionSubclass()


def all_gather_flat(output: Tensor, tensor: Tensor) -> None:
    """All-gather into one tensor. torch 2.14 deprecates the name that 2.9 has."""
    (getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor)(output, tensor)


# The profiler


def is_profiling() -> bool:
    """Whether torch.profiler is recording."""
    return torch.autograd.profiler._is_profiler_enabled


# Optimizer kernels

foreach_add_ = torch._foreach_add_
foreach_addcdiv_ = torch._foreach_addcdiv_
foreach_addcmul_ = torch._foreach_addcmul_
foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch._foreach_mul_
foreach_sqrt = torch._foreach_sqrt
foreach_zero_ = torch._foreach_zero_
fused_adam_ = torch._fused_adam_
fused_adamw_ = torch._fused_adamw_


# Batch norm. The first two kernels exist on every device, and the rest on CUDA only.

BatchNorm = nn.modules.batchnorm._BatchNorm
batch_norm_update_stats = torch.batch_norm_update_stats
native_batch_norm_backward = torch.ops.aten.native_batch_norm_backward
batch_norm_stats = torch.batch_norm_stats
batch_norm_gather_stats_with_counts = torch.batch_norm_gather_stats_with_counts
batch_norm_elemt = torch.batch_norm_elemt
batch_norm_backward_reduce = torch.batch_norm_backward_reduce
batch_norm_backward_elemt = torch.batch_norm_backward_elemt


# Autograd


def in_backward_pass() -> bool:
    """Whether autograd is running this code, as it does when activation checkpointing recomputes a forward pass."""
    return bool(torch._C._current_graph_task_id() != -1)


def backward_may_reach(roots: list[Tensor], parameter_ids: set[int]) -> bool:
    """Whether a backward pass from `roots` can give a gradient to one of these parameters. Walks the graph."""
    pending: list[Any] = [root.grad_fn for root in roots if root.grad_fn is not None]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if id(getattr(node, "variable", None)) in parameter_ids:
            return True
        if type(node).__name__ == "CheckpointFunctionBackward":  # its parameters are not in this graph
            return True
        children = {child for child, _ in node.next_functions if child is not None} - seen
        seen.update(children)
        pending.extend(children)
    return False


# Modules


def uncompiled(model: nn.Module) -> nn.Module:
    """The module that was given to `torch.compile`, or `model` itself if it is no such wrapper."""
    return getattr(model, "_orig_mod", model)


def uncompiled_name(name: str) -> str:
    """The name that a parameter, buffer or submodule has when no part of its model is compiled."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def is_compile_wrapper(module: nn.Module) -> bool:
    """Whether it is what `torch.compile(model)` returns."""
    return "_orig_mod" in module._modules


def is_compiled(model: nn.Module) -> bool:
    """Whether torch.compile has been applied to the model or to a part of it."""
    return any("_orig_mod" in m._modules or m._compiled_call_impl is not None for m in model.modules())


def forward_hooks(module: nn.Module) -> list[Any]:
    """The hooks that run before and after the module's `forward`."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def plain_attributes(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """A module's attributes, without its parameters, buffers and submodules."""
    return ((name, value) for name, value in vars(module).items() if name not in _MODULE_TABLES)


_MODULE_TABLES = frozenset(vars(nn.Module()))


# DataLoader


def index_sampler(dl: DataLoader[Any]) -> Any:
    """What the loader iterates over: its batch sampler or, if it has none, its sampler."""
    return dl._index_sampler


def has_live_iterator(dl: DataLoader[Any]) -> bool:
    """Whether the loader's persistent workers have been started."""
    return dl._iterator is not None


def reconfigure(dl: DataLoader[Any], **attributes: Any) -> None:
    """Change a copy of a loader, which refuses `setattr` for its samplers, and part it from the original's workers."""
    vars(dl).update(attributes, _iterator=None)
