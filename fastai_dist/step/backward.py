"""The backward passes of a training batch: the Learner's own, and any that the user's code starts.

A slice's loss is weighted by its share of the rows, so that the average of the ranks' gradients is the global batch's.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from ..common.nested import plain, tensor_leaves
from ..compat.fastai_internals import has_own_step
from ..compat.pytorch.torch_internals import function_of, graph_nodes, in_backward_pass
from ..compat.pytorch.torch_patches import gradient_reads_intercepted
from ..errors import OutOfStepError
from ..gathering.boundary import is_boundary, sum_over_ranks
from ..global_batch import context
from ..model.optimizers import is_sharded, replicated_parameters
from ..model.reducer import GradientReducer, ReducerCache
from .callbacks.cancels import ONE_SIDED_BACKWARD, OWN_BACKWARD, Call
from .callbacks.handlers import GRADIENTS, GradientHooks
from .forward import ForwardStep
from .reduce import StepReducer


class BackwardPasses(GradientHooks):
    """Weights each backward pass through the slices, and has its gradients averaged.

    `will_step` says whether the optimizer steps in this batch.
    """

    def __init__(
        self, step: ForwardStep, reducers: ReducerCache, step_reducer: StepReducer, will_step: Callable[[], bool]
    ) -> None:
        self.is_before_step = False  # while True, any backward pass adds to the step's gradients
        self._step = step
        self._learn = step.learn
        self._placement = step.setup.placement
        self._job = step.job
        self._fields = step.fields
        self._handlers = step.handlers
        self._reducers = reducers
        self._step_reducer = step_reducer
        self._parameters = replicated_parameters(step.learn)
        self._will_step = will_step
        self._is_running = False

    def reducer(self) -> GradientReducer:
        """Return the reducer for the parameters that are trainable now."""
        return self._reducers.select(self._parameters)

    # The Learner's backward pass

    def run_learner_backward(self, body: Call) -> None:
        """Run fastai's backward pass, `body`. Every rank must call this."""
        loss = self._learn.loss_grad
        sliced = self._fields.sliced.get("loss_grad")
        if sliced is not None:
            self._learn.loss_grad = self._weighted(plain(loss), sliced.partition.share)
        is_dummy = bool(sliced and not sliced.partition.rows)
        try:
            self._run(body, overlap=not self._placement.owns_gradients, is_dummy=is_dummy, reduces=self._will_step())
        finally:
            self._learn.loss_grad = loss

    def _weighted(self, tensor: Tensor, share: float) -> Tensor:
        weight = share * self._job.world_size
        is_needless = math.isclose(weight, 1) and not self._job.backend.lazy  # XLA would compile a graph for each case
        return tensor if is_needless else tensor * self._job.backend.scalar(weight)

    def _run(self, run: Call, overlap: bool, is_dummy: bool, reduces: bool) -> None:
        """Run a backward pass through the slices, and average the gradients if `reduces`.

        With `overlap`, each bucket's all-reduce starts as soon as the bucket is full.
        """
        step = self._step
        is_unread = not (self._handlers.may_read_gradients or step.has_own_loop or has_own_step(self._learn))
        only_for = self._placement.owners if overlap and is_unread and reduces else {}
        reducer = self.reducer()
        with ExitStack() as stack:
            stack.enter_context(self._job.waiting("the backward pass", computing=True))
            stack.enter_context(reducer.backward(overlap and reduces, only_for))
            stack.enter_context(self._running())
            if is_dummy:  # a weight of 0 is not enough, since its loss may be NaN
                is_all_dummy = not (step.divider.ran_whole or self._handlers.has_seen_batch)
                stack.enter_context(_zeroing_gradients(reducer.params if is_all_dummy else self._sliced_predictions()))
            run()
        if reduces:
            self.all_reduce()

    def _sliced_predictions(self) -> list[Tensor]:
        return tensor_leaves(self._fields.get("pred")) if "pred" in self._fields.sliced else []

    @contextmanager
    def _running(self) -> Iterator[None]:
        self._is_running = True
        try:
            with self._step.divider.in_backward():
                yield
        finally:
            self._is_running = False

    # Backward passes of the user's

    def run_user_backward(self, engine: Callable[..., Any], roots: Any, grads: Any, *args: Any, **kwargs: Any) -> Any:
        """Run a call of autograd's `engine` that the user's code makes, as SAM does, and average its gradients."""
        run = partial(engine, roots, grads, *args, **kwargs)
        if not self._step.in_batch or self._is_running or in_backward_pass() or context.current is not None:
            return run()
        accumulates = kwargs["accumulate_grad"]  # `backward` does, and `torch.autograd.grad` does not
        adds_to_step = accumulates and self.is_before_step
        nodes = graph_nodes([root for root in roots if isinstance(root, Tensor)])
        if self._handlers.in_declared_code:
            if not (adds_to_step and self._trains_model(nodes)):
                return run()
            partition = self._fields.partition
            weighted = tuple(self._weighted(grad, partition.share) for grad in grads)
            self._handlers.cancels.poll(OWN_BACKWARD)
            run = partial(engine, roots, weighted, *args, **kwargs)
            return self._run(run, overlap=False, is_dummy=not partition.rows, reduces=self._will_step())
        if not any(map(is_boundary, nodes)):  # every rank computes all of it
            self._handlers.ran_backward |= adds_to_step and self._trains_model(graph_nodes(list(roots)))
            return run()
        self._handlers.cancels.poll(OWN_BACKWARD)
        if accumulates:
            self._step.has_loss |= self._step.has_own_loop  # which may fire no after_loss
            return self._run(run, overlap=False, is_dummy=False, reduces=True)
        inputs = args[2]
        with self._running():
            return tuple(map(self._averaged, inputs, run()))

    def _trains_model(self, nodes: Iterator[Node]) -> bool:
        """Return whether this graph reaches the model's parameters."""
        if self._placement.owns_gradients:  # FSDP2's graph holds other tensors than the parameters
            return True
        ids = set(map(id, self._parameters))
        return any(
            id(getattr(node, "variable", None)) in ids
            or getattr(function_of(node), "__name__", "") == "CheckpointFunction"
            for node in nodes
        )

    def _averaged(self, wrt: object, grad: Tensor | None) -> Tensor | None:
        """Average a result of `torch.autograd.grad` over the ranks, if it is a parameter's gradient."""
        if grad is None or not isinstance(wrt, nn.Parameter) or is_sharded(wrt):
            return grad
        total = sum_over_ranks(self._step.collectives, "a gradient that was taken by hand", plain(grad).flatten())
        return total.view(grad.shape) / self._job.world_size

    # `GradientHooks`

    def all_reduce(self) -> None:
        self._step_reducer.all_reduce()

    def around_declared_code(self) -> AbstractContextManager[object]:
        batch_norm = self._step.batch_norm
        if batch_norm and self.is_before_step:
            return batch_norm.syncing(self._fields.partition.counts)
        return nullcontext()

    def around_unknown_code(self) -> AbstractContextManager[object]:
        if not self._step_reducer.has_local_gradients:
            return nullcontext()
        is_requested = False

        def request() -> None:
            nonlocal is_requested
            if not is_requested and self._step_reducer.has_local_gradients:
                is_requested = True
                self._fields.was_read.add(GRADIENTS)
                self._handlers.cancels.request([GRADIENTS])

        return gradient_reads_intercepted(request)

    def after_whole_backward(self, ran_by_rank: list[bool]) -> None:
        if not all(ran_by_rank):
            raise OutOfStepError(ONE_SIDED_BACKWARD)
        if not self._step_reducer.has_local_gradients and not self._placement.owns_gradients:
            self.reducer().has_unreduced = True  # two GPUs need not round alike


@contextmanager
def _zeroing_gradients(tensors: Sequence[Tensor]) -> Iterator[None]:
    trained = [tensor for tensor in tensors if tensor.requires_grad]
    hooks = [tensor.register_hook(lambda grad: None if grad is None else torch.zeros_like(grad)) for tensor in trained]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
