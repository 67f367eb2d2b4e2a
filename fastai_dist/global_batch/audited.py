"""fastai's and torch's own code that we have read, and found right on slices: handlers, hooks and batch transforms.

Anything else of theirs, such as the GAN callbacks and the loggers, counts as unknown.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from fastai.callback.core import Callback
from fastai.callback.hook import ActivationStats, Hook, HookCallback
from fastai.text.models.awdlstm import AWD_LSTM
from torch import nn

from ..common.declarations import is_per_rank
from ..compat.fastai_internals import is_fastai_code
from ..compat.pytorch.torch_internals import BatchNorm, hook_tables

_CALLBACKS = {
    *("TrainEvalCallback", "Recorder", "ProgressCallback", "CastToTensor", "GatherPredsCallback", "SkipToEpoch"),
    *("ParamScheduler", "LRFinder", "TerminateOnNaNCallback", "ShortEpochCallback"),
    *("GradientAccumulation", "GradientClip", "MixedPrecision", "NonNativeMixedPrecision"),
    *("MixUp", "CutMix", "RNNCallback", "RNNRegularizer"),
}


def is_audited_handler(callback: Callback, event: str) -> bool:
    """Return whether a callback's handler of a batch event is right on slices, and decides alike on all ranks."""
    handler = getattr(type(callback), event, None)
    if event in vars(callback) or not is_fastai_code(handler):
        return False
    if isinstance(callback, HookCallback):
        return _is_activation_stats(callback.hook)
    origin, owner = str(getattr(handler, "__module__", "")), getattr(handler, "__qualname__", "").partition(".")[0]
    return origin.startswith("fastai_dist.") or owner in _CALLBACKS


# Hooks


def _is_activation_stats(func: object) -> bool:
    return getattr(func, "__func__", None) is ActivationStats.hook


def _function_of(hook: Any) -> Any:
    """Return the function that a hook calls in the end, through torch's and fastai's wrappers."""
    if isinstance(hook, partial):
        return _function_of(hook.func)
    if isinstance(getattr(hook, "__self__", None), Hook):
        return hook.__self__.hook_func
    return _function_of(hook.hook) if type(hook).__name__ == "_WrappedHook" else hook


def is_part_of_layer(hook: Callable[..., Any]) -> bool:
    """Return whether a hook is torch's or ours, as weight norm's and FSDP2's are. The probe runs those."""
    return str(getattr(_function_of(hook), "__module__", "")).startswith(("torch.", "fastai_dist."))


def wants_slices(hook: Callable[..., Any]) -> bool:
    """Return whether a hook is `per_rank`, or is that of ActivationStats. The probe leaves those out."""
    func = _function_of(hook)
    owners = func, getattr(func, "__self__", None)
    return _is_activation_stats(func) or any(map(is_per_rank, owners))


def is_unet(module: nn.Module) -> bool:
    """Return whether `module` is a DynamicUnet, without importing that: it brings torchvision, which takes seconds."""
    return isinstance(module, getattr(sys.modules.get("fastai.vision.models.unet"), "DynamicUnet", ()))


def skip_connections(modules: Sequence[nn.Module]) -> list[Hook]:
    """Return the hooks through which the U-Nets among `modules` pass activations from encoder to decoder."""
    return [hook for module in modules if is_unet(module) for hook in vars(module).get("sfs", ())]


# State


@contextmanager
def without_recording_hooks(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Remove the hooks that want slices for a while, so that they record nothing of a probe."""
    tables = [(table, dict(table)) for module in (None, *modules) for table in hook_tables(module) if table]
    for table, hooks in tables:
        for key in [key for key, hook in hooks.items() if wants_slices(hook)]:
            del table[key]
    try:
        yield
    finally:
        for table, hooks in tables:
            table.clear()
            table.update(hooks)


def reset_row_states(modules: Sequence[nn.Module]) -> None:
    """Clear the hidden state of fastai's RNNs, whose rows belong to the fit's batches and not to a probe's."""
    for module in modules:
        if isinstance(module, AWD_LSTM):
            module.reset()


def expected_changes(modules: Sequence[nn.Module]) -> set[tuple[int, Any]]:
    """Return the state that these layers may change in a call on a slice, as keys of a snapshot's `Changes`."""
    keys: set[tuple[int, Any]] = {(id(vars(hook)), "stored") for hook in skip_connections(modules)}
    for module in modules:
        if isinstance(module, BatchNorm):
            keys.add((id(module.num_batches_tracked), None))
        elif isinstance(module, AWD_LSTM):
            keys.update({(id(vars(module)), "hidden"), (id(vars(module)), "bs")})
    return keys
