"""`Owned`: the state that a Learner has besides the model's state dict and the optimizer.

That is what the loss and the user's callbacks hold, and the plain attributes of the model's modules. All tensors
count. Numbers and text count only once the fit has changed them, so that a resumed run keeps its own settings.

The state is a tree of plain data, whose nodes are tuples that begin with their kind. None stands for no change.
"""

from collections import Counter
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from fastai.learner import Learner
from torch import Tensor, nn

from ...compat.pytorch.torch_internals import uncompiled
from .reading import Node, Reader, Survey, is_stock
from .writing import Writer

_OF_THE_LOOP = ("pred", "loss", "loss_grad", "smooth_loss", "loss_func")  # fastai's own attributes of a Learner


def named_callbacks(learn: Learner) -> Iterator[tuple[str, Any]]:
    """Each callback, with its name in a checkpoint."""
    seen: Counter[str] = Counter()
    for callback in learn.cbs:
        seen[type(callback).__name__] += 1
        yield f"{type(callback).__name__} {seen[type(callback).__name__]}", callback


class Owned:
    """Takes that state, and puts it back. With `only_per_rank`, that of callbacks with `per_rank = True`."""

    def __init__(self, learn: Learner, only_per_rank: bool = False) -> None:
        self._only_per_rank = only_per_rank
        self._learn = learn
        self._loss_func = learn.loss_func  # MixUp has it replaced during training
        self._at_start: dict[str, Any] = {}

    def note_start(self) -> None:
        """Note the values from which later surveys count changes."""
        self._at_start = self.survey().values

    def _roots(self) -> SimpleNamespace:
        learn = self._learn
        callbacks = {
            name: callback
            for name, callback in named_callbacks(learn)
            if not (is_stock(callback) or hasattr(type(callback), "state_dict"))
        }
        if self._only_per_rank:
            own = {
                name: callback
                for name, callback in callbacks.items()
                if getattr(type(callback), "per_rank", False) or vars(callback).get("per_rank")
            }
            return SimpleNamespace(learner=SimpleNamespace(), callbacks=SimpleNamespace(**own))
        added = {
            name: value
            for name, value in vars(learn).items()
            if isinstance(value, nn.Module | Tensor) and name not in _OF_THE_LOOP and value is not learn.model
        }
        return SimpleNamespace(
            model=uncompiled(learn.model),
            loss=self._loss_func,
            learner=SimpleNamespace(**added),
            callbacks=SimpleNamespace(**callbacks),
        )

    def survey(self) -> Survey:
        """Find the state as it is now. Its tensors are not copied."""
        reader = Reader(self._learn, self._at_start)
        parts = {name: reader.read(root, name, None, 0) for name, root in vars(self._roots()).items()}
        reader.found.tree = ("object", parts, "", list(parts))
        return reader.found

    def put(self, tree: Node, tensors: dict[str, Tensor]) -> list[str]:
        """Restore what a survey found, and return the paths of the objects with tensors that are not there to fill."""
        writer = Writer(self._learn, tensors, self._at_start)
        roots = self._roots()
        writer.write(roots, tree, "")
        vars(self._learn).update(vars(roots.learner))
        return writer.lost
