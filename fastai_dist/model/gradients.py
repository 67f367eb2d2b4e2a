"""Averaging gradients over the ranks: with DistributedDataParallel when a step allows it, else in plain buckets."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..process.job import Job

_BUCKET_BYTES = 25 << 20


class _Anchor(nn.Module):
    """What DDP wraps in place of the model, so that `learn.model` stays the user's. The loss passes through it."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        super().__init__()
        self.held = nn.ParameterList(params)

    def forward(self, loss: Tensor) -> Tensor:
        return loss


class Gradients:
    """Gradients are averaged, not summed, so that averaging those that have been averaged already does no harm."""

    def __init__(self, job: Job, params: Sequence[Tensor], ddp_options: dict[str, Any], comm_hook: Any) -> None:
        self.job, self.params = job, params
        self._options, self._comm_hook = ddp_options, comm_hook
        self._fixed = [id(p) for p in params if p.requires_grad]  # DDP serves this set, and no other
        self._ddp: DistributedDataParallel | None = None
        self._unreduced: set[int] = set()

    def serves(self, params: Sequence[Tensor]) -> bool:
        same = list(map(id, params)) == list(map(id, self.params))
        return same and [id(p) for p in params if p.requires_grad] == self._fixed

    def expect(self) -> None:
        """Gradients are about to be added that are this rank's own."""
        self._unreduced.update(id(p) for p in self.params if p.requires_grad)

    def suit_ddp(self, loss: Tensor) -> bool:
        """Whether the backward pass from `loss` will give a gradient to each of DDP's parameters, exactly once."""
        if self.job.backend.lazy or [id(p) for p in self.params if p.requires_grad] != self._fixed:
            return False
        seen, pending, reached = {None}, [loss.grad_fn] if loss.grad_fn else [], set()
        while pending:
            node: Any = pending.pop()
            kind = type(node).__name__
            if kind == "AccumulateGrad":
                reached.add(id(node.variable))
            # The first runs a backward pass of its own, unseen; of the second DDP would have to know beforehand.
            if kind == "CheckpointFunctionBackward" or (kind.startswith("Embedding") and node._saved_sparse):
                return False
            for child, _ in node.next_functions:
                if child not in seen:
                    seen.add(child)
                    pending.append(child)
        return reached.issuperset(self._fixed) and self._unreduced.issubset(self._fixed)

    def backward(self, run: Callable[[Tensor], None], loss: Tensor, reduce: bool, with_ddp: bool) -> None:
        """Have `run` do the backward pass. Without `reduce`, the gradients are left to pile up on each rank."""
        if not (reduce and with_ddp):
            self.expect()
            with self.job.waiting("the backward pass"):
                run(loss)
            if reduce:
                self.reduce()
            return
        with self.job.waiting("the gradients"):
            self._ddp = self._ddp or self._make_ddp()
            run(self._ddp(loss))
        self._unreduced.clear()
        for param in self.params:
            if param.grad is not None and param.grad._base is not None:
                param.grad = param.grad.detach()  # fastai's zero_grad calls detach_, which a view of a bucket refuses

    def reduce(self) -> None:
        """Average whatever has not been averaged yet."""
        if self._unreduced:
            with self.job.waiting("the gradients"):
                average([p for p in self.params if id(p) in self._unreduced], self.job.all_reduce, self.job.world_size)
            self._unreduced.clear()

    def _make_ddp(self) -> DistributedDataParallel:
        params = [p for p in self.params if p.requires_grad]
        options = {"gradient_as_bucket_view": True, **self._options}
        ddp = DistributedDataParallel(_Anchor(params), init_sync=False, **options)
        if self.job.memory and params[0].is_cpu and not self._comm_hook:
            ddp.register_comm_hook(self.job, _through_memory)
        elif self.job.world_size > 2 and not (ddp.static_graph or ddp.find_unused_parameters):
            # DDP lays its buckets out anew after one step, and from three ranks up the layout decides the rounding.
            # An empty step settles it now, so that a resumed run's first step is like the unbroken run's.
            kept = [None if p.grad is None else p.grad.clone() for p in params]  # they lie in the buckets by now
            for param in params:
                param.grad = None
            ddp(0 * torch.stack([p.sum().float() for p in params]).sum()).backward()
            for param, grad in zip(params, kept):
                param.grad = grad
        if self._comm_hook:
            ddp.register_comm_hook(*self._comm_hook)
        return ddp

    def close(self) -> None:
        if self._ddp is not None:
            self._ddp._remove_autograd_hooks()
            self._ddp = None


def _through_memory(job: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    grads, done = bucket.buffer(), torch.futures.Future[Tensor]()
    job.memory.all_reduce(grads, 1 / job.world_size)
    done.set_result(grads)
    return done


def _buckets(params: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    for dtype in dict.fromkeys(p.dtype for p in params):
        bucket, size = [], 0
        for param in (p for p in params if p.dtype == dtype):
            bucket.append(param)
            size += param.numel() * param.element_size()
            if size >= _BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
        if bucket:
            yield bucket


@torch.no_grad()
def average(params: Sequence[Tensor], all_reduce: Callable[[Tensor], Any], world_size: int) -> None:
    """A parameter that no rank has used keeps no gradient, so that the optimizer passes over it as in one process."""
    for bucket in _buckets(params):
        has_grad = [p.grad is not None for p in bucket]
        grads = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in bucket]
        marks = torch.tensor(has_grad, dtype=grads[0].dtype).to(grads[0].device, non_blocking=True)
        flat = torch.cat([*(grad.reshape(-1) for grad in grads), marks]) / world_size
        all_reduce(flat)
        *parts, marks = flat.split([*(p.numel() for p in bucket), len(bucket)])
        for param, grad, part, used in zip(bucket, grads, parts, has_grad if all(has_grad) else marks.tolist()):
            if used:
                grad.copy_(part.view(param.shape))
                param.grad = grad.to_sparse(1) if param.grad is not None and param.grad.is_sparse else grad
