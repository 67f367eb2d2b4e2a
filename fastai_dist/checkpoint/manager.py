"""One fit's use of a checkpoint folder: locking it, finding the checkpoint to resume from, loading and saving."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any

import numpy as np
from fastai.torch_core import rank_distrib
from torch import Tensor

from ..common import ledger
from ..description.facts import layers
from ..errors import DistributedError
from ..identity import initial_weights
from ..model.optimizers import is_sharded
from ..model.owned import OwnedState
from ..training.session import Session
from . import contents
from .files import folder
from .files.best_models import best_files
from .files.group import RankGroup
from .files.lock import FolderLock, is_claimed
from .files.plain import to_plain
from .files.reading import Checkpoint, not_shared_error, open_newest
from .files.retrying import retrying
from .files.storage import Storage
from .files.writing import AsyncWriter, CheckpointSnapshot
from .history import FitHistory
from .matching import FitMatcher

_SECONDS_TO_OPEN = 10.0  # of retries: short, since a wrong URL or key is likelier than an outage
SAMPLING = "rank 0 to take a sample of the fit"  # what the other ranks wait for
_COMPARING = "rank 0 to compare the experiments"


@dataclass(frozen=True)
class CheckpointOptions:
    """The arguments of `CheckpointCallback`."""

    location: Path | str
    every: int | None
    keep: int
    storage_options: dict[str, Any] | None = field(repr=False)


class CheckpointManager:
    """Moves a Learner's weights to and from a checkpoint folder, for one fit.

    Every rank must make each call, unless its docstring says otherwise.
    """

    def __init__(self, options: CheckpointOptions, session: Session, group: RankGroup) -> None:
        self.learn = session.learn
        self._session = session
        self._group = group
        self._storage = Storage(options.location, options.storage_options)
        self._keep = options.keep
        self._sharded = group.job is not None and session.placement.sharded
        self.is_writer = group.rank == 0 and (group.job is not None or not rank_distrib())  # as for learn.save
        self.writes_tensors = self._sharded or self.is_writer
        self._lock = FolderLock(self._storage)
        self._ledger_key = ("checkpoints", str(options.location))
        self._history: FitHistory = ledger.read(self._ledger_key) or FitHistory()  # `open` replaces it with rank 0's
        self._matcher: FitMatcher | None = None  # on rank 0
        self._owned = OwnedState(self.learn)
        self._per_rank = OwnedState(self.learn, only_per_rank=True)
        self._loaded_owned: list[tuple[OwnedState, Any, dict[str, Tensor]]] = []
        self.fit = 0  # its number, once it is open
        self.writer: AsyncWriter

    # Opening

    def open(self) -> Checkpoint | None:
        """Lock the folder, and return the checkpoint to resume from, if any. Raises if the fit must not begin."""
        group = self._group
        lock_name, unwritable, entries, self._history = group.run_on_rank0(
            "rank 0 to open the checkpoints", self._lock_and_list
        )
        history = self._history
        sketches = self._sketch_weights()
        group.run_on_rank0("rank 0 to examine the fit", partial(self._examine, sketches), no_timeout=True)
        number, checkpoint, damaged = self._find(entries)
        self.run_matcher(SAMPLING, lambda matcher: matcher.begin(number))
        self._store_history()
        pruner = folder.Pruner(self._storage, number, self._keep)
        pruner.damaged = damaged
        pruner.needs = dict(checkpoint.state.get("needs", {})) if checkpoint else {}
        self.writer = AsyncWriter(self._storage, group, self._sharded, pruner, history.frozen, history.best)
        self.writer.serial = max((entry.serial for entry in entries if entry.fit == number), default=0) + 1
        self.writer.lock = self._lock if self.is_writer and not unwritable else None
        self.fit = number
        if checkpoint and checkpoint.state["finished"]:  # that can be loaded from a read-only folder
            return checkpoint
        if unwritable:
            raise unwritable
        sees_lock = partial(is_claimed, self._storage, lock_name)
        if self._sharded and not all(group.run_on_all("the checkpoint folder", sees_lock)):
            raise not_shared_error(self._storage)
        return checkpoint

    def run_matcher(self, what: str, func: Callable[[FitMatcher], Any]) -> Any:
        """Call `func` with rank 0's matcher, and broadcast the result. It runs user code, so it has no time limit."""
        return self._group.run_on_rank0(what, lambda: self._matcher and func(self._matcher), no_timeout=True)

    def _store_history(self) -> None:
        if self._matcher:
            ledger.write(self._ledger_key, self._history)

    def _lock_and_list(self) -> tuple[str, OSError | None, list[folder.FolderEntry], FitHistory]:
        """On rank 0, return the lock's name, the error if the folder is unwritable, its files and the history."""
        unwritable = None
        try:
            if self.is_writer:
                retrying(self._lock.acquire, self._storage, seconds=_SECONDS_TO_OPEN)
        except DistributedError:
            raise
        except Exception as error:  # drivers raise classes of their own
            unwritable = self._storage.write_error(error)
        try:
            list_folder = partial(folder.entries, self._storage)
            entries = list_folder() if unwritable else retrying(list_folder, self._storage)
        except Exception as error:
            raise unwritable or error from None
        history = FitHistory() if self.is_writer and not entries else self._history  # the folder may have been deleted
        present = {entry.name for entry in entries}
        history.best.forget_all_but(present)
        if history.frozen.file not in present:
            history.frozen.set_current(None)
        return self._lock.name, unwritable, entries, history

    def _sketch_weights(self) -> dict[str, np.ndarray]:
        """Return the sketches of the whole starting weights, on rank 0."""
        is_split = contents.has_dtensors(self.learn)
        if self._group.rank and not is_split:
            return {}
        weights = initial_weights.LearnerTensors(self.learn)
        sketches = weights.local_sketches()
        if is_split:
            parts = {name: row for name, row in sketches.items() if is_sharded(weights.compared[name])}
            by_rank = self._group.all_gather("the starting weights", parts)
            sketches.update({name: np.sum([of_rank[name] for of_rank in by_rank], axis=0) for name in parts})
        return sketches

    def _examine(self, sketches: dict[str, np.ndarray]) -> None:
        self._matcher = FitMatcher(self._session, self._history, sketches)

    def _find(self, entries: list[folder.FolderEntry]) -> tuple[int, Checkpoint | None, set[str]]:
        """Return the fit's number, its newest checkpoint if it has one, and the names of newer, damaged ones."""
        history = self._history
        stored = sorted({entry.fit for entry in entries if entry.is_checkpoint})
        expected = next(iter(history.upcoming(stored)), None)
        candidates = history.candidates(stored)
        history.may_repeat = True
        self._store_history()
        for number in candidates:
            names = [entry.name for entry in entries if entry.is_checkpoint and entry.fit == number]
            checkpoint = open_newest(self._storage, names, self._group, contents.has_dtensors(self.learn))
            if checkpoint:
                checkpoint.require_whole()
            elif number == expected:
                raise DistributedError(
                    f"Every checkpoint of fit {number} in {self._storage} is damaged. Restore one, or delete them to "
                    "train from the start."
                )
            elif names:
                continue
            matches = methodcaller("matches", number, checkpoint, number == expected)
            if self.run_matcher(_COMPARING, matches):
                return number, checkpoint, set(names[names.index(checkpoint.name) + 1 :]) if checkpoint else set()
        if expected is not None:
            self.run_matcher(_COMPARING, lambda matcher: matcher.refuse(expected))
        return max([0, *stored, *history.finished]) + 1, None, set()

    # Loading

    def begin(self, checkpoint: Checkpoint | None) -> None:
        """Load the checkpoint, if there is one. Call this after `before_fit`, when the callbacks have their state."""
        self._owned = OwnedState(self.learn)
        self._owned.set_baseline()
        self._per_rank.set_baseline()
        if checkpoint:
            self.load(checkpoint)
        self.writer.begin(self.select_tensors(trained=False), checkpoint.state.get("frozen") if checkpoint else None)

    def load(self, checkpoint: Checkpoint) -> None:
        """Restore the model, the optimizer, the gradients, the `OwnedState`, and the files of the best models."""
        learn = self.learn
        state = checkpoint.state
        with contents.loading_context(learn, self._session.placement):
            contents.free_sharded_state(learn)
            weights = checkpoint.weights(contents.dtensor_lookup(learn, self._owned.collect().tensors))
            contents.set_weights(learn, weights)
        owned = {name.removeprefix("owned/"): value for name, value in weights.items() if name.startswith("owned/")}
        self._loaded_owned = [(self._owned, state["owned"], owned)] if "owned" in state else []
        if len(by_rank := state.get("owned_by_rank", ())) == self._group.size:
            tree, tensors = by_rank[self._group.rank]
            self._loaded_owned.append((self._per_rank, tree, tensors))
        self.restore_owned(is_last=not state["pass"])
        missing = self._group.run_on_rank0("rank 0 to restore the best model", lambda: self._restore_best(checkpoint))
        for name, callback, path in best_files(learn):
            if name in missing:
                state["progress"]["callbacks"][name]["attributes"].pop("best", None)
            elif name in state.get("best", {}):
                callback.last_saved_path = path

    def reopen(self, name: str) -> Checkpoint:
        """Open a checkpoint again: a `Checkpoint` gives its weights only once."""
        return Checkpoint(self._storage, name, self._group, contents.has_dtensors(self.learn))

    def restore_owned(self, is_last: bool) -> None:
        """Restore what the loss and the callbacks own. In mid-epoch that is done again after `before_train`."""
        lost = [path for owned, tree, tensors in self._loaded_owned for path in owned.restore(tree, tensors)]
        if is_last:
            self._loaded_owned = []
        if is_last and lost and self.is_writer:
            warnings.warn(
                f"The checkpoint has tensors for {', '.join(lost)}, and the Learner has no such object to put them in. "
                "If a callback makes it in mid-fit, make it in before_fit, or give that callback state_dict() and "
                "load_state_dict(state).",
                stacklevel=1,
            )

    def _restore_best(self, checkpoint: Checkpoint) -> list[str]:
        """Restore SaveModelCallback's files, and return the callbacks whose file is lost (format 1 has no copy)."""
        state = checkpoint.state
        if self.is_writer:
            restore = partial(self._history.best.restore, self.learn, self._storage, state, checkpoint.frozen_tensors)
            retrying(restore, self._storage)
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

    # Saving

    def get_weights(self) -> tuple[dict[str, Any], Any]:
        """Return a checkpoint's `weights` without the gradients, and its `owned` tree. A rank may call this alone."""
        weights = contents.get_weights(self.learn)
        if not self.writes_tensors:
            return weights, None
        state = self._owned.collect()
        owned = {name: tensor for name, tensor in state.tensors.items() if self.is_writer or is_sharded(tensor)}
        return {**weights, **{f"owned/{name}": tensor for name, tensor in owned.items()}}, state.tree

    def get_per_rank(self) -> tuple[Any, dict[str, Tensor]]:
        """Return what the callbacks with `per_rank = True` own on this rank."""
        if self._group.size == 1:
            return None, {}
        state = self._per_rank.collect()
        return state.tree, to_plain(state.tensors)

    def _tensors_to_write(self, weights: dict[str, Any]) -> dict[str, Tensor]:
        """Return the tensors that this rank writes: its shards, and whole ones that no lower rank has."""
        tensors = {name: value for name, value in weights.items() if isinstance(value, Tensor)}
        if not self._sharded:
            return tensors if self.is_writer else {}
        whole = [name for name, tensor in tensors.items() if not is_sharded(tensor)]
        of_lower_ranks = set().union(*self._group.all_gather("a checkpoint", whole)[: self._group.rank])
        return {name: tensor for name, tensor in tensors.items() if name not in of_lower_ranks}

    def select_tensors(self, trained: bool) -> dict[str, Tensor]:
        """Return either the trained or the untrained ones of the tensors that this rank writes."""
        weights, _ = self.get_weights()
        untrained = contents.untrained_names(self.learn.model, weights)
        tensors = self._tensors_to_write(weights)
        return {name: tensor for name, tensor in tensors.items() if (name not in untrained) == trained}

    def snapshot(self, state: dict[str, Any], weights: dict[str, Any]) -> CheckpointSnapshot:
        """Return this rank's part of a checkpoint. `state` is plain data, and only rank 0's is stored."""
        rest = to_plain({name: value for name, value in weights.items() if not isinstance(value, Tensor)})
        if self._sharded:
            rest = {
                name: value for part in self._group.all_gather("a checkpoint", rest) for name, value in part.items()
            }
        best_models = {}
        if self._matcher and self.is_writer:
            state = {**state, "fit": self._matcher.record, "layers": layers(self.learn.model), "weights": rest}
            best_models = self._history.best.open(self.learn)
        untrained = contents.untrained_names(self.learn.model, weights)
        return CheckpointSnapshot(
            state, list(weights), self._tensors_to_write(weights), untrained, best_models, state["steps"]
        )

    # Ending

    def record_finished(self) -> None:
        """Record in the history that the fit has finished."""
        initial_weights.mark_trained(self.learn.model, has_checkpoints=True)
        if self._matcher:
            self._history.finish()
            self._store_history()

    def record_interrupted(self) -> None:
        """Record in the history that an exception has ended the fit. A rank may call this alone."""
        if self._matcher:
            try:
                self._matcher.record_interrupted()
            finally:  # keep the earlier record of frozen weights and best models: newer files may yet be deleted
                before = ledger.read(self._ledger_key)
                ledger.write(self._ledger_key, replace(before, unfinished=self._history.unfinished))

    def close(self) -> None:
        """Wait for the write that is under way, and unlock the folder. A rank may call this alone."""
        try:
            error = self.writer.abandon() if self.fit else None
        finally:
            self._lock.release()
        if error:  # the fit has failed for another reason before this could be raised
            warnings.warn(str(error), stacklevel=1)
