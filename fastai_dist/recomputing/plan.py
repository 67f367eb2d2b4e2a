"""Choosing the blocks to recompute so that peak activation memory is lowest. Nothing is run here."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

_BLOCK_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)  # a plan is made for blocks of each such part of the whole
_MIN_GAIN = 1.5  # a block's activations must be more than this many times its input, which is kept in their place


class ActivationSize(NamedTuple):
    """The bytes that a module is given in one forward pass, and those that it makes for the backward pass."""

    inputs: int = 0
    activations: int = 0

    @property
    def is_worth_recomputing(self) -> bool:
        return self.activations > _MIN_GAIN * self.inputs


class Segment(NamedTuple):
    """Consecutive layers of a Sequential."""

    layers: list[nn.Module]
    is_recomputed: bool


@dataclass
class RecomputePlan:
    """What to recompute. A block or a segment that is called inside another is not checkpointed again."""

    blocks: set[nn.Module] = field(default_factory=set)
    segments: dict[nn.Module, list[Segment]] = field(default_factory=dict)
    peak: int = 0  # an estimate: all that is kept, and the largest block


def guess_sizes(model: nn.Module) -> dict[nn.Module, ActivationSize]:
    """Return sizes for a model that has not run yet, as if all layers' outputs were equally large."""
    return {module: ActivationSize(1, _layer_count(module)) for module in model.modules()}


def _layer_count(module: nn.Module) -> int:
    return sum(map(_layer_count, module.children())) or 1


def choose_plan(
    model: nn.Module, sizes: Mapping[nn.Module, ActivationSize], hooked: Collection[nn.Module]
) -> RecomputePlan:
    """Return the plan with the lowest peak. No block contains a module of `hooked`, whose hooks would run twice."""
    total = sizes.get(model, ActivationSize()).activations
    allowed = {module for module in model.modules() if not any(inner in hooked for inner in module.modules())}
    plans = (_Planner(sizes, allowed, total / count).plan(model) for count in _BLOCK_COUNTS)
    return min(plans, key=lambda plan: plan.peak)


class _Planner:
    """Makes the plan whose blocks have at most `limit` bytes of activations."""

    def __init__(self, sizes: Mapping[nn.Module, ActivationSize], allowed: set[nn.Module], limit: float) -> None:
        self._sizes = sizes
        self._allowed = allowed
        self._limit = limit
        self._plan = RecomputePlan()

    def plan(self, model: nn.Module) -> RecomputePlan:
        for module in model.modules():
            is_called = type(module).forward is not nn.Module.forward
            if is_called and self._fits([module]) and self._size([module]).is_worth_recomputing:
                self._plan.blocks.add(module)
            elif type(module).forward is nn.Sequential.forward and isinstance(module, nn.Sequential):
                segments = list(self._segments(module))
                if any(segment.is_recomputed for segment in segments):
                    self._plan.segments[module] = segments
        recomputed = list(self._outermost(model))
        saved = sum(size.activations - size.inputs for size in recomputed)
        largest = max((size.activations for size in recomputed), default=0)
        self._plan.peak = self._size([model]).activations - saved + largest
        return self._plan

    def _size(self, layers: list[nn.Module]) -> ActivationSize:
        sizes = [self._sizes.get(layer, ActivationSize()) for layer in layers]
        return ActivationSize(sizes[0].inputs, sum(size.activations for size in sizes))

    def _fits(self, layers: list[nn.Module]) -> bool:
        return self._allowed.issuperset(layers) and self._size(layers).activations <= self._limit

    def _segments(self, sequential: nn.Sequential) -> Iterator[Segment]:
        runs: list[list[nn.Module]] = []
        for layer in sequential:
            if runs and self._fits([*runs[-1], layer]):
                runs[-1].append(layer)
            else:
                runs.append([layer])
        return (Segment(run, len(run) > 1 and self._size(run).is_worth_recomputing) for run in runs)

    def _outermost(self, module: nn.Module) -> Iterator[ActivationSize]:
        """Yield the sizes of the outermost blocks and segments that are recomputed in `module`."""
        if module in self._plan.blocks:
            yield self._size([module])
            return
        for layers, is_recomputed in self._plan.segments.get(module, [Segment(list(module.children()), False)]):
            if is_recomputed:
                yield self._size(layers)
            else:
                yield from (size for layer in layers for size in self._outermost(layer))
