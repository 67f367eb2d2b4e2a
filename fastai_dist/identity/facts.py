"""The plain facts of a fit, by stable keys: what a few batches cannot show, or can be named more exactly."""

import hashlib
import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import zip_longest
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from fastai.callback.schedule import ParamScheduler
from fastai.learner import Learner
from fastai.optimizer import Lookahead, OptimWrapper
from torch import Tensor, nn

from ..compat.pytorch.torch_internals import uncompiled_name
from ..data.loader import source_for
from ..model import optimizers

Facts = dict[str, Any]

# What a message calls each key, whose further parts fill the braces. Format 2 has these sentences for its keys.
_LABELS = {
    "epochs": "the number of epochs",
    "seed": "the seed",
    "layers": "the model's layers",
    "optimizer": "the optimizer",
    "groups": "the optimizer's parameter groups",
    "lookahead": "{} of Lookahead",
    "frozen": "what is frozen",
    "wd_bn_bias": "wd_bn_bias",
    "scheduled": "the hyperparameters that have a schedule",
    "schedule": "the schedule of {}",
    "hyper": "the hyperparameter {}",
    "callbacks": "the callbacks that change what is learnt",
    "callback": "{1} of {0}",
    "best_model": "the best model that SaveModelCallback ends the fit with",
    "n_acc": "n_acc of GradientAccumulation, over all ranks",
    "batch_size": "the global batch size",
    "loader": "{} of the training loader",
    "size": "the size of the {} set",
    "vocab": "the vocab of the {} set",
    "items": "the items of the {} set ({})",
    "order": "the order of the items of the {} set ({})",
    "files": "the files of the {} set ({})",
    "normalize": "the Normalize statistics of the {} set",
    "measured": "the measured Normalize statistics of the {} set",
    "start": "the starting weights",
    "sampler": "the order in which the {} loader draws its items",
    "loaded": "the items that the {} set loads",
    "batches": "the {} batches (their transforms, or how they are collated)",
    "pattern": "the batch transforms of the {} set",
    "inputs": "what the callbacks make of the {} batches",
    "layer": "the output of the model's layer {}",
    "outputs": "the model's {} output",
    "loss": "the {} loss",
    "gradients": "the gradients",
    "weights": "what the callbacks do to the weights",
    "settings": "what the callbacks do to the hyperparameters, or freeze",
    "copies": "the copies of the weights that callbacks keep",
    "step": "the optimizer's step",
}
_DIGESTS = ("items", "order", "files")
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


def label(key: str) -> str:
    """What a message calls a key."""
    kind, *parts = key.split("/", 2)
    return _LABELS[kind].format(*parts)


def layers(model: nn.Module) -> list[str]:
    """The names and shapes of a model's parameters and buffers."""
    tensors = ((name, value) for name, value in model.state_dict().items() if isinstance(value, Tensor))
    return [f"{uncompiled_name(name)} {tuple(tensor.shape)}" for name, tensor in tensors]


def _step_name(step: Any) -> str:
    step = getattr(step, "func", step)
    return str(getattr(step, "__name__", type(step).__name__))


def of_optimizer(opt: Any) -> Facts:
    """The kind of optimizer and its groups, which decide whether another's state fits it."""
    inner = optimizers.innermost(opt)
    steps = vars(inner).get("cbs")
    kind = type(inner).__name__
    if steps is not None:
        kind += f"({', '.join(map(_step_name, steps))})"
    return {
        "optimizer": f"Lookahead({kind})" if isinstance(opt, Lookahead) else kind,
        "groups": str([len(group) for group in opt.param_lists]),
    }


def _of_training(learn: Learner) -> Facts:
    opt = learn.opt
    found = of_optimizer(opt)
    if isinstance(opt, Lookahead):
        found.update({"lookahead/k": int(opt.k), "lookahead/alpha": float(opt.alpha)})
    params = optimizers.all_parameters(learn)
    found["frozen"] = [f"parameter {index} frozen" for index, p in enumerate(params) if not p.requires_grad]
    if not isinstance(opt, OptimWrapper):
        found["wd_bn_bias"] = str(learn.wd_bn_bias)
    schedulers = (cb for cb in learn.cbs if isinstance(cb, ParamScheduler))
    schedules = {name: func for cb in schedulers for name, func in vars(cb).get("scheds", {}).items()}
    found["scheduled"] = ", ".join(sorted(schedules)) or "none"
    for name, schedule in schedules.items():
        with suppress(Exception):  # it may need the state of a running fit
            if (values := _sample(schedule)) == _sample(schedule):  # else it is random
                found[f"schedule/{name}"] = values
    for name in sorted(opt.hypers[0].keys() - schedules.keys() - set(_KERNEL_CHOICES)):
        values = [group.get(name) for group in opt.hypers]
        if all(isinstance(v, int | float | np.number) or (isinstance(v, Tensor) and not v.ndim) for v in values):
            found[f"hyper/{name}"] = [float(value) for value in values]
    return found


def _sample(schedule: Any) -> list[float]:
    """Its values at each position, and there for each group."""
    return [float(value) for position in _POSITIONS for value in np.ravel(schedule(position))]


def _of_callbacks(learn: Learner, scale: int) -> Facts:
    found: Facts = {"best_model": "none"}
    names = []
    for callback in learn.cbs:
        held = vars(callback)
        kinds = [kind.__name__ for kind in type(callback).__mro__ if kind.__module__.startswith("fastai.")]
        if "SaveModelCallback" in kinds and not (held.get("every_epoch") or held.get("at_end")):
            found["best_model"] = f"that by {held.get('monitor')}, with min_delta={held.get('min_delta', 0):g}"
        for kind in (kind for kind in kinds if kind in _CALLBACKS):
            names.append(kinds[0])
            for setting in _CALLBACKS[kind]:
                value = held.get(setting)
                found[f"callback/{kinds[0]}/{setting}"] = float(value) if isinstance(value, Real) else str(value)
            if kind == "GradientAccumulation":
                found["n_acc"] = int(callback.n_acc) * scale
            elif kind == "MixHandler" and hasattr(held.get("distrib"), "concentration1"):
                found[f"callback/{kinds[0]}/alpha"] = callback.distrib.concentration1.flatten().tolist()
    return {"callbacks": ", ".join(sorted(names)) or "none", **found}


def of_fit(learn: Learner, world_size: int, split_batches: bool) -> Facts:
    """The facts of all but the data."""
    is_lazy = any(map(nn.parameter.is_lazy, (*learn.model.parameters(), *learn.model.buffers())))
    return {
        "epochs": int(learn.n_epoch),
        **({} if is_lazy else {"layers": layers(learn.model)}),
        **_of_training(learn),
        **_of_callbacks(learn, 1 if split_batches else world_size),
    }


def of_batches(dl: Any, world_size: int, split_batches: bool) -> Facts:
    """The settings of the training loader."""
    held = getattr(dl, "__dict__", {})
    size = source_for(dl, 0, world_size, split_batches, True).size
    settings = {f"loader/{setting}": str(held.get(setting)) for setting in ("shuffle", "drop_last")}
    return {"batch_size": int(size), **settings} if size else settings


def vocab(dl: Any) -> str:
    """The size and a digest of a loader's vocab."""
    try:
        found, classes = getattr(dl, "vocab", None), getattr(dl, "classes", None)
        parts = [*(() if found is None else found)]
        parts += [classes[column] for column in sorted(classes)] if isinstance(classes, dict) else []
        words = [
            word for part in parts for word in (part if hasattr(part, "__iter__") and part != str(part) else [part])
        ]
    except Exception:  # these are looked up through every transform, the user's too
        return "unknown"
    hashed = hashlib.blake2b("\0".join(map(str, words)).encode(errors="replace"), digest_size=6)
    return f"{len(words)} words, {hashed.hexdigest()}"


def normalizers(dl: Any) -> Iterator[tuple[Any, list[float], bool]]:
    """Each `Normalize` of a loader, its statistics, and whether those are of a batch that fastai picked at random."""
    for transform in getattr(getattr(dl, "__dict__", {}).get("after_batch"), "fs", ()):
        if type(transform).__name__ == "Normalize":
            given = [getattr(transform, name, None) for name in ("mean", "std")]
            values = [x for part in given if part is not None for x in torch.as_tensor(part).flatten()[:8].tolist()]
            is_typed_in = np.allclose(values, np.round(values, 4), rtol=2e-7, atol=0)  # it has few digits
            yield transform, values, not is_typed_in


def of_normalize(dl: Any, name: str) -> Facts:
    """The statistics of a loader's `Normalize`."""
    found: Facts = {}
    for _, values, is_measured in normalizers(dl):
        found[f"normalize/{name}"] = "those of a batch" if is_measured else values
        found.update({f"measured/{name}": values} if is_measured else {})
    return found


class Difference(NamedTuple):
    """One thing in which two fits differ."""

    key: str
    saved: Any = None
    now: Any = None
    detail: str = ""  # to show in place of the two values

    @property
    def kind(self) -> str:
        """The first part of the key."""
        return self.key.partition("/")[0]

    def __str__(self) -> str:
        name = label(self.key) if self.kind in _LABELS else self.key
        if self.detail or self.kind in _DIGESTS:
            return name + self.detail
        saved, now = self.saved, self.now
        if isinstance(saved, list) and isinstance(now, list):
            pairs = [pair for pair in zip_longest(saved, now, fillvalue="nothing more") if not is_same(*pair)]
            has_other_peak = self.kind == "schedule" and not math.isclose(max(saved), max(now), rel_tol=0.02)
            saved, now = (f"a peak of {max(saved):.3g}", f"a peak of {max(now):.3g}") if has_other_peak else pairs[0]
        saved, now = (f"{value:.7g}" if isinstance(value, float) else value for value in (saved, now))
        return f"{name}: it has {saved}, and this run has {now}"


def is_same(saved: Any, now: Any) -> bool:
    """Whether two facts are equal, floats to rounding."""
    if isinstance(saved, list) and isinstance(now, list):
        return len(saved) == len(now) and all(map(is_same, saved, now))
    if isinstance(saved, int | float) and isinstance(now, int | float) and float in (type(saved), type(now)):
        return math.isclose(saved, now, rel_tol=1e-5, abs_tol=1e-30) or (math.isnan(saved) and math.isnan(now))
    return bool(saved == now)


def differences(saved: Facts, now: Facts) -> list[Difference]:
    """Compare the keys that both have. What a fit may lack is therefore listed under a key that is always there."""
    return [Difference(key, saved[key], now[key]) for key in now if key in saved and not is_same(saved[key], now[key])]
