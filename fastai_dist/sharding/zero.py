"""`shard="optimizer"`, as in ZeRO stage 1: one rank keeps a parameter's optimizer state, steps it, and broadcasts it.

Parameters stay whole, so any optimizer that treats them one by one works as it is, Lamb's norms included. If no
callback may read a gradient, the reducer gives it to its owner only, so a step moves the bytes of one all-reduce.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from fastai.learner import Learner
from fastai.optimizer import Lookahead
from torch import Tensor

from ..compat.pytorch.torch_internals import foreach_copy_
from ..errors import OutOfStepError
from ..model import optimizers
from ..model.buckets import group_by_size
from ..process.collectives import OUT_OF_STEP
from ..process.job import Job
from .sharded import ShardedPlacement

_BUCKET_BYTES = 32 << 20  # bounds the memory that the flat copy takes
_UNBUCKETED_BYTES = 4 << 20  # a tensor of this size is worth a collective of its own, which needs no copy


class ShardedOptimizer(ShardedPlacement):
    """The placement for `shard="optimizer"`. The rank that keeps a parameter's state is its owner."""

    def __init__(self, learn: Learner, job: Job) -> None:
        super().__init__(learn, job)
        self._owners: dict[Tensor, int] = {}

    @property
    def owners(self) -> Mapping[Tensor, int]:
        return self._owners

    def enter(self) -> None:
        """Give each parameter an owner, and drop the state of those that other ranks own."""
        opt = self.learn.opt
        self._owners = _assign_owners(optimizers.parameters(opt), self.job.world_size)
        for param in self._owned_by_others():
            state = optimizers.innermost(opt).state.get(param, {})
            for name in set(state) - set(optimizers.KEPT_ON_CLEAR):
                del state[name]
        self._drop_slow_weights()

    def _owned_by_others(self) -> list[Tensor]:
        return [param for param, owner in self._owners.items() if owner != self.job.rank]

    def _drop_slow_weights(self) -> None:
        """Free Lookahead's copies of other ranks' parameters. Each becomes an alias, so its update is a no-op."""
        for params, weights in optimizers.slow_weights(self.learn.opt):
            for index, param in enumerate(params):
                if self._owners.get(param, self.job.rank) != self.job.rank:
                    weights[index] = param.detach()

    def step(self, step: Callable[[], None]) -> None:
        """Step this rank's parameters, and broadcast each from its owner. Every rank must call this."""
        opt = self.learn.opt
        optimizers.state_to_device(opt)  # it may have been gathered on the host
        changing = [param for param in self._owners if param.grad is not None or isinstance(opt, Lookahead)]
        hidden_grads = {param: param.grad for param in self._owned_by_others()}
        for param in hidden_grads:
            param.grad = None  # so that the optimizer skips it
        try:
            step()
        finally:
            for param, grad in hidden_grads.items():
                param.grad = grad
        self._drop_slow_weights()
        large = [[param] for param in changing if param.nbytes >= _UNBUCKETED_BYTES]
        small = [param for param in changing if param.nbytes < _UNBUCKETED_BYTES]
        with self.job.waiting("the stepped weights"):
            for bucket in (*large, *group_by_size(small, _BUCKET_BYTES, self._owners)):
                self._broadcast([param.detach() for param in bucket], self._owners[bucket[0]])
        self.job.watch_device("the stepped weights")

    def _broadcast(self, tensors: list[Tensor], owner: int) -> None:
        """Overwrite the tensors with the owner's, in one collective."""
        if len(tensors) == 1 and tensors[0].is_contiguous():
            self._broadcast_flat(tensors[0].view(-1), owner)
            return
        sizes = [tensor.numel() for tensor in tensors]
        flat = tensors[0].new_empty(sum(sizes))
        parts = [part.view(tensor.shape) for part, tensor in zip(flat.split(sizes), tensors)]
        if self.job.rank == owner:
            foreach_copy_(parts, tensors)
        self._broadcast_flat(flat, owner)
        if self.job.rank != owner:
            foreach_copy_(tensors, parts)

    def _broadcast_flat(self, flat: Tensor, owner: int) -> None:
        if not (flat.is_cpu and self.job.memory):
            dist.broadcast(flat, owner)
        elif not self.job.memory.broadcast(flat, owner):
            raise OutOfStepError(OUT_OF_STEP)

    def leave(self, final: bool = True) -> None:
        """Give every rank all the state: on the device if `final` and there is room, else on the host."""
        opt = self.learn.opt
        if opt is None:
            return
        states = optimizers.innermost(opt).state
        specs = self._all_gather_specs()
        nbytes = sum(value.nbytes for spec in specs for value in spec.values() if _is_spec(value))
        on_device = final and self.fits_on_every_device(nbytes)
        with self.job.waiting("the optimizer's state"):
            for param, spec in zip(self._owners, specs):
                for name, value in spec.items():
                    state = states.setdefault(param, {})
                    if _is_spec(value):
                        value = self._broadcast_state(param, state.get(name, value), value, on_device)
                    state[name] = value
            for params, weights in optimizers.slow_weights(opt):
                for index, param in enumerate(params):
                    if param in self._owners:
                        weights[index] = self._broadcast_state(param, weights[index], param, on_device)

    def _all_gather_specs(self) -> list[dict[str, Any]]:
        """Return each parameter's state as its owner has it, with meta tensors for those that need a broadcast."""
        states = optimizers.innermost(self.learn.opt).state
        own = {
            index: {name: _value_or_spec(param, value) for name, value in states.get(param, {}).items()}
            for index, (param, owner) in enumerate(self._owners.items())
            if owner == self.job.rank
        }
        by_rank = self.job.all_gather_object("the optimizer's state", own)
        return [by_rank[owner][index] for index, owner in enumerate(self._owners.values())]

    def _broadcast_state(self, param: Tensor, own: Tensor, like: Tensor, on_device: bool) -> Tensor:
        """Broadcast one tensor of a parameter's state. The owner sends `own`; the others allocate as `like`."""
        owner = self._owners[param]
        comm_device = self.job.backend.comm_device
        tensor = own.to(comm_device) if owner == self.job.rank else torch.empty_like(like, device=comm_device)
        dist.broadcast(tensor, owner)
        return tensor.to(param.device if on_device else "cpu")


def _assign_owners(params: list[Tensor], world_size: int) -> dict[Tensor, int]:
    """Give each parameter, largest first, to the rank that has least so far.

    Frozen parameters are balanced separately, so that the shares are even both before and after unfreezing.
    """
    loads = {trainable: [0] * world_size for trainable in (False, True)}
    owners = {}
    for param in sorted(params, key=lambda param: -param.numel()):
        load = loads[param.requires_grad]
        owner = load.index(min(load))
        load[owner] += param.numel()
        owners[param] = owner
    return owners


def _value_or_spec(param: Tensor, value: Any) -> Any:
    """Return a meta tensor for a tensor that has dimensions or is on the device, and any other value as it is."""
    if not isinstance(value, Tensor):
        return value
    on_device = value.device == param.device and not value.is_cpu
    return value.to("meta") if value.ndim or on_device else value


def _is_spec(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_meta
