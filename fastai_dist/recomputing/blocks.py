"""Applying activation checkpointing to a Learner's training batches, without changing its model."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from fastai.learner import Learner
from torch import nn

from ..backends.base import Backend
from ..common.nested import tensor_leaves
from ..compat.patching import patched_attributes
from ..compat.pytorch.recomputing_internals import module_calls_intercepted
from ..compat.pytorch.torch_internals import base_of, hook_tables, in_backward_pass, is_compiled
from ..errors import DistributedError
from ..global_batch import context
from ..global_batch.audited import is_part_of_layer
from ..global_batch.divider import Divider
from .plan import ActivationSize, RecomputePlan, choose_plan, guess_sizes
from .replay import call_checkpointed, can_recompute


class _ActivationMeter:
    """Measures each module's inputs and activations, the outputs of the layers in it, in a forward pass."""

    def __init__(self) -> None:
        self.inputs: Counter[nn.Module] = Counter()
        self.activations: Counter[nn.Module] = Counter()
        self._total = 0

    def call(self, module: nn.Module, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        inputs = tensor_leaves((args, kwargs))
        before = self._total
        result = func(*args, **kwargs)
        given = {id(tensor) for found in inputs for tensor in (found, base_of(found)) if tensor is not None}
        made = [out for out in tensor_leaves(result) if out.requires_grad and not {id(out), id(base_of(out))} & given]
        self._total = max(self._total, before + _bytes_of(made))
        self.inputs[module] += _bytes_of(inputs)
        self.activations[module] += self._total - before
        return result


def _bytes_of(tensors: list[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors if not tensor.is_nested)


class Recomputation:
    """Checkpoints the blocks of one Learner's model, by intercepting the calls of its modules.

    The plan for a fit's first batch comes from counting layers. The first batch of each epoch is measured, and the plan
    for the rest comes from that.
    """

    def __init__(self, learn: Learner, backend: Backend) -> None:
        if backend.lazy or is_compiled(learn.model):
            raise DistributedError(
                "recompute=True does not work on XLA or with torch.compile, which decide for themselves what to keep. "
                "Leave it out. For a compiled model, lower torch._functorch.config.activation_memory_budget."
            )
        self.is_running = False
        self._learn = learn
        self._plan = RecomputePlan()
        self._planned_for: tuple[list[nn.Module], set[int]] | None = None
        self._sizes: dict[nn.Module, ActivationSize] = {}
        self._measured: list[ActivationSize] | None = None  # in the last batch, in the order of the model's modules
        self._meter: _ActivationMeter | None = None
        self._divider: Divider | None = None
        self._epoch: int | None = None
        self._is_planned = False  # the plan is up to date with the model and its hooks
        self._in_block = False

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        """Intercept the calls of modules. Enter this around a whole training batch."""
        with patched_attributes(self, is_running=True), module_calls_intercepted(self._call, self._run_sequence):
            yield

    def run_batch(self, body: Callable[[], None], divider: Divider | None) -> None:
        """Run a batch from its forward pass to its step. With a `divider`, every rank must call this."""
        modules = list(self._learn.model.modules())
        self._divider = divider
        self._update_plan(modules)
        epoch = vars(self._learn).get("epoch", 0)
        meter = self._meter = None if epoch == self._epoch else _ActivationMeter()
        try:
            with patched_attributes(self, _is_planned=True):
                body()
        finally:
            if meter is not None and self._learn.model in meter.inputs:
                self._measured = [ActivationSize(meter.inputs[module], meter.activations[module]) for module in modules]
                self._epoch = epoch

    def _update_plan(self, modules: list[nn.Module]) -> None:
        """Plan anew if the model, its hooks or its measured sizes have changed.

        The ranks must recompute the same batch-norm layers, so all use rank 0's sizes, and respect any rank's hooks.
        """
        own = [index for index, module in enumerate(modules) if _has_hook(None) or _has_hook(module)], self._measured
        everyone = self._divider.exchange("recompute=True", own) if self._divider else [own]
        hooked = {index for indices, _ in everyone for index in indices}
        measured = everyone[0][1]
        self._measured = None
        if self._planned_for is None or self._planned_for[0] != modules:
            if self._planned_for is not None:
                self._epoch = None
            self._sizes = guess_sizes(self._learn.model)
        elif measured is not None:
            self._sizes = dict(zip(modules, measured))
        elif self._planned_for[1] == hooked:
            return
        self._planned_for = modules, hooked
        self._plan = choose_plan(self._learn.model, self._sizes, {modules[index] for index in hooked})
        if measured is not None and not (self._plan.blocks or self._plan.segments):
            warnings.warn(
                "recompute=True has found nothing to recompute. It takes submodules, or consecutive layers of a "
                "Sequential, that make more activations than they are given and have no hooks.",
                stacklevel=1,
            )

    def _is_off(self) -> bool:
        is_probe = context.current is not None and context.current.collectives is None
        return is_probe or not (self._is_planned and torch.is_grad_enabled())

    def _call(self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_off():
            return original(module, *args, **kwargs)
        func: Callable[..., Any] = partial(original, module)
        if self._meter is not None and not in_backward_pass():
            func = partial(self._meter.call, module, func)
        if module in self._plan.blocks and not self._in_block and can_recompute((args, kwargs)):
            return self._checkpointed(func, [module], args, kwargs)
        return func(*args, **kwargs)

    def _run_sequence(self, original: Callable[..., Any], sequential: nn.Module, /, input: Any) -> Any:
        segments = self._plan.segments.get(sequential)
        if segments is None or self._in_block or self._is_off():
            return original(sequential, input)
        for layers, is_recomputed in segments:
            if is_recomputed and can_recompute(input):
                input = self._checkpointed(partial(_run_layers, layers), layers, (input,), {})
            else:
                input = _run_layers(layers, input)
        return input

    def _checkpointed(self, func: Callable[..., Any], layers: Sequence[nn.Module], args: Any, kwargs: Any) -> Any:
        replay_context = self._divider.replay_context() if self._divider else nullcontext
        with patched_attributes(self, _in_block=True):
            return call_checkpointed(func, layers, args, kwargs, partial(self._recomputing, replay_context))

    @contextmanager
    def _recomputing(self, replay_context: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
        with patched_attributes(self, _in_block=True), replay_context():
            yield


def _run_layers(layers: Sequence[nn.Module], value: Any) -> Any:
    for layer in layers:
        value = layer(value)
    return value


def _has_hook(module: nn.Module | None) -> bool:
    return any(not is_part_of_layer(hook) for table in hook_tables(module) for hook in table.values())
