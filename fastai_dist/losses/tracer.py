"""Making a scalar that a model or a callback has computed from one slice into that of the global batch.

The tracer follows which tensors derive from the batch. It records each reduction of one to a scalar, and the
arithmetic that is then done on such scalars. To make a result global, the ranks add up the reductions' totals and
counts, and each replays the arithmetic on those. No collective is made while the user's code runs.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..compat.torch_internals import base_of, ignoring_subclasses
from ..nested import SEQUENCES, plain, tensors_in
from ..process.collectives import Collectives
from ..process.notices import warn_once
from .expressions import Expression, Leaf, Meaning, Node, Operation
from .terms import Term, class_mean_term

_SUMS = {"sum", "nansum", "count_nonzero"}
_OVER_A_DIM = _SUMS | {"mean", "std", "var", "norm", "softmax", "log_softmax", "logsumexp", "cumsum", "sort", "argsort"}
_DIVISIONS = {"div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__"}
_PRODUCTS = {"mul", "mul_", "__mul__", "__rmul__", "__imul__"}
_PAIRWISE = {"matmul", "__matmul__", "mm", "cdist"}
_TO_PYTHON = {"item", "__int__", "__float__", "tolist"}
_MEAN_LOSSES = {"binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div"}  # and those named *_loss
_NOT_FOLLOWED = (
    "A part of the loss is computed by the model or by a callback, in a way that could not be followed, and is being "
    "treated as a mean over rows. If it is none, the result differs from one process's. Have the model return its "
    "outputs, and compute the whole loss in the Learner's loss_func."
)


class _Origin(IntEnum):
    """How a tensor depends on the batch."""

    NONE = 0
    ROWS = 1  # each of its entries depends on one row, so the slices' tensors are the parts of one process's
    SLICE = 2  # it depends on how the batch was sliced: on a statistic of the slice, or on a row's place in it


class ReductionTracer(TorchFunctionMode):
    """Records, while it is entered, what is computed from a slice of `rows` rows.

    The gradients of what it makes global are to be weighted by `share`, the slice's share of the global batch.
    """

    def __init__(self, collectives: Collectives, rows: int, share: float) -> None:
        super().__init__()
        self.rows = rows
        self.share = share
        self.saw_forward = False  # it was entered during the model's forward pass
        self._collectives = collectives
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
            self._nodes[_root(scalar)] = Leaf(Meaning.GLOBAL, Term(plain(scalar).clone(), None))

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
                    self._nodes[mean] = Leaf(Meaning.EXACT if origin is _Origin.ROWS else Meaning.UNKNOWN, term)
                    return mean
        result = func(*args, **kwargs)
        if nodes or origin:
            with ignoring_subclasses():
                self._note_result(result, name, args, kwargs, origin, node, nodes)
        return result

    def _origin_of_result(self, name: str, args: Any, kwargs: Any, origin: _Origin, nodes: list[Node]) -> _Origin:
        """Looks out for the usual ways in which a result comes to depend on the slice as a whole."""
        if any(isinstance(node, Operation) or node.meaning is Meaning.EXACT for node in nodes):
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
        self, result: Any, name: str, args: Any, kwargs: Any, origin: _Origin, node: Node | None, nodes: list[Node]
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

    def _reduction(self, scalar: Tensor, name: str, args: Any, kwargs: Any, origin: _Origin) -> Leaf:
        """What a reduction of a tensor to `scalar` means."""
        is_loss = name.endswith("_loss") or name in _MEAN_LOSSES
        how = kwargs.get("reduction") if is_loss or name == "cross_entropy" else name
        source = args[0] if args and isinstance(args[0], Tensor) else None
        if origin is _Origin.ROWS and source is not None and name != "ctc_loss":
            if how in _SUMS:
                return Leaf(Meaning.EXACT, Term(plain(scalar).clone(), None), is_sum=True)
            if how == "mean":
                return Leaf(Meaning.EXACT, Term.of_mean(scalar, source.numel()))
            if how == "batchmean":
                return Leaf(Meaning.EXACT, Term.of_mean(scalar, len(source)))
            if how == "nanmean":
                return Leaf(Meaning.EXACT, Term(plain(source).nansum(), (~plain(source).isnan()).sum()))
        meaning = Meaning.UNTRACED if origin is _Origin.ROWS else Meaning.UNKNOWN
        return Leaf(meaning, Term(plain(scalar).clone(), None))

    def _node_of(self, scalar: Tensor) -> Node:
        node: Node | None = self._nodes.get(scalar) or self._nodes.get(_root(scalar))
        return node or Leaf(Meaning.UNTRACED, Term(plain(scalar).clone(), None))

    def _record_arithmetic(self, func: Any, name: str, args: Any, kwargs: Any) -> Node:
        operands = [self._node_of(arg) if isinstance(arg, Tensor) else arg for arg in args]
        keywords = {key: self._node_of(arg) if isinstance(arg, Tensor) else arg for key, arg in kwargs.items()}
        if name == "__get__" or tensors_in([operands, keywords]):  # an attribute, or tensors in a list
            return operands[0] if name == "__get__" else Leaf(Meaning.UNKNOWN, Term(torch.zeros(()), None))
        sums = [isinstance(operand, Node) and operand.is_sum for operand in operands]
        if len(args) == 2 and sums[0] and name in _DIVISIONS | _PRODUCTS:
            if sums[1]:
                return Operation(func, tuple(operands), keywords, is_sum=name in _PRODUCTS)
            if count := self._count_in(name, args[1], operands[1]):
                return Operation(torch.div, (operands[0], count), {}, is_sum=False)
        return Operation(func, tuple(operands), keywords, is_sum=any(sums))

    def _count_in(self, name: str, number: Any, operand: Any) -> Leaf | None:
        """If a sum is being divided by a number that may be a count of this slice's rows or tokens: that count."""
        if name in _PRODUCTS:
            is_reciprocal = isinstance(number, float) and self.rows > 2 and math.isclose(number * self.rows, 1)
            return Leaf(Meaning.EXACT, Term(torch.tensor(float(self.rows)), None)) if is_reciprocal else None
        if isinstance(number, Tensor):
            if not isinstance(operand, Leaf) or operand.meaning is not Meaning.UNTRACED or number.requires_grad:
                return None
            return Leaf(Meaning.UNKNOWN, operand.term)
        meaning = Meaning.EXACT if number == self.rows else Meaning.UNKNOWN
        return Leaf(meaning, Term(torch.tensor(float(number)), None))

    def make_global(self, values: Sequence[Any], quietly: bool = False) -> list[Any]:
        """Replace each 0-d tensor among `values` with the global batch's. Every rank must call this.

        One that cannot be replayed is taken to be a mean over rows, with a warning unless `quietly`.
        """
        with self.pausing():
            scalars = [value for value in values if isinstance(value, Tensor) and value.ndim == 0]
            if not scalars:
                return list(values)
            self._collectives.job.backend.flush()
            with ignoring_subclasses():
                expressions = [Expression(scalar, self._node_of(scalar)) for scalar in scalars]
            # A sum may have been divided, in Python, by a count that was read from the slice.
            own = [e.post(can_replay=not (e.root.is_sum and self._count_left_as_number)) for e in expressions]
            posts = self._collectives.all_gather_object("the terms of the loss", (self.share, own))
            shares, posts_by_rank = zip(*(post for post in posts if post[0]))
            results = {}
            for expression, parts in zip(expressions, zip(*posts_by_rank)):
                result, is_exact = expression.replay(self.share, shares, parts)
                if result.requires_grad and expression.scalar.requires_grad:
                    result = _Reaching.apply(result, expression.scalar)
                results[id(expression.scalar)] = result
                self.add_global(result)
                self.was_needed |= not is_exact or any(part.has_reductions for part in parts)
                if not (is_exact or quietly):
                    warn_once(self._collectives.job, _NOT_FOLLOWED)
        return [results.get(id(value), value) for value in values]


class _Reaching(torch.autograd.Function):
    """Has the backward pass of a replayed scalar visit the original too, with no gradient, so that its hooks run.

    If the original is all that a sharded model returns, FSDP2's hook on it is what gathers the weights again.
    """

    @staticmethod
    def forward(ctx: Any, replayed: Tensor, original: Tensor) -> Tensor:
        return replayed.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _root(scalar: Tensor) -> Tensor:
    """The scalar that this one is an alias of, or itself."""
    base = base_of(scalar)
    return base if base is not None and base.ndim == 0 else scalar
