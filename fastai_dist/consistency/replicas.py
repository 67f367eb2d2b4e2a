"""Checking during a fit that the ranks' copies of the model and of the hyperparameters stay equal."""

from collections.abc import Sequence

from fastai.learner import Learner
from torch import Tensor, nn

from ..common.rows import distance
from ..common.wording import abbreviate
from ..compat.pytorch.torch_internals import BatchNorm, uncompiled_name
from ..description import hyperparameters
from ..model import weights
from ..model.optimizers import replicated_parameters
from ..options import Options
from ..process.job import Job
from ..process.notices import warn_once
from ..process.timing import profiled
from .comparing import SAME_VALUE, Check, require_same

_EARLY_BATCHES = 3  # after which the replicas are compared, so that nobody waits an epoch to hear of a difference
_ROUNDING = 1e-3


class ReplicaChecks:
    """Compares the hyperparameters before the first step, the weights a few steps in, and both after each epoch.

    Weights and buffers that differ get rank 0's values after the epoch, with `checks=False` too. Every rank must call
    each method.
    """

    def __init__(self, learn: Learner, options: Options) -> None:
        self._learn = learn
        self._options = options
        self._steps = 0
        self._has_compared = False

    def before_step(self, job: Job, batch: int) -> None:
        """Make the early checks, in this `batch` of the epoch. Only now has every schedule set its values."""
        self._steps += 1
        if not self._options.checks:
            return
        if self._steps == 1:
            require_same(job, "the hyperparameters", self._hyperparameter_checks(), None)
        elif batch >= _EARLY_BATCHES and not self._has_compared:
            self._find_drifted(job)

    def after_pass(self, job: Job) -> None:
        """Compare the ranks after an epoch's training, and broadcast rank 0's values of the tensors that differ."""
        checks = self._hyperparameter_checks() if self._options.checks and self._steps else []
        if drifted := self._find_drifted(job, checks):
            weights.broadcast(drifted, job)

    def _hyperparameter_checks(self) -> list[Check]:
        return [Check(hyperparameters.of_optimizer(self._learn), SAME_VALUE, rtol=1e-9)]

    @profiled("comparing the weights")
    def _find_drifted(self, job: Job, checks: Sequence[Check] = ()) -> list[Tensor]:
        """Return the parameters and buffers that differ between the ranks, and warn of them. `checks` travel along."""
        self._has_compared = True
        parameters = replicated_parameters(self._learn)
        buffers = self._buffers()
        own = weights.digest_replicated(parameters), weights.digest_replicated(buffers.values())
        of_parameters, of_buffers = zip(*require_same(job, "the checksums of the replicas", checks, own))
        drifted: list[Tensor] = []
        if len(set(of_parameters)) > 1:
            names = {id(param): uncompiled_name(name) for name, param in self._learn.model.named_parameters()}
            named = {names.get(id(p), f"parameter {index} of the optimizer"): p for index, p in enumerate(parameters)}
            differing = weights.differing(named, job)
            drifted += differing.values()
            self._report_parameters(job, _beyond_rounding(differing, job))
        if len(set(of_buffers)) > 1:
            differing = weights.differing(buffers, job)
            drifted += differing.values()
            self._report_buffers(job, _beyond_rounding(differing, job))
        return drifted

    def _buffers(self) -> dict[str, Tensor]:
        found = {uncompiled_name(name): buffer for name, buffer in self._learn.model.named_buffers()}
        if isinstance(loss := self._learn.loss_func, nn.Module):
            found.update(loss.named_buffers("loss_func"))
        return found

    def _report_parameters(self, job: Job, names: list[str]) -> None:
        if names and self._options.checks:
            warn_once(
                job,
                f"The ranks' weights differed, in {abbreviate(names)}. All take rank 0's at the end of each "
                "epoch. A callback or an optimizer changes them by something that differs between the ranks: the rank, "
                "the clock, or, if it is `per_rank`, its slice or its random numbers.",
                "drifted weights",
            )

    def _report_buffers(self, job: Job, names: list[str]) -> None:
        if not self._options.sync_bn:  # then batch norm's statistics are meant to differ
            layers = {uncompiled_name(name): layer for name, layer in self._learn.model.named_modules()}
            names = [name for name in names if not isinstance(layers.get(name.rpartition(".")[0]), BatchNorm)]
        if names and self._options.checks:
            warn_once(
                job,
                f"The ranks' buffers differed, in {abbreviate(names)}, and all take rank 0's at the end of each epoch. "
                "Each rank updates them from its slice of the batch. If their module is declared `per_rank`, take "
                "that away, or update them from gather_tensors(x).",
                f"drifted buffer {names[0]}",
            )


def _beyond_rounding(tensors: dict[str, Tensor], job: Job) -> list[str]:
    """Return the names of the tensors that differ from rank 0's by more than rounding. Every rank must call this."""
    first = {name: tensor.detach().clone() for name, tensor in tensors.items()}
    weights.broadcast(list(first.values()), job)
    own = [name for name, tensor in tensors.items() if distance(tensor, first[name]) > _ROUNDING]
    far = {name for names in job.all_gather_object("the differences between the replicas", own) for name in names}
    return [name for name in tensors if name in far]
