"""FSDP2 for the length of a run. It has no undo, so what it adds to the modules is noted, and taken off again."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import _composable_state
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.overrides import TorchFunctionMode

from ..model import optimizers
from ..process.job import Job
from .base import Sharded


def _remove_hooks(module: nn.Module) -> None:
    """FSDP2's own, some of which it adds only at the first forward pass."""
    tables = [table for name, table in vars(module).items() if "_hooks" in name and isinstance(table, dict)]
    ours = [key for table in tables for key, hook in table.items() if _is_fsdp(getattr(hook, "hook", hook))]
    for table in tables:
        for key in ours:
            table.pop(key, None)


def _is_fsdp(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp")


class _WholeReductions(TorchFunctionMode):
    """Completes a parameter's norm or mean at once, for Lamb and Larc.

    torch 2.9 computes on with each rank's part of a norm, and takes the mean of uneven shards as that of their means.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.mean, torch.mean) and len(args) == 1 and not kwargs and isinstance(args[0], DTensor):
            result = args[0].sum() / args[0].numel()
        else:
            result = func(*args, **(kwargs or {}))
        return result.full_tensor() if isinstance(result, DTensor) and result.ndim == 0 else result


class ShardedModel(Sharded):
    owns_gradients = True

    def __init__(self, learn: Any, job: Job, units: list[nn.Module]) -> None:
        super().__init__(learn, job)
        self.model, self.units = learn.model, units

    def enter(self) -> None:
        model, opt, device = self.model, self.learn.opt, self.job.backend.device
        mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)  # type: ignore[arg-type]
        before = {module: (type(module), set(vars(module))) for module in model.modules()}
        self._places = [(m, name, p) for m in before for name, p in m._parameters.items() if p is not None and p.ndim]
        grads = {param: param.grad for _, _, param in self._places}
        for param in grads:
            param.grad = None
        scalars = {param for param in model.parameters() if not param.ndim}  # cannot be split, so every rank keeps them
        for unit in (*self.units, model):
            own = [param for param in unit.parameters() if param in grads]
            fully_shard(unit, mesh=mesh, reshard_after_forward=True, ignored_params=scalars)
            for param in own:
                param.data = param.new_empty(0)  # the object is kept, so that the user's references to it stay good
        self._added = {module: (kind, set(vars(module)) - names) for module, (kind, names) in before.items()}
        self._shards: dict[Tensor, Any] = {param: module._parameters[name] for module, name, param in self._places}

        def split(param: Tensor, whole: Tensor) -> Tensor:
            if not isinstance(param, DTensor) or whole.shape != param.shape:
                return whole.to(device)
            return distribute_tensor(whole.to(device), mesh, param.placements, src_data_rank=None).clone()

        for param, shard in self._shards.items():
            if (grad := grads.pop(param)) is not None:
                shard.grad = split(shard, grad)
        optimizers.replace_parameters(opt, {id(param): shard for param, shard in self._shards.items()})
        optimizers.map_state(opt, split)

    def step(self, step: Callable[[], None]) -> None:
        with _WholeReductions():
            step()

    @torch.no_grad()
    def leave(self, final: bool = True) -> None:
        opt, shards = self.learn.opt, self._shards
        state = [value for held in optimizers.innermost(opt).state.values() for value in held.values()] if opt else []
        large = [*shards.values(), *(s.grad for s in shards.values()), *state]
        fits = final and self.fit_on_device(
            [t.to_local() for t in large if isinstance(t, DTensor)] * self.job.world_size
        )
        device = self.job.backend.device if fits else torch.device("cpu")

        def join(_: Any, tensor: Tensor) -> Tensor:
            return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).to(device)

        with self.job.waiting("the sharded model"):
            optimizers.map_state(opt, join)
            for param, shard in shards.items():
                param.data = join(param, shard.detach())
                param.requires_grad_(shard.requires_grad)
                param.grad = None if shard.grad is None else join(param, shard.grad)
        optimizers.replace_parameters(opt, {id(shard): param for param, shard in shards.items()})
        for module, name, param in self._places:
            module._parameters[name] = param
        for module, (kind, names) in self._added.items():
            module.__class__ = kind
            _composable_state._module_state_mapping.pop(module, None)
            _remove_hooks(module)
            for name in names:
                vars(module).pop(name, None)
        self.model.to(device)
        self._shards = {}
