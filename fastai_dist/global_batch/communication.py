"""Handles the user's own collectives, such as those of code that was written for DDP.

On the global batch they would count every row N times. So a loss or a module is told that there is no process group,
and is given its slice if it communicates all the same. A callback's `gather_tensors` does nothing.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..common.rows import Partition
from ..compat.patching import replaced_on_this_thread
from ..compat.pytorch.torch_patches import all_gather_replaced, collectives_intercepted, process_group_hidden
from ..coordination import gathers
from ..errors import DistributedError
from ..gathering.tensors import gather_rows
from ..process.collectives import Collectives
from . import context
from .draws import site_of

# Collectives that come from these modules are not the user's.
_ENGINES = ("fastai_dist.", "torch.distributed.fsdp", "torch.distributed.tensor", "torch.distributed.checkpoint")
_WRAPPER_MODULES = ("torch.distributed.", "torch.overrides", "fastai.torch_core", "fastai_dist.compat", __name__)


class Communicates(BaseException):
    """Raised in place of a collective. It is no `Exception`, so that the user's code does not catch it."""

    def __init__(self) -> None:
        self.module: nn.Module | None = site_of("").module  # None for the called code itself


def _is_users_collective() -> bool:
    """Return whether the collective that is being called is the user's, and would add or join the ranks' data."""
    frame: Any = sys._getframe(1)  # noqa: SLF001
    while (name := frame.f_globals.get("__name__", "")).startswith(_WRAPPER_MODULES):
        if frame.f_code.co_name.startswith("broadcast") or name.startswith(_ENGINES[1:]):
            return False
        frame = frame.f_back
    return not name.startswith(_ENGINES)


def _refuse() -> None:
    raise Communicates


@contextmanager
def refusing_collectives() -> Iterator[None]:
    """Hide the process group, and raise `Communicates` at any collective of the user's."""
    with (
        process_group_hidden(),
        collectives_intercepted(lambda: _refuse() if _is_users_collective() else None),
        gathers.decided_by(_refuse),
    ):
        yield


def in_whole_module() -> AbstractContextManager[None]:
    """Return the context for a model's code that runs on the global batch. It sees no process group."""

    def is_whole() -> bool:
        return context.current is None

    return _guarding("The model", is_whole, lambda original: original() and not is_whole())


def in_callback(name: str, has_seen_global_batch: Callable[[], bool]) -> AbstractContextManager[None]:
    """Return the context for a handler of a callback that is not `per_rank`."""

    def is_initialized(original: Callable[[], bool]) -> bool:
        """Hide the process group from torchmetrics, which would add up the ranks by itself."""
        caller = sys._getframe(2).f_globals.get("__name__", "")  # noqa: SLF001
        return original() and not (caller.startswith("torchmetrics.") and has_seen_global_batch())

    return _guarding(name, has_seen_global_batch, is_initialized)


@contextmanager
def _guarding(
    name: str, has_seen_global_batch: Callable[[], bool], is_initialized: Callable[..., bool]
) -> Iterator[None]:
    """Once the code `name` has seen the global batch, refuse its collectives and make its gathers do nothing."""

    def refuse() -> None:
        if has_seen_global_batch() and _is_users_collective():
            raise DistributedError(
                f"{name} has been given the global batch, and calls a collective of torch.distributed, which would "
                "count every row once for each rank. Take the collective out, or set `per_rank = True` on the callback "
                "or the module to have it given slices."
            )

    with (
        replaced_on_this_thread(dist, "is_initialized", is_initialized),
        collectives_intercepted(refuse),
        gathers.decided_by(has_seen_global_batch),
    ):
        yield


class UnevenGathers(TorchFunctionMode):
    """Lets a loss function's all-gathers work on slices of different lengths, and leaves dummy batches out of them."""

    def __init__(self, collectives: Collectives, partition: Partition) -> None:
        super().__init__()
        self._collectives = collectives
        self._partition = partition
        self._is_inside = False

    def call(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call `func` on this rank's slice."""
        with all_gather_replaced(self._gather_parts), self:
            return func(*args, **kwargs)

    def _gather(self, tensor: Tensor) -> tuple[Tensor, list[int]]:
        if not self._partition.rows and len(tensor) % (self._partition.dummy_rows or 1) == 0:
            tensor = tensor[:0]
        self._is_inside = True
        try:
            return gather_rows(self._collectives, tensor)
        finally:
            self._is_inside = False

    def _gather_parts(self, tensor: Tensor) -> tuple[Tensor, ...]:
        if tensor.ndim == 0:
            return gather_rows(self._collectives, tensor[None])[0].unbind()
        joined, counts = self._gather(tensor)
        return tuple(part.clone() for part in joined.split(counts))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        is_plain_call = len(args) == 2 and kwargs.get("group") in (None, dist.group.WORLD)
        if self._is_inside or not is_plain_call or kwargs.get("async_op"):
            return func(*args, **kwargs)
        if name == "all_gather":
            for output, part in zip(args[0], self._gather_parts(args[1].detach())):
                output.data = part
        elif name in ("all_gather_into_tensor", "all_gather_single") and args[0].ndim == args[1].ndim:
            args[0].data = self._gather(args[1].detach())[0]
        else:
            return func(*args, **kwargs)
        return None
