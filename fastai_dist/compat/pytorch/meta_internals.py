"""The private names behind building a model on the meta device: torch's device context, transformers and peft."""

import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._device import DeviceContext

Kwargs = dict[str, Any]
# Is given a torch function, its arguments, and a function that makes the call. Returns the result.
MetaCallObserver = Callable[[Callable[..., Any], tuple[Any, ...], Kwargs, Callable[[], Any]], Any]

_FRAMES_TO_THE_CALLER = 4  # other torch function modes may lie between
_PEFT_WRAPPER = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


def observe_meta_calls(observer: MetaCallObserver) -> None:
    """Pass each torch call inside `with torch.device("meta")` through `observer`, from now on.

    Some of `torch.nn.init`'s functions return at once if their tensor `is_meta`. The observer is told of those too.
    """
    original = DeviceContext.__torch_function__

    @wraps(original)
    def observed(
        mode: DeviceContext, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Kwargs | None = None
    ) -> Any:
        if mode.device.type != "meta":
            return original(mode, func, types, args, kwargs)
        if func == Tensor.is_meta.__get__ and (frame := _initializer_frame()):  # type: ignore[attr-defined]
            code = frame.f_code
            arguments = {name: frame.f_locals[name] for name in code.co_varnames[: code.co_argcount]}
            observer(frame.f_globals[code.co_name], (), arguments, lambda: None)
        return observer(func, args, dict(kwargs or {}), partial(original, mode, func, types, args, kwargs))

    DeviceContext.__torch_function__ = observed  # type: ignore[method-assign]


def _initializer_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_FRAMES_TO_THE_CALLER):
        if frame is None or frame.f_globals.get("__name__") == "torch.nn.init":
            return frame
        frame = frame.f_back
    return None


def own_initializer(module: nn.Module) -> Callable[[], object] | None:
    """Return the method with which a layer initialises itself. torch's attention layers keep theirs private."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def is_hugging_face_model(module: nn.Module) -> bool:
    """Return whether it is a `transformers` model. On the meta device, those skip their `initialize_weights`."""
    return hasattr(type(module), "_init_weights") and hasattr(type(module), "initialize_weights")


def keys_to_ignore(module: nn.Module) -> list[str]:
    """Return patterns for the keys that a Hugging Face model knows to be in its files, and has no use for."""
    return list(getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ())


def name_before_peft(name: str) -> str:
    """Return the name that a tensor had before peft wrapped its layer."""
    return _PEFT_WRAPPER.sub("", name)


def names_on_the_hub(module: nn.Module, prefix: str = "") -> dict[str, str]:
    """Map each name of a Hugging Face model to its key in the files. transformers 5 renames some on loading."""
    names: dict[str, str] = {}
    if not is_hugging_face_model(module):
        for name, child in module.named_children():
            names.update(names_on_the_hub(child, f"{prefix}{name}."))
    elif loading := sys.modules.get("transformers.core_model_loading"):
        placeholders = {name_before_peft(n): torch.empty(p.shape, device="meta") for n, p in module.named_parameters()}
        name_of = {tensor: name for name, tensor in placeholders.items()}
        with suppress(Exception):  # not every conversion can be reverted. Its keys are then named as missing.
            reverted = loading.revert_weight_conversion(module, placeholders)
            names = {prefix + name_of[tensor]: prefix + key for key, tensor in reverted.items() if tensor in name_of}
    return names


def lora_parameters(model: nn.Module) -> set[Tensor]:
    """Return the parameters that peft's LoRA has added to the model."""
    adapters = (module for name, module in model.named_modules() if name.rpartition(".")[2].startswith("lora_"))
    return {param for adapter in adapters for param in adapter.parameters()}
