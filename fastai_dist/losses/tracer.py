"""Making a scalar that a model or a callback has computed from one slice into that of the global batch.

The tracer follows which tensors derive from the batch. It records each reduction of one to a scalar, and the
arithmetic that is then done on such scalars. To make a result global, the ranks add up the reductions' totals and
counts, and each replays the arithmetic on those. No collective is made while the user's code runs.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..compat.torch_internals import base_of, ignoring_subclasses
from ..nested import SEQUENCES, plain, tensors_in
from ..process.collectives import Collectives
from .terms import Numbers, Term, add_numbers, class_mean_term, global_term, read_terms, with_value

_SUMS = {"sum", "nansum", "count_nonzero"}
_OVER_A_DIM = _SUMS | {"mean", "std", "var", "norm", "softmax", "log_softmax", "logsumexp", "cumsum", "sort", "argsort"}
_DIVISIONS = {"div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__"}
_PRODUCTS = {"mul", "mul_", "__mul__", "__rmul__", "__imul__"}
_PAIRWISE = {"matmul", "__matmul__", "mm", "cdist"}
_TO_PYTHON = {"item", "__int__", "__float__", "tolist"}
_MEAN_LOSSES = {"binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div"}  # and those named *_loss


class _Origin(IntEnum):
    """How a tensor depends on the batch."""

    NONE = 0
    ROWS = 1  # each of its entries depends on one row, so the slices' tensors are the parts of one process's
    SLICE = 2  # it depends on how the batch was sliced: on a statistic of the slice, or on a row's place in it


class _Meaning(Enum):
    """What a recorded scalar stands for in the global batch."""

    EXACT = "a sum or a mean of the rows"
    GLOBAL = "already the global batch's"
    UNTRACED = "the same on all ranks, or else unknown"
    UNKNOWN = "unknown"


@dataclass(eq=False)
class _Leaf:
    """A scalar that was not computed from other scalars."""

    meaning: _Meaning
    term: Term
    is_sum: bool = False


@dataclass(eq=False)
class _Operation:
    """Arithmetic on scalars. Among its arguments, a node stands for each tensor."""

    func: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_sum: bool  # it grows with the batch: no other sum or count divides it


_Node = _Leaf | _Operation


class ReductionTracer(TorchFunctionMode):
    """Records, while it is entered, what is computed from one batch of `rows` rows."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.rows = rows
        self.operations_on_rows = 0
        self.was_needed = False  # a scalar that was made global came from the batch
        self._is_paused = False
        self._is_entered = False
        self._origins = WeakIdKeyDictionary()
        self._nodes = WeakIdKeyDictionary()
        self._count_left_as_number = False

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Enter the mode, unless an outer context has."""
        if self._is_entered:
            yield
            return
        self._is_entered = True
        try:
            with self:
                yield
        finally:
            self._is_entered = False

    @contextmanager
    def pausing(self, paused: bool = True) -> Iterator[None]:
        """Record nothing for a while, or with `paused=False` record again."""
        before = self._is_paused
        self._is_paused = paused
        try:
            yield
        finally:
            self._is_paused = before

    def add_batch(self, fields: Sequence[Any]) -> None:
        """Mark inputs, targets or predictions as coming from the batch."""

        def add(value: Any, origin: _Origin) -> None:
            if isinstance(value, Tensor):
                if value.ndim and not isinstance(value, nn.Parameter) and not self._origin(value):
                    self._mark(value, origin)
            elif isinstance(value, Mapping):
                for item in value.values():
                    add(item, origin)
            elif isinstance(value, SEQUENCES):
                are_fields = len(value) != self.rows or all(t.shape[:1] == (self.rows,) for t in tensors_in(value))
                for item in value:
                    add(item, origin if are_fields else _Origin.SLICE)

        with self.pausing(), ignoring_subclasses():
            for value in fields:
                add(value, _Origin.ROWS)

    def add_global(self, scalar: Tensor) -> None:
        """Mark a scalar as being the global batch's."""
        with self.pausing(), ignoring_subclasses():
            self._nodes[_root(scalar)] = _Leaf(_Meaning.GLOBAL, Term(plain(scalar).clone(), None))

    def is_from_batch(self, tensor: Tensor) -> bool:
        """Whether the tensor was seen to derive from the batch."""
        with self.pausing(), ignoring_subclasses():
            return self._origin(tensor) > _Origin.NONE

    def _origin(self, tensor: Tensor) -> _Origin:
        """A cast to one of fastai's types makes a view that no mode sees, so the base is asked too."""
        origin = self._origins.get(tensor)
        if origin is None and (base := base_of(tensor)) is not None:
            origin = self._origins.get(base)
        return origin or _Origin.NONE

    def _mark(self, tensor: Tensor, origin: _Origin) -> None:
        self._origins[tensor] = origin
        base = base_of(tensor)
        if base is not None and not isinstance(base, nn.Parameter) and base not in self._origins:
            self._origins[base] = origin

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or self._is_paused:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        with ignoring_subclasses():
            inputs = tensors_in([args, kwargs])
            nodes = [node for t in inputs if t.ndim == 0 and (node := self._nodes.get(_root(t))) is not None]
            origin = max((self._origin(t) for t in inputs if t.ndim), default=_Origin.NONE)
            if not (nodes or origin):
                node = None
            elif all(tensor.ndim == 0 for tensor in inputs):
                node = self._record_arithmetic(func, name, args, kwargs)
            else:
                node = None
                origin = self._origin_of_result(name, args, kwargs, origin, nodes)
                if term := class_mean_term(func, args, kwargs):
                    mean = term.local_value()
                    self.operations_on_rows += 1
                    self._nodes[mean] = _Leaf(_Meaning.EXACT if origin is _Origin.ROWS else _Meaning.UNKNOWN, term)
                    return mean
        result = func(*args, **kwargs)
        if nodes or origin:
            with ignoring_subclasses():
                self._note_result(result, name, args, kwargs, origin, node, nodes)
        return result

    def _origin_of_result(self, name: str, args: Any, kwargs: Any, origin: _Origin, nodes: list[_Node]) -> _Origin:
        """Looks out for the usual ways in which a result comes to depend on the slice as a whole."""
        if any(isinstance(node, _Operation) or node.meaning is _Meaning.EXACT for node in nodes):
            return _Origin.SLICE
        if origin is not _Origin.ROWS or not args or not isinstance(args[0], Tensor) or args[0].ndim == 0:
            return origin
        first = args[0]
        second = args[1] if len(args) > 1 else kwargs.get("dim")
        if name in _PAIRWISE and isinstance(second, Tensor):
            mixes_rows = first.ndim == second.ndim == 2 and bool(self._origin(first) and self._origin(second))
        elif name in _DIVISIONS:
            mixes_rows = type(second) is int and self.rows > 2 and second in (self.rows, first.numel())
        elif len(first) != self.rows:
            mixes_rows = False
        elif name in _OVER_A_DIM:
            dims = second if isinstance(second, tuple | list) else [second]
            leaves_a_tensor = first.ndim > len(dims) or name not in _SUMS | {"mean"}
            mixes_rows = leaves_a_tensor and any(type(dim) is int and dim == 0 for dim in dims)
        else:
            index = second[0] if isinstance(second, tuple) and second else second
            mixes_rows = (name == "__getitem__" and type(index) is int) or (name == "unbind" and not second)
        return _Origin.SLICE if mixes_rows else origin

    def _note_result(
        self, result: Any, name: str, args: Any, kwargs: Any, origin: _Origin, node: _Node | None, nodes: list[_Node]
    ) -> None:
        if name in _TO_PYTHON and any(node.is_sum for node in nodes):
            self._count_left_as_number = True
        outputs = [args[0]] if name == "__setitem__" else tensors_in(result)
        for output in outputs:
            if output.ndim:
                self.operations_on_rows += 1
                self._mark(output, origin or _Origin.SLICE)
            elif node is not None:
                self._nodes[_root(output)] = node
            else:
                self.operations_on_rows += 1
                self._nodes[output] = self._reduction(output, name, args, kwargs, origin)

    def _reduction(self, scalar: Tensor, name: str, args: Any, kwargs: Any, origin: _Origin) -> _Leaf:
        """What a reduction of a tensor to `scalar` means."""
        is_loss = name.endswith("_loss") or name in _MEAN_LOSSES
        how = kwargs.get("reduction") if is_loss or name == "cross_entropy" else name
        source = args[0] if args and isinstance(args[0], Tensor) else None
        if origin is _Origin.ROWS and source is not None and name != "ctc_loss":
            if how in _SUMS:
                return _Leaf(_Meaning.EXACT, Term(plain(scalar).clone(), None), is_sum=True)
            if how == "mean":
                return _Leaf(_Meaning.EXACT, Term.of_mean(scalar, source.numel()))
            if how == "batchmean":
                return _Leaf(_Meaning.EXACT, Term.of_mean(scalar, len(source)))
            if how == "nanmean":
                return _Leaf(_Meaning.EXACT, Term(plain(source).nansum(), (~plain(source).isnan()).sum()))
        meaning = _Meaning.UNTRACED if origin is _Origin.ROWS else _Meaning.UNKNOWN
        return _Leaf(meaning, Term(plain(scalar).clone(), None))

    def _node_of(self, scalar: Tensor) -> _Node:
        node: _Node | None = self._nodes.get(scalar) or self._nodes.get(_root(scalar))
        return node or _Leaf(_Meaning.UNTRACED, Term(plain(scalar).clone(), None))

    def _record_arithmetic(self, func: Any, name: str, args: Any, kwargs: Any) -> _Node:
        operands = [self._node_of(arg) if isinstance(arg, Tensor) else arg for arg in args]
        keywords = {key: self._node_of(arg) if isinstance(arg, Tensor) else arg for key, arg in kwargs.items()}
        if name == "__get__" or tensors_in([operands, keywords]):  # an attribute, or tensors in a list
            return operands[0] if name == "__get__" else _Leaf(_Meaning.UNKNOWN, Term(torch.zeros(()), None))
        sums = [isinstance(operand, _Node) and operand.is_sum for operand in operands]
        if len(args) == 2 and sums[0] and name in _DIVISIONS | _PRODUCTS:
            if sums[1]:
                return _Operation(func, tuple(operands), keywords, is_sum=name in _PRODUCTS)
            if count := self._count_in(name, args[1], operands[1]):
                return _Operation(torch.div, (operands[0], count), {}, is_sum=False)
        return _Operation(func, tuple(operands), keywords, is_sum=any(sums))

    def _count_in(self, name: str, number: Any, operand: Any) -> _Leaf | None:
        """If a sum is being divided by a number that may be a count of this slice's rows or tokens: that count."""
        if name in _PRODUCTS:
            is_reciprocal = isinstance(number, float) and self.rows > 2 and math.isclose(number * self.rows, 1)
            return _Leaf(_Meaning.EXACT, Term(torch.tensor(float(self.rows)), None)) if is_reciprocal else None
        if isinstance(number, Tensor):
            if not isinstance(operand, _Leaf) or operand.meaning is not _Meaning.UNTRACED or number.requires_grad:
                return None
            return _Leaf(_Meaning.UNKNOWN, operand.term)
        meaning = _Meaning.EXACT if number == self.rows else _Meaning.UNKNOWN
        return _Leaf(meaning, Term(torch.tensor(float(number)), None))

    def make_global(
        self, collectives: Collectives, scalars: Sequence[Tensor], share: float
    ) -> tuple[list[Tensor], bool]:
        """The global batch's value of each scalar, and whether all are exact. Every rank must call this.

        One that cannot be replayed is taken to be a mean over rows. Gradients are to be multiplied by `share`.
        """
        with self.pausing():
            with ignoring_subclasses():
                roots = [self._node_of(scalar) for scalar in scalars]
            leaves = [list(dict.fromkeys(_leaves(root))) for root in roots]
            own = [
                (self._signature(root), read_terms([Term(scalar, None), *(leaf.term for leaf in found)]))
                for scalar, root, found in zip(scalars, roots, leaves)
            ]
            posts = [post for post in collectives.all_gather_object("the terms of the loss", (share, own)) if post[0]]
            results = [
                self._replay(scalar, root, found, share, [(weight, *parts[index]) for weight, parts in posts])
                for index, (scalar, root, found) in enumerate(zip(scalars, roots, leaves))
            ]
            for result, _ in results:
                self.add_global(result)
        return [result for result, _ in results], all(exact for _, exact in results)

    def _signature(self, root: _Node) -> str | None:
        """Equal on ranks that did the same arithmetic. None if the global batch's value cannot be had by replay."""
        if any(leaf.meaning is _Meaning.UNKNOWN for leaf in _leaves(root)) or (
            root.is_sum and self._count_left_as_number
        ):
            return None
        return _describe(root)

    def _replay(
        self,
        scalar: Tensor,
        root: _Node,
        leaves: list[_Leaf],
        share: float,
        posts: list[tuple[float, Any, list[Numbers]]],
    ) -> tuple[Tensor, bool]:
        """`posts` has the share, the signature and the numbers of each real rank: the scalar's, then its leaves'."""

        def mean_over_rows(tensor: Tensor, index: int) -> tuple[Tensor, bool]:
            values = [numbers[index][0] for _, _, numbers in posts]
            if all(math.isclose(value, values[0], rel_tol=1e-6) for value in values) and share:
                return tensor, True
            agree = all(math.isclose(v, values[0], rel_tol=1e-6) or not math.isfinite(v) for v in values)
            mean = sum(weight * numbers[index][0] for weight, _, numbers in posts)
            return (with_value(tensor, mean) if tensor.is_floating_point() else tensor), agree

        signatures = {signature for _, signature, _ in posts}
        if len(signatures) > 1 or None in signatures or (not share and _describe(root) not in signatures):
            self.was_needed = True
            return mean_over_rows(scalar, 0)
        exact = True
        values: dict[_Node, Tensor] = {}
        for index, leaf in enumerate(leaves, 1):
            if leaf.meaning is _Meaning.EXACT:
                self.was_needed = True
                values[leaf] = global_term(leaf.term, add_numbers([numbers[index] for _, _, numbers in posts]), share)
            else:
                values[leaf], agree = mean_over_rows(leaf.term.total, index)
                exact &= agree or leaf.meaning is _Meaning.GLOBAL
        self.was_needed |= not exact
        return _evaluate(root, values).to(scalar.device), exact


def _root(scalar: Tensor) -> Tensor:
    """The scalar that this one is an alias of, or itself."""
    base = base_of(scalar)
    return base if base is not None and base.ndim == 0 else scalar


def _children(node: _Operation) -> list[Any]:
    return [*node.args, *node.kwargs.values()]


def _leaves(node: Any) -> Iterator[_Leaf]:
    if isinstance(node, _Leaf):
        yield node
    elif isinstance(node, _Operation):
        for child in _children(node):
            yield from _leaves(child)


def _describe(node: Any) -> str:
    if isinstance(node, _Operation):
        return f"{getattr(node.func, '__name__', '')}({', '.join(map(_describe, _children(node)))})"
    if isinstance(node, _Leaf):
        return f"{node.meaning.name} {'sum' if node.term.count is None else 'mean'}"
    return repr(node) if isinstance(node, int | float) else ""


def _evaluate(node: Any, values: dict[_Node, Tensor]) -> Any:
    if not isinstance(node, _Node):
        return node
    if node not in values:
        assert isinstance(node, _Operation)
        args = [_evaluate(arg, values) for arg in node.args]
        if args and isinstance(args[0], Tensor):
            args[0] = args[0].clone()  # the operation may be in place
        values[node] = node.func(*args, **{key: _evaluate(arg, values) for key, arg in node.kwargs.items()})
    return values[node]
