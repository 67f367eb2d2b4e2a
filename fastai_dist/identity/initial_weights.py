"""Describing the weights that a fit starts from, and telling an edit from a new random draw."""

import math
from typing import Any

import numpy as np
import torch
from fastai.learner import Learner
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from ..common.compare import Description
from ..common.digest import digest
from ..compat.pytorch.torch_internals import local_shard, uncompiled_name
from ..description.sketch import COUNT, PROJECTIONS, SQUARES, SUM, distance, sketch, table
from ..model.optimizers import is_sharded
from ..model.owned import OwnedState

_LARGEST_CHOSEN_SEED = 1 << 40  # torch seeds itself with 64 random bits
_TOO_FEW_TO_JUDGE = 32  # values of a tensor
_MANY = 256  # a callback's tensor with fewer values is taken for a setting, and not for a random draw
_built_unseeded = WeakIdKeyDictionary()  # whether a module was built before any seed; None once checkpointed
_trained_unchecked = WeakIdKeyDictionary()  # whether a model's last fit had no checkpoints


def seed() -> int | None:
    """Return the seed that the script has given to torch, if any."""
    return torch.initial_seed() if torch.initial_seed() < _LARGEST_CHOSEN_SEED else None


def watch_new_layers() -> None:
    """Record from now on which layers are built before a seed is set. A splitter's `seed=` may set one later."""

    def on_parameter(module: nn.Module, name: str, param: nn.Parameter) -> None:
        if not torch.compiler.is_compiling() and module not in _built_unseeded:
            _built_unseeded[module] = seed() is None

    register_module_parameter_registration_hook(on_parameter)


def mark_trained(model: nn.Module, has_checkpoints: bool) -> None:
    """Record that a fit has trained the model. With checkpoints, a later run will have the very same weights."""
    _trained_unchecked[model] = not has_checkpoints
    if has_checkpoints:
        for module in model.modules():
            _built_unseeded[module] = None


def _is_unseeded(module: nn.Module) -> bool:
    was = _built_unseeded.get(module, False)
    return was is not None and (was or seed() is None)


class LearnerTensors:
    """The tensors of a Learner, by name: the model's, and those that its loss and its callbacks own.

    Attributes:
        compared: The parameters and buffers of modules.
        others: Tensors in plain attributes. Many are caches, so only their effect on a dry run is compared.
        unseeded: The names of those of both kinds that the next run may draw anew.
    """

    def __init__(self, learn: Learner) -> None:
        self.compared: dict[str, Tensor] = {}
        self.others: dict[str, Tensor] = {}
        self.unseeded: list[str] = []
        for prefix, module in learn.model.named_modules():
            own = [*module.named_parameters(prefix, recurse=False), *module.named_buffers(prefix, recurse=False)]
            own = [(name, tensor) for name, tensor in own if not nn.parameter.is_lazy(tensor)]
            self.compared.update({uncompiled_name(name): tensor for name, tensor in own})
            self.unseeded += [uncompiled_name(name) for name, _ in own if _is_unseeded(module)]
        is_unseeded = bool(self.unseeded)
        shapes = {tensor.shape for tensor in self.compared.values()}
        for path, (tensor, owner) in OwnedState(learn).collect().slots.items():
            if not isinstance(tensor, Tensor):
                continue
            is_registered = isinstance(owner, dict)  # among a module's parameters or buffers
            (self.compared if is_registered else self.others)[path] = tensor
            may_be_drawn = tensor.shape in shapes or tensor.numel() >= _MANY or is_registered
            if is_unseeded and (isinstance(tensor, nn.Parameter) or (may_be_drawn and not path.startswith("loss"))):
                self.unseeded.append(path)

    def local_sketches(self) -> dict[str, np.ndarray]:
        """Sketch this rank's part of each compared tensor. The ranks' sketches of a sharded one add up."""
        return {name: sketch(local_shard(tensor), _offset(tensor)) for name, tensor in self.compared.items()}

    def local_digest(self) -> bytes:
        """Return a digest of this rank's part of the compared tensors."""
        return digest(map(local_shard, self.compared.values()))


def _offset(tensor: Any) -> int:
    if not is_sharded(tensor):
        return 0
    from ..sharding.dtensors import own_rows  # DTensor is slow to import

    return own_rows(len(tensor), tensor.device_mesh).start * math.prod(tensor.shape[1:])


def describe(learn: Learner, sketches: dict[str, np.ndarray]) -> Description:
    """Return what a checkpoint keeps of the initial weights. `sketches` are those of the whole tensors."""
    weights = LearnerTensors(learn)
    return {
        "names": list(sketches),
        "sketches": table(list(sketches.values())),
        "unseeded": weights.unseeded,
        "dtypes": sorted({str(tensor.dtype) for tensor in weights.compared.values()}),
        "trained_unchecked": bool(_trained_unchecked.get(learn.model)),
    }


def compare(
    saved: Description, now: Description, is_same_machine: bool, training_repeats: bool
) -> tuple[list[str], list[str]]:
    """Return the names of the tensors that were changed, and of those that an unchanged script may have otherwise.

    Unseeded ones that look like two draws from one distribution are in neither list. `training_repeats` says that
    a seeded fit without checkpoints gives the same weights in both runs.
    """
    tolerance = 3e-5 if saved["dtypes"] == now["dtypes"] else 1e-2
    before = dict(zip(saved["names"], saved["sketches"].numpy()))
    unseeded = set(saved["unseeded"]) & set(now["unseeded"])
    is_unrepeatable = saved["trained_unchecked"] and now["trained_unchecked"] and (unseeded or not training_repeats)
    changed: list[str] = []
    doubtful: list[str] = []
    for name, row in zip(now["names"], now["sketches"].numpy()):
        if name not in before or distance(before[name], row) <= tolerance:
            continue
        is_redrawn = _is_redrawn(before[name], row)
        if is_redrawn and name in unseeded:
            continue
        may_be_the_machine = not is_same_machine and (is_redrawn or distance(before[name], row) <= 1e-3)
        (doubtful if is_unrepeatable or may_be_the_machine else changed).append(name)
    return changed, doubtful


def _is_redrawn(one: np.ndarray, other: np.ndarray) -> bool:
    """Return whether two sketches are of uncorrelated tensors with the same mean and variance, within chance."""
    count = one[COUNT]
    if count != other[COUNT] or count == 1:
        return bool(count == other[COUNT])
    means = np.array([one[SUM], other[SUM]]) / count
    variances = np.array([one[SQUARES], other[SQUARES]]) / count - means**2
    if variances.min() <= 1e-7 * np.square(means).max():  # a constant
        return False
    if count < _TOO_FEW_TO_JUDGE:
        return True
    error = 8 * math.sqrt(2 / count)  # eight standard errors
    return bool(
        abs(means[0] - means[1]) <= error * math.sqrt(variances.mean())
        and abs(math.log(variances[0] / variances[1])) <= 0.1 + math.sqrt(2) * error
        and np.square(one - other)[PROJECTIONS].mean() >= 0.01 * count * variances.sum()
    )
