"""Checking that the ranks' copies of a model are the same, and making them so."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from fastai.learner import Learner
from torch import Tensor
from torch.nn.parameter import is_lazy

from ..common.digest import digest
from ..common.nested import to_host
from ..process.job import Job
from . import optimizers


def _replicated(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [t.detach() for t in tensors if not (is_lazy(t) or optimizers.is_sharded(t))]


def digest_replicated(tensors: Iterable[Tensor]) -> bytes:
    """Return the digest of those tensors that are neither sharded nor lazy."""
    return digest(_replicated(tensors))


def differing(tensors: dict[str, Tensor], job: Job) -> dict[str, Tensor]:
    """Return the tensors whose values differ between the ranks. Every rank must call this.

    A tensor that some rank lacks, or has in another shape, is skipped: it is a cache for that rank's slice.
    """
    own = {name: (tuple(t.shape), digest_replicated([t])) for name, t in tensors.items() if not is_lazy(t)}
    by_rank = job.all_gather_object("the checksum of each tensor", own)
    found = {}
    for name in by_rank[0]:
        if all(name in of_rank for of_rank in by_rank):
            shapes, digests = zip(*(of_rank[name] for of_rank in by_rank))
            if len(set(shapes)) == 1 and len(set(digests)) > 1:
                found[name] = tensors[name]
    return found


def broadcast(tensors: Iterable[Tensor], job: Job) -> None:
    """Overwrite the tensors with rank 0's. Every rank must call this."""
    with job.waiting("rank 0's weights"):
        for tensor in _replicated(tensors):
            carried = tensor.to(job.backend.comm_device).contiguous()
            dist.broadcast(carried.view(torch.uint8) if carried.dtype is torch.bool else carried, 0)
            if job.rank and carried is not tensor:
                tensor.copy_(carried)


def adopt_rank0(learn: Learner, job: Job) -> None:
    """Broadcast rank 0's weights, optimizer state and leftover gradients. Every rank must call this.

    Rank 0 may have trained, or loaded a file, by itself.
    """
    params = optimizers.all_parameters(learn)
    broadcast(optimizers.replicated_parameters(learn), job)
    broadcast(list(differing(dict(learn.model.named_buffers()), job).values()), job)
    own = None
    if job.rank == 0:
        # False stands for no gradient, and True for one of zeros.
        grads = [p.grad is not None and (p.grad.cpu() if p.grad.any() else True) for p in params]
        own = to_host(learn.opt.state_dict()) if learn.opt else None, grads
    state, grads = job.broadcast_object("rank 0's optimizer", own)
    if job.rank == 0:
        return
    for param, grad in zip(params, grads):
        if isinstance(grad, Tensor):
            param.grad = grad.to(param.device)
        else:
            param.grad = torch.zeros_like(param) if grad else None
    if state is not None:
        if learn.opt is None:
            learn.create_opt()
        learn.opt.load_state_dict(state)
        optimizers.state_to_device(learn.opt)
