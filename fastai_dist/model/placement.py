"""Where a model lives for the length of a fit. Before and after, it is an ordinary model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from fastai.learner import Learner
from torch import Tensor, nn

from ..backends.base import Backend
from ..common.nested import map_tensors, tensors_in
from ..compat.pytorch.torch_internals import plain_attributes
from . import optimizers


class Placement:
    """The default placement: every rank has the whole model and optimizer, where fastai puts them."""

    sharded = False  # some state is on one rank only, so `whole` needs every rank
    device: torch.device | None = None  # where batches go, if not where fastai would send them

    def __init__(self, learn: Learner) -> None:
        self.learn = learn

    @property
    def owns_gradients(self) -> bool:
        """Whether the model communicates by itself, in its forward and backward passes."""
        return False

    @property
    def owners(self) -> Mapping[Tensor, int]:
        """For each parameter that only one rank steps, that rank."""
        return {}

    def enter(self) -> None:
        """Put the model and the optimizer in place."""

    def leave(self, final: bool = True) -> None:
        """Undo `enter`. Unless `final`, the caller only reads or writes state, so the weights may stay on the host."""

    def abandon(self) -> None:
        """Leave after an exception that the other ranks may not share."""
        self.leave()

    def step(self, step: Callable[[], None]) -> None:
        """Run the optimizer's `step`."""
        step()

    @contextmanager
    def whole(self) -> Iterator[None]:
        """Make the model and the optimizer ordinary ones for a while, to save or load them."""
        self.leave(final=False)
        try:
            yield
        finally:
            self.enter()


class OnBackend(Placement):
    """Places the model on a device that fastai does not know, such as XLA's. The loaders stay on the host."""

    def __init__(self, learn: Learner, backend: Backend) -> None:
        super().__init__(learn)
        self.backend = backend

    def enter(self) -> None:
        self.backend.start()
        self.device = self.backend.device
        move(self.learn, self.backend, self.device)

    def leave(self, final: bool = True) -> None:
        self.backend.flush()
        move(self.learn, self.backend, torch.device("cpu"))


def move(learn: Learner, backend: Backend, device: torch.device) -> None:
    """Move the model, its loss function and its optimizer's state."""

    def moved(tensor: Tensor) -> Tensor:
        return tensor if isinstance(tensor, nn.Parameter) else tensor.detach().to(device)

    for name in ("pred", "loss_grad", "loss", "xb", "yb"):  # their graphs would hold on to the parameters
        if name in vars(learn):
            setattr(learn, name, map_tensors(Tensor.detach, getattr(learn, name)))
    for module in learn.model.modules():  # an RNN's hidden state, for one, is no buffer
        for name, value in plain_attributes(module):
            if tensors_in(value):
                vars(module)[name] = map_tensors(moved, value)
    for module in (learn.model, learn.loss_func, getattr(learn.loss_func, "func", None)):
        if isinstance(module, nn.Module):
            backend.move(module, device)
    optimizers.state_to_device(learn.opt)
