"""The private name under which `torch.compile` keeps the module that it wraps."""

from torch import nn


def uncompiled(model: nn.Module) -> nn.Module:
    """The module that was given to `torch.compile`, or `model` itself if it is no such wrapper."""
    return getattr(model, "_orig_mod", model)


def uncompiled_name(name: str) -> str:
    """The name that a parameter, buffer or submodule has when no part of its model is compiled."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")
