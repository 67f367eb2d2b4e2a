"""fastai's SGD, RMSProp and Adam, stepped for many parameters at once. The state keeps fastai's keys and values."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from fastai import optimizer as fastai_optimizer
from torch import Tensor

from ..compat.pytorch import torch_internals as kernels
from ..compat.pytorch.torch_internals import local_shard
from ..process.timing import profiled
from . import embeddings
from .optimizers import AnyOptimizer

Tensors = list[Tensor]
States = list[dict[str, Any]]  # each parameter's, in `opt.state`
Hypers = dict[str, float]
StepKernel = Callable[[Tensors, Tensors, States, Hypers, float, bool], None]


def _buffers(states: States, name: str) -> list[Tensor]:
    return [local_shard(state[name]) for state in states]


def _decay(params: list[Tensor], grads: list[Tensor], lr: float, wd: float, decoupled: bool) -> None:
    if wd and decoupled:
        kernels.foreach_mul_(params, 1 - lr * wd)
    elif wd:
        kernels.foreach_add_(grads, params, alpha=wd)


def _momentum(grads: list[Tensor], states: States, mom: float) -> list[Tensor]:
    averages = _buffers(states, "grad_avg")
    kernels.foreach_mul_(averages, mom)
    kernels.foreach_add_(averages, grads)
    return averages


def _sgd(
    momentum: bool, params: Tensors, grads: Tensors, states: States, hyper: Hypers, wd: float, decoupled: bool
) -> None:
    _decay(params, grads, hyper["lr"], wd, decoupled)
    kernels.foreach_add_(params, _momentum(grads, states, hyper["mom"]) if momentum else grads, alpha=-hyper["lr"])


def _rms_prop(
    momentum: bool, params: Tensors, grads: Tensors, states: States, hyper: Hypers, wd: float, decoupled: bool
) -> None:
    _decay(params, grads, hyper["lr"], wd, decoupled)
    squares = _buffers(states, "sqr_avg")
    kernels.foreach_mul_(squares, hyper["sqr_mom"])
    kernels.foreach_addcmul_(squares, grads, grads, 1 - hyper["sqr_mom"])
    roots = kernels.foreach_sqrt(squares)
    kernels.foreach_add_(roots, hyper["eps"])
    kernels.foreach_addcdiv_(params, _momentum(grads, states, hyper["mom"]) if momentum else grads, roots, -hyper["lr"])


def _adam(params: Tensors, grads: Tensors, states: States, hyper: Hypers, wd: float, decoupled: bool) -> None:
    for state in states:
        state["step"] = state.get("step", 0) + 1
    step = torch.full((), states[0]["step"], dtype=torch.float32, device=params[0].device)
    (kernels.fused_adamw_ if decoupled else kernels.fused_adam_)(
        *(params, grads, _buffers(states, "grad_avg"), _buffers(states, "sqr_avg"), [], [step] * len(params)),
        lr=hyper["lr"],
        beta1=hyper["mom"],
        beta2=hyper["sqr_mom"],
        weight_decay=wd,
        eps=hyper["eps"],
        amsgrad=False,
        maximize=False,
    )


_DAMPENED = "average_grad with dampening"
_KERNELS: dict[tuple[Any, ...], tuple[StepKernel, tuple[str, ...]]] = {
    (fastai_optimizer.sgd_step,): (partial(_sgd, False), ()),
    (fastai_optimizer.average_grad, fastai_optimizer.momentum_step): (partial(_sgd, True), ("grad_avg",)),
    (fastai_optimizer.average_sqr_grad, fastai_optimizer.rms_prop_step): (partial(_rms_prop, False), ("sqr_avg",)),
    (fastai_optimizer.average_grad, fastai_optimizer.average_sqr_grad, fastai_optimizer.rms_prop_step): (
        partial(_rms_prop, True),
        ("grad_avg", "sqr_avg"),
    ),
    (_DAMPENED, fastai_optimizer.average_sqr_grad, fastai_optimizer.step_stat, fastai_optimizer.adam_step): (
        _adam,
        ("grad_avg", "sqr_avg"),
    ),
}


def _recipe(opt: AnyOptimizer) -> tuple[StepKernel, tuple[str, ...], bool] | None:
    """Return the kernel for `opt`, its state's names, and whether its weight decay is decoupled; None if unknown."""
    if type(opt) is not fastai_optimizer.Optimizer:
        return None
    decay, *rest = (
        _DAMPENED
        if isinstance(cb, partial) and (cb.func, cb.keywords) == (fastai_optimizer.average_grad, {"dampening": True})
        else cb
        for cb in opt.cbs.items or [None]
    )
    known = next((found for steps, found in _KERNELS.items() if list(steps) == rest), None)
    if known is None or decay not in (fastai_optimizer.weight_decay, fastai_optimizer.l2_reg):
        return None
    return *known, decay is fastai_optimizer.weight_decay


@profiled("fused optimizer step")
def step(opt: AnyOptimizer) -> bool:
    """Step `opt` and return True. Return False, with nothing done, unless it is fastai's own SGD, RMSProp or Adam."""
    recipe = _recipe(opt)
    if recipe is None:
        return False
    kernel, names, decoupled = recipe
    groups: dict[tuple[Any, ...], tuple[list[Any], list[Any], list[Any]]] = defaultdict(lambda: ([], [], []))
    hypers = list(opt.hypers)
    for index, params in enumerate(opt.param_lists):
        for param in params.items:
            if param.grad is None:
                continue
            state = opt.state[param]
            data, grad = local_shard(param), local_shard(param.grad)
            if (
                grad.is_sparse
                or data.dtype not in (torch.float32, torch.float64)
                or data.device.type not in ("cpu", "cuda")
            ):
                return False
            for name in names:
                if name not in state:
                    state[name] = torch.zeros_like(param, requires_grad=False)
            # The fused kernel walks through memory, and takes no notice of strides.
            if not _same_layout(data, [grad, *(local_shard(state[name]) for name in names)]):
                return False
            key = index, state.get("do_wd", True), state.get("step"), data.dtype, data.device
            for held, new in zip(groups[key], (data, grad, state)):
                held.append(new)
    try:
        hypers = [{name: float(value) for name, value in hyper.items()} for hyper in hypers]
    except (TypeError, ValueError):
        return False
    with torch.no_grad():
        for (index, do_wd, *_), group in groups.items():
            kernel(*group, hypers[index], hypers[index]["wd"] if do_wd else 0.0, decoupled)
    return True


def _same_layout(data: Tensor, others: list[Tensor]) -> bool:
    if data.is_contiguous():
        return all(other.is_contiguous() for other in others)
    form = torch.channels_last
    return data.ndim == 4 and all(tensor.is_contiguous(memory_format=form) for tensor in (data, *others))


def zero_grad(opt: AnyOptimizer, has_other_writers: Callable[[], bool]) -> bool:
    """Zero the gradients and return True. Return False, with nothing done, if fastai has to.

    Of a large embedding table only the touched rows are zeroed, unless `has_other_writers()`.
    """
    recipe = _recipe(opt)
    if recipe is None:
        return False
    params = [param for group in opt.param_lists for param in group.items if param.grad is not None]
    if any(param.grad.requires_grad or param.grad.is_sparse for param in params):
        return False
    *_, is_decoupled = recipe  # if not, weight decay is added to every row's gradient
    if is_decoupled and embeddings.has_tables() and not has_other_writers():
        params = [param for param in params if not embeddings.zero_rows(param)]
    if params:
        kernels.foreach_zero_([local_shard(param.grad) for param in params])
    return True
