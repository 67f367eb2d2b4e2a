"""Gradient buckets: the gradients of several parameters in one flat tensor, so that one all-reduce serves them all."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ..compat.pytorch.torch_internals import foreach_copy_


def group_by_size(params: Sequence[Tensor], max_bytes: int, owners: Mapping[Tensor, int]) -> Iterator[list[Tensor]]:
    """Group parameters of one dtype, device and owner, last first, which is about the order of a backward pass."""
    open_groups: dict[tuple[object, ...], list[Tensor]] = {}
    sizes: dict[tuple[object, ...], int] = {}
    for param in reversed(params):
        key = param.dtype, param.device, owners.get(param)
        open_groups.setdefault(key, []).append(param)
        sizes[key] = sizes.get(key, 0) + param.numel() * param.element_size()
        if sizes[key] >= max_bytes:
            del sizes[key]
            yield open_groups.pop(key)
    yield from open_groups.values()


class Bucket:
    """A flat buffer that the parameters' gradients are views of, so that they accumulate in it and are never copied.

    `extra` elements at its end can carry other values through the same all-reduce. The methods from `buffer` on are
    those of torch's `GradBucket`, which is what a DDP communication hook expects.
    """

    def __init__(self, params: list[Tensor], position: int, is_last: bool, extra: int = 0) -> None:
        self.params = params
        self.size = sum(param.numel() for param in params)
        self.flat = torch.zeros(self.size + extra, dtype=params[0].dtype, device=params[0].device)
        self.had_gradient: list[bool] = []  # for each parameter, at the last `collect`
        self._position = position
        self._is_last = is_last
        parts = self.flat[: self.size].split([param.numel() for param in params])
        self._slots = [_shaped_like(part, param) for part, param in zip(parts, params)]
        self._addresses = [slot.data_ptr() for slot in self._slots]
        self._grads: list[Tensor | None] = []

    @torch.no_grad()
    def collect(self) -> None:
        """Move the parameters' gradients into the buffer. One that arrives after this starts a new `param.grad`."""
        self._grads = [param.grad for param in self.params]
        self.had_gradient = [grad is not None for grad in self._grads]
        slots, sources = [], []
        for index, grad in enumerate(self._grads):
            if grad is None:
                self._slots[index].zero_()
                continue
            self.params[index].grad = None
            if grad.is_sparse or grad.data_ptr() != self._addresses[index]:
                slots.append(self._slots[index])
                sources.append(grad.to_dense())
                if not (grad.is_sparse or grad.requires_grad):
                    self._grads[index] = None  # `assign_gradients` puts a view of the slot in its place
        if slots:
            foreach_copy_(slots, sources)

    @torch.no_grad()
    def assign_gradients(self, used: Sequence[float]) -> None:
        """Set each `param.grad` to the reduced gradient, plus any that arrived after `collect`.

        A parameter that no rank has `used` keeps no gradient, so that the optimizer skips it as in one process.
        """
        for param, slot, grad, is_used in zip(self.params, self._slots, self._grads, used):
            if not is_used:
                continue
            if param.grad is not None:
                slot.add_(param.grad)
            if grad is None:
                grad = slot.detach()  # fastai's zero_grad calls detach_, which a view refuses
            elif grad.is_sparse:
                grad = slot.to_sparse(grad.sparse_dim())
            elif grad.requires_grad:  # a second-order optimizer needs its graph
                grad.copy_(slot)
            param.grad = grad
        self._grads = []

    def buffer(self) -> Tensor:
        return self.flat[: self.size]

    def set_buffer(self, values: Tensor) -> None:
        self.buffer().copy_(values)

    def gradients(self) -> list[Tensor]:
        return list(self._slots)

    def parameters(self) -> list[Tensor]:
        return list(self.params)

    def index(self) -> int:
        return self._position

    def is_last(self) -> bool:
        return self._is_last


def _shaped_like(flat: Tensor, param: Tensor) -> Tensor:
    """Return a view with the parameter's shape and strides, which autograd and fused optimizers want of a gradient."""
    return flat.as_strided(param.shape, torch.empty_like(param, device="meta").stride())


class TracedBucket:
    """A bucket for XLA, where a write to a view rebuilds the whole buffer. The gradients are joined anew each time."""

    def __init__(self, params: list[Tensor]) -> None:
        self.params = params
        self.flat = torch.empty(0)
        self.had_gradient: list[bool] = []
        self._grads: list[Tensor] = []

    @torch.no_grad()
    def collect(self) -> None:
        """Move the parameters' gradients into a new flat tensor."""
        self.had_gradient = [param.grad is not None for param in self.params]
        self._grads = [torch.zeros_like(param) if param.grad is None else param.grad for param in self.params]
        self.flat = torch.cat([grad.reshape(-1) for grad in self._grads])
        for param in self.params:
            param.grad = None

    @torch.no_grad()
    def assign_gradients(self, used: Sequence[float]) -> None:
        """Set `param.grad` to the reduced gradient, for the parameters that some rank has `used`."""
        parts = self.flat.split([param.numel() for param in self.params])
        for param, grad, part, is_used in zip(self.params, self._grads, parts, used):
            if is_used:
                param.grad = grad.copy_(part.view(param.shape))
        self.flat = torch.empty(0)
        self._grads = []
