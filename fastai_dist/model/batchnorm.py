"""Batch norm over the global batch, on any device, with the user's own layers.

`convert_sync_batchnorm` refuses the CPU, and makes layers that fastai no longer takes for batch norm. Instead,
`F.batch_norm` is replaced for the length of a training pass.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

Reduce = Callable[[Tensor], Tensor]
_batch_norm = F.batch_norm


def widest_layer(model: nn.Module) -> int:
    """The most channels in any batch-norm layer; 0 if there is none."""
    return max((m.num_features for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)), default=0)


def statistics_size(channels: int) -> int:
    return 2 * channels + 1 if channels else 0


class SharedNorm:
    """`forward_sum` and `backward_sum` add a vector up over the ranks: one call each for a layer."""

    def __init__(self, channels: int, forward_sum: Reduce, backward_sum: Reduce, precise: bool) -> None:
        self.channels, self.forward_sum, self.backward_sum = channels, forward_sum, backward_sum
        self.dtype = torch.float64 if precise else torch.float32
        self.weight: int | None = None  # of this rank's rows: 1, or 0 in a dummy batch. None outside a batch.
        self._updates: list[tuple[Tensor, Tensor, float]] = []

    @contextmanager
    def installed(self) -> Iterator[None]:
        before = F.batch_norm
        F.batch_norm = self._replacement
        try:
            yield
        finally:
            F.batch_norm = before
            self.commit()

    @torch.compiler.disable
    def _replacement(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if self.weight is None or not training or input.shape[1] > self.channels:
            return _batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
        x = input.as_subclass(Tensor) if type(input) is not Tensor else input
        mean, var, count = self._statistics(x.detach(), running_mean)
        if running_mean is not None and running_var is not None:
            unbiased = var * (count / (count - 1).clamp(min=1))
            self._updates += [(running_mean, mean, momentum), (running_var, unbiased, momentum)]
        out = _Normalize.apply(x, weight, bias, mean, var, count, eps, self.weight, self.backward_sum)
        return out if x is input else out.as_subclass(type(input))

    def _statistics(self, x: Tensor, guess: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        result = torch.promote_types(x.dtype, torch.float32)
        count = (self.weight or 0) * x.numel() // x.shape[1]
        if not count:
            mean = var = x.new_zeros(x.shape[1], dtype=result)
        elif self.dtype is torch.float64 and x.dtype is result:
            mean, var = torch.batch_norm_update_stats(x, None, None, 0.0)
        else:
            wide = x.to(result)
            mean = wide.mean(_other_dims(x))
            var = (wide - _by_channel(mean, x)).square().mean(_other_dims(x))
        # Without float64, sums of squares are taken about the running mean so that little cancels.
        centre = 0.0 if guess is None or self.dtype is torch.float64 else guess.to(self.dtype)
        mean = mean.to(self.dtype) - centre
        total = self.forward_sum(torch.cat([mean, var + mean * mean, mean.new_ones(1)]) * count)
        rows = total[-1]
        mean, square = (total[:-1] / rows.clamp(min=1)).chunk(2)
        return (mean + centre).to(result), (square - mean * mean).clamp(min=0).to(result), rows.to(result)

    @torch.no_grad()
    def commit(self, keep: bool = True) -> None:
        """Move the running statistics, which is put off until it is known that no rank cancelled the batch."""
        for running, value, momentum in self._updates if keep else ():
            running.lerp_(value.to(running.dtype), momentum)
        self._updates.clear()


def _other_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _by_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.view(1, -1, *[1] * (x.ndim - 2))


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, mean: Tensor, var: Tensor, *rest: Any) -> Tensor:
        count, ctx.eps, ctx.real, ctx.reduce = rest
        ctx.save_for_backward(x, weight, mean, var, count)
        like = x if weight is None else weight
        return _batch_norm(x, mean.to(like.dtype), var.to(like.dtype), weight, bias, False, 0.0, ctx.eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, mean, var, count = ctx.saved_tensors
        scale = (var + ctx.eps).rsqrt()
        ones = torch.ones_like(mean) if weight is None else weight
        _, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
            grad, x, ones, None, None, mean, scale, True, ctx.eps, [False, True, True]
        )
        grad_x = None
        if ctx.needs_input_grad[0]:
            shift, stretch = (ctx.reduce(torch.cat([grad_bias, grad_weight]).to(mean.dtype)) / count).chunk(2)
            gain = scale * ones * ctx.real
            # What flows through the statistics is linear in the normalised input: one more use of the forward kernel.
            grad_x = _batch_norm(x, mean, var, -stretch * gain, -shift * gain, False, 0.0, ctx.eps)
            grad_x.addcmul_(grad, _by_channel(gain, x))
        wanted = ctx.needs_input_grad
        return grad_x, grad_weight if wanted[1] else None, grad_bias if wanted[2] else None, *[None] * 6
