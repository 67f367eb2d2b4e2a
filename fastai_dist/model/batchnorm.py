"""Synced batch norm (SyncBatchNorm) with the user's own layers, on any device.

There are three implementations of the same function. Two are hand-written autograd functions, for the CPU and for
CUDA's fused kernels. The third is composed of plain operations: it serves torch.compile, XLA and second derivatives.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat.pytorch import torch_internals as kernels
from ..compat.pytorch.torch_patches import batch_norm_replaced, original_batch_norm
from ..process.collectives import Collectives

_WHAT = "batch norm"


class BatchNormSync:
    """Makes batch norm use the statistics of the global batch, inside `syncing`.

    Without `collectives` it serves a single process on XLA, whose own batch norm keeps a biased running variance.
    """

    def __init__(self, collectives: Collectives | None) -> None:
        self.collectives = collectives
        self.enabled = False
        self.before_forward: Callable[[], object] | None = None  # called ahead of each layer's collective
        self.is_real = True  # False in a dummy batch, whose rows must not count
        self.rows_by_rank: Sequence[int] = ()
        self.thread = threading.get_ident()

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Route `F.batch_norm` here, for the length of an epoch."""
        global _active
        outer = _active
        _active = self
        try:
            with batch_norm_replaced(_batch_norm):
                yield
        finally:
            _active = outer

    @contextmanager
    def syncing(
        self, rows_by_rank: Sequence[int] | None, before_forward: Callable[[], object] | None = None
    ) -> Iterator[None]:
        """Sync batch norm over slices of `rows_by_rank` rows. With None, do not: the code has the global batch."""
        outer = self.enabled, self.before_forward
        self.enabled = rows_by_rank is not None
        self.before_forward = before_forward
        if rows_by_rank is not None:  # these stay for the backward pass
            self.rows_by_rank = rows_by_rank
            self.is_real = self.collectives is None or rows_by_rank[self.collectives.rank] > 0
        try:
            yield
        finally:
            self.enabled, self.before_forward = outer

    def all_reduce(self, values: Tensor) -> Tensor:
        """Sum `values` over the ranks that have real rows, perhaps in place. Every rank must call this."""
        if not self.is_real:
            values = torch.zeros_like(values)
        return self.collectives.all_reduce(_WHAT, values) if self.collectives else values


_active: BatchNormSync | None = None


class _Layer(NamedTuple):
    """The arguments of `F.batch_norm` that take no gradient."""

    running_mean: Tensor | None
    running_var: Tensor | None
    momentum: float
    eps: float


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Replace `F.batch_norm`, with the implementation that suits the device."""
    sync = _active
    if sync is None or not (training and sync.enabled and _is_training_thread(sync)):
        return original_batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    layer = _Layer(running_mean, running_var, momentum, eps)
    if torch.compiler.is_compiling():
        return _composed(input, weight, bias, layer)
    if sync.before_forward and not kernels.in_backward_pass():
        sync.before_forward()
    x = input if type(input) is Tensor else input.as_subclass(Tensor)
    if x.is_cpu:
        out = _HostBatchNorm.apply(x, weight, bias, layer, sync)
    elif x.is_cuda and sum(sync.rows_by_rank) > 1:  # of a single value, the kernel's running variance would be NaN
        out = _FusedBatchNorm.apply(x, weight, bias, layer, sync)
    else:
        out = _composed(x, weight, bias, layer)
    return out if x is input else out.as_subclass(type(input))


def _is_training_thread(sync: BatchNormSync) -> bool:
    return torch.compiler.is_compiling() or threading.get_ident() == sync.thread or kernels.in_backward_pass()


def _other_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _by_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.view(1, -1, *[1] * (x.ndim - 2))


def _at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _global_statistics(
    x: Tensor, mean: Tensor, var: Tensor, layer: _Layer, all_reduce: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the global mean, variance and count, from this rank's, and update the running statistics."""
    dtype = mean.dtype
    centre: Tensor | float = 0.0
    if x.device.type != "xla":
        mean = mean.double()
    elif layer.running_mean is not None:  # without float64, take squares about the running mean so that little cancels
        centre = layer.running_mean.clone()
        mean = mean - centre
    sums = all_reduce(torch.cat([mean, var + mean * mean, mean.new_ones(1)]) * (x.numel() // x.shape[1]))
    count = sums[-1].detach()
    mean, mean_square = (sums[:-1] / count.clamp(min=1)).chunk(2)
    var = (mean_square - mean * mean).clamp(min=0).to(dtype)
    mean = (mean + centre).to(dtype)
    count = count.to(dtype)
    if layer.running_mean is not None and layer.running_var is not None:
        unbiased = var.detach() * (count / (count - 1).clamp(min=1))
        layer.running_mean.lerp_(mean.detach().to(layer.running_mean.dtype), layer.momentum)
        layer.running_var.lerp_(unbiased.to(layer.running_var.dtype), layer.momentum)
    return mean, var, count


def _composed(x: Tensor, weight: Tensor | None, bias: Tensor | None, layer: _Layer) -> Tensor:
    """Compute synced batch norm in plain, differentiable operations."""
    wide = _at_least_float32(x)
    mean = wide.mean(_other_dims(x))
    var = (wide - _by_channel(mean, x)).square().mean(_other_dims(x))
    mean, var, _ = _global_statistics(x, mean, var, layer, _differentiable_sum)
    scale = (var + layer.eps).rsqrt()
    if weight is not None:
        scale = scale * weight
    out = (wide - _by_channel(mean, x)) * _by_channel(scale, x)
    if bias is not None:
        out = out + _by_channel(bias, x)
    return out.to(x.dtype)


def _sum_over_ranks(values: Tensor, is_gradient: bool) -> Tensor:
    """All-reduce `values`. A dummy batch adds nothing to the sum, and takes no gradient from it."""
    assert _active is not None, "a backward pass through synced batch norm must run within the pass of its forward"
    total = _active.all_reduce(values.clone())
    return total if _active.is_real or not is_gradient else torch.zeros_like(total)


class _SumOverRanks(torch.autograd.Function):
    """An all-reduce whose gradient is an all-reduce."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, is_gradient: bool) -> Tensor:
        return _sum_over_ranks(values, is_gradient)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(grad, True), None


# The same as an operator, which torch.compile puts in its graph without looking inside. The tag keeps it out of CUDA
# graphs: a replay runs no Python, so it would neither notice a dummy batch nor keep the order of the collectives.
_sum_operator = torch.library.custom_op(
    "fastai_dist::sum_over_ranks", _sum_over_ranks, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
_sum_operator.register_fake(lambda values, is_gradient: torch.empty_like(values))
_sum_operator.register_autograd(lambda ctx, grad: (_sum_operator(grad, True), None))


def _differentiable_sum(values: Tensor) -> Tensor:
    return _sum_operator(values, False) if torch.compiler.is_compiling() else _SumOverRanks.apply(values, False)


def _differentiable_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Run a backward pass that can itself be differentiated, for a gradient penalty."""
    x, weight, *_ = ctx.saved_tensors
    out = _composed(x, weight, None, _Layer(None, None, 0.0, ctx.eps))
    wanted = [tensor for tensor, needed in zip((x, weight), ctx.needs_input_grad) if needed]
    grads = iter(torch.autograd.grad(out, wanted, grad, create_graph=True) if wanted else ())
    grad_x, grad_weight = (next(grads) if needed else None for needed in ctx.needs_input_grad[:2])
    grad_bias = grad.sum(_other_dims(x)) if ctx.needs_input_grad[2] else None
    return grad_x, grad_weight, grad_bias, None, None


class _HostBatchNorm(torch.autograd.Function):
    """Synced batch norm from the CPU's own batch-norm kernels."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, layer: _Layer, sync: BatchNormSync
    ) -> Tensor:
        mean, var = kernels.batch_norm_update_stats(_at_least_float32(x), None, None, 0.0)
        mean, var, count = _global_statistics(x, mean, var, layer, sync.all_reduce)
        ctx.save_for_backward(x, weight, mean, var, count)
        ctx.eps = layer.eps
        ctx.sync = sync
        weight, bias = (None if tensor is None else tensor.to(mean.dtype) for tensor in (weight, bias))
        return original_batch_norm(x, mean, var, weight, bias, False, 0.0, layer.eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return _differentiable_backward(ctx, grad)
        x, weight, mean, var, count = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        weight = torch.ones_like(mean) if weight is None else weight.to(mean.dtype)
        invstd = (var + ctx.eps).rsqrt()
        _, grad_weight, grad_bias = kernels.native_batch_norm_backward(
            grad, x, weight, None, None, mean, invstd, True, ctx.eps, [False, True, True]
        )
        grad_x = None
        if wants_x:
            # dx = w / std * (dy - mean(dy) - x_hat * mean(dy * x_hat)), with means over the global batch.
            # The last two terms are linear in x_hat, so the forward kernel computes them.
            mean_dy, mean_dy_x_hat = (ctx.sync.all_reduce(torch.cat([grad_bias, grad_weight])) / count).chunk(2)
            gain = invstd * weight if ctx.sync.is_real else torch.zeros_like(invstd)
            grad_x = original_batch_norm(x, mean, var, -mean_dy_x_hat * gain, -mean_dy * gain, False, 0.0, ctx.eps)
            grad_x.addcmul_(grad, _by_channel(gain, x))
        return grad_x, grad_weight if wants_weight else None, grad_bias if wants_bias else None, None, None


def _dense(tensor: Tensor) -> Tensor:
    """Return the tensor in a layout that the fused kernels take: contiguous, or channels-last."""
    channels_last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.ndim)
    if channels_last and tensor.is_contiguous(memory_format=channels_last):
        return tensor
    return tensor.contiguous()


class _FusedBatchNorm(torch.autograd.Function):
    """Synced batch norm from CUDA's fused kernels. They read half-precision input, and keep fp32 statistics."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, layer: _Layer, sync: BatchNormSync
    ) -> Tensor:
        assert sync.collectives is not None
        dense = _dense(x)
        channels = x.shape[1]
        mean, invstd = kernels.batch_norm_stats(dense, layer.eps)
        count = mean.new_full((1,), x.numel() // channels)
        table = sync.collectives.all_gather(_WHAT, torch.cat([mean, invstd, count]))
        if not all(sync.rows_by_rank):  # the host knows which ranks have a dummy batch, so it need not read the counts
            table = torch.stack([row for row, rows in zip(table, sync.rows_by_rank) if rows])
        running_mean, running_var = layer.running_mean, layer.running_var
        if running_mean is None:  # the kernel would then count in the input's precision
            running_mean, running_var = torch.zeros_like(mean), torch.ones_like(mean)
        counts = table[:, -1].to(running_mean.dtype)
        means, invstds = table[:, :channels], table[:, channels:-1]
        mean, invstd = kernels.batch_norm_gather_stats_with_counts(
            dense, means, invstds, running_mean, running_var, layer.momentum, layer.eps, counts
        )
        ctx.save_for_backward(x, weight, mean, invstd, table[:, -1].to(torch.int32))
        ctx.eps = layer.eps
        ctx.sync = sync
        return kernels.batch_norm_elemt(dense, weight, bias, mean, invstd, layer.eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return _differentiable_backward(ctx, grad)
        x, weight, mean, invstd, counts = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        x, grad = _dense(x), _dense(grad)
        sum_dy, sum_dy_centred, grad_weight, grad_bias = kernels.batch_norm_backward_reduce(
            grad, x, mean, invstd, weight, wants_x, wants_weight, wants_bias
        )
        grad_x = None
        if wants_x:
            sum_dy, sum_dy_centred = ctx.sync.all_reduce(torch.cat([sum_dy, sum_dy_centred])).chunk(2)
            weight = None if weight is None else weight.to(mean.dtype)
            grad_x = kernels.batch_norm_backward_elemt(grad, x, mean, invstd, weight, sum_dy, sum_dy_centred, counts)
            if not ctx.sync.is_real:
                grad_x.zero_()
        return grad_x, grad_weight if wants_weight else None, grad_bias if wants_bias else None, None, None
