"""`BackwardPasses`: the backward passes of a training batch, both the Learner's and any that the user's code starts."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..common.nested import plain, tensor_leaves
from ..compat.fastai_internals import has_own_step
from ..compat.pytorch.torch_internals import function_of, graph_nodes, in_backward_pass
from ..errors import OutOfStepError
from ..gathering.boundary import is_boundary, sum_over_ranks
from ..global_batch import context
from ..model.optimizers import is_sharded, replicated_parameters
from ..model.reducer import GradientReducer, ReducerCache
from ..process.collectives import Collectives
from .base import PassSetup
from .batch_events import BatchEvents
from .cancels import ONE_SIDED_BACKWARD, OWN_BACKWARD, Call


class BackwardPasses:
    """Weights each backward pass through the slices, and has its gradients averaged.

    `will_step` says whether the optimizer steps in this batch. `reduce` completes the all-reduce of the gradients.
    """

    def __init__(
        self,
        setup: PassSetup,
        collectives: Collectives,
        events: BatchEvents,
        reducers: ReducerCache,
        will_step: Callable[[], bool],
        reduce: Call,
    ) -> None:
        self.is_before_step = False  # so any backward pass adds to the step's gradients
        self.before_manual_pass: Call = lambda: None  # called when the user's code is about to add gradients
        self._learn = setup.learn
        self._placement = setup.placement
        self._collectives = collectives
        self._job = collectives.job
        self._events = events
        self._fields = events.fields
        self._handlers = events.handlers
        self._reducers = reducers
        self._parameters = replicated_parameters(setup.learn)
        self._will_step = will_step
        self._reduce = reduce
        self._is_running = False

    def reducer(self) -> GradientReducer:
        """The reducer for what is trainable now."""
        return self._reducers.select(self._parameters)

    def has_unreduced_gradients(self) -> bool:
        """Whether some gradients are still this rank's own."""
        return self._reducers.current is not None and self._reducers.current.has_unreduced

    def of_learner(self, body: Call) -> None:
        """Run the Learner's own backward pass."""
        loss = self._learn.loss_grad
        sliced = self._fields.sliced.get("loss_grad")
        if sliced is not None:
            self._learn.loss_grad = self._weighted(plain(loss), sliced.partition.share)
        is_dummy = bool(sliced and not sliced.partition.rows)
        try:
            self._run(body, overlap=not self._placement.owns_gradients, is_dummy=is_dummy)
        finally:
            self._learn.loss_grad = loss

    def of_user(self, engine: Callable[..., Any], roots: Any, grads: Any, *args: Any, **kwargs: Any) -> Any:
        """Stands in for autograd's engine, which the user's code may call with no event: in SAM, say, or by hand."""
        run = partial(engine, roots, grads, *args, **kwargs)
        if self._is_running or in_backward_pass() or context.current is not None:
            return run()
        accumulates = kwargs["accumulate_grad"]
        adds_to_step = accumulates and self.is_before_step
        nodes = graph_nodes([root for root in roots if isinstance(root, Tensor)])
        if self._handlers.in_declared_code:
            if not (adds_to_step and self._trains_model(nodes)):
                return run()
            partition = self._fields.partition
            weighted = tuple(self._weighted(grad, partition.share) for grad in grads)
            self._handlers.cancels.poll(OWN_BACKWARD)
            return self._run(partial(engine, roots, weighted, *args, **kwargs), False, not partition.rows)
        if not any(map(is_boundary, nodes)):  # every rank computes all of it
            self._handlers.ran_backward |= adds_to_step and self._trains_model(graph_nodes(list(roots)))
            return run()
        self._handlers.cancels.poll(OWN_BACKWARD)
        if accumulates:
            self.before_manual_pass()
            return self._run(run, overlap=False, is_dummy=False, reduces=True)
        with self._running():
            return tuple(map(self._averaged, args[2], run()))

    def note_whole(self, ran_by_rank: list[bool]) -> None:
        """Some rank has run a backward pass through the model with no slice in it."""
        if not all(ran_by_rank):
            raise OutOfStepError(ONE_SIDED_BACKWARD)
        if not self.has_unreduced_gradients() and not self._placement.owns_gradients:
            self.reducer().has_unreduced = True  # two GPUs need not round alike

    def _weighted(self, tensor: Tensor, share: float) -> Tensor:
        """Weight a slice's loss, so that the average of the ranks' gradients is the global batch's."""
        weight = share * self._job.world_size
        is_needless = math.isclose(weight, 1) and not self._job.backend.lazy  # XLA would compile a graph for each case
        return tensor if is_needless else tensor * self._job.backend.scalar(weight)

    def _run(self, run: Call, overlap: bool, is_dummy: bool, reduces: bool | None = None) -> None:
        """Run a backward pass through the slices. Its gradients are averaged if `reduces`, or if a step follows."""
        is_unseen = not (self._handlers.may_read_gradients or self._events.has_own_loop or has_own_step(self._learn))
        only_for = self._placement.owners if overlap and is_unseen and self._will_step() else {}
        reduces = self._will_step() if reduces is None else reduces
        reducer = self.reducer()
        with ExitStack() as stack:
            stack.enter_context(self._job.waiting("the backward pass", computing=True))
            stack.enter_context(reducer.backward(overlap and reduces, only_for))
            stack.enter_context(self._running())
            if is_dummy:  # a weight of 0 is not enough, since its loss may be NaN
                is_all_dummy = not (self._events.divider.ran_whole or self._handlers.has_seen_batch)
                stack.enter_context(_discarding(reducer.params if is_all_dummy else self._predictions()))
            run()
        if reduces:
            self._reduce()

    def _predictions(self) -> list[Tensor]:
        return tensor_leaves(self._fields.get("pred")) if "pred" in self._fields.sliced else []

    @contextmanager
    def _running(self) -> Iterator[None]:
        self._is_running = True
        try:
            with self._events.divider.in_backward():
                yield
        finally:
            self._is_running = False

    def _trains_model(self, nodes: Iterator[Any]) -> bool:
        if self._placement.owns_gradients:  # FSDP2's graph holds other tensors than the parameters
            return True
        ids = set(map(id, self._parameters))
        return any(
            id(getattr(node, "variable", None)) in ids
            or getattr(function_of(node), "__name__", "") == "CheckpointFunction"
            for node in nodes
        )

    def _averaged(self, wrt: Any, grad: Tensor | None) -> Tensor | None:
        """A gradient that was taken by hand. That of a parameter is this rank's part."""
        if grad is None or not isinstance(wrt, nn.Parameter) or is_sharded(wrt):
            return grad
        total = sum_over_ranks(self._collectives, "a gradient that was taken by hand", plain(grad).flatten())
        return total.view(grad.shape) / self._job.world_size


@contextmanager
def _discarding(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Have these tensors' gradients be zero."""
    trained = [tensor for tensor in tensors if tensor.requires_grad]
    hooks = [tensor.register_hook(lambda grad: None if grad is None else torch.zeros_like(grad)) for tensor in trained]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
