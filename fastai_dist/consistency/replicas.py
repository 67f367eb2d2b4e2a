"""`ReplicaChecks`: whether the ranks' copies of the model stay equal in a fit, and what to blame if they do not."""

from typing import NamedTuple

from fastai.learner import Learner
from torch import Tensor, nn

from ..common.rows import distance
from ..compat.pytorch.torch_internals import BatchNorm, uncompiled_name
from ..model import weights
from ..model.optimizers import replicated_parameters
from ..options import Options
from ..process.job import Job
from ..process.notices import warn_once
from ..process.timing import profiled
from . import agreement, hyperparameters

_EARLY_BATCHES = 3  # after which the replicas are compared, so that nobody waits an epoch to hear of a difference
_MOST_NAMES = 3
_ROUNDING = 1e-3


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
        posts = job.all_gather_object("the checksums of the replicas", own)
        drifted: list[Tensor] = []
        if len({post.parameters for post in posts}) > 1:
            names = {id(param): uncompiled_name(name) for name, param in self._learn.model.named_parameters()}
            named = {names.get(id(p), f"parameter {index} of the optimizer"): p for index, p in enumerate(parameters)}
            differing = weights.differing(named, job)
            drifted += differing.values()
            differing = _beyond_rounding(differing, job)
        if drifted and differing:
            self._warn(
                job,
                f"The ranks' weights differed, in {_listed(list(differing))}. All take rank 0's at the end of each "
                "epoch. A callback or an optimizer changes them by something that differs between the ranks: the rank, "
                "the clock, or, if it is `per_rank`, its slice or its random numbers.",
                "drifted weights",
            )
        if len({post.buffers for post in posts}) > 1:
            differing = weights.differing(buffers, job)
            drifted += differing.values()
            self._report_buffers(job, list(_beyond_rounding(differing, job)))
        return drifted

    def _buffers(self) -> dict[str, Tensor]:
        found = {uncompiled_name(name): buffer for name, buffer in self._learn.model.named_buffers()}
        if isinstance(loss := self._learn.loss_func, nn.Module):
            found.update(loss.named_buffers("loss_func"))
        return found

    def _report_buffers(self, job: Job, names: list[str]) -> None:
        layers = {uncompiled_name(name): layer for name, layer in self._learn.model.named_modules()}
        owners = {name: name.rpartition(".")[0] for name in names}
        by_design = [
            name for name in names if isinstance(layers.get(owners[name]), BatchNorm) and not self._options.sync_bn
        ]
        if others := [name for name in names if name not in by_design]:
            self._warn(
                job,
                f"The ranks' buffers differed, in {_listed(others)}, and all take rank 0's at the end of each epoch. "
                "Each rank updates them from its slice of the batch. If their module is declared `per_rank`, take "
                "that away, or update them from gather_tensors(x).",
                f"drifted buffer {others[0]}",
            )

    def _warn(self, job: Job, text: str, key: str) -> None:
        if self._options.checks:
            warn_once(job, text, key)


def _beyond_rounding(tensors: dict[str, Tensor], job: Job) -> dict[str, Tensor]:
    """Those that differ from rank 0's by more than the same code does on two GPUs. Every rank must call this."""
    first = {name: tensor.detach().clone() for name, tensor in tensors.items()}
    weights.broadcast(list(first.values()), job)
    own = [name for name, tensor in tensors.items() if distance(tensor, first[name]) > _ROUNDING]
    far = {name for names in job.all_gather_object("the differences between the replicas", own) for name in names}
    return {name: tensor for name, tensor in tensors.items() if name in far}


def _listed(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more
