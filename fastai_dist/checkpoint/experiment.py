"""What makes a fit the experiment that it is, and whether a checkpoint is of the same one.

Only names that both descriptions have are compared, so a later release may add or drop some. What can be absent from
an experiment is therefore listed under a name that is always there.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
from fastai.callback.schedule import ParamScheduler
from fastai.learner import Learner
from fastai.optimizer import Lookahead, OptimWrapper
from torch import Tensor, nn

from ..compat.torch_internals import uncompiled, uncompiled_name
from ..data.loader import source_for, unwrap
from ..model import optimizers
from .data_summary import MEASURED, ORDER, summarise_loader
from .describing import Description, describe, describe_layers

LAYERS = "the model's layers"
GROUPS = "the optimizer's parameter groups"
OPTIMIZER = "the optimizer"
_EPOCHS = "the number of epochs"
_HYPER = "the hyperparameter "
_SCHEDULE = "the schedule of "
_LEARNING_RATES = (f"{_HYPER}lr", f"{_SCHEDULE}lr")
_BATCH_SIZES = ("the global batch size", "n_acc of GradientAccumulation, over all ranks")
_POSITIONS = [step / 40 for step in range(40)] + [0.9999]
_PEAK_SLACK = 1.02  # those positions can miss the peak of a schedule by this factor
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


def layers(model: nn.Module) -> list[str]:
    """The names and shapes of a model's parameters and buffers."""
    tensors = ((name, value) for name, value in model.state_dict().items() if isinstance(value, Tensor))
    return [f"{uncompiled_name(name)} {tuple(tensor.shape)}" for name, tensor in tensors]


def _of_model(model: nn.Module) -> Description:
    modules = {uncompiled_name(name): module for name, module in model.named_modules() if uncompiled(module) is module}
    named = {f"the model's layer {name}" if name else "the model": module for name, module in modules.items()}
    is_lazy = any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))
    return {
        **({} if is_lazy else {LAYERS: layers(model)}),
        "the model's modules": list(modules),
        **describe_layers(named),
    }


def of_optimizer(opt: Any) -> Description:
    """The kind of optimizer and its groups, which decide whether another's state fits it."""
    inner = optimizers.innermost(opt)
    steps = vars(inner).get("cbs")
    kind = type(inner).__name__
    if steps is not None:
        kind += f"({', '.join(describe(step, '').get('', '') for step in steps)})"
    return {
        OPTIMIZER: f"Lookahead({kind})" if isinstance(opt, Lookahead) else kind,
        GROUPS: str([len(group) for group in opt.param_lists]),
    }


def _of_training(learn: Learner) -> Description:
    opt = learn.opt
    inner = optimizers.innermost(opt)
    found = {**of_optimizer(opt), **describe(vars(inner).get("cbs", ()), "the optimizer's steps")}
    if isinstance(opt, Lookahead):
        found.update({"k of Lookahead": int(opt.k), "alpha of Lookahead": float(opt.alpha)})
    params = optimizers.all_parameters(learn)
    found["what is frozen"] = [f"parameter {index} frozen" for index, p in enumerate(params) if not p.requires_grad]
    if not isinstance(opt, OptimWrapper):
        found["wd_bn_bias"] = str(learn.wd_bn_bias)
    schedulers = (cb for cb in learn.cbs if isinstance(cb, ParamScheduler))
    schedules = {name: func for cb in schedulers for name, func in vars(cb).get("scheds", {}).items()}
    found["the hyperparameters that have a schedule"] = ", ".join(sorted(schedules)) or "none"
    for name, schedule in schedules.items():
        with suppress(Exception):  # it may need the state of a running fit
            if (values := _sample(schedule)) == _sample(schedule):  # else it is random
                found[_SCHEDULE + name] = values
    for name in sorted(opt.hypers[0].keys() - schedules.keys() - set(_KERNEL_CHOICES)):
        values = [group.get(name) for group in opt.hypers]
        if all(isinstance(v, int | float | np.number) or (isinstance(v, Tensor) and not v.ndim) for v in values):
            found[_HYPER + name] = [float(value) for value in values]
    return found


def _sample(schedule: Any) -> list[float]:
    """Its values at each position, and there for each group."""
    return [float(value) for position in _POSITIONS for value in np.ravel(schedule(position))]


def _of_callbacks(learn: Learner, scale: int) -> Description:
    found: Description = {}
    names = []
    for callback in learn.cbs:
        for kind in (kind.__name__ for kind in type(callback).__mro__ if kind.__name__ in _CALLBACKS):
            name = type(callback).__name__
            names.append(name)
            for setting in _CALLBACKS[kind]:
                found.update(describe(vars(callback).get(setting), f"{setting} of {name}"))
            if kind == "GradientAccumulation":
                found[_BATCH_SIZES[1]] = int(callback.n_acc) * scale
            elif kind == "MixHandler" and hasattr(vars(callback).get("distrib"), "concentration1"):
                found[f"alpha of {name}"] = callback.distrib.concentration1.flatten().tolist()
    return {"the callbacks that change what is learnt": ", ".join(sorted(names)) or "none", **found}


def _of_batches(dl: Any, world_size: int, split_batches: bool) -> Description:
    held = getattr(dl, "__dict__", {})
    size = source_for(dl, 0, world_size, split_batches, True).size
    settings = {f"{setting} of the training loader": str(held.get(setting)) for setting in ("shuffle", "drop_last")}
    return {_BATCH_SIZES[0]: int(size), **settings} if size else settings


def describe_fit(learn: Learner, world_size: int, split_batches: bool) -> tuple[Description, dict[str, Exception]]:
    """The experiment that the Learner is set up for, and the parts of it that could not be described."""
    parts = {
        "the model": partial(_of_model, learn.model),
        "the optimizer": partial(_of_training, learn),
        "the loss function": partial(describe, learn.loss_func, "the loss function", with_tensors=True),
        "the callbacks": partial(_of_callbacks, learn, 1 if split_batches else world_size),
    }
    loaders = getattr(learn.dls, "loaders", ())
    for dl, name in zip(loaders, ("training set", "validation set")):
        parts[f"the {name}"] = partial(summarise_loader, dl, name)
    if loaders:
        parts["the batches"] = partial(_of_batches, unwrap(loaders[0]), world_size, split_batches)
    found = {_EPOCHS: int(learn.n_epoch)}
    failures = {}
    for name, part in parts.items():
        try:
            found.update(part())
        except Exception as error:  # the user's objects may be of any kind, and that must not cost the checkpoints
            failures[name] = error
    return found, failures


def is_hyperparameter(name: str) -> bool:
    """Whether a resumed run restores it, so that it can be compared even though a fit changes it."""
    return name.startswith((_HYPER, _SCHEDULE))


class Difference(NamedTuple):
    """One thing in which two experiments differ."""

    name: str
    saved: Any
    now: Any

    def __str__(self) -> str:
        saved, now = self.saved, self.now
        if self.name.startswith(("the items", "the code", ORDER)):
            return self.name
        if isinstance(saved, list) and isinstance(now, list):
            pairs = [pair for pair in zip_longest(saved, now, fillvalue="nothing more") if not _is_same(*pair)]
            has_other_peak = self.name.startswith(_SCHEDULE) and not math.isclose(max(saved), max(now), rel_tol=0.02)
            saved, now = (f"a peak of {max(saved):.3g}", f"a peak of {max(now):.3g}") if has_other_peak else pairs[0]
        saved, now = (f"{value:.7g}" if isinstance(value, float) else value for value in (saved, now))
        return f"{self.name}: it has {saved}, and this run has {now}"


def _is_same(saved: Any, now: Any) -> bool:
    if isinstance(saved, list) and isinstance(now, list):
        return len(saved) == len(now) and all(map(_is_same, saved, now))
    if isinstance(saved, int | float) and isinstance(now, int | float) and float in (type(saved), type(now)):
        return math.isclose(saved, now, rel_tol=1e-5, abs_tol=1e-30) or (math.isnan(saved) and math.isnan(now))
    return bool(saved == now)


def differences(saved: Description, now: Description) -> Iterator[Difference]:
    """In the order of `now`, which has the broadest first."""
    return (Difference(n, saved[n], value) for n, value in now.items() if n in saved and not _is_same(saved[n], value))


class Circumstances(NamedTuple):
    """What may differ between runs of an unchanged script, and what the script may compute settings from."""

    world_size: int
    suggested_lrs: list[float]  # by the last lr_find


class Verdict(NamedTuple):
    """The differences that make it another experiment, and those that an unchanged script can have too."""

    refused: list[Difference]
    tolerated: list[Difference]


def compare(saved: Description, now: Description, then: Circumstances, today: Circumstances) -> Verdict:
    """Sort the differences between a checkpoint's experiment and this run's."""
    growth = today.world_size / then.world_size
    found = {d.name: d for d in differences(saved, now) if growth == 1 or d.name not in _BATCH_SIZES}
    verdict = Verdict([], [])
    for name, difference in found.items():
        if name.startswith(ORDER) and name.removeprefix(ORDER) in found:  # other items are in another order too
            continue
        if name.startswith(ORDER):  # files are listed in another order on another disk, but each keeps its label
            is_tolerated = all(other in found for other in now if other.startswith(name.partition("(")[0]))
        elif name in _LEARNING_RATES:
            is_tolerated = _is_derived_lr(max(difference.saved), max(difference.now), then, today)
        else:
            is_tolerated = name.startswith(MEASURED) or (growth != 1 and _follows_from_ranks(difference, growth))
        (verdict.tolerated if is_tolerated else verdict.refused).append(difference)
    return verdict


def _is_derived_lr(saved: float, now: float, then: Circumstances, today: Circumstances) -> bool:
    """Whether the rate has changed as the number of ranks has, or its root, or as the suggestions of lr_find have."""
    growth = today.world_size / then.world_size
    ratios = [new / old for old, new in zip(then.suggested_lrs, today.suggested_lrs) if old]
    ranges = [(1.0, 1.0)] if growth != 1 else []
    if any(ratio != 1 for ratio in ratios):
        ranges.append((min(ratios), max(ratios)))  # a script may take any mean of them
    scaled = (saved, saved * growth, saved * math.sqrt(growth))
    return any(lr * low / _PEAK_SLACK <= now <= lr * high * _PEAK_SLACK for lr in scaled for low, high in ranges)


def _follows_from_ranks(difference: Difference, growth: float) -> bool:
    """Whether a script may have computed it from the number of ranks, which has been multiplied by `growth`."""
    name, saved, now = difference
    if name.startswith(_SCHEDULE):  # it may count steps
        return math.isclose(max(saved), max(now), rel_tol=_PEAK_SLACK - 1)
    if not (isinstance(saved, int | float) and isinstance(now, int | float)):
        return False
    is_count = isinstance(saved, int) and (" of the model" in name or " of transform " in name)  # a batch size, say
    is_scaled = any(math.isclose(saved * factor, now, rel_tol=1e-5) for factor in (growth, 1 / growth))
    return is_scaled and (is_count or " of the loss function" in name)
