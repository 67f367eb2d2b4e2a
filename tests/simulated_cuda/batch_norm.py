"""CPU stand-ins for the five kernels behind torch's SyncBatchNorm, which exist on CUDA only.

They are as particular as CUDA's about types: statistics are float32 (float64 for float64 input), whatever the input.
"""

import torch

_libraries = []  # the kernels are registered for as long as their library lives


def _statistics_type(tensor):
    return torch.promote_types(tensor.dtype, torch.float32)


def _wide(x):
    return x.to(_statistics_type(x))


def _other_dims(x):
    return [0, *range(2, x.ndim)]


def _by_channel(vector, x):
    return vector.view(1, -1, *[1] * (x.ndim - 2))


def _expect(dtype, **tensors):
    for name, tensor in tensors.items():
        if tensor is not None and tensor.dtype != dtype:
            raise RuntimeError(f"Expected {name} to have type {dtype} but got {tensor.dtype}")


def _expect_vectors(x, dtype, **vectors):
    """The channels-last kernels read these through bare pointers."""
    _expect(dtype, **vectors)
    for name, vector in vectors.items():
        if vector is not None and (vector.shape != (x.shape[1],) or not vector.is_contiguous()):
            raise RuntimeError(f"Expected {name} to be a contiguous vector of {x.shape[1]} channels")


def _expect_elements(x):
    if not x.numel():
        raise RuntimeError("cannot reshape tensor of 0 elements: CUDA's batch-norm kernels take no empty input")


def _parameter_type(x, weight):
    """Weights have the type of the input or of the statistics."""
    return x.dtype if weight is not None and weight.dtype == x.dtype else _statistics_type(x)


def stats(x, eps):
    """Each channel's mean, and the inverse of its standard deviation, which is 0 if that and `eps` are."""
    _expect_elements(x)
    variance, mean = torch.var_mean(_wide(x), _other_dims(x), correction=0)
    return mean, torch.where(variance + eps == 0, 0, (variance + eps).rsqrt())


def gather_stats_with_counts(x, means, invstds, running_mean, running_var, momentum, eps, counts):
    """Merge the ranks' statistics, one after the other.

    As on CUDA, the result is NaN if the first count is 0 or if any invstd is. And `counts` has the type of the running
    statistics or, if there are none, that of the input, even if that is half.
    """
    typed = x if running_mean is None else running_mean
    _expect(_statistics_type(typed), mean=means, invstd=invstds)
    _expect(typed.dtype, running_var=running_var, counts=counts)
    if means.ndim != 2 or invstds.shape != means.shape or counts.shape != means.shape[:1]:
        raise RuntimeError("Expected a row of mean and of invstd, and one count, for each rank")
    mean = torch.zeros_like(means[0])
    squares = torch.zeros_like(mean)
    seen = mean.new_zeros(())
    for rank_mean, rank_invstd, count in zip(means, invstds, counts.to(mean.dtype)):
        share = count / (seen + count)
        squares += (rank_invstd**-2 - eps) * count + (rank_mean - mean) ** 2 * seen * share
        mean += (rank_mean - mean) * share
        seen += count
    if running_mean is not None:
        running_mean.copy_((1 - momentum) * running_mean + momentum * mean)
    if running_var is not None:
        running_var.copy_((1 - momentum) * running_var + momentum * squares / (seen - 1))
    return mean, (squares / seen + eps).rsqrt()


def elemt(x, weight, bias, mean, invstd, eps):
    """Normalize with the statistics given."""
    _expect_elements(x)
    _expect_vectors(x, _statistics_type(x), mean=mean, invstd=invstd)
    _expect_vectors(x, _parameter_type(x, bias if weight is None else weight), weight=weight, bias=bias)
    out = (x - _by_channel(mean, x)) * _by_channel(invstd, x)
    if weight is not None:
        out = out * _by_channel(weight, x)
    if bias is not None:
        out = out + _by_channel(bias, x)
    return out.to(x.dtype)


def backward_reduce(grad, x, mean, invstd, weight, for_input, for_weight, for_bias):
    """This rank's sums of dy and dy * (x - mean), and its gradients of the weight and bias. None if not asked for."""
    _expect_elements(x)
    _expect(x.dtype, grad_output=grad)
    _expect_vectors(x, _statistics_type(x), mean=mean, invstd=invstd)
    _expect_vectors(x, _parameter_type(x, weight), weight=weight)
    if weight is None and (for_weight or for_bias):
        raise RuntimeError("The gradients of the weight and the bias take their type from the weight, which is None")
    sum_dy = _wide(grad).sum(_other_dims(x))
    sum_dy_xmu = (grad * (x - _by_channel(mean, x))).sum(_other_dims(x))
    return (
        sum_dy if for_input else None,
        sum_dy_xmu if for_input else None,
        (sum_dy_xmu * invstd).to(weight.dtype) if for_weight else None,
        sum_dy.to(weight.dtype, copy=True) if for_bias else None,
    )


def backward_elemt(grad, x, mean, invstd, weight, sum_dy, sum_dy_xmu, counts):
    """The gradient of the input, from the sums over all ranks."""
    _expect_elements(x)
    _expect(x.dtype, grad_output=grad)
    _expect(torch.int32, count=counts)
    _expect_vectors(x, _statistics_type(x), mean=mean, invstd=invstd, weight=weight)
    _expect_vectors(x, _statistics_type(x), sum_dy=sum_dy, sum_dy_xmu=sum_dy_xmu)
    if not counts.is_contiguous():
        raise RuntimeError("Expected count to be contiguous")
    total = counts.sum()
    through_variance = (x - _by_channel(mean, x)) * _by_channel(invstd**2 * sum_dy_xmu / total, x)
    gain = invstd if weight is None else invstd * weight
    return ((grad - _by_channel(sum_dy / total, x) - through_variance) * _by_channel(gain, x)).to(x.dtype)


def install():
    library = torch.library.Library("aten", "IMPL")
    for kernel in (stats, gather_stats_with_counts, elemt, backward_reduce, backward_elemt):
        library.impl(f"batch_norm_{kernel.__name__}", kernel, "CPU")
    _libraries.append(library)
