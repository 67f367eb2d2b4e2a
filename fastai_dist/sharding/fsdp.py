"""`shard="model"`: FSDP2 shards the weights, the gradients and the optimizer's state."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from fastai.callback import core as fastai_events
from fastai.learner import Learner
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from ..compat.pytorch.sharding_internals import FsdpUndo, ParameterSlot, parameter_slots
from ..errors import DistributedError
from ..model import optimizers, weights
from ..process.job import Job
from . import direct_use, dtensors
from .allocator import releasing_freed_memory
from .outputs import exposing_outputs
from .sharded import ShardedPlacement, add_advice, sharded_models

_CANCELS = tuple(kind for name, kind in vars(fastai_events).items() if name.startswith("Cancel"))


class _GlobalReductions(TorchFunctionMode):
    """All-reduces a sharded parameter's norm or mean as soon as it is computed, for Lamb and Larc.

    torch 2.9 computes on with each rank's part of a norm, and takes the mean of uneven shards as that of their means:
    https://github.com/pytorch/pytorch/issues/162692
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


def mesh_of(job: Job) -> DeviceMesh:
    """Return the device mesh of all the job's ranks."""
    assert dist.group.WORLD is not None
    return DeviceMesh.from_group(dist.group.WORLD, job.backend.device.type)


class ShardedModel(ShardedPlacement):
    """The placement for `shard="model"`, for the length of a run.

    The model gets new DTensor parameters. The user's Parameter objects are kept meanwhile, emptied, and are filled
    and put back on leaving, so that references to them stay valid.
    """

    def __init__(self, learn: Learner, job: Job, units: list[nn.Module]) -> None:
        super().__init__(learn, job)
        self.model: nn.Module = learn.model
        self.units = units
        self.is_unsharded = False  # inside `unsharded`
        self._originals: dict[ParameterSlot, nn.Parameter] = {}
        self._shards: dict[nn.Parameter, nn.Parameter] = {}  # by the user's parameter
        self._undo = FsdpUndo(self.model)
        self._run_stack = ExitStack()
        self._group = dist.group.WORLD

    @property
    def owns_gradients(self) -> bool:
        return not self.is_unsharded

    # Entering and leaving

    def enter(self) -> None:
        """Shard the model, its gradients and its optimizer's state, unless they still are."""
        self._run_stack.enter_context(releasing_freed_memory())
        if not self._shards:
            self.shard()

    def leave(self, final: bool = True) -> None:
        """Gather everything on every rank: on the device if `final` and there is room, else on the host."""
        with self._run_stack:
            self._unshard(final)

    @contextmanager
    def whole(self) -> Iterator[None]:
        """Gather the weights, the gradients and the optimizer's state on every rank's host for a moment."""
        self.all_gather_object("a save or load of sharded state")
        self._unshard(final=False)
        try:
            yield
        finally:
            self.shard()

    def abandon(self) -> None:
        add_advice(sys.exc_info()[1])
        with self._run_stack:
            super().abandon()

    def step(self, step: Callable[[], None]) -> None:
        """Run the optimizer's step on the shards."""
        self._refuse_if_unsharded("train")
        with _GlobalReductions():
            step()

    def _refuse_if_unsharded(self, action: str) -> None:
        if self.is_unsharded:
            raise DistributedError(f"A Learner cannot {action} inside learn.unsharded(). Leave that block first.")

    def shard(self) -> None:
        """Shard the model's parameters, except those that are DTensors already, and apply FSDP2."""
        device = self.job.backend.device
        mesh = mesh_of(self.job)
        self._originals = {}
        original_of: dict[nn.Parameter, nn.Parameter] = {}
        for slot in parameter_slots(self.model):
            param = slot.get()
            if param.ndim == 0:  # it cannot be split, so every rank keeps it
                _set_data(param, param.detach().to(device), None if param.grad is None else param.grad.to(device))
                continue
            if param not in original_of:
                original_of[param] = self._shard_parameter(param, mesh)
            self._originals[slot] = original_of[param]
        self._apply_fsdp(mesh)
        self._shard_optimizer()
        sharded_models[id(self.model)] = self

    def _shard_parameter(self, param: nn.Parameter, mesh: DeviceMesh) -> nn.Parameter:
        """Store this rank's shard of a parameter, and return the emptied Parameter that will hold the whole."""
        if isinstance(param, DTensor):
            original = nn.Parameter(torch.empty(0, dtype=param.dtype), param.requires_grad)
            self._shards[original] = param
            return original
        shard = nn.Parameter(dtensors.shard(param, mesh, self.job.backend.device), param.requires_grad)
        if param.grad is not None:
            shard.grad = dtensors.shard_like(shard, param.grad)
        self._shards[param] = shard
        _set_data(param, param.new_empty(0), None)
        return param

    def _apply_fsdp(self, mesh: DeviceMesh) -> None:
        """Call `fully_shard` on meta placeholders, then put the shards in. FSDP2 adopts them at the first forward."""
        placeholders = {
            param: nn.Parameter(torch.empty(shard.shape, dtype=shard.dtype, device="meta"), shard.requires_grad)
            for param, shard in self._shards.items()
        }
        self._set_parameters(placeholders)
        scalars = {param for param in self.model.parameters() if param.ndim == 0}
        self._undo = FsdpUndo(self.model)
        for unit in (*self.units, self.model):
            with exposing_outputs(unit):
                fully_shard(unit, mesh=mesh, reshard_after_forward=True, ignored_params=scalars)
        self._set_parameters(self._shards)
        self._add_hooks()
        self._undo.record_changes()

    def _add_hooks(self) -> None:
        direct_use.install(self.model, self.units, self.all_gather_object, self.unsharded)

    def _set_parameters(self, replacements: dict[nn.Parameter, nn.Parameter]) -> None:
        for slot, param in self._originals.items():
            slot.set(replacements.get(param, param))

    def _shard_optimizer(self) -> None:
        opt = self.learn.opt
        optimizers.replace_parameters(opt, {id(param): shard for param, shard in self._shards.items()})
        optimizers.map_state(opt, lambda param, value: dtensors.shard_like(param, value).to(self.job.backend.device))

    def _unshard(self, final: bool) -> None:
        self._refuse_if_unsharded("end a fit, or resume one,")
        on_device = final and self.fits_on_every_device(self._shard_bytes() * self.job.world_size)
        device = self.job.backend.device if on_device else torch.device("cpu")
        with self.job.waiting("the sharded model"):
            optimizers.map_state(self.learn.opt, lambda _, tensor: dtensors.gather(tensor).to(device))
            for param, shard in self._shards.items():
                grad = None if shard.grad is None else dtensors.gather(shard.grad).to(device)
                _set_data(param, dtensors.gather(shard).to(device), grad)
                param.requires_grad_(shard.requires_grad)
        optimizers.replace_parameters(self.learn.opt, {id(shard): param for param, shard in self._shards.items()})
        self._set_parameters({})
        self._undo.undo()
        self.model.to(device)
        self._shards = {}
        del sharded_models[id(self.model)]
        gc.collect()  # FSDP2's state holds the shards in reference cycles, and CUDA's allocator does not collect them

    def _shard_bytes(self) -> int:
        """Return the size of this rank's shards of the weights, the gradients and the optimizer's state."""
        tensors = [*self._shards.values(), *(shard.grad for shard in self._shards.values())]
        if self.learn.opt is not None:
            for state in optimizers.innermost(self.learn.opt).state.values():
                tensors.extend(state.values())
        return sum(tensor.to_local().nbytes for tensor in tensors if isinstance(tensor, DTensor))

    # Unsharding temporarily

    def all_gather_object(self, what: str, value: Any = None, no_timeout: bool = False) -> list[Any]:
        """All-gather `value`. Called ahead of a collective, it gives a rank that comes alone an error, not a hang."""
        if dist.group.WORLD is not self._group:
            raise DistributedError("The model is sharded, and its process group is gone. Call teardown_distrib last.")
        return self.job.all_gather_object(what, value, no_timeout)

    @contextmanager
    def unsharded(self) -> Iterator[None]:
        """All-gather the weights onto every rank's device. On exit, the shards take rank 0's changes to them."""
        if self.is_unsharded:
            yield
            return
        self.all_gather_object("learn.unsharded()")
        trainable = {param: shard.requires_grad for param, shard in self._shards.items()}
        with self._with_plain_parameters(dtensors.gather):
            try:
                yield
            except _CANCELS:  # the other ranks are told of it at the end of the event, so they must get there
                self._copy_back_to_shards(trainable)
                raise
            self._copy_back_to_shards(trainable)

    @contextmanager
    def unsharded_on_rank0(self) -> Iterator[None]:
        """Gather the weights onto rank 0's host, only to read. Every rank must enter; the others get empty ones."""
        if self.is_unsharded:
            yield
            return
        self.all_gather_object("an export of the sharded model")
        with self._with_plain_parameters(partial(dtensors.gather_on_rank0, rank=self.job.rank)):
            self.model.cpu()
            yield

    def with_empty_weights(self) -> AbstractContextManager[None]:
        """Return a context in which the parameters have their full shapes but no memory. A rank may enter it alone."""
        device = self.job.backend.device
        return self._with_plain_parameters(
            lambda shard: torch.zeros((), dtype=shard.dtype, device=device).expand(shard.shape)
        )

    @contextmanager
    def _with_plain_parameters(self, gather: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Suspend FSDP2, and put the user's Parameters back with `gather(shard)` as their data."""
        in_place = {slot: slot.get() for slot in self._originals}  # within a forward pass, some are not the shards
        with releasing_freed_memory(), self._undo.suspended():
            try:
                with self.job.waiting("the sharded model"):
                    for param, shard in self._shards.items():
                        _set_data(param, gather(shard), None)
                        param.requires_grad_(shard.requires_grad)
                self._set_parameters({})
                self.is_unsharded = True
                yield
            finally:
                for param in self._shards:
                    _set_data(param, param.new_empty(0), None)
                if self.is_unsharded:
                    self.model.to(self.job.backend.device)  # the buffers, if they have been moved
                self.is_unsharded = False
                for slot, param in in_place.items():
                    slot.set(param)
                self._shard_optimizer()  # it may have been made just now

    @torch.no_grad()
    def _copy_back_to_shards(self, was_trainable: dict[nn.Parameter, bool]) -> None:
        """Copy the whole weights to the shards, after broadcasting rank 0's if the ranks' differ."""
        is_intact = all(
            slot.get() is param and param.shape == self._shards[param].shape for slot, param in self._originals.items()
        )
        wholes = list(self._shards)
        checksum = weights.digest_replicated(wholes) if is_intact else None
        checksums = self.all_gather_object("the end of learn.unsharded()", checksum, no_timeout=True)
        if None in checksums:
            raise DistributedError(
                "A parameter was replaced or resized inside learn.unsharded(), which keeps only changes of values. "
                "Change the model's structure before it is sharded."
            )
        if len(set(checksums)) > 1:
            weights.broadcast(wholes, self.job)
        for param, shard in self._shards.items():
            assert isinstance(shard, DTensor)
            shard.to_local().copy_(param[dtensors.own_rows(len(param), shard.device_mesh)])
            if param.requires_grad != was_trainable[param]:
                shard.requires_grad_(param.requires_grad)


def _set_data(param: nn.Parameter, data: Tensor, grad: Tensor | None) -> None:
    """Give a Parameter object other contents, which may be on another device."""
    param.grad = None
    param.data = data
    param.grad = grad
