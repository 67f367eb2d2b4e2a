"""Random numbers in code that runs on a slice.

All ranks have the random state of one process, so a draw that has no rows is right as it is. A draw for each row is
made for the global batch, and the rank keeps its own rows. The probe finds out which draw is which, by its call site.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..common.rows import Rows, take_part
from ..compat.pytorch.dispatch_internals import EagerDispatchMode, Operator, operator_name, written_positions
from ..compat.pytorch.torch_internals import MODULE_CALL

_WRAPPER_MODULES = ("torch.", "fastai.torch_core", "fastai_dist.")


class Site(NamedTuple):
    """A place that draws random numbers."""

    module: nn.Module | None  # the innermost that is being called; None for the probed code itself
    operator: str
    calls: tuple[tuple[Any, int], ...]  # from that module to the operator: each frame's code and instruction


Sites = dict[Site, Rows | None]  # where each one's rows are, if it has any


def call_on_slice(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `func`. A `Site` is described up to this frame, so it is the same in the probe and in the fit."""
    return func(*args, **kwargs)


def site_of(operator: str) -> Site:
    """Return the call site of the operator that is being dispatched."""
    calls: list[tuple[Any, int]] = []
    frame: FrameType | None = sys._getframe(1)  # noqa: SLF001
    while frame and frame.f_code is not call_on_slice.__code__:
        if frame.f_code is MODULE_CALL:
            return Site(frame.f_locals["self"], operator, tuple(calls))
        if not frame.f_globals.get("__name__", "").startswith(_WRAPPER_MODULES):
            calls.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return Site(None, operator, tuple(calls))


def is_in_compiled_code() -> bool:
    """Return whether torch.compile has been applied to some caller. Its kernels draw in their own way."""
    frame: FrameType | None = sys._getframe(1)  # noqa: SLF001
    while frame and frame.f_code is not call_on_slice.__code__:
        if frame.f_code.co_name == "compile_wrapper":
            return True
        frame = frame.f_back
    return False


def is_draw(op: Operator) -> bool:
    """Return whether the operator may draw random numbers."""
    return torch.Tag.nondeterministic_seeded in op.tags


def draws_inside_kernel(op: Operator) -> bool:
    """Return whether it is a fused kernel of attention or of an RNN, which cannot draw for other ranks' rows."""
    return any(word in operator_name(op) for word in ("attention", "rnn"))


def drawn_like(args: tuple[Any, ...]) -> Tensor | None:
    """Return a tensor with the shape and strides of what a random operator draws, given its arguments."""
    for arg in args:
        if isinstance(arg, Tensor) and arg.ndim:
            return arg
        if isinstance(arg, list | tuple):
            return torch.empty(arg, device="meta")
    return None


def draw_globally(op: Operator, args: tuple[Any, ...], kwargs: Any, rows: Rows, span: range, total: int) -> Any:
    """Run a random operator on `total` rows, and return what it gives for those in `span`."""
    like = drawn_like(args)
    assert like is not None
    size = like.shape[rows.dim]

    def widen(arg: Any) -> Any:
        if isinstance(arg, Tensor) and (arg.ndim != like.ndim or arg.shape[rows.dim] != size):
            return arg
        if not isinstance(arg, Tensor | list | tuple):
            return arg
        shape = list(arg.shape if isinstance(arg, Tensor) else arg)
        shape[rows.dim] = size // len(span) * total
        if not isinstance(arg, Tensor):
            return shape
        order = rows.memory_order or tuple(range(len(shape)))
        whole = arg.new_empty([shape[dim] for dim in order]).permute([order.index(dim) for dim in range(len(shape))])
        if not (arg is args[0] and 0 in written_positions(op)):
            whole.copy_(arg.narrow(rows.dim, 0, 1))  # the other rows need valid values, such as probabilities
            take_part(whole, rows, span, total).copy_(arg)
        return whole

    widened = [widen(arg) for arg in args]
    result = op(*widened, **kwargs)
    written = [index for index in written_positions(op) if index < len(args)]
    for index in written:
        args[index].copy_(take_part(widened[index], rows, span, total))
    if 0 in written:
        return args[0]
    if isinstance(result, Tensor):
        return take_part(result, rows, span, total).clone()
    return tuple(take_part(part, rows, span, total).clone() for part in result)


class Draws(NamedTuple):
    """What a probe has found of some code's random numbers."""

    sites: Sites
    is_exact: bool = True  # if not, each rank draws its own numbers for its rows

    @property
    def modules(self) -> set[nn.Module | None]:
        """The modules that draw for each row."""
        return {site.module for site, rows in self.sites.items() if rows is not None}

    def all_private(self) -> "Draws":
        """Return draws that are all the rank's own, if any has rows: for code whose operators we cannot see."""
        return Draws({site: rows for site, rows in self.sites.items() if rows is not None}, False)

    @property
    def are_all_private(self) -> bool:
        """Whether every draw is the rank's own, so that one change of generator serves the whole call."""
        return not self.is_exact and bool(self.sites) and None not in self.sites.values()


class SliceDraws(EagerDispatchMode):
    """Gives the rows `span` of `total` their random numbers. In the context `private`, a rank draws its own."""

    def __init__(
        self, draws: Draws, span: range, total: int, private: Callable[[], AbstractContextManager[None]]
    ) -> None:
        super().__init__()
        self._draws = draws
        self._span = span
        self._total = total
        self._private = private

    def __torch_dispatch__(self, op: Operator, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_draw(op) or (self._draws.is_exact and draws_inside_kernel(op)):  # such a kernel has no dropout then
            return op(*args, **kwargs)
        site = site_of(operator_name(op))
        if site in self._draws.sites:
            if (rows := self._draws.sites[site]) is None:
                return op(*args, **kwargs)
            if self._draws.is_exact or kwargs.get("generator") is not None:
                return draw_globally(op, args, kwargs, rows, self._span, self._total)
        with self._private():
            return op(*args, **kwargs)
