"""Proxies of a sharded model and its optimizer, through which fastai's `save_model` and `load_model` work on them."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..common.nested import map_tensors, tensors_in
from ..compat.pytorch.torch_internals import local_shard
from ..model import optimizers
from ..model.optimizers import AnyOptimizer
from . import dtensors
from .allocator import release_pages
from .fsdp import ShardedModel

ShardFunction = Callable[[Tensor, Tensor], Tensor]  # shards a loaded tensor (second) like one of the model's (first)


class SavingProxy(NamedTuple):
    """Gives `save_model` a state dict that was gathered beforehand."""

    state: Any

    def state_dict(self) -> Any:
        return self.state


def for_saving(
    placement: ShardedModel, model: nn.Module, opt: AnyOptimizer | None, local_shards: bool
) -> tuple[SavingProxy, SavingProxy]:
    """Return proxies of the model and the optimizer, gathered on rank 0's host. Every rank must call this.

    With `local_shards` nothing is gathered, and they hold this rank's shards as plain tensors.
    """
    states = model.state_dict(keep_vars=True), None if opt is None else opt.state_dict()
    if local_shards:
        states = map_tensors(lambda tensor: local_shard(tensor).detach(), states)
    else:
        if any(isinstance(tensor, DTensor) for tensor in tensors_in(states)):
            placement.all_gather_object("a save of sharded state")
        with placement.job.waiting("the sharded model"):
            states = dtensors.gather_on_rank0(states, placement.job.rank)
    return SavingProxy(states[0]), SavingProxy(states[1])


def _from_local_shard(like: Tensor, rows: Tensor) -> Tensor:
    if not isinstance(like, DTensor) or rows.shape != local_shard(like).shape:
        return rows
    return dtensors.from_rows(rows.to(local_shard(like).device, copy=True), like.shape, like.device_mesh)


class ModelLoadingProxy(NamedTuple):
    """Loads this rank's part of each tensor."""

    model: nn.Module
    take_shard: ShardFunction

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> object:
        state = copy(state)  # so that the parts are freed before the optimizer's are made
        for name, own in self.model.state_dict().items():
            if isinstance(state.get(name), Tensor):
                state[name] = self.take_shard(own, state[name])
        return self.model.load_state_dict(state, strict)


class OptimizerLoadingProxy(NamedTuple):
    """Loads this rank's part of each parameter's state."""

    opt: AnyOptimizer
    take_shard: ShardFunction

    def load_state_dict(self, state: dict[str, Any]) -> None:
        params = optimizers.parameters(self.opt)
        entries = state["state"]  # fastai's is a list, and torch's a dict
        # The optimizer checks that the file fits, and frees its old state before the new one takes memory.
        self.opt.load_state_dict({**state, "state": {} if isinstance(entries, dict) else [{} for _ in entries]})
        for index in list(entries) if isinstance(entries, dict) else range(len(entries)):
            entries[index] = map_tensors(partial(self._copy, params[index]), entries[index])
        for group, weights in zip(self.opt.param_lists, state.get("slow_weights") or ()):
            for index, param in enumerate(group):
                weights[index] = self._copy(param, weights[index])
        self.opt.load_state_dict(state)
        optimizers.state_to_device(self.opt)

    def _copy(self, param: Tensor, loaded: Tensor) -> Tensor:
        part = self.take_shard(param, loaded)
        return part.clone() if part is loaded else part  # the file is mapped, and may be written again


def for_loading(
    model: nn.Module, opt: AnyOptimizer, local_shards: bool, is_mapped: bool
) -> tuple[ModelLoadingProxy, OptimizerLoadingProxy]:
    """Return proxies that load what `for_saving` wrote. `is_mapped` says that the file is memory-mapped."""

    def take_shard(like: Tensor, loaded: Tensor) -> Tensor:
        part = _from_local_shard(like, loaded) if local_shards else dtensors.shard_like(like, loaded)
        if is_mapped and part is not loaded:
            release_pages(loaded)
        return part

    return ModelLoadingProxy(model, take_shard), OptimizerLoadingProxy(opt, take_shard)
