"""Converting a Learner's state to the dicts that a checkpoint stores, and restoring it from them."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from fastai.callback.progress import CSVLogger
from fastai.learner import Learner, Metric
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

# The attributes in which fastai's callbacks keep state, by class name, so that fastai.vision need not be imported.
_CALLBACK_STATE = {
    "Recorder": ("lrs", "iters", "losses", "values", "smooth_loss"),
    "ParamScheduler": ("hps",),
    "TrackerCallback": ("best", "new_best", "wait"),
    "GradientAccumulation": ("count",),
    "MixedPrecision": ("scales",),
    "ShowGraphCallback": ("nb_batches",),
    "GANTrainer": ("gen_mode", "gen_loss", "crit_loss", "gen_losses", "crit_losses"),
    "FixedGANSwitcher": ("n_c", "n_g"),
}
_LEARNER_STATE = ("train_iter", "pct_train", "smooth_loss", "final_record", "iter", "n_iter", "loss")
_METRIC_STATE = ("total", "count", "val")


def _key(name: str) -> str:
    return f"model/{uncompiled_name(name)}"


def model_state(model: nn.Module) -> StateDict:
    """Return the model's state dict under its keys in a checkpoint. Tied weights are one object."""
    state = model.state_dict()
    first_names: dict[int, str] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        if name in state:
            state[name] = state[first_names.setdefault(id(param), name)]
    return {_key(name): value for name, value in state.items()}


def untrained_names(model: nn.Module, weights: StateDict) -> set[str]:
    """Return the keys of the frozen parameters, the buffers, and the tensors of the loss and the callbacks."""
    trained = {_key(name) for name, param in model.named_parameters(remove_duplicate=False) if param.requires_grad}
    tensors = (name for name, value in weights.items() if isinstance(value, Tensor) and is_dense(value))
    return {name for name in tensors if name.startswith(("model/", "owned/"))} - trained


def has_dtensors(learn: Learner) -> bool:
    """Return whether the Learner's parameters are sharded."""
    return any(map(optimizers.is_sharded, learn.model.parameters()))


def loading_context(learn: Learner, placement: Placement | None) -> AbstractContextManager[None]:
    """Return a context in which weights can be loaded: ZeRO and XLA state is gathered, DTensors stay sharded."""
    return nullcontext() if placement is None or has_dtensors(learn) else placement.whole()


def dtensor_lookup(learn: Learner, owned: dict[str, Tensor] | None = None) -> Callable[[str], Tensor | None]:
    """Return a function from a stored tensor's key to the DTensor that it must be sharded like, or None."""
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


def get_weights(learn: Learner) -> StateDict:
    """Return the state of the model and the optimizer as one flat dict. No tensor is copied or gathered."""
    state = model_state(learn.model)
    in_model = {id(param) for param in learn.model.parameters()}
    opt_state = optimizers.innermost(learn.opt).state
    for index, param in enumerate(optimizers.all_parameters(learn)):
        state[f"trainable/{index}"] = param.requires_grad
        state[f"has grad/{index}"] = param.grad is not None
        state.update({f"opt/{index}/{name}": value for name, value in opt_state.get(param, {}).items()})
        if id(param) not in in_model:
            state[f"parameter/{index}"] = param.detach()
    if isinstance(learn.opt, Lookahead):
        state["lookahead"] = learn.opt.count
    for group, (params, weights) in enumerate(optimizers.slow_weights(learn.opt)):
        for index, (param, weight) in enumerate(zip(params, weights)):
            if weight is not local_shard(weight) or weight.data_ptr() != param.data_ptr():  # else another rank owns it
                state[f"slow/{group}/{index}"] = weight
    return state


def has_gradients(learn: Learner) -> bool:
    """Return whether this rank has accumulated a gradient that no step has used yet."""
    grads = [local_shard(p.grad) for p in optimizers.all_parameters(learn) if p.grad is not None]
    return any(map_in_threads(_has_nonzero, grads))


def _has_nonzero(tensor: Tensor) -> bool:
    tensor = tensor.to_dense()
    if tensor.is_cpu and tensor.is_floating_point() and tensor.numel():
        return any(torch.aminmax(tensor))  # several times as fast as Tensor.any
    return bool(tensor.any())


def get_gradients(learn: Learner) -> StateDict:
    """Return the accumulated gradients, which GradientAccumulation carries over from one epoch to the next."""
    return {
        f"grad/{i}": p.grad.to_dense() for i, p in enumerate(optimizers.all_parameters(learn)) if p.grad is not None
    }


def set_weights(learn: Learner, state: StateDict) -> None:
    """Restore what `get_weights` and `get_gradients` returned."""
    set_model(learn.model, state)
    set_optimizer(learn, state)
    for index, param in enumerate(optimizers.all_parameters(learn)):
        param.requires_grad_(state[f"trainable/{index}"])
        param.grad = torch.zeros_like(param) if state[f"has grad/{index}"] else None  # zeros still move Adam
        if param.grad is not None and f"grad/{index}" in state:
            param.grad.copy_(state[f"grad/{index}"])


def set_model(model: nn.Module, state: StateDict) -> None:
    """Restore the model's state dict."""
    model.load_state_dict({name: state[_key(name)] for name in model.state_dict()})


def free_sharded_state(learn: Learner) -> None:
    """Drop the optimizer's sharded tensors ahead of a load, so that a rank never holds two sets of them."""
    for state in optimizers.innermost(learn.opt).state.values():
        if any(map(optimizers.is_sharded, state.values())):
            for name in set(state) - set(optimizers.KEPT_ON_CLEAR):
                del state[name]


def set_optimizer(learn: Learner, state: StateDict) -> None:
    """Restore the optimizer's state, and any parameters that it trains besides the model's."""
    params = optimizers.all_parameters(learn)
    opt_state = optimizers.innermost(learn.opt).state
    for param in params:
        opt_state.get(param, {}).clear()
    for key, value in state.items():
        if key.startswith("opt/"):
            _, number, name = key.split("/", 2)
            opt_state.setdefault(params[int(number)], {})[name] = value
    for index, param in enumerate(params):
        if f"parameter/{index}" in state:
            param.detach().copy_(state[f"parameter/{index}"])
    if isinstance(learn.opt, Lookahead):
        learn.opt.count = state["lookahead"]
        learn.opt.slow_weights = None
        if any(key.startswith("slow/") for key in state):
            make_slow_weights(learn.opt)
            optimizers.state_to_device(learn.opt)
            for group, weights in enumerate(learn.opt.slow_weights):
                for index, weight in enumerate(weights):
                    weight.copy_(state.get(f"slow/{group}/{index}", weight))
    optimizers.state_to_device(learn.opt)


def _attributes(obj: object, names: Iterable[str]) -> StateDict:
    """Return those of the attributes `names` that `obj` has, as plain data. A metric gives its running totals."""
    found = {name: vars(obj)[name] for name in names if name in vars(obj)}
    return {
        name: _attributes(v, _METRIC_STATE) if hasattr(v, "accumulate") else to_plain(v) for name, v in found.items()
    }


def _set_attributes(obj: object, state: StateDict) -> None:
    for name, value in state.items():
        if hasattr(vars(obj).get(name), "accumulate"):
            _set_attributes(vars(obj)[name], value)
        else:
            vars(obj)[name] = from_plain(value)


def _running_totals(metric: Metric) -> StateDict:
    state = {}
    for name, value in vars(metric).items():
        with suppress(TypeError):  # its function, say
            state[name] = to_plain(value)
    return state


def get_progress(learn: Learner) -> StateDict:
    """Return the position in the schedule, and the state of the loss scaler, the callbacks and the metrics."""
    callbacks: StateDict = {}
    for name, callback in named_callbacks(learn):
        names = [name for kind in type(callback).__mro__ for name in _CALLBACK_STATE.get(kind.__name__, ())]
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
    scaler = vars(learn).get("scaler")
    recorder = vars(learn).get("recorder")
    return {
        "learner": _attributes(learn, _LEARNER_STATE),
        "callbacks": callbacks,
        "hypers": [{k: float(v) for k, v in h.items() if isinstance(v, float | Tensor)} for h in learn.opt.hypers],
        "scaler": scaler.state_dict() if scaler else {},
        "metrics": [_running_totals(metric) for metric in learn.metrics] if recorder and recorder.train_metrics else [],
    }


def set_progress(learn: Learner, state: StateDict) -> None:
    """Restore what `get_progress` returned."""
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


def get_rank_state(model: nn.Module, with_buffers: bool) -> StateDict:
    """Return what differs between ranks in mid-epoch: RNN hidden states and, if asked for, the buffers."""
    hidden = {
        f"{prefix}/{name}": to_plain(value)
        for prefix, module in model.named_modules()
        if hasattr(type(module), "reset")
        for name, value in vars(module).items()
        if name == "bs" or (not name.startswith("_") and tensors_in(value))
    }
    return {"hidden": hidden, "buffers": [to_plain(buffer) for buffer in model.buffers()] if with_buffers else []}


def set_rank_state(model: nn.Module, state: StateDict) -> None:
    """Restore what `get_rank_state` returned."""
    device = next(model.parameters()).device
    for key, value in state["hidden"].items():
        prefix, name = key.split("/")
        vars(model.get_submodule(prefix))[name] = map_tensors(lambda tensor: tensor.to(device), from_plain(value))
    for buffer, saved in zip(model.buffers(), state["buffers"]):
        buffer.copy_(saved)
