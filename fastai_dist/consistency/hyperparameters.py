"""A Learner's settings that every rank must have alike, by names that can stand in a sentence."""

from collections.abc import Iterator
from functools import cache, partial
from inspect import signature
from numbers import Real
from typing import Any, NamedTuple

from fastai.learner import Learner
from torch import Tensor, nn

from ..compat.pytorch.torch_internals import is_compile_wrapper, uncompiled_name
from ..model.optimizers import innermost

Values = dict[str, Any]
_LIBRARIES = ("torch", "torchvision", "fastai")
_WORDS = {"lr": "the learning rate", "wd": "the weight decay", "mom": "the momentum"}


class Settings(NamedTuple):
    """The arguments with which the model, the loss function and the callbacks were made, as far as they keep them."""

    certain: Values  # of torch's and fastai's classes, which are known to hold them fixed
    likely: Values  # the floats of other classes. Their integers and strings are too often a rank or a device.


def of_optimizer(learn: Learner) -> Values:
    """The optimizer's kind, and the hyperparameters that it has now."""
    opt = innermost(learn.opt)
    if opt is None:
        return {}
    stages = [_name(stage) for stage in vars(opt).get("cbs", ())]
    found: Values = {"the optimizer": " ".join([type(opt).__name__, *stages])}
    groups = list(getattr(learn.opt, "hypers", ()))
    for index, hypers in enumerate(groups):
        group = f" of parameter group {index}" if len(groups) > 1 else ""
        for name, value in hypers.items():
            if (numbers := _as_numbers(value)) is not None:
                found[_WORDS.get(name, f"the optimizer's {name}") + group] = numbers
    return found


def of_parts(learn: Learner) -> Settings:
    """The settings of the model's layers, the loss function and the callbacks."""
    found = Settings({"the loss function": _name(learn.loss_func)}, {})
    for label, part, takes_text in _parts(learn):
        is_known = type(part).__module__.partition(".")[0] in _LIBRARIES
        if isinstance(part, partial):
            is_known = str(getattr(part.func, "__module__", "")).partition(".")[0] in _LIBRARIES
        elif is_known and isinstance(part, nn.Module):
            found.certain[f"the kind of {label}"] = type(part).__name__
        for name, value in _arguments(part).items():
            if isinstance(value, str | bool):
                if is_known and takes_text:
                    found.certain[f"{name} of {label}"] = value
            elif (numbers := _as_numbers(value)) is not None and (is_known or isinstance(value, float)):
                (found.certain if is_known else found.likely)[f"{name} of {label}"] = numbers
    return found


def _parts(learn: Learner) -> Iterator[tuple[str, Any, bool]]:
    """Each part, its name, and whether its flags and strings count. A callback's say where and whether it writes."""
    for name, module in learn.model.named_modules():
        if not is_compile_wrapper(module):
            yield f"the layer {plain_name}" if (plain_name := uncompiled_name(name)) else "the model", module, True
    yield "the loss function", learn.loss_func, True
    if isinstance(inner := getattr(learn.loss_func, "__dict__", {}).get("func"), nn.Module):
        yield "the loss function", inner, True
    for callback in learn.cbs:
        yield type(callback).__name__, callback, False


def _arguments(part: Any) -> Values:
    if isinstance(part, partial):
        return part.keywords
    held = getattr(part, "__dict__", {})
    if isinstance(part, nn.Module):
        held = {**held, **dict(part.named_buffers(recurse=False))}
    return {name: held[name] for name in _parameter_names(type(part).__init__) if name in held}


@cache
def _parameter_names(function: Any) -> list[str]:
    try:
        return list(signature(function).parameters)
    except ValueError:  # a class written in C
        return []


def _as_numbers(value: Any) -> list[float] | None:
    if isinstance(value, Tensor) and type(value) is Tensor and value.ndim < 2 and value.is_cpu:
        value = value.tolist()
    values = value if isinstance(value, tuple | list) else [value]
    return [float(number) for number in values] if all(isinstance(number, Real) for number in values) else None


def _name(func: Any) -> str:
    func = func.func if isinstance(func, partial) else func
    return str(getattr(func, "__name__", type(func).__name__))
