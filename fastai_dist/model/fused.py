"""fastai's SGD, RMSProp and Adam, stepped for many parameters at once. The state keeps fastai's keys and values."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from fastai import optimizer as stock
from torch import Tensor

State = dict[str, Any]
Kernel = Callable[[list[Tensor], list[Tensor], list[State], dict[str, float], float, bool], None]


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a sharded tensor, or an ordinary tensor itself."""
    return tensor if type(tensor) in (Tensor, torch.nn.Parameter) else getattr(tensor, "_local_tensor", tensor)


def _buffers(states: list[State], name: str) -> list[Tensor]:
    return [local(state[name]) for state in states]


def _decay(params: list[Tensor], grads: list[Tensor], lr: float, wd: float, decoupled: bool) -> None:
    if wd and decoupled:
        torch._foreach_mul_(params, 1 - lr * wd)
    elif wd:
        torch._foreach_add_(grads, params, alpha=wd)


def _momentum(grads: list[Tensor], states: list[State], mom: float) -> list[Tensor]:
    averages = _buffers(states, "grad_avg")
    torch._foreach_mul_(averages, mom)
    torch._foreach_add_(averages, grads)
    return averages


def _sgd(momentum: bool, params: Any, grads: Any, states: Any, hyper: Any, wd: float, decoupled: bool) -> None:
    _decay(params, grads, hyper["lr"], wd, decoupled)
    torch._foreach_add_(params, _momentum(grads, states, hyper["mom"]) if momentum else grads, alpha=-hyper["lr"])


def _rms_prop(momentum: bool, params: Any, grads: Any, states: Any, hyper: Any, wd: float, decoupled: bool) -> None:
    _decay(params, grads, hyper["lr"], wd, decoupled)
    squares = _buffers(states, "sqr_avg")
    torch._foreach_mul_(squares, hyper["sqr_mom"])
    torch._foreach_addcmul_(squares, grads, grads, 1 - hyper["sqr_mom"])
    roots = torch._foreach_sqrt(squares)
    torch._foreach_add_(roots, hyper["eps"])
    torch._foreach_addcdiv_(params, _momentum(grads, states, hyper["mom"]) if momentum else grads, roots, -hyper["lr"])


def _adam(params: Any, grads: Any, states: Any, hyper: Any, wd: float, decoupled: bool) -> None:
    for state in states:
        state["step"] = state.get("step", 0) + 1
    step = torch.full((), states[0]["step"], dtype=torch.float32, device=params[0].device)
    (torch._fused_adamw_ if decoupled else torch._fused_adam_)(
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
_KERNELS: dict[tuple[Any, ...], tuple[Kernel, tuple[str, ...]]] = {
    (stock.sgd_step,): (partial(_sgd, False), ()),
    (stock.average_grad, stock.momentum_step): (partial(_sgd, True), ("grad_avg",)),
    (stock.average_sqr_grad, stock.rms_prop_step): (partial(_rms_prop, False), ("sqr_avg",)),
    (stock.average_grad, stock.average_sqr_grad, stock.rms_prop_step): (
        partial(_rms_prop, True),
        ("grad_avg", "sqr_avg"),
    ),
    (_DAMPENED, stock.average_sqr_grad, stock.step_stat, stock.adam_step): (_adam, ("grad_avg", "sqr_avg")),
}


def _recipe(opt: Any) -> tuple[Any, ...] | None:
    if type(opt) is not stock.Optimizer:
        return None
    decay, *rest = (
        _DAMPENED
        if isinstance(cb, partial) and (cb.func, cb.keywords) == (stock.average_grad, {"dampening": True})
        else cb
        for cb in opt.cbs.items or [None]
    )
    known = next((found for steps, found in _KERNELS.items() if list(steps) == rest), None)
    return (*known, decay is stock.weight_decay) if known and decay in (stock.weight_decay, stock.l2_reg) else None


def step(opt: Any) -> bool:
    """Step `opt` and return True, or False with nothing done if it is not one of the three, as fastai makes them."""
    recipe = _recipe(opt)
    if recipe is None:
        return False
    kernel, names, decoupled = recipe
    groups: dict[tuple[Any, ...], tuple[list[Any], ...]] = defaultdict(lambda: ([], [], []))
    hypers = list(opt.hypers)
    for index, params in enumerate(opt.param_lists):
        for param in params.items:
            if param.grad is None:
                continue
            state, data, grad = opt.state[param], local(param), local(param.grad)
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
            if not _same_layout(data, [grad, *(local(state[name]) for name in names)]):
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


def zero_grad(opt: Any) -> bool:
    if _recipe(opt) is None:
        return False
    grads = [param.grad for params in opt.param_lists for param in params.items if param.grad is not None]
    if any(grad.requires_grad or grad.is_sparse for grad in grads):
        return False
    if grads:
        torch._foreach_zero_([local(grad) for grad in grads])
    return True
