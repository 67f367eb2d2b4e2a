"""Scalar expressions over reductions of a slice, and their replay with the reductions of the global batch."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from torch import Tensor

from .terms import Numbers, Term, add_numbers, global_term, read_terms, with_value


class Meaning(Enum):
    """What a recorded scalar stands for in the global batch."""

    EXACT = "a sum or a mean of the rows"
    GLOBAL = "already the global batch's"
    UNTRACED = "the same on all ranks, or else unknown"
    UNKNOWN = "unknown"


@dataclass(eq=False)
class Leaf:
    """A scalar that was not computed from other scalars."""

    meaning: Meaning
    term: Term
    is_sum: bool = False


@dataclass(eq=False)
class Operation:
    """Arithmetic on scalars. Among its arguments, a node stands for each tensor."""

    func: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_sum: bool  # it grows with the batch: no other sum or count divides it

    @property
    def operands(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]


Node = Leaf | Operation


class ExpressionPost(NamedTuple):
    """What a rank tells the others of one expression."""

    signature: str | None  # equal on ranks that did the same arithmetic; None if it cannot be replayed
    has_reductions: bool
    value: float
    leaves: list[Numbers]


class Expression:
    """How one rank computed `scalar`."""

    def __init__(self, scalar: Tensor, root: Node) -> None:
        self.scalar = scalar
        self.root = root
        self._nodes = _in_order(root)
        self._leaves = [node for node in self._nodes if isinstance(node, Leaf)]

    def post(self, can_replay: bool) -> ExpressionPost:
        """This rank's part of the exchange. Reading it waits for the device."""
        meanings = {leaf.meaning for leaf in self._leaves}
        signature = self._signature() if can_replay and Meaning.UNKNOWN not in meanings else None
        (value, _), *leaves = read_terms([Term(self.scalar, None), *(leaf.term for leaf in self._leaves)])
        return ExpressionPost(signature, Meaning.EXACT in meanings, value, leaves)

    def _signature(self) -> str:
        positions = {node: position for position, node in enumerate(self._nodes)}
        lines: list[Any] = []
        for node in self._nodes:
            if isinstance(node, Leaf):
                lines.append((node.meaning.name, node.term.count is None))
            else:
                numbers = [operand for operand in node.operands if isinstance(operand, int | float)]
                inputs = [positions[operand] for operand in node.operands if isinstance(operand, Node)]
                lines.append((getattr(node.func, "__name__", ""), inputs, numbers))
        return hashlib.blake2b(repr(lines).encode(), digest_size=8).hexdigest()

    def replay(self, share: float, shares: Sequence[float], posts: Sequence[ExpressionPost]) -> tuple[Tensor, bool]:
        """The global batch's value, and whether it is exact. `shares` and `posts` are those of the real ranks.

        If the ranks did different arithmetic, the scalar is taken to be a mean over rows.
        """

        def mean_over_rows(tensor: Tensor, values: list[float]) -> tuple[Tensor, bool]:
            agree = all(math.isclose(value, values[0], rel_tol=1e-6) for value in values)
            if (agree and share) or not tensor.is_floating_point():
                return tensor, agree
            mean = sum(weight * value for weight, value in zip(shares, values))
            return with_value(tensor, mean), agree or not math.isfinite(mean)

        if {post.signature for post in posts} != {self._signature()}:
            return mean_over_rows(self.scalar, [post.value for post in posts])
        is_exact = True
        values: dict[Node, Tensor] = {}
        for leaf, parts in zip(self._leaves, zip(*(post.leaves for post in posts))):
            if leaf.meaning is Meaning.EXACT:
                values[leaf] = global_term(leaf.term, add_numbers(parts), share)
            else:
                values[leaf], agree = mean_over_rows(leaf.term.total, [total for total, _ in parts])
                is_exact &= agree or leaf.meaning is Meaning.GLOBAL

        def operand(value: Any) -> Any:
            return values[value].clone() if isinstance(value, Node) else value  # the operation may be in place

        for node in self._nodes:
            if isinstance(node, Operation):
                values[node] = node.func(*map(operand, node.args), **{k: operand(v) for k, v in node.kwargs.items()})
        return values[self.root].to(self.scalar.device), is_exact


def _in_order(root: Node) -> list[Node]:
    """The nodes of an expression, each after its operands. A loss that is added up in a loop is too deep to recurse."""
    done: dict[Node, None] = {}
    stack = [root]
    while stack:
        node = stack[-1]
        operands = node.operands if isinstance(node, Operation) else []
        if missing := [operand for operand in operands if isinstance(operand, Node) and operand not in done]:
            stack.extend(reversed(missing))
        else:
            done[stack.pop()] = None
    return list(done)
