"""Checking that the ranks' copies of a model are the same, and making them so."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from fastai.learner import Learner
from torch import Tensor
from torch.nn.parameter import is_lazy

from ..common.digest import digest
from ..common.nested import to_host
from ..process.job import Job
from . import optimizers


def _replicated(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [t.detach() for t in tensors if not (is_lazy(t) or optimizers.is_sharded(t))]


def checksum(tensors: Sequence[Tensor], job: Job) -> int:
    """Return the digest of those tensors that are not sharded, as a number."""
    return int.from_bytes(digest(_replicated(tensors)), "little")


def differing(tensors: dict[str, Tensor], job: Job) -> dict[str, Tensor]:
    """Those that all ranks have in one shape, with different values. Any other is a cache for the rank's slice."""
    own = {
        name: (tuple(tensor.shape), checksum([tensor], job)) for name, tensor in tensors.items() if not is_lazy(tensor)
    }
    posts = job.all_gather_object("the checksum of each tensor", own)
    common = [name for name in posts[0] if all(name in post and post[name][0] == posts[0][name][0] for post in posts)]
    return {name: tensors[name] for name in common if len({post[name] for post in posts}) > 1}


def broadcast(tensors: Sequence[Tensor], job: Job) -> None:
    """Overwrite the tensors with rank 0's."""
    with job.waiting("rank 0's weights"):
        for tensor in _replicated(tensors):
            carried = tensor.to(job.backend.comm_device).contiguous()
            dist.broadcast(carried.view(torch.uint8) if carried.dtype is torch.bool else carried, 0)
            if job.rank and carried is not tensor:
                tensor.copy_(carried)


def adopt_rank0(learn: Learner, job: Job) -> None:
    """Take rank 0's weights, optimizer state and leftover gradients: it may have trained, or loaded, alone."""
    params = optimizers.all_parameters(learn)
    broadcast(optimizers.replicated_parameters(learn), job)
    broadcast(list(differing(dict(learn.model.named_buffers()), job).values()), job)
    mine = None
    if job.rank == 0:
        grads = [p.grad is not None and (p.grad.cpu() if p.grad.any() else True) for p in params]
        mine = to_host(learn.opt.state_dict()) if learn.opt else None, grads
    state, grads = job.broadcast_object("rank 0's optimizer", mine)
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
