"""`Series`: the checkpoints of one fit in their folder, from taking the lock to giving it up."""

import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from fastai.learner import Learner
from fastai.torch_core import rank_distrib
from torch import Tensor

from ..errors import DistributedError
from ..model.optimizers import is_sharded
from ..training.session import Session
from . import contents, folder
from .best_models import BestModels, best_files
from .experiment import layers
from .frozen import FrozenWeights
from .identity import Identity
from .lock import FolderLock
from .plain import to_plain
from .reading import Checkpoint, not_shared, open_newest
from .storage import Storage
from .team import Team
from .unkept import warn_of_unkept
from .writing import Snapshot, Writer, local_parts


@dataclass(frozen=True)
class Options:
    """The arguments of `CheckpointCallback`."""

    location: Path | str
    every: int | None
    keep: int
    storage_options: dict[str, Any] | None = field(repr=False)


@dataclass
class _Run:
    """What the fits of one Learner in one folder pass on to each other."""

    fits_done: int = 0
    frozen: FrozenWeights = field(default_factory=FrozenWeights)
    best: BestModels = field(default_factory=BestModels)
    volatile: set[str] = field(default_factory=set)
    unkept: set[str] = field(default_factory=set)


_runs: WeakKeyDictionary[Learner, dict[Path | str, _Run]] = WeakKeyDictionary()


class Series:
    """Opens the folder for a fit, and moves the Learner's weights to and from it. All ranks make each call together."""

    def __init__(self, options: Options, session: Session, team: Team) -> None:
        self.learn = session.learn
        self._session = session
        self._team = team
        self._run = run = _runs.setdefault(self.learn, {}).setdefault(options.location, _Run())
        self.fit = run.fits_done + 1
        self._storage = Storage(options.location, options.storage_options)
        self._sharded = team.job is not None and session.placement.sharded
        self.is_first = team.rank == 0 and (team.job is not None or not rank_distrib())  # else as with learn.save
        self.writes_tensors = self._sharded or self.is_first
        self._pruner = folder.Pruner(self._storage, self.fit, options.keep)
        self._lock = FolderLock(self._storage)
        self._identity: Identity | None = None  # on rank 0
        self.writer = Writer(self._storage, team, self._sharded, self._pruner, run.frozen, run.best)

    def open(self) -> Checkpoint | None:
        """Lock the folder, and find the checkpoint to resume from. Raises if the fit must not begin."""
        team = self._team
        lock_name, unwritable, entries = team.on_first("rank 0 to open the checkpoint folder", self._lock_and_list)
        present = {entry.name for entry in entries}
        self._run.best.forget_all_but(present)
        if self._run.frozen.file not in present:
            self._run.frozen.note_written(None)
        own = [entry for entry in entries if entry.fit == self.fit]
        self.writer.serial = max((entry.serial for entry in own), default=0) + 1
        checkpoint = self._newest([entry.name for entry in own if entry.is_checkpoint])
        team.on_first("rank 0 to compare the experiments", lambda: self._identify(checkpoint))
        if checkpoint and checkpoint.state["finished"]:  # that can be loaded from a read-only folder
            return checkpoint
        if unwritable:
            raise unwritable
        if self._sharded and not all(team.on_each("the checkpoint folder", lambda: self._storage.exists(lock_name))):
            raise not_shared(self._storage)
        return checkpoint

    def _lock_and_list(self) -> tuple[str, OSError | None, list[folder.Entry]]:
        unwritable = None
        try:
            if self.is_first:
                self._lock.acquire()
                self.writer.lock = self._lock
        except DistributedError:
            raise
        except Exception as error:  # drivers raise classes of their own
            unwritable = self._storage.write_error(error)
        try:
            return self._lock.name, unwritable, folder.entries(self._storage)
        except Exception as error:
            raise unwritable or error from None

    def _newest(self, names: list[str]) -> Checkpoint | None:
        checkpoint = open_newest(self._storage, names, self._team, contents.has_dtensors(self.learn))
        if checkpoint:
            self._pruner.damaged = set(names[names.index(checkpoint.name) + 1 :])
            self._pruner.needs = dict(checkpoint.state.get("needs", {}))
        elif names:
            raise DistributedError(
                f"Every checkpoint of fit {self.fit} in {self._storage} is damaged. Restore one, or delete them to "
                "train from the start."
            )
        return checkpoint

    def _identify(self, checkpoint: Checkpoint | None) -> None:
        identity = Identity(self._session, self._run.volatile)
        if checkpoint:
            identity.check(checkpoint)
        self._identity = identity

    def load(self, checkpoint: Checkpoint) -> None:
        """Restore the model, the optimizer, the gradients and the files of the best models."""
        learn = self.learn
        state = checkpoint.state
        with contents.receiving(learn, self._session.placement):
            contents.free_sharded_state(learn)
            contents.put_weights(learn, checkpoint.weights(contents.layout(learn)))
        if frozen := state.get("frozen"):
            weights = contents.model_state(learn.model) if self.writes_tensors else {}
            loaded = {name: weights[name] for name in frozen["names"] if name in weights}
            self._run.frozen.adopt(frozen["file"], local_parts(loaded))
        missing = self._team.on_first("rank 0 to restore the best model", lambda: self._restore_best(state))
        for name, callback, path in best_files(learn):
            if name in missing:
                state["progress"]["callbacks"][name]["attributes"].pop("best", None)
            elif name in state.get("best", {}):
                callback.last_saved_path = path

    def _restore_best(self, state: dict[str, Any]) -> list[str]:
        """Returns the callbacks whose best model is lost, as it can be with a checkpoint of format 1."""
        if self.is_first:
            self._run.best.restore(self.learn, self._storage, state.get("best", {}), state["finished"])
        missing = []
        for name, _, path in best_files(self.learn):
            remembered = state["progress"]["callbacks"].get(name, {}).get("attributes", {})
            if "new_best" in remembered and not state["finished"] and not path.exists():
                missing.append(name)
                warnings.warn(
                    f"The best model so far, {path}, is gone, and the checkpoint has no copy of it. SaveModelCallback "
                    "takes the best of the epochs that remain.",
                    stacklevel=1,
                )
        return missing

    def own_tensors(self, weights: dict[str, Any]) -> dict[str, Tensor]:
        """The tensors that this rank writes: its shards, and whole ones that no lower rank has."""
        tensors = {name: value for name, value in weights.items() if isinstance(value, Tensor)}
        if not self._sharded:
            return tensors if self.is_first else {}
        whole = [name for name, tensor in tensors.items() if not is_sharded(tensor)]
        of_lower_ranks = set().union(*self._team.all_gather("a checkpoint", whole)[: self._team.rank])
        return {name: tensor for name, tensor in tensors.items() if name not in of_lower_ranks}

    def snapshot(self, state: dict[str, Any], weights: dict[str, Any]) -> Snapshot:
        """This rank's share of a checkpoint. `state` is plain data, and counts on rank 0."""
        rest = to_plain({name: value for name, value in weights.items() if not isinstance(value, Tensor)})
        if self._sharded:
            rest = {name: value for part in self._team.all_gather("a checkpoint", rest) for name, value in part.items()}
        best_models = {}
        if self._identity and self.is_first:
            state = {**state, **self._identity.to_state(), "layers": layers(self.learn.model), "weights": rest}
            best_models = self._run.best.open(self.learn)
        untrained = contents.untrained(self.learn.model, weights)
        return Snapshot(state, list(weights), self.own_tensors(weights), untrained, best_models)

    def write(self, snapshot: Snapshot) -> None:
        """Begin to write a checkpoint."""
        if self.is_first:
            warn_of_unkept(self.learn, self._run.unkept)
        self.writer.write(snapshot)

    def note_changes(self) -> None:
        """See `Identity.note_changes`. Any rank may call this alone."""
        if self._identity:
            self._identity.note_changes()

    def count_fit(self) -> None:
        """The Learner's next fit gets the next number."""
        self._run.fits_done += 1

    def close(self) -> None:
        """Let the write that is under way end, and unlock the folder. Any rank may call this alone."""
        try:
            self.writer.join()
        finally:
            self._lock.release()
        if self.writer.error:  # the fit has failed for another reason before this could be raised
            warnings.warn(str(self.writer.error), stacklevel=1)
