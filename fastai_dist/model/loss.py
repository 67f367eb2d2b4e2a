"""How the loss of a rank's slice counts in the loss of the global batch.

Most losses are means over rows, and count by the slice's share of the rows. Two kinds of part count otherwise:
a sum counts in full, and a mean with a denominator of its own (class weights, `ignore_index`, a mask) counts by its
share of that denominator. These parts are found by watching the loss function run, so the user's own are found too.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..nested import join_rows

MOST_RATIOS = 4
# A tally: rows, rows x loss, the part that is a sum, ranks, ratios, ratios squared; then three numbers for each ratio.
TALLY_SIZE = 6 + 3 * MOST_RATIOS
_SUMS = (Tensor.sum, torch.sum)
_DIVISIONS = (Tensor.div, Tensor.__truediv__, torch.div, Tensor.true_divide)


@dataclass
class Gain:
    """A factor for the gradient, which can be set after the forward pass."""

    value: float = 1.0

    def on(self, tensor: Tensor) -> Tensor:
        return _Gained.apply(tensor, self) if tensor.requires_grad else tensor


class _Gained(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, gain: Gain) -> Tensor:
        ctx.gain = gain
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return (grad if ctx.gain.value == 1 else grad * ctx.gain.value), None


@dataclass
class _Ratio:
    value: Tensor
    denominator: Tensor
    gain: Gain
    slope: Tensor | None = None  # of the loss with respect to this part; None for 1


def _plain(tensor: Any) -> Any:
    return tensor.as_subclass(Tensor) if isinstance(tensor, Tensor) and type(tensor) is not Tensor else tensor


def _uniform(total: Sequence[float]) -> bool:
    """Whether all ranks met the same number of ratios, as they do unless the loss loops over items."""
    return total[3] * total[5] == total[4] ** 2


def global_loss(total: Sequence[float]) -> float:
    """The loss of the global batch, from the sum of the ranks' tallies."""
    rows, weighted, summed = total[:3]
    if not rows:
        return math.nan
    loss = weighted / rows + summed
    for index in range(round(total[4] / total[3]) if _uniform(total) else 0):
        by_rows, by_own, denominator = total[6 + 3 * index : 9 + 3 * index]
        loss += (by_own / denominator if denominator else math.nan) - by_rows / rows
    return loss


class LossWatch(TorchFunctionMode):
    """Watches one call of the loss function: `start` before it and `stop` after."""

    def __init__(self, kinds: dict[Any, str]) -> None:
        super().__init__()
        self._kinds = kinds  # what is known of each loss function: 'mean', 'sum' or 'mixed'
        self._ratios: list[_Ratio] = []
        self._sums: list[Tensor] = []
        self._kind, self._sum_gain = "mean", Gain()
        self._summed: Tensor | None = None
        self._on = self._grad_was_off = False
        self._denominators: list[float] = []

    def start(self) -> None:
        self._on, self._grad_was_off = True, not torch.is_grad_enabled()
        self.__enter__()

    def abandon(self) -> None:
        if self._on:
            self._on = False
            self.__exit__(None, None, None)
            torch.set_grad_enabled(not self._grad_was_off)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.cross_entropy or func is F.nll_loss:
            averages = kwargs["reduction"] == "mean" and kwargs["size_average"] is None and kwargs["reduce"] is None
            if averages and not _plain(args[1]).is_floating_point():
                return self._class_mean(func, *args, **kwargs)
        elif func in _DIVISIONS and not kwargs:
            of_sums = all(any(arg is s for s in self._sums) for arg in args)
            if of_sums and not args[1].requires_grad:
                return self._ratio(*args)
        result = func(*args, **kwargs)
        if (func in _SUMS or kwargs.get("reduction") == "sum") and isinstance(result, Tensor) and result.ndim == 0:
            self._sums.append(result)
        return result

    def _class_mean(self, func: Any, scores: Tensor, target: Tensor, **options: Any) -> Tensor:
        labels, weight = _plain(target), options["weight"]
        counted = labels != options["ignore_index"]
        denominator = (counted if weight is None else _plain(weight)[labels * counted] * counted).sum()
        return self._ratio(func(_plain(scores), labels, **{**options, "reduction": "sum"}), denominator)

    def _ratio(self, total: Tensor, denominator: Tensor) -> Tensor:
        """An empty slice gives 0, not NaN: the global batch may well have something to count."""
        total, denominator, gain = _plain(total), _plain(denominator), Gain()
        value = gain.on(total / (denominator + (denominator == 0)))
        if self._grad_was_off:  # its slope is wanted in evaluation too
            torch.set_grad_enabled(True)
            value = value.detach().requires_grad_()
        self._ratios.append(_Ratio(value, denominator, gain))
        return value

    def stop(self, loss: Tensor, func: Callable[..., Tensor], inputs: tuple[Any, ...], rows: int) -> Tensor:
        """Takes what `func(*inputs)` returned, and gives the tensor to use in its place."""
        self.abandon()
        if loss.ndim or len(self._ratios) > MOST_RATIOS or not loss.requires_grad:
            self._ratios = []
        elif self._ratios and (len(self._ratios) > 1 or loss is not self._ratios[0].value):
            slopes = torch.autograd.grad(loss, [r.value for r in self._ratios], retain_graph=True, allow_unused=True)
            for ratio, slope in zip(self._ratios, slopes):
                ratio.slope = torch.zeros_like(ratio.value) if slope is None else slope
        if self._grad_was_off:
            loss = loss.detach()
        if loss.ndim == 0:
            self._kind = _declared(func) or (self._probe(loss, func, inputs, rows) if self._sums else "mean")
        if self._kind == "sum":
            return self._sum_gain.on(loss)
        if self._kind == "mixed":  # doubling the batch doubles the sums, and leaves the means as they are
            self._summed = _repeated(func, inputs, rows, 2) - _repeated(func, inputs, rows, 1)
            return loss + self._sum_gain.on(self._summed - self._summed.detach())
        return loss

    def _probe(self, loss: Tensor, func: Callable[..., Tensor], inputs: tuple[Any, ...], rows: int) -> str:
        """The function adds something up, but may divide by the batch size later. See how it grows with the batch."""
        key = getattr(func, "__func__", None) or id(func)
        if key not in self._kinds and math.isfinite(once := float(loss.detach())) and once:
            self._kinds[key] = "mean"
            has_weights = isinstance(func, nn.Module) and any(p.requires_grad for p in func.parameters())
            with suppress(Exception), torch.no_grad():  # it may depend on the batch size in ways of its own
                twice, thrice = (
                    (once, once) if has_weights else (float(_repeated(func, inputs, rows, n)) for n in (2, 3))
                )
                if math.isclose(twice, 2 * once, rel_tol=1e-4):
                    self._kinds[key] = "sum"
                elif not math.isclose(twice, once, rel_tol=1e-4) and math.isclose(
                    thrice - twice, twice - once, rel_tol=1e-2
                ):
                    self._kinds[key] = "mixed"
        return self._kinds.get(key, "mean")

    def tally(self, loss: Tensor, rows: int) -> list[float]:
        """This rank's part in `global_loss`. Reading it is the step's one wait for the device."""
        tally = [0.0] * TALLY_SIZE
        if not rows:
            return tally
        loss = _plain(loss).detach()
        parts = [loss.mean() if loss.ndim else loss, *([] if self._summed is None else [self._summed])]
        for ratio in self._ratios:
            parts += [ratio.value if ratio.slope is None else ratio.value * ratio.slope, ratio.denominator]
        value, *rest = read(parts)
        summed = value if self._kind == "sum" else 0.0 if self._summed is None else rest.pop(0)
        count = len(self._ratios)
        tally[:6] = rows, rows * (value - summed), summed, 1, count, count**2
        self._denominators = rest[1::2]
        for index, (part, denominator) in enumerate(zip(rest[::2], self._denominators)):
            if math.isfinite(part):  # else the loss is not finite either, and inf - inf would hide which it is
                tally[6 + 3 * index : 8 + 3 * index] = rows * part, denominator * part
            tally[8 + 3 * index] = denominator
        return tally

    def weigh(self, rows: int, total: Sequence[float]) -> float:
        """Set the gains of the parts, and return the share of the rows, by which the whole is to be scaled."""
        if not rows:
            return 0.0
        share = rows / total[0]
        self._sum_gain.value = 1 / share - (self._kind == "mixed")
        for index, (ratio, own) in enumerate(zip(self._ratios, self._denominators) if _uniform(total) else ()):
            ratio.gain.value = own / (total[8 + 3 * index] or 1) / share
        return share


def read(scalars: Sequence[Tensor]) -> list[float]:
    """The values of 0-d tensors, with one transfer from their device."""
    scalars = [_plain(scalar).detach() for scalar in scalars]
    if all(scalar.is_cpu for scalar in scalars):
        return [scalar.item() for scalar in scalars]
    device = next(scalar.device for scalar in scalars if not scalar.is_cpu)
    values: list[float] = torch.stack([scalar.to(device, torch.float32) for scalar in scalars]).cpu().tolist()
    return values


def _declared(func: Any) -> str | None:
    func = getattr(getattr(func, "__self__", None), "__dict__", {}).get("old_lf", func)  # under MixUp and its kin
    reduction = getattr(func, "keywords", {}).get("reduction") or getattr(func, "reduction", None)
    return {"sum": "sum", "mean": "mean", "batchmean": "mean"}.get(reduction) if isinstance(reduction, str) else None


def _repeated(func: Callable[..., Tensor], inputs: tuple[Any, ...], rows: int, times: int) -> Tensor:
    """The loss of the batch repeated. What the function notes on itself, for a LossMetric say, is put back."""
    notes = dict(getattr(func, "__dict__", {}))
    try:
        return func(*join_rows([inputs] * times, [rows] * times))
    finally:
        getattr(func, "__dict__", {}).update(notes)
