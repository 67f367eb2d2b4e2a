"""Calling a loss function of which nothing is known: on the global batch if that can be done, else on the slice."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from fastai.torch_core import find_bs
from torch import Tensor

from ..gathering.batches import BatchGather, CannotJoin, linked_zero
from ..process.collectives import Collectives
from ..process.notices import warn_once
from .known import DECLARATION, name_of
from .own_collectives import OwnCollectivesMode, may_communicate
from .terms import Term, read_terms, scale_gradient, with_value
from .tracer import ReductionTracer
from .whole_batch import LossMemory, OwnCollective, WholeBatchMode

GATHER_LIMIT = 128 << 20  # bytes of predictions and targets in the global batch
_SHAPE_WORDS = ("size", "shape", "bounds", "range", "dimension", "length")


@dataclass
class UnknownLossCall:
    """One call, `func(*args, **kwargs)`, which every rank makes with its slice."""

    func: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    has_limit: bool  # False if the user has asked for the gather, whatever its size
    collectives: Collectives
    memory: LossMemory
    tracer: ReductionTracer
    rows_by_rank: list[int]
    on_whole_batch: Callable[[], AbstractContextManager[Any]]  # the context for running it on the global batch
    batch_size: int | None = None  # afterwards: what `find_bs` gives one process, if the targets were gathered

    def run(self) -> Any:
        """The global batch's loss.

        Whether the function communicates, and whether it can take the global batch, shows in its first call. If that
        call has to be made again in another way, the function's attributes are put back first.
        """
        behaviour = self.memory.behaviour_of(self.func)
        is_first_call = behaviour.is_new
        behaviour.is_new = False
        undo = _snapshot(self.func) if is_first_call else lambda: None
        if is_first_call:
            behaviour.communicates = may_communicate(self.func)
        if behaviour.communicates:
            mode = OwnCollectivesMode(self.collectives, self.tracer)
            loss = self._on_slice(partial(mode.call, self.func, self.args, self.kwargs))
            if mode.communicated or not is_first_call:
                return self._averaged(loss)
            behaviour.communicates = False
            undo()
        if behaviour.failure:
            return self._traced(behaviour.failure)
        try:
            return self._gathered()
        except CannotJoin as error:
            reason = str(error)
        except OwnCollective:
            behaviour.communicates = True
            undo()
            return self.run()
        except (RuntimeError, IndexError, ValueError) as error:
            if not (is_first_call and self.has_limit and any(word in str(error).lower() for word in _SHAPE_WORDS)):
                raise
            reason = behaviour.failure = f"on the global batch it raised {type(error).__name__}: {error}"
            undo()
        return self._traced(reason)

    def _warn(self, key: str, text: str) -> None:
        name = name_of(self.func)
        warn_once(self.collectives.job, f"The loss {name} {text}", key=f"{key} {name}")

    def _gathered(self) -> Any:
        """Call the function on the global batch."""
        tracer = self.tracer
        rows = self.rows_by_rank[self.collectives.rank]
        gather = BatchGather(self.collectives, "the batch for the loss", self.args, rows, self.memory.layouts)
        if self.has_limit and gather.nbytes > GATHER_LIMIT:
            raise CannotJoin(
                f"the global batch's predictions and targets take {gather.nbytes >> 20} MiB, which is over the "
                f"{GATHER_LIMIT >> 20} MiB that are gathered by default"
            )
        # Every rank computes the whole loss, and its backward pass is then weighted by its share.
        weigh = partial(scale_gradient, factor=1 / tracer.share if tracer.share else 0)
        whole = gather.join(weigh, tracer.is_from_batch if tracer.saw_forward else None)
        self.memory.needs_tracing |= gather.found_constant
        mode = WholeBatchMode(self.collectives, gather, tracer, self.memory, weigh)
        exchanges = self.collectives.job.exchanges
        with self.on_whole_batch():
            loss = mode.call(self.func, whole, self.kwargs)
        if self.collectives.job.exchanges != exchanges:
            raise OwnCollective
        if mode.unjoined_shape is not None:
            self._warn(
                "unjoined",
                f"reads a tensor of shape {mode.unjoined_shape} that differs between the ranks and has no entry for "
                "each row, so the result may differ from one process's. Have the model return what that tensor is "
                "computed from, and compute it in the loss.",
            )
        self.batch_size = _batch_size(whole[1:])
        if not isinstance(loss, Tensor):
            return loss
        if loss.ndim:
            return self._own_rows(loss)
        # This rank's entries of a list may play no part in the loss, and its backward pass must still run.
        trained = [tensor for tensor in gather.own_in_row_lists if tensor.requires_grad and torch.is_grad_enabled()]
        return loss + linked_zero(trained) if trained else loss

    def _own_rows(self, losses: Tensor) -> Tensor:
        """This rank's part of a loss for each item, as `get_preds(with_loss=True)` asks for."""
        per_row, rest = divmod(len(losses), sum(self.rows_by_rank))
        if rest:
            return losses
        start = sum(self.rows_by_rank[: self.collectives.rank]) if self.tracer.share else 0
        own = losses[per_row * start : per_row * (start + self.tracer.rows)]
        if own.requires_grad:
            self._warn(
                "unreduced",
                "returns a value for each row. The gradient is exact only if each depends on its own row alone, and "
                "on no parameter of the loss. Have it return the loss of the batch.",
            )
        return scale_gradient(own, self.tracer.share)  # undoes `weigh`, since no other rank computes these

    def _on_slice(self, call: Callable[[], Any]) -> Any:
        self.tracer.add_batch(self.args)
        with self.tracer.pausing(False), self.tracer.entered():
            return call()

    def _traced(self, reason: str) -> Any:
        """Call the function on the slice, and make its sums and means global. `reason` is why it is not gathered."""
        operations = self.tracer.operations_on_rows
        loss = self._on_slice(partial(self.func, *self.args, **self.kwargs))
        used_rows = self.tracer.operations_on_rows > operations  # or did it only pass on the model's own loss?
        if used_rows:
            self._warn(
                "sliced",
                f"is being treated as a mean over rows (or as the sums and means that it is made of), because "
                f"{reason.splitlines()[0]}. If it mixes the rows of a batch, the result differs from one process's. "
                f"Set its attribute {DECLARATION} to 'mean', 'sum', a function that returns its denominator, or "
                "'gather'.",
            )
        return self.tracer.make_global([loss], quietly=used_rows)[0]

    def _averaged(self, loss: Any) -> Any:
        """A loss that gathers by itself is written to be averaged over the ranks."""
        if not (isinstance(loss, Tensor) and loss.ndim == 0):
            return loss
        [(value, _)] = read_terms([Term(loss, None)])
        posts = [post for post in self.collectives.all_gather_object("the loss", (self.tracer.share, value)) if post[0]]
        ranks_agree = all(math.isclose(value, posts[0][1], rel_tol=1e-5) for _, value in posts)
        if len(set(self.rows_by_rank)) > 1 and not ranks_agree:
            self._warn(
                "uneven",
                "gathers from the other ranks by itself, and a batch did not divide evenly among them. If it finds its "
                "own rows at rank * len(x), that batch's loss is wrong. Write it for one process, with no gather: it "
                "is then given the global batch.",
            )
        return with_value(loss, sum(share * value for share, value in posts))


def _batch_size(targets: list[Any]) -> int | None:
    try:
        return int(find_bs(targets))
    except IndexError:  # the first target is a 0-d tensor, or an empty list
        return None


def _snapshot(func: Any) -> Callable[[], None]:
    """A function that puts the attributes of `func` back as they are now."""
    attributes = getattr(func, "__dict__", {})
    saved = {name: copy(value) if type(value) is list else value for name, value in attributes.items()}
    return partial(attributes.update, saved)
