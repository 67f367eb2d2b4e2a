"""Describing the hyperparameters that every rank must have alike. The keys are phrases for a message.

Only torch's and fastai's classes are described: an argument of any other may be meant to differ, as a rank does.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from inspect import signature
from numbers import Real
from typing import Any

from fastai.learner import Learner
from torch import Tensor, nn

from ..common.compare import Description
from ..compat.pytorch.torch_internals import is_compile_wrapper, uncompiled_name
from .facts import callable_name, optimizer_name

_LIBRARIES = ("torch", "torchvision", "fastai")
_PHRASES = {"lr": "the learning rate", "wd": "the weight decay", "mom": "the momentum"}


def of_optimizer(learn: Learner) -> Description:
    """Describe the kind of optimizer, and the hyperparameters that it has now."""
    if learn.opt is None:
        return {}
    groups = list(getattr(learn.opt, "hypers", ()))
    found: Description = {}
    for index, hypers in enumerate(groups):
        group = f" of parameter group {index}" if len(groups) > 1 else ""
        for name, value in hypers.items():
            if (numbers := _as_numbers(value)) is not None:
                found[_PHRASES.get(name, f"the optimizer's {name}") + group] = numbers
    return {"the optimizer": optimizer_name(learn.opt), **found, "which hyperparameters there are": sorted(found)}


def of_components(learn: Learner) -> Description:
    """Describe the constructor arguments of the model's layers, the loss function and the callbacks."""
    found: Description = {"the loss function": callable_name(learn.loss_func)}
    for label, component, includes_text in _components(learn):
        code = component.func if isinstance(component, partial) else type(component)
        if str(getattr(code, "__module__", "")).partition(".")[0] not in _LIBRARIES:
            continue
        if isinstance(component, nn.Module):
            found[f"the kind of {label}"] = type(component).__name__
        for name, value in _arguments(component).items():
            if isinstance(value, str | bool):
                if includes_text:
                    found[f"{name} of {label}"] = value
            elif (numbers := _as_numbers(value)) is not None:
                found[f"{name} of {label}"] = numbers
    return found


def _components(learn: Learner) -> Iterator[tuple[str, object, bool]]:
    """Yield a label, a component, and whether its flags and strings count. A callback's only say where it writes."""
    for name, module in learn.model.named_modules():
        if not is_compile_wrapper(module):
            plain_name = uncompiled_name(name)
            yield f"the layer {plain_name}" if plain_name else "the model", module, True
    yield "the loss function", learn.loss_func, True
    if isinstance(inner := getattr(learn.loss_func, "__dict__", {}).get("func"), nn.Module):
        yield "the loss function", inner, True
    for callback in learn.cbs:
        yield type(callback).__name__, callback, False


def _arguments(component: object) -> Mapping[str, object]:
    """Return the constructor's arguments that the component keeps under their own names."""
    if isinstance(component, partial):
        return component.keywords
    attributes = getattr(component, "__dict__", {})
    if isinstance(component, nn.Module):
        attributes = {**attributes, **dict(component.named_buffers(recurse=False))}
    return {name: attributes[name] for name in _parameter_names(type(component).__init__) if name in attributes}


@cache
def _parameter_names(function: Callable[..., object]) -> list[str]:
    try:
        return list(signature(function).parameters)
    except ValueError:  # a class written in C
        return []


def _as_numbers(value: Any) -> list[float] | None:
    if type(value) is Tensor and value.ndim < 2 and value.is_cpu:
        value = value.tolist()
    values = value if isinstance(value, tuple | list) else [value]
    return [float(number) for number in values] if all(isinstance(number, Real) for number in values) else None
