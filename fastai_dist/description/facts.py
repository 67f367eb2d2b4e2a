"""Describing how a Learner is set up to train. `identity.labels` has a phrase for each key."""

from collections.abc import Callable
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
from fastai.callback.schedule import ParamScheduler
from fastai.learner import Learner
from fastai.optimizer import Lookahead, Optimizer, OptimWrapper
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..common.compare import Description
from ..compat.pytorch.torch_internals import uncompiled_name
from ..model import optimizers

_SCHEDULE_POSITIONS = [step / 40 for step in range(40)] + [0.9999]
_KERNEL_CHOICES = ("foreach", "fused", "capturable", "differentiable")
# fastai's callbacks that change what is learnt, by class name, and their settings.
_CALLBACKS = {
    "GradientAccumulation": (),
    "GradientClip": ("max_norm", "norm_type"),
    "MixHandler": (),
    "RNNRegularizer": ("alpha", "beta"),
    "BnFreeze": (),
    "ShortEpochCallback": ("pct",),
    "EarlyStoppingCallback": ("monitor", "min_delta", "patience"),
    "ReduceLROnPlateau": ("monitor", "min_delta", "patience", "factor", "min_lr"),
}


def of_fit(learn: Learner, world_size: int, split_batches: bool) -> Description:
    """Describe everything about the fit but its data."""
    has_lazy_layers = any(map(is_lazy, (*learn.model.parameters(), *learn.model.buffers())))
    return {
        "epochs": int(learn.n_epoch),
        **({} if has_lazy_layers else {"layers": layers(learn.model)}),
        **_of_training(learn),
        **_of_callbacks(learn, n_acc_factor=1 if split_batches else world_size),
    }


def layers(model: nn.Module) -> list[str]:
    """Return the name and the shape of each tensor in the model's state dict."""
    tensors = ((name, value) for name, value in model.state_dict().items() if isinstance(value, Tensor))
    return [f"{uncompiled_name(name)} {'lazy' if is_lazy(tensor) else tuple(tensor.shape)}" for name, tensor in tensors]


def frozen_parameters(learn: Learner) -> list[str]:
    """Return a phrase for each parameter that needs no gradient."""
    params = optimizers.all_parameters(learn)
    return [f"parameter {index} frozen" for index, param in enumerate(params) if not param.requires_grad]


def callable_name(func: object) -> str:
    """Return the name of a function or of a callable's class. A `partial` has that of its function."""
    func = getattr(func, "func", func)
    return str(getattr(func, "__name__", type(func).__name__))


def optimizer_name(opt: Optimizer) -> str:
    """Return the optimizer's class and, for one of fastai's, the names of its step functions."""
    inner = optimizers.innermost(opt)
    name = type(inner).__name__
    if (steps := vars(inner).get("cbs")) is not None:
        name += f"({', '.join(map(callable_name, steps))})"
    return f"Lookahead({name})" if isinstance(opt, Lookahead) else name


def of_optimizer(opt: Optimizer) -> Description:
    """Describe the kind of optimizer and its parameter groups, which decide whether another's state fits it."""
    return {"optimizer": optimizer_name(opt), "groups": str([len(group) for group in opt.param_lists])}


def _of_training(learn: Learner) -> Description:
    opt = learn.opt
    found = of_optimizer(opt)
    if isinstance(opt, Lookahead):
        found.update({"lookahead/k": int(opt.k), "lookahead/alpha": float(opt.alpha)})
    found["frozen"] = frozen_parameters(learn)
    if not isinstance(opt, OptimWrapper):
        found["wd_bn_bias"] = str(learn.wd_bn_bias)
    schedulers = (cb for cb in learn.cbs if isinstance(cb, ParamScheduler))
    schedules = {name: func for cb in schedulers for name, func in vars(cb).get("scheds", {}).items()}
    found["scheduled"] = ", ".join(sorted(schedules)) or "none"
    for name, schedule in schedules.items():
        with suppress(Exception):  # it may need the state of a running fit
            if (values := _tabulate(schedule)) == _tabulate(schedule):  # else it is random
                found[f"schedule/{name}"] = values
    for name in sorted(opt.hypers[0].keys() - schedules.keys() - set(_KERNEL_CHOICES)):
        values = [group.get(name) for group in opt.hypers]
        if all(isinstance(v, int | float | np.number) or (isinstance(v, Tensor) and not v.ndim) for v in values):
            found[f"hyper/{name}"] = [float(value) for value in values]
    return found


def _tabulate(schedule: Callable[[float], Any]) -> list[float]:
    """Return the schedule's values at fixed positions, for each parameter group."""
    return [float(value) for position in _SCHEDULE_POSITIONS for value in np.ravel(schedule(position))]


def _of_callbacks(learn: Learner, n_acc_factor: int) -> Description:
    found: Description = {"best_model": "none"}
    names = []
    for callback in learn.cbs:
        attributes = vars(callback)
        kinds = [kind.__name__ for kind in type(callback).__mro__ if kind.__module__.startswith("fastai.")]
        if "SaveModelCallback" in kinds and not (attributes.get("every_epoch") or attributes.get("at_end")):
            monitor, min_delta = attributes.get("monitor"), attributes.get("min_delta", 0)
            found["best_model"] = f"that by {monitor}, with min_delta={min_delta:g}"
        for kind in (kind for kind in kinds if kind in _CALLBACKS):
            names.append(kinds[0])
            for setting in _CALLBACKS[kind]:
                value = attributes.get(setting)
                found[f"callback/{kinds[0]}/{setting}"] = float(value) if isinstance(value, Real) else str(value)
            if kind == "GradientAccumulation":
                found["n_acc"] = int(callback.n_acc) * n_acc_factor
            elif kind == "MixHandler" and hasattr(attributes.get("distrib"), "concentration1"):
                found[f"callback/{kinds[0]}/alpha"] = callback.distrib.concentration1.flatten().tolist()
    return {"callbacks": ", ".join(sorted(names)) or "none", **found}
