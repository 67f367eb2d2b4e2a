"""`ReplicaChecks`: whether the ranks' copies of the model stay equal in a fit, and what to blame if they do not."""

from typing import NamedTuple

import torch
from fastai.learner import Learner
from torch import Tensor, nn

from ..compat.torch_internals import BatchNorm, uncompiled_name
from ..model import hyperparameters, weights
from ..model.optimizers import replicated_parameters
from ..process.job import Job
from ..process.notices import warn_once
from ..process.timing import profiled
from . import agreement
from .options import Options

_EARLY_BATCHES = 3  # after which the replicas are compared, so that nobody waits an epoch to hear of a difference
_MOST_NAMES = 3


class _Checksums(NamedTuple):
    parameters: int
    buffers: int


class ReplicaChecks:
    """Compares hyperparameters before the first step, and replicas a few steps in. Both again after each pass.

    Replicas that differ are given rank 0's values at the end of a pass, with `checks=False` too.
    """

    def __init__(self, learn: Learner, options: Options) -> None:
        self._learn = learn
        self._options = options
        self._steps = 0
        self._has_compared = False

    def before_step(self, job: Job, batch: int) -> None:
        """The optimizer is about to step, in this `batch` of the epoch. Only now has every schedule set its values."""
        self._steps += 1
        if not self._options.checks:
            return
        if self._steps == 1:
            self._agree_on_hyperparameters(job)
            self._report_scripted_batch_norm(job)
        elif batch >= _EARLY_BATCHES and not self._has_compared:
            self._find_drifted(job)

    def after_pass(self, job: Job) -> None:
        """A training pass is over."""
        if self._options.checks and self._steps:
            self._agree_on_hyperparameters(job)
        if drifted := self._find_drifted(job):
            weights.broadcast(drifted, job)

    def _agree_on_hyperparameters(self, job: Job) -> None:
        agreement.require_same(job, "the hyperparameters", hyperparameters.of_optimizer(self._learn))

    @profiled("comparing the weights")
    def _find_drifted(self, job: Job) -> list[Tensor]:
        """The parameters and buffers that differ between the ranks. Warns of them."""
        self._has_compared = True
        parameters = replicated_parameters(self._learn)
        buffers = self._buffers()
        own = _Checksums(weights.checksum(parameters, job), weights.checksum(list(buffers.values()), job))
        posts = job.all_gather("the checksums of the replicas", own)
        drifted: list[Tensor] = []
        if len({post.parameters for post in posts}) > 1:
            names = {id(param): uncompiled_name(name) for name, param in self._learn.model.named_parameters()}
            named = {names.get(id(p), f"parameter {index} of the optimizer"): p for index, p in enumerate(parameters)}
            differing = weights.differing(named, job)
            drifted += differing.values()
            self._warn(
                job,
                f"The ranks' weights differed, in {_listed(list(differing))}. All take rank 0's at the end of each "
                "epoch. A callback or an optimizer changes them by something that differs between ranks, such as "
                "random numbers or the rank's slice of the batch. Draw those from a generator with one seed, or use "
                "gather_tensors.",
                "drifted weights",
            )
        if len({post.buffers for post in posts}) > 1:
            differing = weights.differing(buffers, job)
            drifted += differing.values()
            self._report_buffers(job, list(differing))
        return drifted

    def _buffers(self) -> dict[str, Tensor]:
        found = {uncompiled_name(name): buffer for name, buffer in self._learn.model.named_buffers()}
        if isinstance(loss := self._learn.loss_func, nn.Module):
            found.update(loss.named_buffers("loss_func"))
        return found

    def _report_buffers(self, job: Job, names: list[str]) -> None:
        layers = {uncompiled_name(name): layer for name, layer in self._learn.model.named_modules()}
        owners = {name: name.rpartition(".")[0] for name in names}
        of_norms = [name for name, owner in owners.items() if _is_batch_norm(layers.get(owner))]
        if of_norms and self._options.sync_bn:  # without it they differ by design
            self._report_batch_norm(job, [owners[name] for name in of_norms])
        if others := [name for name in names if name not in of_norms]:
            self._warn(
                job,
                f"The ranks' buffers differed, in {_listed(others)}. Each rank updates them from its slice of the "
                "batch, and all take rank 0's at the end of each epoch, so they miss the other ranks' items. Update "
                "them from gather_tensors(x), which is the global batch.",
                f"drifted buffer {others[0]}",
            )

    def _report_scripted_batch_norm(self, job: Job) -> None:
        """TorchScript calls the kernel itself. Such a layer may have no running statistics that would give it away."""
        scripted = [
            name
            for name, layer in self._learn.model.named_modules()
            if isinstance(layer, torch.jit.ScriptModule) and _is_batch_norm(layer) and layer.training
        ]
        if scripted and self._options.sync_bn:
            self._report_batch_norm(job, scripted)

    def _report_batch_norm(self, job: Job, layers: list[str]) -> None:
        self._warn(
            job,
            f"Batch norm cannot be synced in {_listed(layers)}: it does not call torch.nn.functional.batch_norm from "
            "Python, and so normalises each rank's slice by itself. Use torch's layer, unscripted, or pass "
            "sync_bn=False to accept this.",
            f"unsynced batch norm {layers[0]}",
        )

    def _warn(self, job: Job, text: str, key: str) -> None:
        if self._options.checks:
            warn_once(job, text, key)


def _is_batch_norm(layer: nn.Module | None) -> bool:
    return isinstance(layer, BatchNorm) or "BatchNorm" in getattr(layer, "original_name", type(layer).__name__)


def _listed(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more
