"""One interface to the three kinds of optimizer that a Learner has: fastai's own, Lookahead, and a torch one."""

from collections.abc import Callable
from typing import Any, TypeAlias

from fastai.learner import Learner
from fastai.optimizer import Lookahead, Optimizer, OptimWrapper
from torch import Tensor, nn

AnyOptimizer: TypeAlias = Optimizer | Lookahead | OptimWrapper
KEPT_ON_CLEAR = ("do_wd", "force_train")  # the entries of a parameter's state that fastai's `clear_state` keeps


def innermost(opt: AnyOptimizer | None) -> Any:
    """Return the optimizer whose `state` holds each parameter's moments."""
    return innermost(opt.opt) if isinstance(opt, Lookahead | OptimWrapper) else opt


def parameters(opt: AnyOptimizer | None) -> list[Tensor]:
    """Return the parameters of all the optimizer's groups."""
    return [] if opt is None else [param for params in opt.param_lists for param in params]


def all_parameters(learn: Learner) -> list[Tensor]:
    """Return the model's parameters, and any others that the optimizer trains, such as a loss function's."""
    return list({id(p): p for p in (*learn.model.parameters(), *parameters(learn.opt))}.values())


def is_sharded(tensor: Tensor) -> bool:
    """Return whether the tensor is a DTensor."""
    return hasattr(tensor, "placements")


def replicated_parameters(learn: Learner) -> list[Tensor]:
    """Return the parameters that every rank has a copy of: `all_parameters` and the loss function's, unless sharded."""
    func = learn.loss_func
    owners = (func, getattr(func, "func", None), getattr(func, "__self__", None))
    of_loss = [param for owner in owners if isinstance(owner, nn.Module) for param in owner.parameters()]
    return list({id(p): p for p in (*all_parameters(learn), *of_loss) if not is_sharded(p)}.values())


def map_state(opt: AnyOptimizer | None, func: Callable[[Tensor, Tensor], Tensor]) -> None:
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


def slow_weights(opt: AnyOptimizer | None) -> list[tuple[Any, Any]]:
    """Return each group of parameters, paired with Lookahead's copies of them."""
    return list(zip(opt.param_lists, opt.slow_weights or ())) if isinstance(opt, Lookahead) else []


def state_to_device(opt: AnyOptimizer | None) -> None:
    """Move each parameter's state to that parameter's device."""
    map_state(opt, lambda param, value: value.to(param.device))


def replace_parameters(opt: AnyOptimizer | None, new: dict[int, Tensor]) -> None:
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


def set_hypers(opt: AnyOptimizer, hypers: list[dict[str, Any]]) -> None:
    """Set the hyperparameters that are numbers, from a dict for each group."""
    for name in next(iter(hypers), ()):
        if all(isinstance(hyper.get(name), float) for hyper in hypers):
            opt.set_hyper(name, [hyper[name] for hyper in hypers])
