"""`learn.load_checkpoint`: a checkpoint's weights in any Learner."""

import warnings
from pathlib import Path
from typing import Any

from fastai.learner import Learner

from ..common.wording import abbreviate
from ..errors import DistributedError
from ..identity import facts, old_formats
from ..model import optimizers
from ..process.state import current_job
from ..training.entry_points import options_of
from ..training.session import session_of
from . import contents
from .files import folder
from .files.reading import Checkpoint, open_newest
from .files.storage import Damaged, Location, Storage, locate
from .files.team import Team


def load_checkpoint(
    self: Learner,
    path: Location,  # A folder of checkpoints, of which the newest is taken, or one's file. May be an fsspec URL
    with_opt: bool = True,  # Load the optimizer's state too, if this Learner has the same kind of optimizer
    *,
    storage_options: dict[str, Any] | None = None,  # For the URL's driver: credentials or an endpoint, say
) -> Learner:
    """Load the weights of a checkpoint that `CheckpointCallback` wrote, to predict with them or to train on.

    The data, the hyperparameters and the number of ranks may be any. Inside `distrib_ctx`, call it on every rank.

    Example:
        with learn.distrib_ctx():
            learn.fit(1, cbs=CheckpointCallback("checkpoints"))
            learn.load_checkpoint("checkpoints").fit(2, cbs=CheckpointCallback("checkpoints-longer"))
    """
    if any(param.is_meta for param in self.model.parameters()):
        raise DistributedError(
            "The model is on the meta device, which holds no weights. Call load_checkpoint inside "
            "distrib_ctx(shard='model'), or build an ordinary model."
        )
    session = session_of(self)
    team = Team(session.job if session else current_job() if options_of(self) else None)
    checkpoint = _open(locate(path), storage_options, team, contents.has_dtensors(self))
    _check_layers(self, checkpoint)
    with_opt = with_opt and "progress" in checkpoint.state and _optimizer_fits(self, checkpoint, warn=team.rank == 0)
    kinds = ("model", "opt", "parameter", "slow", "lookahead") if with_opt else ("model",)
    with contents.receiving(self, session.placement if session else None):
        if with_opt:
            contents.free_sharded_state(self)
        weights = checkpoint.weights(contents.layout(self), lambda name: name.partition("/")[0] in kinds)
        contents.put_model(self.model, weights)
        if with_opt:
            _put_optimizer(self, weights)
    return self


def _open(location: Path | str, options: dict[str, Any] | None, team: Team, in_parts: bool) -> Checkpoint:
    parent, _, name = str(location).rpartition("/")
    if name.endswith(".pt") and not (isinstance(location, Path) and location.is_dir()):
        storage = Storage(location.parent if isinstance(location, Path) else parent, options)
        if not team.on_first("rank 0 to find a checkpoint", lambda: storage.exists(name)):
            raise FileNotFoundError(f"There is no checkpoint {storage}/{name}.")
        try:
            return Checkpoint(storage, name, team, in_parts)
        except Damaged as reason:
            raise DistributedError(f"The checkpoint {storage}/{name} cannot be read: {reason}.") from None
    storage = Storage(location, options)
    entries = team.on_first("rank 0 to find a checkpoint", lambda: folder.entries(storage))
    names = [entry.name for entry in entries if entry.is_checkpoint]
    if not names:
        raise FileNotFoundError(
            f"There is no checkpoint in {storage}. Name the folder that CheckpointCallback was given, or a "
            "fit*.fastai_dist.pt in it. For a file of learn.save, use learn.load."
        )
    checkpoint = open_newest(storage, names, team, in_parts)
    if checkpoint is None:
        raise DistributedError(f"Every checkpoint in {storage} is damaged. Restore one.")
    return checkpoint


def _check_layers(learn: Learner, checkpoint: Checkpoint) -> None:
    saved, now = checkpoint.state["layers"], facts.layers(learn.model)
    if set(saved) != set(now):
        only_saved, only_now = sorted(set(saved) - set(now)), sorted(set(now) - set(saved))
        raise DistributedError(
            f"The checkpoint {checkpoint} is of another model. Only it has: {_some(only_saved)}. Only this Learner's "
            f"has: {_some(only_now)}. Build the model as the run that wrote it did."
        )


def _some(layers: list[str]) -> str:
    return abbreviate(layers, 5) or "nothing"


def _optimizer_fits(learn: Learner, checkpoint: Checkpoint, warn: bool) -> bool:
    if not any(param.requires_grad for param in learn.model.parameters()) and learn.opt is None:
        return False
    if learn.opt is None:
        learn.create_opt()
    state, now = checkpoint.state, facts.of_optimizer(learn.opt)
    if "fit" in state:
        saved = state["fit"]["facts"]
    else:
        saved = old_formats.by_key(state.get("experiment") or state["fingerprint"], now)
    reasons = list(map(str, facts.differences(saved, now)))
    hypers = checkpoint.state["progress"]["hypers"][0]
    if "optimizer" not in saved and not hypers.keys() <= learn.opt.hypers[0].keys():  # format 1
        reasons.append("the optimizer")
    if reasons and warn:
        warnings.warn(
            f"Only the model is loaded from {checkpoint}, which differs in {reasons[0]}. Pass with_opt=False if that "
            "is as intended.",
            stacklevel=3,
        )
    return not reasons


def _put_optimizer(learn: Learner, weights: dict[str, Any]) -> None:
    """Which parameters have weight decay, or train while frozen, stays as this Learner has it."""
    held = optimizers.innermost(learn.opt).state
    weights = {name: v for name, v in weights.items() if name.rpartition("/")[2] not in optimizers.KEPT_ON_CLEAR}
    for index, param in enumerate(optimizers.all_parameters(learn)):
        own = held.get(param, {})
        weights.update({f"opt/{index}/{name}": own[name] for name in optimizers.KEPT_ON_CLEAR if name in own})
    contents.put_optimizer(learn, {"lookahead": 0, **weights})
