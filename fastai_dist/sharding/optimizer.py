"""Each parameter has one owner, which keeps its optimizer state, steps it, and sends the others the result.

Parameters stay whole, so any optimizer that treats them one by one works as it is, Lamb's norms included.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from fastai.optimizer import Lookahead
from torch import Tensor

from ..model import optimizers
from .base import Sharded


class ShardedOptimizer(Sharded):
    _owners: dict[Tensor, int]

    def enter(self) -> None:
        opt, loads = self.learn.opt, [[0, 0] for _ in range(self.job.world_size)]
        self._owners = {}
        for param in sorted(optimizers.parameters(opt), key=lambda p: -p.numel()):
            kind = int(param.requires_grad)  # frozen ones are balanced by themselves, for when they are unfrozen
            owner = self._owners[param] = min(range(len(loads)), key=lambda rank: loads[rank][kind])
            loads[owner][kind] += param.numel()
            state = optimizers.innermost(opt).state.get(param, {})
            for name in set(state) - set(optimizers.KEPT_ON_CLEAR) if owner != self.job.rank else ():
                del state[name]
        self._drop_slow_weights()

    def _drop_slow_weights(self) -> None:
        """Lookahead keeps a copy of every parameter. With the parameter itself in that place, it does nothing."""
        for params, weights in optimizers.slow_weights(self.learn.opt):
            for index, param in enumerate(params):
                if self._owners.get(param, self.job.rank) != self.job.rank:
                    weights[index] = param.detach()

    def step(self, step: Callable[[], None]) -> None:
        optimizers.state_to_device(self.learn.opt)  # it may have been gathered on the host
        hidden = {param: param.grad for param, owner in self._owners.items() if owner != self.job.rank}
        moved = [p for p in self._owners if p.grad is not None or isinstance(self.learn.opt, Lookahead)]
        for param in hidden:
            param.grad = None
        try:
            step()
        finally:
            for param, grad in hidden.items():
                param.grad = grad
        self._drop_slow_weights()
        with self.job.waiting("the stepped weights"):
            works: list[Any] = [dist.broadcast(param.detach(), self._owners[param], async_op=True) for param in moved]
            for work in works:
                work.wait()

    def leave(self, final: bool = True) -> None:
        opt, job = self.learn.opt, self.job
        if opt is None:
            return
        held = optimizers.innermost(opt).state
        slow = {p: (weights, i) for params, weights in optimizers.slow_weights(opt) for i, p in enumerate(params)}
        outline = {
            index: {name: _outline(param, value) for name, value in held.get(param, {}).items()}
            for index, (param, owner) in enumerate(self._owners.items())
            if owner == job.rank
        }
        outlines = {i: state for part in job.all_gather("the optimizer's state", outline) for i, state in part.items()}
        large = [v for state in outlines.values() for v in state.values() if isinstance(v, Tensor) and v.is_meta]
        on_device = final and self.fit_on_device(large)

        def receive(param: Tensor, own: Any, like: Tensor) -> Tensor:
            mine = self._owners[param] == job.rank
            tensor = own.to(job.backend.comm_device) if mine else torch.empty_like(like, device=job.backend.comm_device)
            dist.broadcast(tensor, self._owners[param])
            return tensor.to(param.device if on_device else "cpu")

        with job.waiting("the optimizer's state"):
            for index, param in enumerate(self._owners):
                for name, value in outlines[index].items():
                    state = held.setdefault(param, {})
                    is_large = isinstance(value, Tensor) and value.is_meta
                    state[name] = receive(param, state.get(name), value) if is_large else value
                if param in slow:
                    weights, place = slow[param]
                    weights[place] = receive(param, weights[place], param)


def _outline(param: Tensor, value: Any) -> Any:
    """Small values go as they are. Of a tensor like the parameter, only the shape goes ahead."""
    if not isinstance(value, Tensor):
        return value
    return value.to("meta") if value.ndim or (value.device == param.device and not value.is_cpu) else value
