"""Calling a loss function on the global batch, on every rank.

A loss may also read tensors that are not among its arguments: class weights, MixUp's coefficients, a VAE's latents.
Each is made global when the loss first touches it. So all ranks run just the operations that one process would.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..compat.torch_internals import base_of, ignoring_subclasses, version_of
from ..gathering.batches import BatchGather, Layouts, concatenate, is_multiple, joinable_dims
from ..gathering.tensors import TensorSpec, all_gather_tensors, gather_tensors
from ..nested import plain, tensors_in, typed_like
from ..process.collectives import Collectives
from .tracer import ReductionTracer

_WHAT = "a tensor that the loss function reads"


class OwnCollective(BaseException):
    """Stops a loss function that turns out to gather from the other ranks by itself. It must be given a slice."""


def is_collective(func: Any) -> bool:
    """Whether a function that a TorchFunctionMode sees communicates with other ranks."""
    return func is gather_tensors or "c10d" in (getattr(func, "__module__", None) or "")


@dataclass
class Behaviour:
    """What the calls of one loss function have shown."""

    func: Any  # kept alive, so that no other takes its id
    is_new: bool = True  # it has not been called yet
    communicates: bool = False
    failure: str = ""  # why it cannot be called on the global batch


@dataclass
class LossMemory:
    """What has been learnt about the loss in the earlier batches of a fit."""

    layouts: Layouts = field(default_factory=Layouts)
    replicated: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)  # tensors, with their versions
    parameters: dict[int, Tensor] = field(default_factory=dict)  # those that the loss has used, by id
    needs_tracing: bool = False  # it takes more from the forward pass than the predictions
    _behaviours: dict[int, Behaviour] = field(default_factory=dict)

    def behaviour_of(self, func: Any) -> Behaviour:
        """The record for a loss function. A method is a new object at each look-up, so its owner is the key."""
        owner = getattr(func, "__self__", func)
        return self._behaviours.setdefault(id(owner), Behaviour(owner))


class _Summary(NamedTuple):
    """What the ranks compare of a tensor, to tell whether all have the same."""

    spec: TensorSpec
    is_from_batch: bool
    checksums: list[float]


class WholeBatchMode(TorchFunctionMode):
    """Replaces each tensor that a loss function reads, and that is this rank's own, with the global batch's."""

    def __init__(
        self,
        collectives: Collectives,
        gather: BatchGather,
        tracer: ReductionTracer,
        memory: LossMemory,
        weigh: Callable[[Tensor], Tensor],
    ) -> None:
        super().__init__()
        self.unjoined_shape: tuple[int, ...] | None = None  # of a tensor that differs between ranks, but not by rows
        self._collectives = collectives
        self._gather = gather
        self._tracer = tracer
        self._memory = memory
        self._weigh = weigh
        self._grad_enabled = torch.is_grad_enabled()
        self._global = WeakIdKeyDictionary()
        self._replacements = WeakIdKeyDictionary()
        # Equal on all ranks, and as long as the slice: class weights, or weights of the rows that are all 1?
        self._undecided = WeakIdKeyDictionary()

    def call(self, func: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Call `func` on the gathered `args`."""
        with ignoring_subclasses():
            self._global.update((tensor, True) for tensor in tensors_in(args) if tensor.ndim)
            if isinstance(func, nn.Module):
                self._global.update((buffer, True) for buffer in func.buffers())
        with self:
            result = func(*args, **kwargs)
        result = self._substitute(result)  # it may be a scalar of the model's, untouched
        with ignoring_subclasses():
            for tensor in list(self._global.keys()):  # those that are still alive may be the loss's state
                if tensor.grad_fn is None and tensor not in self._undecided:
                    self._memory.replicated[tensor] = version_of(tensor)
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if is_collective(func):
            raise OwnCollective
        try:
            result = func(*self._substitute(args), **self._substitute(kwargs))
        except (RuntimeError, IndexError, ValueError):
            undecided = [tensor for tensor in tensors_in([args, kwargs]) if tensor in self._undecided]
            if not undecided:
                raise
            for tensor in undecided:  # the shapes did not fit, which decides it
                self._replacements[tensor] = self._join(tensor, self._undecided.pop(tensor), 0)
            result = func(*self._substitute(args), **self._substitute(kwargs))
        for tensor in tensors_in(result):
            self._global[tensor] = True
        return result

    def _substitute(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._global_version(value)
        if type(value) in (tuple, list):
            return type(value)(map(self._substitute, value))
        return {key: self._substitute(item) for key, item in value.items()} if type(value) is dict else value

    def _global_version(self, tensor: Tensor) -> Tensor:
        if tensor in self._replacements:
            return self._replacements[tensor]
        if isinstance(tensor, nn.Parameter):
            self._memory.parameters[id(tensor)] = tensor
            return tensor
        if tensor in self._global:
            return tensor
        with ignoring_subclasses():
            base = base_of(tensor)
            is_alias = base is not None and base in self._global and base not in self._undecided
            if is_alias or self._memory.replicated.get(tensor) == version_of(tensor):
                self._global[tensor] = True
                return tensor
        with torch.set_grad_enabled(self._grad_enabled):
            replacement = self._gather_if_sliced(tensor) if tensor.ndim else self._tracer.make_global([tensor])[0]
        if replacement is not tensor:
            self._replacements[tensor] = replacement
        if tensor.requires_grad and tensor.is_leaf and (replacement is tensor or tensor.ndim == 0):
            self._memory.parameters[id(tensor)] = tensor
        self._global[replacement] = True
        return replacement

    def _gather_if_sliced(self, tensor: Tensor) -> Tensor:
        summary = _Summary(TensorSpec.of(tensor), self._tracer.is_from_batch(tensor), _checksums(tensor))
        summaries = self._collectives.all_gather_object(_WHAT, summary)
        specs = [summary.spec for summary in summaries]
        real = [summary for summary, rows in zip(summaries, self._gather.rows_by_rank) if rows]
        counts = [rows for rows in self._gather.rows_by_rank if rows]
        shapes = [summary.spec.shape for summary in real]
        dims = joinable_dims(shapes)
        row_dims = [dim for dim in dims if [shape[dim] for shape in shapes] == counts]
        is_from_batch = any(summary.is_from_batch for summary in real)
        if not is_from_batch and all(_same(summary, summaries[0]) for summary in summaries):
            if 0 in row_dims:
                self._undecided[tensor] = specs
            return tensor
        self._memory.needs_tracing = True
        lengths = [shape[0] for shape in shapes]
        is_flattened = is_from_batch and (is_multiple(lengths, counts) or lengths == self._gather.prediction_lengths)
        if row_dims or (0 in dims and is_flattened):
            return self._join(tensor, specs, row_dims[0] if row_dims else 0)
        if not all(_same(summary, real[0]) for summary in real):
            self.unjoined_shape = shapes[0]
        self._undecided[tensor] = specs
        return tensor

    def _join(self, tensor: Tensor, specs: list[TensorSpec], dim: int) -> Tensor:
        received = all_gather_tensors(self._collectives, _WHAT, [tensor], [[spec] for spec in specs])
        ranks = [rank for rank, rows in enumerate(self._gather.rows_by_rank) if rows]
        parts = [received[rank][0] for rank in ranks]
        joined = concatenate(parts, ranks, self._collectives.rank, tensor, dim, self._weigh)
        joined = typed_like(joined, tensor)
        self._global[joined] = True
        return joined


def _checksums(tensor: Tensor) -> list[float]:
    """Two sums, of which the second depends on the order of the values."""
    values = plain(tensor).detach().flatten().float().nan_to_num(0.5, 1.5, -1.5)
    weights = torch.arange(len(values), device=values.device) % 101
    return torch.stack([values.abs().sum(), (values * weights).sum()]).cpu().tolist()


def _same(one: _Summary, other: _Summary) -> bool:
    return one.spec.shape == other.spec.shape and one.checksums == other.checksums
