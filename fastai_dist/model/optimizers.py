"""One view of the three shapes that a Learner's optimizer has: fastai's own, Lookahead, and a wrapped torch one."""

from collections.abc import Callable
from typing import Any

from fastai.optimizer import Lookahead, OptimWrapper
from torch import Tensor

KEPT_ON_CLEAR = ("do_wd", "force_train")


def innermost(opt: Any) -> Any:
    """The object whose `state` holds each parameter's moments."""
    return innermost(opt.opt) if isinstance(opt, Lookahead | OptimWrapper) else opt


def parameters(opt: Any) -> list[Tensor]:
    return [] if opt is None else [param for params in opt.param_lists for param in params]


def all_parameters(learn: Any) -> list[Tensor]:
    """The model's parameters, and any others that the optimizer trains: a loss function's, say."""
    return list({id(p): p for p in (*learn.model.parameters(), *parameters(learn.opt))}.values())


def map_state(opt: Any, func: Callable[[Tensor, Tensor], Tensor]) -> None:
    """Replace each tensor of a parameter's state with `func(parameter, tensor)`."""
    if opt is None:
        return
    for param, state in innermost(opt).state.items():
        for name, value in state.items():
            if isinstance(value, Tensor) and not (name == "step" and value.is_cpu):  # torch counts steps on the host
                state[name] = func(param, value)
    for params, weights in slow_weights(opt):
        for index, param in enumerate(params):
            weights[index] = func(param, weights[index])


def slow_weights(opt: Any) -> list[tuple[Any, Any]]:
    """Each group of parameters, with Lookahead's copies of them."""
    return list(zip(opt.param_lists, opt.slow_weights or ())) if isinstance(opt, Lookahead) else []


def state_to_device(opt: Any) -> None:
    map_state(opt, lambda param, value: value.to(param.device))


def replace_parameters(opt: Any, new: dict[int, Tensor]) -> None:
    """Have the optimizer train other tensors, given by the id of the old ones, with the same state."""
    if opt is None:
        return
    for params in opt.param_lists:
        for index, param in enumerate(params):
            params[index] = new.get(id(param), param)
    for state in {id(o.state): o.state for o in (opt, innermost(opt))}.values():
        entries = list(state.items())
        state.clear()
        state.update((new.get(id(param), param), value) for param, value in entries)


def get_hypers(opt: Any) -> list[dict[str, Any]]:
    return [] if opt is None else [dict(hyper) for hyper in opt.hypers]


def set_hypers(opt: Any, hypers: list[dict[str, Any]]) -> None:
    for name in hypers[0] if hypers else ():
        if all(isinstance(hyper.get(name), float) for hyper in hypers):
            opt.set_hyper(name, [hyper[name] for hyper in hypers])
