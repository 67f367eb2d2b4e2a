"""Control over single operations of torch: random draws are held equal, and rounding can be imitated.

A slice cannot be given its rows of the whole batch's random numbers, since nothing says which dimension of a draw is
the rows. So every number of a draw is the same: dropout keeps all, an augmentation does the same to each row, noise is
a constant, and MixUp pairs each row with itself. The code that uses the numbers still runs.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..compat.verification_internals import TorchDispatchMode, argument_names, hidden_from_function_modes
from ..nested import tensors_in

Arguments = dict[str, Any]

_QUANTILE = 0.7  # of a uniform draw. Above a half, so that `rand > p` keeps what the usual dropout rates would.
_DEVIATIONS = 0.5  # of a normal draw from its mean
_MOST_DRAWS = 2000  # in a batch. More are left random, or a loop that rejects draws would never end.
_FLOAT32_NOISE = 2e-6  # 16 units of rounding: a long sum gathers several
_ROUNDING_OPERATIONS = ("mm", "conv", "norm", "rnn", "lstm", "attention", "sum", "mean", "softmax")


def _uniform(given: Arguments) -> Any:
    low, high = given.get("from", 0.0), given.get("to", 1.0)
    return low + _QUANTILE * (high - low)


def _normal(given: Arguments) -> Any:
    return given.get("mean", 0.0) + _DEVIATIONS * given.get("std", 1.0)


def _integer(given: Arguments) -> Any:
    low, high = given.get("low", given.get("from", 0)), given.get("high", given.get("to"))
    return low if high is None else low + (high - low) * 7 // 10


def _bernoulli(given: Arguments) -> Any:
    chance: Any = given.get("p", given["self"])
    return chance > 0


# What a draw gives in place of random numbers, by the name of its operator.
_CONSTANTS: dict[str, Callable[[Arguments], Any]] = {
    **dict.fromkeys(("rand", "rand_like", "uniform"), _uniform),
    **dict.fromkeys(("randn", "randn_like", "normal", "normal_functional"), _normal),
    **dict.fromkeys(("randint", "randint_like", "random"), _integer),
    "bernoulli": _bernoulli,
    "randperm": lambda given: torch.arange(given["n"]),
    "exponential": lambda given: 1 / given.get("lambd", 1.0),
    "poisson": lambda given: given["self"].round(),
    "multinomial": lambda given: given["self"].argsort(stable=True, descending=True)[..., :1],
    "standard_gamma": lambda given: given["self"],
    "sample_dirichlet": lambda given: given["self"] / given["self"].sum(-1, keepdim=True),
}


@cache
def _name_of(op: Any) -> str:
    return str(op.__name__).partition(".")[0].strip("_")


@cache
def _dropout_rate(op: Any) -> str | None:
    """The argument by which a kernel, or its backward, is told to do dropout by itself."""
    name = _name_of(op)
    if name in ("native_dropout", "fused_dropout"):
        return "p"
    is_fused = any(word in name for word in ("attention", "rnn"))
    return next((given for given in argument_names(op) if is_fused and given in ("dropout", "dropout_p")), None)


class Operations(TorchDispatchMode):
    """Inside this context, each of torch's random draws is a constant.

    With a `noise_seed`, the results of sums and products are also disturbed by a little more than their rounding.
    Seeds `n` and `-n` disturb in opposite directions, so one of them crosses a threshold that is that near.
    With `is_alone` a collective raises, since it would reach the other ranks.
    """

    def __init__(self, noise_seed: int = 0, is_alone: bool = False) -> None:
        super().__init__()
        self.loose_draws: list[Any] = []  # describes the batch's draws that may differ between a slice and the whole
        self.precision = torch.finfo(torch.float32).eps  # of the coarsest type that a product was computed in
        self._is_alone = is_alone
        self._noise_seed = noise_seed
        self._noise = torch.Generator().manual_seed(abs(noise_seed))
        self._draws = 0
        self._is_paused = False

    def begin_batch(self) -> None:
        """Forget the last batch's draws."""
        self._draws = 0
        self.loose_draws = []

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For our own look at the tensors, which neither this mode nor the loss's tracer is to see."""
        self._is_paused = True
        try:
            with hidden_from_function_modes(), torch.no_grad():
                yield
        finally:
            self._is_paused = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Arguments | None = None) -> Any:
        kwargs = kwargs or {}
        if self._is_paused:
            return op(*args, **kwargs)
        if self._is_alone and "c10d" in op.namespace:
            raise RuntimeError(
                f"{_name_of(op)} is a collective. Use gather_tensors, or call it only if dist.is_initialized()."
            )
        if rate := _dropout_rate(op):
            args = [0.0 if name == rate else value for name, value in zip(argument_names(op), args)]
            result = op(*args, **{name: 0.0 if name == rate else value for name, value in kwargs.items()})
        elif torch.Tag.nondeterministic_seeded in op.tags:
            return self._draw(op, args, kwargs)
        else:
            result = op(*args, **kwargs)
        if _rounds(op):
            self._round(result)
        return result

    def _draw(self, op: Any, args: Any, kwargs: Arguments) -> Any:
        name = _name_of(op)
        given = {**dict(zip(argument_names(op), args)), **kwargs}
        if op is torch.ops.aten.bernoulli_.float:
            given.setdefault("p", 0.5)
        self._draws += 1
        is_held = name in _CONSTANTS and (self._draws <= _MOST_DRAWS or name == "bernoulli")
        constant: Any = _CONSTANTS[name](given) if is_held else None
        result = op(*args, **kwargs)
        if not is_held:
            self.loose_draws.append((name, [tensor.numel() for tensor in tensors_in(result)]))
            return result
        if _CONSTANTS[name] is _integer or name == "randperm":  # these may be numbers of rows
            self.loose_draws.append((name, given["n"] if name == "randperm" else constant))
        return result.copy_(constant) if isinstance(constant, Tensor) else result.fill_(constant)

    def _round(self, result: Any) -> None:
        for tensor in tensors_in(result):
            if not is_writable_float(tensor):
                continue
            eps = torch.finfo(tensor.dtype).eps
            self.precision = max(self.precision, eps)
            if self._noise_seed:
                noise = torch.randn(tensor.shape, generator=self._noise).to(tensor.device)
                tensor.mul_(1 + noise * math.copysign(max(eps / 2, _FLOAT32_NOISE), self._noise_seed))


def is_writable_float(tensor: Tensor) -> bool:
    """Whether it is a dense tensor of floats, each with memory of its own."""
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    return tensor.is_floating_point() and is_dense and 0 not in tensor.stride()


@cache
def _rounds(op: Any) -> bool:
    """Whether it adds up many numbers, in an order that may depend on the size of the batch."""
    return op.namespace == "aten" and any(word in _name_of(op) for word in _ROUNDING_OPERATIONS)


@contextmanager
def exact_float32() -> Iterator[None]:
    """Switch off TF32, whose rounding would hide small differences. torch has two sets of flags, which must agree."""
    backends: Any = torch.backends
    kinds = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul
    before = [kind.fp32_precision for kind in kinds]
    older = None
    with suppress(RuntimeError):  # the script has set the newer flags only
        older = torch.get_float32_matmul_precision(), backends.cudnn.allow_tf32
        torch.set_float32_matmul_precision("highest")
        backends.cudnn.allow_tf32 = False
    for kind in kinds:
        kind.fp32_precision = "ieee"
    try:
        yield
    finally:
        if older:
            torch.set_float32_matmul_precision(older[0])
            backends.cudnn.allow_tf32 = older[1]
        for kind, precision in zip(kinds, before):
            kind.fp32_precision = precision
