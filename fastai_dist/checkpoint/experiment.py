"""What makes a fit the experiment that it is, and whether a checkpoint is of the same one.

Only names that both descriptions have are compared, so a later release may add or drop some. What can be absent from
an experiment is therefore listed under a name that is always there.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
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


def describe_fit(learn: Learner, world_size: int, split_batches: bool) -> Description:
    """The experiment that the Learner is set up for."""
    found = {_EPOCHS: int(learn.n_epoch), **_of_model(learn.model), **_of_training(learn)}
    found.update(describe(learn.loss_func, "the loss function", with_tensors=True))
    found.update(_of_callbacks(learn, 1 if split_batches else world_size))
    loaders = getattr(learn.dls, "loaders", ())
    for dl, name in zip(loaders, ("training set", "validation set")):
        found.update(summarise_loader(dl, name))
    for dl in map(unwrap, loaders[:1]):
        if size := source_for(dl, 0, world_size, split_batches, True).size:
            found[_BATCH_SIZES[0]] = int(size)
        for setting in ("shuffle", "drop_last"):
            found[f"{setting} of the training loader"] = str(getattr(dl, "__dict__", {}).get(setting))
    return found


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
    found = list(differences(saved, now))
    growth = today.world_size / then.world_size
    by_ranks = [1, growth, math.sqrt(growth)]
    by_search = [new / old for old, new in zip(then.suggested_lrs, today.suggested_lrs) if old and new != old]
    lr_factors = [a * b for a in by_ranks for b in by_search] + (by_ranks if growth != 1 else [])
    reordered = {d.name for d in found if d.name.startswith(ORDER)}
    verdict = Verdict([], [])
    for difference in found:
        name = difference.name
        if name in _BATCH_SIZES and growth != 1:
            continue
        if name.startswith(ORDER):  # files are listed in another order on another disk, but each keeps its label
            same_set = (other for other in now if other.startswith(name.partition("(")[0]))
            is_tolerated = reordered.issuperset(same_set)
        elif name in _LEARNING_RATES:
            is_tolerated = _is_scaled(max(difference.saved), max(difference.now), lr_factors, 0.02)
        elif name.startswith(_SCHEDULE):  # it may count steps
            is_tolerated = growth != 1 and _is_scaled(max(difference.saved), max(difference.now), [1], 0.02)
        else:
            is_setting = growth != 1 and " of the loss function" in name
            is_tolerated = name.startswith(MEASURED) or (
                is_setting and _is_scaled(difference.saved, difference.now, [growth, 1 / growth], 1e-5)
            )
        (verdict.tolerated if is_tolerated else verdict.refused).append(difference)
    changed = {difference.name for difference in verdict.refused}
    return verdict._replace(
        refused=[d for d in verdict.refused if d.name.removeprefix(ORDER) not in changed - {d.name}]
    )


def _is_scaled(saved: Any, now: Any, factors: list[float], tolerance: float) -> bool:
    are_numbers = isinstance(saved, int | float) and isinstance(now, int | float)
    return are_numbers and any(math.isclose(saved * factor, now, rel_tol=tolerance) for factor in factors)
