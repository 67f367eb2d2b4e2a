"""The loss functions whose reduction over a batch is known: fastai's, torch's, and those that the user has declared."""

from collections.abc import Callable, Sequence
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from fastai import losses as fastai_losses
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..common.nested import plain
from ..compat.fastai_internals import mixed_loss
from ..compat.pytorch.torch_internals import forward_hooks
from .terms import Term, class_mean_term

DECLARATION = "batch_reduction"  # the attribute by which a user declares how a loss or a metric reduces a batch

_CLASS_MEANS = (F.cross_entropy, F.nll_loss)
_ROW_MEANS = (
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.kl_div, F.poisson_nll_loss, F.gaussian_nll_loss),
    *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits, F.soft_margin_loss, F.hinge_embedding_loss),
    *(F.multi_margin_loss, F.multilabel_margin_loss, F.multilabel_soft_margin_loss, F.margin_ranking_loss),
    *(F.cosine_embedding_loss, F.triplet_margin_loss),
)
_NORMALISED_BY_WEIGHT = (F.mse_loss, F.l1_loss, F.huber_loss)


class Kind(Enum):
    """The kinds of reduction. Each value is the text for a message."""

    MEAN = "a mean over rows"
    SUM = "a sum over rows"
    CLASS_MEAN = "cross-entropy's mean, whose denominator depends on the labels"
    RATIO = "a mean whose denominator a function of the user's gives"
    NONE = "a value for each row"
    GATHER = "unknown, and to be computed on the global batch"


_BY_NAME = {"mean": Kind.MEAN, "batchmean": Kind.MEAN, "sum": Kind.SUM, "none": Kind.NONE}
_DECLARABLE = {"mean": Kind.MEAN, "sum": Kind.SUM, "gather": Kind.GATHER}


class Reduction(NamedTuple):
    """How a function reduces a batch, with what is needed to count its denominator."""

    kind: Kind
    denominator: Callable[..., Any] | None = None  # of a RATIO; it takes the function's own arguments
    # Of a CLASS_MEAN:
    weight: Tensor | None = None
    ignore_index: int = -100
    factor: float = 1.0  # of that mean in the loss. With label smoothing, the rest is a mean over rows.


def declared_reduction(func: Any) -> Reduction | None:
    """Return the reduction that the user has declared for a loss function or a metric, or None."""
    declared = getattr(func, DECLARATION, None)
    if declared is None:
        return declared_reduction(func.func) if isinstance(func, partial) else None
    if callable(declared):
        return Reduction(Kind.RATIO, declared)
    if isinstance(declared, str) and declared in _DECLARABLE:
        return Reduction(_DECLARABLE[declared])
    raise ValueError(
        f"{DECLARATION}={declared!r} on {name_of(func)} is not known. Use 'mean', 'sum', 'gather', or a function of "
        "the predictions and targets that returns the denominator of the mean."
    )


def name_of(func: Callable[..., Any]) -> str:
    """Return the name of a loss function or a metric, for a message."""
    func = mixed_loss(func) or func
    return name_of(func.func) if isinstance(func, partial) else getattr(func, "__name__", type(func).__name__)


def reduction_of(func: Any, options: dict[str, Any] | None = None) -> Reduction | None:
    """Return how a loss function reduces a batch when it is called with the keywords `options`, or None if unknown."""
    options = options or {}
    if (inner := mixed_loss(func)) is not None:  # MixUp takes the loss of each row, and reduces those by itself
        known = reduction_of(inner)
        if known is None or known.kind is Kind.GATHER:
            return known
        return Reduction(Kind.SUM if getattr(inner, "reduction", None) == "sum" else Kind.MEAN)
    if declared := declared_reduction(func):
        return declared
    if isinstance(func, partial):
        return None if func.args else reduction_of(func.func, {**func.keywords, **options})
    if isinstance(func, nn.Module) and forward_hooks(func):
        return None
    if any(func is known for known in (*_CLASS_MEANS, *_ROW_MEANS)):
        return _of_torch_function(func, options)
    code = getattr(type(func), "forward" if isinstance(func, nn.Module) else "__call__", None)
    if code is fastai_losses.BaseLoss.__call__:
        return reduction_of(func.func, options)
    return None if options else _of_loss_object(func, code)


def is_declared(func: Callable[..., Any]) -> bool:
    """Return whether the user has declared the reduction of this loss function."""
    return declared_reduction(mixed_loss(func) or func) is not None


def pairs_rows(func: Any, pred: Any, targets: Sequence[Any]) -> bool:
    """Return whether a loss of torch's or fastai's pairs each row of `pred` only with the same row of the targets.

    An elementwise loss broadcasts: `(n, 1)` against `(n,)` pairs every two rows.
    """
    if not (isinstance(pred, Tensor) and all(isinstance(target, Tensor) for target in targets)):
        return False
    func = mixed_loss(func) or func
    if isinstance(func, fastai_losses.BaseLoss) and func.flatten:
        return True
    takes_labels = all(not target.is_floating_point() and target.ndim == pred.ndim - 1 for target in targets)
    is_of_classes = getattr(reduction_of(func), "kind", None) is Kind.CLASS_MEAN or getattr(func, "y_int", False)
    is_of_classes |= isinstance(
        func, nn.CrossEntropyLoss | nn.NLLLoss | fastai_losses.DiceLoss | fastai_losses.FocalLoss
    )
    return (takes_labels and is_of_classes) or all(target.ndim == pred.ndim for target in targets)


def _of_torch_function(func: Callable[..., Tensor], options: dict[str, Any]) -> Reduction | None:
    kind = _BY_NAME.get(options.get("reduction", "mean"))
    if kind is None or "size_average" in options or "reduce" in options:
        return None
    if func in _NORMALISED_BY_WEIGHT and "weight" in options:
        return None
    if func in _CLASS_MEANS and kind is Kind.MEAN:
        return Reduction(Kind.CLASS_MEAN, None, options.get("weight"), options.get("ignore_index", -100))
    return Reduction(kind)


def _of_loss_object(func: Any, code: object) -> Reduction | None:
    """Return the reduction of a loss object whose `forward` or `__call__`, `code`, is torch's or fastai's own."""
    if getattr(code, "__globals__", {}).get("__name__") not in ("torch.nn.modules.loss", "fastai.losses"):
        return None
    kind = _BY_NAME.get(getattr(func, "reduction", ""))
    if kind is None or isinstance(func, nn.TripletMarginWithDistanceLoss):  # its distance is the user's
        return None
    if kind is Kind.MEAN and isinstance(func, nn.CrossEntropyLoss | nn.NLLLoss):
        return Reduction(Kind.CLASS_MEAN, None, func.weight, func.ignore_index)
    if kind is Kind.MEAN and isinstance(func, fastai_losses.LabelSmoothingCrossEntropy):
        return Reduction(Kind.CLASS_MEAN, None, func.weight, factor=1 - func.eps)
    return Reduction(kind)


class _WithoutClassMean(TorchFunctionMode):
    """Takes cross-entropy's mean out of a loss: keeps it as a Term, and returns 0 in its place."""

    term: Term | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (term := class_mean_term(func, args, kwargs or {})) is None:
            return func(*args, **(kwargs or {}))
        self.term = term
        return torch.zeros_like(term.total)


def compute_terms(
    reduction: Reduction, func: Callable[..., Any], pred: Any, targets: tuple[Any, ...], rows: int
) -> list[Term]:
    """Call `func` on this rank's slice, once, and return its value as terms that add up.

    A term that has a denominator of its own comes last.
    """
    if reduction.kind is not Kind.CLASS_MEAN:
        return terms_of_value(reduction, func(pred, *targets), pred, targets, rows)
    with _WithoutClassMean() as mode:
        rest = func(pred, *targets)
    if mode.term is None:  # the targets are probabilities
        return terms_of_value(reduction, rest, pred, targets, rows)
    if reduction.factor == 1:
        return [mode.term]
    return [Term.of_mean(rest, targets[0].numel()), Term(reduction.factor * mode.term.total, mode.term.count)]


def terms_of_value(reduction: Reduction, value: Any, pred: Any, targets: tuple[Any, ...], rows: int) -> list[Term]:
    """Return `value`, which a function has computed on this rank's slice, as terms that add up."""
    value = plain(value) if isinstance(value, Tensor) else torch.tensor(float(value))
    if value.ndim:
        return [Term.of_mean(value.mean(), value.numel())]
    if reduction.kind is Kind.SUM:
        return [Term(value, None)]
    if reduction.denominator is not None:
        count = reduction.denominator(pred, *targets)
        return [Term.of_mean(value, plain(count).detach() if isinstance(count, Tensor) else float(count))]
    return [Term.of_mean(value, rows)]
