"""The private and undocumented names of torch that training, loading and saving use."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.utils.data import DataLoader

# Tensors


def local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's part of a DTensor, or an ordinary tensor itself."""
    return tensor if type(tensor) in (Tensor, nn.Parameter) else getattr(tensor, "_local_tensor", tensor)


def base_of(tensor: Tensor) -> Tensor | None:
    """Return the tensor that this one is a view of, if any."""
    return tensor._base


def version_of(tensor: Tensor) -> int:
    """Return a number that grows whenever the tensor is changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def ignoring_subclasses() -> AbstractContextManager[Any]:
    """Return a context in which fastai's tensor types act as plain tensors, at no cost for each operation."""
    return torch._C.DisableTorchFunctionSubclass()


def hidden_from_function_modes() -> AbstractContextManager[Any]:
    """Return a context whose operations no `TorchFunctionMode` sees, and in which fastai's tensor types are plain."""
    return torch._C.DisableTorchFunction()


def all_gather_flat(output: Tensor, tensor: Tensor) -> None:
    """All-gather into one tensor. torch 2.14 deprecates the name that 2.9 has."""
    (getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor)(output, tensor)


# The profiler


def is_profiling() -> bool:
    """Return whether torch.profiler is recording."""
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

_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def in_backward_pass() -> bool:
    """Return whether autograd is running this code, as when activation checkpointing recomputes a forward pass."""
    return bool(torch._C._current_graph_task_id() != -1)


def saving_tensors_plainly() -> AbstractContextManager[Any]:
    """Return a context whose saved tensors are kept, even inside an activation checkpoint."""
    if torch._C._autograd._top_saved_tensors_default_hooks(False) is None:
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def graph_nodes(roots: list[Tensor]) -> Iterator[Node]:
    """Yield the nodes of the autograd graph that a backward pass from `roots` would run."""
    pending = [root.grad_fn for root in roots if root.grad_fn is not None]
    seen = set(pending)
    while pending:
        node = pending.pop()
        yield node
        children = {child for child, _ in node.next_functions if child is not None} - seen
        seen.update(children)
        pending.extend(children)


def function_of(node: Node) -> type | None:
    """Return the `torch.autograd.Function` that made a node; None if an operator did."""
    return getattr(node, "_forward_cls", None)


def tensor_hooks(tensor: Tensor) -> list[dict[int, Any]]:
    """Return the dicts of a tensor's hooks."""
    return [hooks for name in _TENSOR_HOOKS if (hooks := getattr(tensor, name)) is not None]


def gradient_hooks(param: Tensor) -> list[Callable[..., Any]]:
    """Return the hooks that are given a parameter's gradient."""
    return [*(param._backward_hooks or {}).values(), *(param._post_accumulate_grad_hooks or {}).values()]


# Modules

MODULE_CONTENTS = ("_parameters", "_buffers", "_modules")  # the private attributes of a module that are its state


def uncompiled(model: nn.Module) -> nn.Module:
    """Return the module that was given to `torch.compile`, or `model` itself if it is no such wrapper."""
    return getattr(model, "_orig_mod", model)


def uncompiled_name(name: str) -> str:
    """Return the name that a parameter, buffer or submodule has when no part of its model is compiled."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def is_compile_wrapper(module: nn.Module) -> bool:
    """Return whether the module is what `torch.compile(model)` returns."""
    return "_orig_mod" in module._modules


def is_compiled(model: nn.Module) -> bool:
    """Return whether torch.compile has been applied to the model or to a part of it."""
    return any("_orig_mod" in m._modules or m._compiled_call_impl is not None for m in model.modules())


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Return the hooks that run before and after the module's `forward`."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def module_hooks(model: nn.Module) -> Iterator[dict[int, Any]]:
    """Yield the dicts of the forward hooks of a model's modules. TorchScript's are left out."""
    for module in model.modules():
        yield from (vars(module).get(name, {}) for name in ("_forward_pre_hooks", "_forward_hooks"))


def hook_tables(module: nn.Module | None) -> tuple[dict[int, Any], ...]:
    """Return the dicts of a module's forward and backward hooks; for None, those of the global hooks."""
    if module is None:
        table = nn.modules.module
        forward = table._global_forward_pre_hooks, table._global_forward_hooks
        return *forward, table._global_backward_pre_hooks, table._global_backward_hooks
    return module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks


def own_members(module: nn.Module) -> tuple[Iterable[Any], Iterable[nn.Module | None]]:
    """Return a module's own parameters and submodules, of which some may be None. Quicker than its generators."""
    return module._parameters.values(), module._modules.values()


def entry_point(module: nn.Module) -> str:
    """Return the name of the attribute that a call of the module runs: `forward`, unless it is compiled in place."""
    return "forward" if module._compiled_call_impl is None else "_compiled_call_impl"


MODULE_CALL = nn.Module._call_impl.__code__  # its frames have the module in `self`


def plain_attributes(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield a module's attributes, without its parameters, buffers and submodules."""
    return ((name, value) for name, value in vars(module).items() if name not in _MODULE_TABLES)


_MODULE_TABLES = frozenset(vars(nn.Module()))


# DataLoader


def index_sampler(dl: DataLoader[Any]) -> Any:
    """Return what the loader iterates over: its batch sampler or, if it has none, its sampler."""
    return dl._index_sampler


def has_live_iterator(dl: DataLoader[Any]) -> bool:
    """Return whether the loader's persistent workers have been started."""
    return dl._iterator is not None


def reconfigure(dl: DataLoader[Any], **attributes: Any) -> None:
    """Set attributes on a copy of a loader, and detach it from the original's workers.

    A loader refuses `setattr` for its samplers.
    """
    vars(dl).update(attributes, _iterator=None)
