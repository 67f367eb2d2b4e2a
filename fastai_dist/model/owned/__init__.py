"""Saving and restoring the state that a Learner has besides the model's state dict and the optimizer.

That is what the loss and the user's callbacks hold, and the plain attributes of the model's modules. All tensors
count. Numbers and text count only once the fit has changed them, so that a resumed run keeps its own settings.
`reading` turns it into a tree of plain data, which checkpoints store, and `writing` puts such a tree back.

May import the rest of `model`, `common` and `compat`.
"""

from collections import Counter
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from fastai.callback.core import Callback
from fastai.learner import Learner
from torch import Tensor, nn

from ...common.declarations import is_per_rank
from ...compat.pytorch.torch_internals import uncompiled
from .reading import CollectedState, Node, StateReader, is_stock
from .writing import StateWriter

_SET_BY_FASTAI = ("pred", "loss", "loss_grad", "smooth_loss", "loss_func")


def named_callbacks(learn: Learner) -> Iterator[tuple[str, Callback]]:
    """Yield each callback's name in a checkpoint, such as "EMA 1", and the callback."""
    seen: Counter[str] = Counter()
    for callback in learn.cbs:
        seen[type(callback).__name__] += 1
        yield f"{type(callback).__name__} {seen[type(callback).__name__]}", callback


class OwnedState:
    """Collects and restores that state. With `only_per_rank`, only that of callbacks with `per_rank = True`."""

    def __init__(self, learn: Learner, only_per_rank: bool = False) -> None:
        self._only_per_rank = only_per_rank
        self._learn = learn
        self._loss_func = learn.loss_func  # MixUp has it replaced during training
        self._baseline: dict[str, Any] = {}

    def set_baseline(self) -> None:
        """Remember the present numbers and text. `collect` leaves out those that still have these values."""
        self._baseline = self.collect().values

    def _roots(self) -> SimpleNamespace:
        learn = self._learn
        callbacks = {
            name: callback
            for name, callback in named_callbacks(learn)
            if not (is_stock(callback) or hasattr(type(callback), "state_dict"))
        }
        if self._only_per_rank:
            own = {name: callback for name, callback in callbacks.items() if is_per_rank(callback)}
            return SimpleNamespace(learner=SimpleNamespace(), callbacks=SimpleNamespace(**own))
        added = {
            name: value
            for name, value in vars(learn).items()
            if isinstance(value, nn.Module | Tensor) and name not in _SET_BY_FASTAI and value is not learn.model
        }
        return SimpleNamespace(
            model=uncompiled(learn.model),
            loss=self._loss_func,
            learner=SimpleNamespace(**added),
            callbacks=SimpleNamespace(**callbacks),
        )

    def collect(self) -> CollectedState:
        """Return the state as it is now. Its tensors are not copied."""
        reader = StateReader(self._learn, self._baseline)
        parts = {name: reader.read(root, name, None, 0) for name, root in vars(self._roots()).items()}
        reader.found.tree = ("object", parts, "", list(parts))
        return reader.found

    def restore(self, tree: Node, tensors: dict[str, Tensor]) -> list[str]:
        """Put back what `collect` gave. Return the paths of objects that had tensors, and that this Learner lacks."""
        writer = StateWriter(self._learn, tensors, self._baseline)
        roots = self._roots()
        writer.write(roots, tree, "")
        vars(self._learn).update(vars(roots.learner))
        return writer.lost
