"""A dry run of a fit: a few batches through the model, the loss and the callbacks, in one process, on fixed weights.

It fires the events of every epoch, with a training batch in the first, the middle and the last, and a validation batch
at the end. It leaves no trace, and the sketches that it records are the same on any number of ranks.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn, TypedDict

import numpy as np
import torch
from fastai.callback.core import (
    Callback,
    CancelBackwardException,
    CancelBatchException,
    CancelStepException,
    FetchPredsCallback,
)
from fastai.callback.training import GradientAccumulation, ShortEpochCallback
from fastai.learner import Learner, SkipToEpoch
from fastai.optimizer import Optimizer
from fastai.torch_core import default_device
from fastcore.foundation import L
from fastcore.imports import noop
from torch import Tensor, nn

from ..common.nested import map_tensors, tensors_in
from ..common.snapshot import Snapshot
from ..compat.fastai_internals import take_over_events
from ..compat.pytorch.torch_internals import module_hooks, tensor_hooks, uncompiled_name
from ..data.loader import unwrap
from ..description.sketch import sketch, sketch_fields, sketch_together, table
from ..model import optimizers
from ..model.owned import OwnedState, is_stock
from ..process.rng import seed_host
from ..sharding import placement_of
from . import fixed_weights
from .comparison import Evidence
from .initial_weights import LearnerTensors
from .isolation import Guard, ReachesOutside, ReversibleMode, full_precision, guarding

TRAINING_BATCHES = 3
_MAX_EPOCHS = 64
_MAX_LAYERS = 256
_HYPER = 0.5  # stands for every hyperparameter. The real ones are among the facts.
# fastai's callbacks that only report, that set the precision, or whose settings are among the facts.
_LEFT_OUT = (FetchPredsCallback, GradientAccumulation, ShortEpochCallback, SkipToEpoch)
_LEFT_OUT_MODULES = (
    *(f"fastai.callback.{name}" for name in ("progress", "tracker", "schedule", "fp16", "channelslast")),
    *(f"fastai.callback.{name}" for name in ("wandb", "tensorboard", "comet", "azureml", "neptune", "captum")),
    "fastai_dist.",
)
_REFUSED_METHODS = ("fit", "validate", "get_preds", "tta", "predict", "all_batches", "save", "load", "export")
_BATCH_CANCELS = (CancelBatchException, CancelBackwardException, CancelStepException)


class Recipe(TypedDict):
    """How the first run made its dry run. A checkpoint stores it, so that later runs make the same."""

    rows: int  # of each batch
    lengths: list[int]  # of the loaders
    unseeded: list[str]  # the names of the tensors that each run may draw anew
    row_keys: dict[str, Tensor]  # by which the sampled items of each dataset can be found again


def _takes_part(callback: Callback) -> bool:
    modules = (kind.__module__ for kind in type(callback).__mro__)
    return not isinstance(callback, _LEFT_OUT) and not any(name.startswith(_LEFT_OUT_MODULES) for name in modules)


class _SampleLoader:
    """A proxy for a loader, with the sampled batches and the length that the loader had in the first run."""

    def __init__(self, dl: Any, batches: list[Any], length: int) -> None:
        vars(self).update(dl=dl, batches=batches, length=length)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["dl"], name)

    def __len__(self) -> int:
        return int(self.length)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)


def run(learn: Learner, batches: list[list[Any]], recipe: Recipe, rescaled: dict[str, float]) -> tuple[Evidence, str]:
    """Make a dry run. Return its sketches, and why it ended early or else "".

    `batches` has a list for each loader. `rescaled` has the first run's values of the attributes that the script has
    scaled by the number of ranks, by path.
    """
    groups = _groups_by_name(learn)
    with ExitStack() as stack:
        if placement := placement_of(learn.model):
            stack.enter_context(placement.with_empty_weights())
        weights = LearnerTensors(learn)
        everything = {**weights.compared, **weights.others}
        replaced = {
            name: tensor
            for name, tensor in everything.items()
            if (isinstance(tensor, nn.Parameter) and tensor.is_floating_point()) or name in recipe["unseeded"]
        }
        stack.enter_context(_without_gradients(list(everything.values())))
        state = getattr(optimizers.innermost(learn.opt), "state", None)
        snapshot = Snapshot(learn.model, data=[vars(learn.dls)], skip=[learn, learn.dls, state], copy_parameters=False)
        snapshot.add(vars(learn))
        stack.callback(snapshot.restore)
        getattr(learn.dls, "n_inp", None)  # this may load an item, which the guard is not for
        device = getattr(learn.dls, "device", default_device())
        views = fixed_weights.install(_by_stable_name(replaced), device)
        _set_numbers(learn, rescaled)
        vars(learn)["opt"] = _shrinking_optimizer(learn.opt, [[everything.get(n) for n in names] for names in groups])
        loaders = zip(learn.dls.loaders, batches, recipe["lengths"])
        learn.dls.loaders = [_SampleLoader(unwrap(dl), some, length) for dl, some, length in loaders]
        mode = ReversibleMode()
        stack.callback(mode.undo)
        stack.enter_context(full_precision(torch.device(device or "cpu")))
        dry_run = _DryRun(learn, stack.enter_context(guarding()), snapshot, partial(mode.has_changed, views))
        with mode:
            failure = dry_run.run(batches, recipe["lengths"][0])
    return {**dry_run.layers, **{key: table(rows) for key, rows in dry_run.evidence.items()}}, failure


def _by_stable_name(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Number the tensors that are not the model's, so that renaming a callback or its attributes changes nothing."""
    of_model = {name: tensor for name, tensor in tensors.items() if "/" not in name or name.startswith("model/")}
    others = enumerate(name for name in tensors if name not in of_model)
    return {**of_model, **{f"/{number}.{'bias' * name.endswith('/bias')}": tensors[name] for number, name in others}}


def _groups_by_name(learn: Learner) -> list[list[str]]:
    names = {id(tensor): name for name, tensor in LearnerTensors(learn).compared.items()}
    return [[names.get(id(param), "") for param in group] for group in learn.opt.param_lists]


@contextmanager
def _without_gradients(tensors: list[Tensor]) -> Iterator[None]:
    saved = [(tensor, tensor.grad) for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    for tensor, _ in saved:
        tensor.grad = None
    try:
        yield
    finally:
        for tensor, grad in saved:
            tensor.grad = grad


def _set_numbers(learn: Learner, numbers: dict[str, float]) -> None:
    if not numbers:
        return
    for path, (_, owner) in OwnedState(learn).collect().slots.items():
        if path in numbers and owner is not None and not isinstance(owner, dict):
            object.__setattr__(owner, path.rpartition("/")[2], numbers[path])


def _shrinking_optimizer(real: Optimizer, groups: list[list[Tensor | None]]) -> Optimizer:
    """Return an optimizer whose step scales the weights by a fixed factor, so it adds no noise and needs no memory."""

    def shrink(param: Tensor, **_: Any) -> None:
        param.data.mul_(0.9)

    opt = Optimizer([[param for param in group if param is not None] for group in groups], [shrink])
    opt.hypers = L({k: _HYPER if isinstance(v, float | Tensor) else v for k, v in h.items()} for h in real.hypers)
    return opt


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise ReachesOutside("it runs the Learner")


class _DryRun:
    """Drives the Learner. A handler that fails, or would reach outside, is cut short there, and the rest go on."""

    def __init__(
        self, learn: Learner, guard: Guard, snapshot: Snapshot, has_written_to_views: Callable[[], bool]
    ) -> None:
        self.evidence: dict[str, list[np.ndarray]] = defaultdict(list)
        self.layers: dict[str, list[float]] = {}  # the first output of each, in the order in which they ran
        self._learn = learn
        self._guard = guard
        self._snapshot = snapshot
        self._has_written_to_views = has_written_to_views
        self._settings: list[list[float]] = []
        self._has_own_callbacks = not all(map(is_stock, learn.cbs))
        vars(learn).update(dict.fromkeys(_REFUSED_METHODS, _refuse), logger=noop, cbs=learn.cbs.filter(_takes_part))
        take_over_events(learn, self._event)
        of_tensors = [hooks for param in optimizers.replicated_parameters(learn) for hooks in tensor_hooks(param)]
        for hooks in (*module_hooks(learn.model), *of_tensors):
            for key, hook in list(hooks.items()):
                is_ours = str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("fastai_dist.")
                hooks[key] = (lambda *args: None) if is_ours else partial(self._attempt, hook)
        layers = [(name, m) for name, m in learn.model.named_modules() if [*m.parameters(recurse=False)]]
        for name, layer in layers[:: len(layers) // _MAX_LAYERS + 1]:
            if not isinstance(layer, torch.jit.ScriptModule):
                layer.register_forward_hook(partial(self._record_layer, f"layer/{uncompiled_name(name) or 'itself'}"))

    def run(self, batches: list[list[Any]], steps: int) -> str:
        """Run the epochs, and return why they ended early or else an empty string."""
        try:
            self._epochs(batches, steps)
        except BaseException as error:
            self._reraise_interrupt()
            return str(error) if isinstance(error, ReachesOutside) else f"{type(error).__name__}: {error}"
        return ""

    def _epochs(self, batches: list[list[Any]], steps: int) -> None:
        learn = self._learn
        last = max(0, int(learn.n_epoch) - 1)
        with_batch = [0, last // 2, last]
        spread = np.linspace(0, last, min(last + 1, _MAX_EPOCHS)).round().astype(int).tolist()
        self._seed(0)
        learn("before_fit")
        for epoch in sorted({*with_batch, *(spread if self._has_own_callbacks else ())}):
            vars(learn).update(epoch=epoch, dl=learn.dls.loaders[0], n_iter=steps)
            learn(["before_epoch", "before_train"])
            for number, batch in enumerate(batches[0][:TRAINING_BATCHES]):
                if with_batch[number] == epoch:
                    index = (steps - 1) * number // (TRAINING_BATCHES - 1)
                    done = epoch * steps + index
                    vars(learn).update(train_iter=done, pct_train=done / (steps * (last + 1)))
                    self._batch(index, batch, number)
            learn("after_train")
            self._record_settings(epoch)
            with torch.no_grad():
                vars(learn)["dl"] = learn.dls.loaders[-1]
                learn("before_validate")
                if epoch == last and len(batches) > 1 and batches[1]:
                    self._batch(0, batches[1][0], TRAINING_BATCHES)
                learn("after_validate")
            learn("after_epoch")
        learn("after_fit")
        trained = [param for param in learn.model.parameters() if param.grad is not None]
        self._record("weights", lambda: [sketch_together(trained)])
        self._record_copies(trained)

    def _seed(self, number: int) -> None:
        seed_host("the probe", number)  # stored records depend on this text
        self._snapshot.seed_generators(number)

    def _batch(self, index: int, batch: Any, number: int) -> None:
        self._seed(number)
        self._guard.call(self._learn.one_batch, index, map_tensors(Tensor.clone, batch))

    def _attempt(self, func: Callable[..., Any], *args: Any) -> Any:
        try:
            return self._guard.call(func, *args)
        except _BATCH_CANCELS:
            raise
        except BaseException:
            self._reraise_interrupt()
            return None

    def _reraise_interrupt(self) -> None:
        if self._guard.is_interrupted:
            raise KeyboardInterrupt from None

    def _event(self, event: str) -> None:
        learn = self._learn
        for callback in learn.cbs.sorted("order"):
            self._attempt(callback, event)
        phase = "training" if learn.training else "validation"
        if event == "before_batch":
            self._record(f"inputs/{phase}", lambda: sketch_fields([learn.xb, learn.yb]))
        elif event == "after_pred":
            self._record(f"outputs/{phase}", lambda: sketch_fields(learn.pred)[:16])
        elif event == "after_loss" and len(learn.yb):
            if not torch.isfinite(learn.loss_grad).all():
                raise FloatingPointError("the loss is not finite")
            self._record(f"loss/{phase}", lambda: sketch_fields(learn.loss_grad))
        elif event == "before_step":
            grads = [param.grad for param in optimizers.all_parameters(learn) if param.grad is not None]
            self._record("gradients", lambda: [sketch_together(grads)])

    def _record(self, key: str, sketches: Callable[[], list[np.ndarray]]) -> None:
        with self._guard.paused():
            if self._has_written_to_views():
                raise ReachesOutside("it changes large weights in place")
            self.evidence[key] += sketches()

    def _record_layer(self, key: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        """Record a layer's first output, since a change to an early layer can fade before it reaches the model's."""
        if key not in self.layers and (tensors := tensors_in(output)) and not tensors[0].is_nested:
            with self._guard.paused():
                self.layers[key] = sketch(tensors[0]).tolist()

    def _record_settings(self, epoch: int) -> None:
        """Record the hyperparameters and what is frozen, only if they have changed: a passive callback adds nothing."""
        learn = self._learn
        hypers = [float(v) for h in learn.opt.hypers for v in h.values() if isinstance(v, float | Tensor)]
        frozen = [float(not param.requires_grad) for param in learn.model.parameters()]
        settings = [[value for value in hypers if value != _HYPER], frozen]
        if settings != self._settings:
            self._settings = settings
            self._record("settings", lambda: sketch_fields([[epoch], *settings]))

    def _record_copies(self, trained: list[Tensor]) -> None:
        """Record the copies of the weights that callbacks keep, such as an EMA, whose decay may show nowhere else."""
        shapes = {param.shape for param in trained}
        by_callback = defaultdict(list)
        for path, tensor in OwnedState(self._learn).collect().tensors.items():
            if path.startswith(("callbacks/", "learner/")) and tensor.is_floating_point() and tensor.shape in shapes:
                by_callback[path.split("/")[1]].append(tensor)
        size = sum(param.numel() for param in trained)
        copies = [tensors for tensors in by_callback.values() if sum(tensor.numel() for tensor in tensors) >= size]
        self._record("copies", lambda: list(map(sketch_together, copies)))


def sketch_optimizer_step(opt: Optimizer) -> dict[str, Tensor]:
    """Return a sketch of what the step functions of a fastai optimizer do to a small tensor."""
    inner = optimizers.innermost(opt)
    if not isinstance(inner, Optimizer):
        return {}
    param = torch.linspace(-1, 2, 12).view(3, 4)
    hypers = {name: _HYPER if isinstance(value, float | Tensor) else value for name, value in inner.hypers[0].items()}
    trial = Optimizer([param], inner.cbs, **hypers)
    for step in range(8):
        param.grad = (param * (step + 1)).sin()
        trial.step()
    return {"step": table([sketch(param)])}
