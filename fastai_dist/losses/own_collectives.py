"""Loss functions that gather from the other ranks by themselves, as those written for DDP do."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..code_search import mentions
from ..compat.torch_patches import all_gather_replaced
from ..gathering.tensors import gather_rows
from ..process.collectives import Collectives
from .tracer import ReductionTracer
from .whole_batch import is_collective

_NAMES = ("all_gather", "all_reduce", "gather_tensors", "gather_objects")


def may_communicate(func: Callable[..., Any]) -> bool:
    """Whether the function's code names a collective."""
    return mentions(func, lambda name: name.startswith(_NAMES))


class OwnCollectivesMode(TorchFunctionMode):
    """Lets a loss function's all-gathers work on slices of different lengths, and leaves dummy batches out of them."""

    def __init__(self, collectives: Collectives, tracer: ReductionTracer) -> None:
        super().__init__()
        self.communicated = False
        self._collectives = collectives
        self._tracer = tracer
        self._is_inside = False

    def call(self, func: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Call `func` on this rank's slice."""
        exchanges = self._collectives.job.exchanges
        with all_gather_replaced(self._gather_parts), self:
            result = func(*args, **kwargs)
        self.communicated |= self._collectives.job.exchanges != exchanges
        return result

    def _gather(self, tensor: Tensor) -> tuple[Tensor, list[int]]:
        self.communicated = True
        if self._collectives.in_dummy_batch and self._tracer.is_from_batch(tensor):
            tensor = tensor[:0]
        self._is_inside = True
        try:
            return gather_rows(self._collectives, tensor)
        finally:
            self._is_inside = False

    def _gather_parts(self, tensor: Tensor) -> tuple[Tensor, ...]:
        if tensor.ndim == 0:
            return self._gather(tensor[None])[0].unbind()
        joined, counts = self._gather(tensor)
        return tuple(part.clone() for part in joined.split(counts))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_inside or not is_collective(func):
            return func(*args, **kwargs)
        self.communicated = True
        name = getattr(func, "__name__", "")
        is_plain_call = (
            len(args) == 2 and kwargs.get("group") in (None, dist.group.WORLD) and not kwargs.get("async_op")
        )
        if is_plain_call and name == "all_gather":
            for output, part in zip(args[0], self._gather_parts(args[1].detach())):
                output.data = part
        elif is_plain_call and name in ("all_gather_into_tensor", "all_gather_single") and args[0].ndim == args[1].ndim:
            args[0].data = self._gather(args[1].detach())[0]
        else:
            return func(*args, **kwargs)
        return None
