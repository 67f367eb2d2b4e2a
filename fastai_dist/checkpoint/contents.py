"""Taking a Learner's state for a checkpoint, and putting it back."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from fastai.callback.progress import CSVLogger
from fastai.learner import Learner
from fastai.optimizer import Lookahead
from torch import Tensor, nn

from ..common.nested import map_tensors, tensors_in
from ..compat.fastai_internals import make_slow_weights
from ..compat.pytorch.torch_internals import local_shard, uncompiled_name
from ..model import optimizers
from ..model.owned import named_callbacks
from ..model.placement import Placement
from .files.plain import from_plain, to_plain
from .files.staging import is_dense, map_in_threads

StateDict = dict[str, Any]

# What fastai's callbacks remember, by class name, so that the vision package need not be imported.
_MEMORY = {
    "Recorder": ("lrs", "iters", "losses", "values", "smooth_loss"),
    "ParamScheduler": ("hps",),
    "TrackerCallback": ("best", "new_best", "wait"),
    "GradientAccumulation": ("count",),
    "MixedPrecision": ("scales",),
    "ShowGraphCallback": ("nb_batches",),
    "GANTrainer": ("gen_mode", "gen_loss", "crit_loss", "gen_losses", "crit_losses"),
    "FixedGANSwitcher": ("n_c", "n_g"),
}
_OF_LEARNER = ("train_iter", "pct_train", "smooth_loss", "final_record", "iter", "n_iter", "loss")
_METRIC = ("total", "count", "val")


def _key(name: str) -> str:
    return f"model/{uncompiled_name(name)}"


def model_state(model: nn.Module) -> StateDict:
    """The model's state dict, under the names that it has in a checkpoint. Tied weights are one object."""
    state = model.state_dict()
    first_names: dict[int, str] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        if name in state:
            state[name] = state[first_names.setdefault(id(param), name)]
    return {_key(name): value for name, value in state.items()}


def untrained(model: nn.Module, weights: StateDict) -> set[str]:
    """The names of the model's frozen parameters and its buffers, and of what the loss and the callbacks own."""
    trained = {_key(name) for name, param in model.named_parameters(remove_duplicate=False) if param.requires_grad}
    tensors = (name for name, value in weights.items() if isinstance(value, Tensor) and is_dense(value))
    return {name for name in tensors if name.startswith(("model/", "owned/"))} - trained


def has_dtensors(learn: Learner) -> bool:
    """Whether the Learner's parameters are sharded."""
    return any(map(optimizers.is_sharded, learn.model.parameters()))


def receiving(learn: Learner, placement: Placement | None) -> AbstractContextManager[None]:
    """A context in which weights can be put into the Learner. DTensors take their parts as they are."""
    return nullcontext() if placement is None or has_dtensors(learn) else placement.whole()


def layout(learn: Learner, owned: dict[str, Tensor] | None = None) -> Callable[[str], Tensor | None]:
    """A function that gives the DTensor which a stored tensor belongs to, if there is one."""
    of_model = model_state(learn.model)
    params = optimizers.all_parameters(learn)

    def like(name: str) -> Tensor | None:
        kind, *path = name.split("/")
        if kind == "model":
            found = of_model.get(name)
        elif kind == "owned":
            found = (owned or {}).get("/".join(path))
        else:
            found = learn.opt.param_lists[int(path[0])][int(path[1])] if kind == "slow" else params[int(path[0])]
        return found if found is not None and optimizers.is_sharded(found) else None

    return like


def take_weights(learn: Learner) -> StateDict:
    """The model, the optimizer and the gradients, in one flat dict. Tensors stay where they are, sharded or not."""
    state = model_state(learn.model)
    own, held = {id(p) for p in learn.model.parameters()}, optimizers.innermost(learn.opt).state
    for index, param in enumerate(optimizers.all_parameters(learn)):
        state[f"trainable/{index}"], state[f"has grad/{index}"] = param.requires_grad, param.grad is not None
        state.update({f"opt/{index}/{name}": value for name, value in held.get(param, {}).items()})
        if id(param) not in own:
            state[f"parameter/{index}"] = param.detach()
    if isinstance(learn.opt, Lookahead):
        state["lookahead"] = learn.opt.count
    for group, (params, weights) in enumerate(optimizers.slow_weights(learn.opt)):
        for index, (param, weight) in enumerate(zip(params, weights)):
            if weight is not local_shard(weight) or weight.data_ptr() != param.data_ptr():  # else another rank owns it
                state[f"slow/{group}/{index}"] = weight
    return state


def has_gradients(learn: Learner) -> bool:
    """Whether this rank has accumulated a gradient that no step has used yet."""
    grads = [local_shard(p.grad) for p in optimizers.all_parameters(learn) if p.grad is not None]
    return any(map_in_threads(_has_nonzero, grads))


def _has_nonzero(tensor: Tensor) -> bool:
    tensor = tensor.to_dense()
    if tensor.is_cpu and tensor.is_floating_point() and tensor.numel():
        return any(torch.aminmax(tensor))  # several times as fast as Tensor.any
    return bool(tensor.any())


def take_gradients(learn: Learner) -> StateDict:
    """What GradientAccumulation carries over from one epoch to the next."""
    return {
        f"grad/{i}": p.grad.to_dense() for i, p in enumerate(optimizers.all_parameters(learn)) if p.grad is not None
    }


def put_weights(learn: Learner, state: StateDict) -> None:
    """Restore what `take_weights` and `take_gradients` gave."""
    put_model(learn.model, state)
    put_optimizer(learn, state)
    for index, param in enumerate(optimizers.all_parameters(learn)):
        param.requires_grad_(state[f"trainable/{index}"])
        param.grad = torch.zeros_like(param) if state[f"has grad/{index}"] else None  # zeros still move Adam
        if param.grad is not None and f"grad/{index}" in state:
            param.grad.copy_(state[f"grad/{index}"])


def put_model(model: nn.Module, state: StateDict) -> None:
    """Restore the model's state dict."""
    model.load_state_dict({name: state[_key(name)] for name in model.state_dict()})


def free_sharded_state(learn: Learner) -> None:
    """Drop the optimizer's sharded tensors ahead of a load, so that a rank never holds two sets of them."""
    for state in optimizers.innermost(learn.opt).state.values():
        if any(map(optimizers.is_sharded, state.values())):
            for name in set(state) - set(optimizers.KEPT_ON_CLEAR):
                del state[name]


def put_optimizer(learn: Learner, state: StateDict) -> None:
    """Restore the optimizer's state, and any parameters that it trains besides the model's."""
    params, held = optimizers.all_parameters(learn), optimizers.innermost(learn.opt).state
    for param in params:
        held.get(param, {}).clear()
    for key, value in state.items():
        if key.startswith("opt/"):
            _, number, name = key.split("/", 2)
            held.setdefault(params[int(number)], {})[name] = value
    for index, param in enumerate(params):
        if f"parameter/{index}" in state:
            param.detach().copy_(state[f"parameter/{index}"])
    if isinstance(learn.opt, Lookahead):
        learn.opt.count, learn.opt.slow_weights = state["lookahead"], None
        if any(key.startswith("slow/") for key in state):
            make_slow_weights(learn.opt)
            optimizers.state_to_device(learn.opt)
            for group, weights in enumerate(learn.opt.slow_weights):
                for index, weight in enumerate(weights):
                    weight.copy_(state.get(f"slow/{group}/{index}", weight))
    optimizers.state_to_device(learn.opt)


def _attributes(obj: Any, names: Any) -> StateDict:
    """Those of `names` that it has. One that is a metric gives its own attributes in turn."""
    found = {name: vars(obj)[name] for name in names if name in vars(obj)}
    return {name: _attributes(v, _METRIC) if hasattr(v, "accumulate") else to_plain(v) for name, v in found.items()}


def _set_attributes(obj: Any, state: StateDict) -> None:
    for name, value in state.items():
        if hasattr(vars(obj).get(name), "accumulate"):
            _set_attributes(vars(obj)[name], value)
        else:
            vars(obj)[name] = from_plain(value)


def _running_totals(metric: Any) -> StateDict:
    state = {}
    for name, value in vars(metric).items():
        with suppress(TypeError):  # its function, say
            state[name] = to_plain(value)
    return state


def take_progress(learn: Learner) -> StateDict:
    """The place in the schedule, and what the callbacks remember."""
    callbacks: StateDict = {}
    for name, callback in named_callbacks(learn):
        names = [name for kind in type(callback).__mro__ for name in _MEMORY.get(kind.__name__, ())]
        entry = callbacks[name] = {"attributes": _attributes(callback, names)}
        if hasattr(type(callback), "state_dict"):
            try:
                entry["own"] = to_plain(callback.state_dict())
            except TypeError as error:
                raise TypeError(f"{type(callback).__name__}.state_dict: {error}. Return plain data.") from None
        if isinstance(callback, CSVLogger):
            if (file := vars(callback).get("file")) and not file.closed:
                file.flush()  # the header waits in its buffer until the first epoch's end
            entry["text"] = {"log": (learn.path / callback.fname).read_text()}
    scaler, recorder = vars(learn).get("scaler"), vars(learn).get("recorder")
    return {
        "learner": _attributes(learn, _OF_LEARNER),
        "callbacks": callbacks,
        "hypers": [{k: float(v) for k, v in h.items() if isinstance(v, float | Tensor)} for h in learn.opt.hypers],
        "scaler": scaler.state_dict() if scaler else {},
        "metrics": [_running_totals(metric) for metric in learn.metrics] if recorder and recorder.train_metrics else [],
    }


def put_progress(learn: Learner, state: StateDict) -> None:
    """Restore what `take_progress` gave."""
    _set_attributes(learn, state["learner"])
    optimizers.set_hypers(learn.opt, state["hypers"])
    if state["scaler"] and vars(learn).get("scaler"):
        learn.scaler.load_state_dict(state["scaler"])
    for metric, totals in zip(learn.metrics, state["metrics"]):
        _set_attributes(metric, totals)
    for name, callback in named_callbacks(learn):
        entry = state["callbacks"].get(name, {})
        _set_attributes(callback, entry.get("attributes", {}))
        if "own" in entry:
            callback.load_state_dict(from_plain(entry["own"]))
        if "gen_mode" in entry.get("attributes", {}):
            callback.switch(callback.gen_mode)
        if "text" in entry and (file := vars(callback).get("file")) and not file.closed:
            file.seek(0)
            file.truncate()
            file.write(entry["text"]["log"])
            file.flush()


def take_own(model: nn.Module, with_buffers: bool) -> StateDict:
    """What differs between ranks in mid-epoch: an RNN's hidden state and, without sync_bn, the buffers."""
    hidden = {
        f"{prefix}/{name}": to_plain(value)
        for prefix, module in model.named_modules()
        if hasattr(type(module), "reset")
        for name, value in vars(module).items()
        if name == "bs" or (not name.startswith("_") and tensors_in(value))
    }
    return {"hidden": hidden, "buffers": [to_plain(buffer) for buffer in model.buffers()] if with_buffers else []}


def put_own(model: nn.Module, state: StateDict) -> None:
    """Restore what `take_own` gave."""
    device = next(model.parameters()).device
    for key, value in state["hidden"].items():
        prefix, name = key.split("/")
        vars(model.get_submodule(prefix))[name] = map_tensors(lambda tensor: tensor.to(device), from_plain(value))
    for buffer, saved in zip(model.buffers(), state["buffers"]):
        buffer.copy_(saved)
