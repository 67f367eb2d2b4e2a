"""Stand-ins for a sharded model and its optimizer, to give to fastai's `save_model` and `load_model`."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor

from ..common.nested import map_tensors, tensors_in
from ..compat.pytorch.torch_internals import local_shard
from ..model import optimizers
from ..model.optimizers import AnyOptimizer
from . import parts
from .allocator import release_pages
from .fsdp import ShardedModel

Cut = Callable[[Tensor, Tensor], Tensor]  # is given a tensor of the model's, and a loaded one that belongs to it


class Saved(NamedTuple):
    """Has a state dict, and no more."""

    state: Any

    def state_dict(self) -> Any:
        return self.state


def for_saving(placement: ShardedModel, model: Any, opt: AnyOptimizer | None, own_part: bool) -> tuple[Saved, Saved]:
    """The model and the optimizer, whole on rank 0's host. With `own_part`, each rank's shards as plain tensors."""
    states = model.state_dict(keep_vars=True), None if opt is None else opt.state_dict()
    if own_part:
        states = map_tensors(lambda tensor: local_shard(tensor).detach(), states)
    else:
        if any(isinstance(tensor, DTensor) for tensor in tensors_in(states)):
            placement.meet("a save of sharded state")
        with placement.job.waiting("the sharded model"):
            states = parts.gather_on_rank0(states, placement.job.rank)
    return Saved(states[0]), Saved(states[1])


def _from_own_part(like: Tensor, rows: Tensor) -> Tensor:
    if not isinstance(like, DTensor) or rows.shape != local_shard(like).shape:
        return rows
    return parts.from_rows(rows.to(local_shard(like).device, copy=True), like.shape, like.device_mesh)


class LoadingModel(NamedTuple):
    """Loads this rank's part of each tensor."""

    model: Any
    cut: Cut

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> object:
        state = copy(state)  # so that the parts are freed before the optimizer's are made
        for name, own in self.model.state_dict().items():
            if isinstance(state.get(name), Tensor):
                state[name] = self.cut(own, state[name])
        return self.model.load_state_dict(state, strict)


class LoadingOptimizer(NamedTuple):
    """Loads this rank's part of each parameter's state."""

    opt: AnyOptimizer
    cut: Cut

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
        part = self.cut(param, loaded)
        return part.clone() if part is loaded else part  # the file is mapped, and may be written again


def for_loading(
    model: Any, opt: AnyOptimizer, own_part: bool, is_mapped: bool
) -> tuple[LoadingModel, LoadingOptimizer]:
    """The model and the optimizer, taking what `for_saving` gave. With `is_mapped`, that lies in a mapped file."""

    def cut(like: Tensor, loaded: Tensor) -> Tensor:
        part = _from_own_part(like, loaded) if own_part else parts.shard_like(like, loaded)
        if is_mapped and part is not loaded:
            release_pages(loaded)
        return part

    return LoadingModel(model, cut), LoadingOptimizer(opt, cut)
