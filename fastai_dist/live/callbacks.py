"""The callbacks that run in the caller alone: fastai's loggers, and any that holds what cannot be sent."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from fastai.callback.core import Callback
from fastai.callback.progress import CSVLogger, ShowGraphCallback
from fastai.learner import Learner, event
from torch import Tensor

from ..common.nested import tensors_in
from ..compat.fastai_internals import is_fastai_code
from ..compat.patching import patched_attributes
from ..compat.pytorch.torch_internals import version_of
from ..errors import DistributedError
from ..launchers.transfer import unsendable
from ..model.optimizers import all_parameters

_LOGGER_MODULES = {f"fastai.callback.{name}" for name in ("azureml", "comet", "neptune", "tensorboard", "wandb")}
# What the rest of a batch is computed from, at the events where a callback may replace it.
_IN_USE = {
    "before_batch": ("xb", "yb"),
    "after_pred": ("pred", "yb"),
    "after_loss": ("loss_grad",),
    "before_backward": ("loss_grad",),
}
_IS_LOGGER = "it is a logger"  # the reason for which a logger is not sent
_WITH_GRADIENTS = ("after_backward", "before_step")


def caller_only_callbacks(learn: Learner, given: list[object]) -> dict[Callback, str]:
    """Return the callbacks that are not sent, of the Learner's and of those `given`, each with the reason."""
    callbacks = [callback for callback in (*learn.cbs, *given) if isinstance(callback, Callback)]
    shared = (learn, learn.model, learn.dls, learn.opt, learn.loss_func, learn.logger, *callbacks)
    caller_only = {}
    for callback in callbacks:
        is_logger = any(kind.__module__ in _LOGGER_MODULES for kind in type(callback).__mro__)
        if is_logger or isinstance(callback, CSVLogger | ShowGraphCallback):
            caller_only[callback] = _IS_LOGGER
        elif type(callback).__name__ not in ("Recorder", "ProgressCallback", "DistributedTrainer"):
            placeholders = {id(other): "" for other in shared if other is not callback}
            if parts := unsendable.parts_of(callback, placeholders):
                path = unsendable.paths_to(parts[:1], {"self": callback})[0]
                caller_only[callback] = f"{path} cannot be sent to the workers ({parts[0].reason})"
    return caller_only


@contextmanager
def forbid_training_changes(learn: Learner, caller_only: dict[Callback, str]) -> Iterator[None]:
    """Make it an error for one of these callbacks to change the training, which the workers would not follow."""
    with ExitStack() as stack:
        for callback, reason in caller_only.items():
            is_logger = reason == _IS_LOGGER
            handlers = {
                name: partial(_run_and_compare, learn, callback, name, getattr(callback, name), reason)
                for name in vars(event)
                if name.startswith(("before_", "after_")) and name != "after_fit"
                if name in vars(callback) or hasattr(type(callback), name)
                if not (is_logger and is_fastai_code(getattr(callback, name)))
            }
            stack.enter_context(patched_attributes(callback, **handlers))
        yield


def _run_and_compare(learn: Learner, callback: Callback, name: str, handler: Callable[[], Any], reason: str) -> Any:
    before = _training_state(learn, name)
    result = handler()
    after = _training_state(learn, name)
    for what, values in before.items():
        if after[what] != values:
            raise DistributedError(
                f"{type(callback).__name__}.{name} changed {what}, but it runs in this process alone, because "
                f"{reason}. Split it in two: a callback that logs, and one that changes the training."
            )
    return result


def _training_state(learn: Learner, name: str) -> dict[str, list[Any]]:
    """Return all that a callback could change to steer the training at the event `name`, in comparable form."""
    parameters = all_parameters(learn)
    hypers = learn.opt.hypers if learn.opt else ()
    modules = (*learn.model.modules(), learn.loss_func)
    state: dict[str, list[Any]] = {
        "the weights": parameters,
        "what is frozen": [parameter.requires_grad for parameter in parameters],
        "a hyperparameter": [repr(value) for group in hypers for value in group.values()],
        "the model, the loss function or the optimizer": [id(learn.model), id(learn.loss_func), id(learn.opt)],
        "a setting of the model or the loss": [
            repr(value) for part in modules for value in getattr(part, "__dict__", {}).values() if type(value) is float
        ],
    }
    if name in _WITH_GRADIENTS:
        state["the gradients"] = [parameter.grad for parameter in parameters]
    for attribute in _IN_USE.get(name, ()):
        state[f"learn.{attribute}"] = tensors_in(getattr(learn, attribute, None))
    return {what: [_TensorVersion(v) if isinstance(v, Tensor) else v for v in values] for what, values in state.items()}


class _TensorVersion:
    """Equal to another if both are of the same tensor, and nothing has written to it in between."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.version = version_of(tensor)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _TensorVersion) and other.tensor is self.tensor and other.version == self.version
