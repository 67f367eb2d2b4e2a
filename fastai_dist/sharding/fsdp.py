"""`shard="model"`: FSDP2 shards the weights, the gradients and the optimizer's state for the length of a run."""

import gc
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from fastai.learner import Learner
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.overrides import TorchFunctionMode

from ..compat.sharding_internals import FsdpUndo, ParameterSlot, parameter_slots
from ..model import optimizers
from ..process.job import Job
from .sharded import Sharded


class _GlobalReductions(TorchFunctionMode):
    """Completes a sharded parameter's norm or mean over the ranks at once, for Lamb and Larc.

    torch 2.9 computes on with each rank's part of a norm, and takes the mean of uneven shards as that of their means.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        is_mean_of_all = func in (Tensor.mean, torch.mean) and len(args) == 1 and not kwargs
        if is_mean_of_all and isinstance(args[0], DTensor):
            result = args[0].sum() / args[0].numel()
        else:
            result = func(*args, **(kwargs or {}))
        if isinstance(result, DTensor) and result.ndim == 0:
            return result.full_tensor()
        return result


class ShardedModel(Sharded):
    """The placement for `shard="model"`.

    `fully_shard` puts new DTensor parameters in the model. The user's Parameter objects are kept meanwhile, emptied,
    and are filled and put back on leaving, so that references to them stay valid.
    """

    owns_gradients = True

    def __init__(self, learn: Learner, job: Job, units: list[nn.Module]) -> None:
        super().__init__(learn, job)
        self.model: nn.Module = learn.model
        self.units = units
        self._originals: dict[ParameterSlot, nn.Parameter] = {}
        self._shards: dict[nn.Parameter, nn.Parameter] = {}  # by the user's parameter
        self._undo = FsdpUndo(self.model)

    def enter(self) -> None:
        """Shard the model, its gradients and its optimizer's state."""
        self._originals = {slot: slot.get() for slot in parameter_slots(self.model) if slot.get().ndim}
        grads = {param: param.grad for param in self._originals.values()}
        for param in grads:
            param.grad = None
        self._apply_fsdp()
        for param, shard in self._shards.items():
            grad = grads.pop(param)
            if grad is not None:
                shard.grad = self._shard_like(shard, grad)
        optimizers.replace_parameters(self.learn.opt, {id(param): shard for param, shard in self._shards.items()})
        optimizers.map_state(self.learn.opt, self._shard_like)

    def _apply_fsdp(self) -> None:
        device = self.job.backend.device
        assert dist.group.WORLD is not None
        mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)
        # A 0-d parameter cannot be split, so every rank keeps it. FSDP2 does not move what it is told to ignore.
        scalars = {param for param in self.model.parameters() if param.ndim == 0}
        for param in scalars:
            _set_data(param, param.detach().to(device), None if param.grad is None else param.grad.to(device))
        originals = set(self._originals.values())
        self._undo = FsdpUndo(self.model)
        for unit in (*self.units, self.model):
            replaced = [param for param in unit.parameters() if param in originals]
            fully_shard(unit, mesh=mesh, reshard_after_forward=True, ignored_params=scalars)
            for param in replaced:
                param.data = param.new_empty(0)
        self._undo.note_changes()
        self._shards = {param: slot.get() for slot, param in self._originals.items()}

    def _shard_like(self, param: Tensor, full: Tensor) -> Tensor:
        """This rank's part of a tensor that has the parameter's shape. Any other tensor stays whole."""
        full = full.to(self.job.backend.device)
        if not isinstance(param, DTensor) or full.shape != param.shape:
            return full
        part = distribute_tensor(full, param.device_mesh, param.placements, src_data_rank=None)
        return part.clone()  # a view would keep the full tensor alive

    def step(self, step: Callable[[], None]) -> None:
        """Run the optimizer's step on the shards."""
        with _GlobalReductions():
            step()

    @torch.no_grad()
    def leave(self, final: bool = True) -> None:
        """Gather everything on every rank: on the device if `final` and there is room, else on the host."""
        on_device = final and self.fits_on_every_device(self._shard_bytes() * self.job.world_size)
        device = self.job.backend.device if on_device else torch.device("cpu")
        with self.job.waiting("the sharded model"):
            self._gather(device)
        optimizers.replace_parameters(self.learn.opt, {id(shard): param for param, shard in self._shards.items()})
        for slot, param in self._originals.items():
            slot.set(param)
        self._undo.undo()
        self.model.to(device)
        self._shards = {}
        gc.collect()  # FSDP2's state holds the shards in reference cycles, and CUDA's allocator does not collect them

    def _shard_bytes(self) -> int:
        """The size of this rank's parts of the weights, the gradients and the optimizer's state."""
        tensors = [*self._shards.values(), *(shard.grad for shard in self._shards.values())]
        if self.learn.opt is not None:
            for state in optimizers.innermost(self.learn.opt).state.values():
                tensors.extend(state.values())
        return sum(tensor.to_local().nbytes for tensor in tensors if isinstance(tensor, DTensor))

    def _gather(self, device: torch.device) -> None:
        """All-gather the optimizer's state in place, and the weights and gradients into the user's parameters."""

        def gathered(tensor: Tensor) -> Tensor:
            return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).to(device)

        optimizers.map_state(self.learn.opt, lambda _, tensor: gathered(tensor))
        for param, shard in self._shards.items():
            _set_data(param, gathered(shard.detach()), None if shard.grad is None else gathered(shard.grad))
            param.requires_grad_(shard.requires_grad)


def _set_data(param: nn.Parameter, data: Tensor, grad: Tensor | None) -> None:
    """Give a Parameter object other contents, which may be on another device."""
    param.data = data
    param.grad = grad
