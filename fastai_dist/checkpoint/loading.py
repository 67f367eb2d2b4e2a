"""`learn.load_checkpoint`, which loads a checkpoint's weights into any Learner with the same layers."""

import warnings
from pathlib import Path
from typing import Any

from fastai.learner import Learner

from ..common.compare import differences
from ..common.wording import abbreviate
from ..description import facts
from ..errors import DistributedError
from ..identity import old_formats
from ..identity.labels import explain
from ..model import optimizers
from ..process.state import current_job
from ..training.entry_points import options_of
from ..training.session import session_of
from . import contents
from .files import folder
from .files.group import RankGroup
from .files.reading import Checkpoint, open_newest
from .files.storage import DamagedFileError, Location, Storage, locate


def load(learn: Learner, path: Location, with_opt: bool, storage_options: dict[str, Any] | None) -> None:
    """Run `Learner.load_checkpoint`. Inside `distrib_ctx`, every rank must call this."""
    if any(param.is_meta for param in learn.model.parameters()):
        raise DistributedError(
            "The model is on the meta device, which holds no weights. Call load_checkpoint inside "
            "distrib_ctx(shard='model'), or build an ordinary model."
        )
    session = session_of(learn)
    group = RankGroup(session.job if session else current_job() if options_of(learn) else None)
    checkpoint = _open(locate(path), storage_options, group, contents.has_dtensors(learn))
    _check_layers(learn, checkpoint)
    with_opt = with_opt and "progress" in checkpoint.state and _optimizer_fits(learn, checkpoint, warn=group.rank == 0)
    kinds = ("model", "opt", "parameter", "slow", "lookahead") if with_opt else ("model",)
    with contents.loading_context(learn, session.placement if session else None):
        if with_opt:
            contents.free_sharded_state(learn)
        weights = checkpoint.weights(contents.dtensor_lookup(learn), lambda name: name.partition("/")[0] in kinds)
        contents.set_model(learn.model, weights)
        if with_opt:
            _set_optimizer(learn, weights)


def _open(location: Path | str, options: dict[str, Any] | None, group: RankGroup, has_dtensors: bool) -> Checkpoint:
    """Open the checkpoint that `location` names, or the newest undamaged one if it is a folder."""
    parent, _, name = str(location).rpartition("/")
    if name.endswith(".pt") and not (isinstance(location, Path) and location.is_dir()):
        storage = Storage(location.parent if isinstance(location, Path) else parent, options)
        if not group.run_on_rank0("rank 0 to find a checkpoint", lambda: storage.exists(name)):
            raise FileNotFoundError(f"There is no checkpoint {storage}/{name}.")
        try:
            return Checkpoint(storage, name, group, has_dtensors)
        except DamagedFileError as reason:
            raise DistributedError(f"The checkpoint {storage}/{name} cannot be read: {reason}.") from None
    storage = Storage(location, options)
    entries = group.run_on_rank0("rank 0 to find a checkpoint", lambda: folder.entries(storage))
    names = [entry.name for entry in entries if entry.is_checkpoint]
    if not names:
        raise FileNotFoundError(
            f"There is no checkpoint in {storage}. Name the folder that CheckpointCallback was given, or a "
            "fit*.fastai_dist.pt in it. For a file of learn.save, use learn.load."
        )
    checkpoint = open_newest(storage, names, group, has_dtensors)
    if checkpoint is None:
        raise DistributedError(f"Every checkpoint in {storage} is damaged. Restore one.")
    return checkpoint


def _check_layers(learn: Learner, checkpoint: Checkpoint) -> None:
    saved = set(checkpoint.state["layers"])
    now = set(facts.layers(learn.model))
    if saved != now:
        only_saved = abbreviate(sorted(saved - now), 5) or "nothing"
        only_now = abbreviate(sorted(now - saved), 5) or "nothing"
        raise DistributedError(
            f"The checkpoint {checkpoint} is of another model. Only it has: {only_saved}. Only this Learner's "
            f"has: {only_now}. Build the model as the run that wrote it did."
        )


def _optimizer_fits(learn: Learner, checkpoint: Checkpoint, warn: bool) -> bool:
    """Return whether the stored optimizer is of this Learner's kind. Creates the optimizer if there is none."""
    if not any(param.requires_grad for param in learn.model.parameters()) and learn.opt is None:
        return False
    if learn.opt is None:
        learn.create_opt()
    state = checkpoint.state
    now = facts.of_optimizer(learn.opt)
    if "fit" in state:
        saved = state["fit"]["facts"]
    else:
        saved = old_formats.by_key(state.get("experiment") or state["fingerprint"], now)
    reasons = list(map(explain, differences(saved, now)))
    hypers = checkpoint.state["progress"]["hypers"][0]
    if "optimizer" not in saved and not hypers.keys() <= learn.opt.hypers[0].keys():  # format 1
        reasons.append("the optimizer")
    if reasons and warn:
        warnings.warn(
            f"Only the model is loaded from {checkpoint}, which differs in {reasons[0]}. Pass with_opt=False if that "
            "is as intended.",
            stacklevel=4,
        )
    return not reasons


def _set_optimizer(learn: Learner, weights: dict[str, Any]) -> None:
    """Restore the optimizer's state, but keep this Learner's own `do_wd` and `force_train` flags."""
    opt_state = optimizers.innermost(learn.opt).state
    weights = {name: v for name, v in weights.items() if name.rpartition("/")[2] not in optimizers.KEPT_ON_CLEAR}
    for index, param in enumerate(optimizers.all_parameters(learn)):
        own = opt_state.get(param, {})
        weights.update({f"opt/{index}/{name}": own[name] for name in optimizers.KEPT_ON_CLEAR if name in own})
    contents.set_optimizer(learn, {"lookahead": 0, **weights})
