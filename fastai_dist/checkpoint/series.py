"""`Series`: the checkpoints of one fit in their folder, from taking the lock to giving it up."""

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
from ..errors import DistributedError
from ..identity import start
from ..identity.facts import layers
from ..model.optimizers import is_sharded
from ..model.owned import Owned
from ..training.session import Session
from . import contents
from .files import folder
from .files.best_models import best_files
from .files.lock import FolderLock, is_claimed
from .files.plain import to_plain
from .files.reading import Checkpoint, not_shared, open_newest
from .files.retrying import retrying
from .files.storage import Storage
from .files.team import Team
from .files.writing import Snapshot, Writer
from .identity import Matcher
from .run import Run

_SECONDS_TO_OPEN = 10.0  # for which errors that may pass are retried. More often the URL or a key is wrong.


@dataclass(frozen=True)
class Options:
    """The arguments of `CheckpointCallback`."""

    location: Path | str
    every: int | None
    keep: int
    storage_options: dict[str, Any] | None = field(repr=False)


class Series:
    """Opens the folder for a fit, and moves the Learner's weights to and from it. All ranks make each call together."""

    def __init__(self, options: Options, session: Session, team: Team) -> None:
        self.learn = session.learn
        self._session = session
        self._team = team
        self._storage = Storage(options.location, options.storage_options)
        self._keep = options.keep
        self._sharded = team.job is not None and session.placement.sharded
        self.is_first = team.rank == 0 and (team.job is not None or not rank_distrib())  # else as with learn.save
        self.writes_tensors = self._sharded or self.is_first
        self._lock = FolderLock(self._storage)
        self._ledger_key = ("checkpoints", str(options.location))
        self._run: Run = ledger.read(self._ledger_key) or Run()  # rank 0's counts
        self._matcher: Matcher | None = None  # on rank 0
        self._owned = Owned(self.learn)
        self._per_rank = Owned(self.learn, only_per_rank=True)
        self._loaded_owned: list[tuple[Owned, Any, dict[str, Tensor]]] = []
        self.fit = 0  # its number, once it is open
        self.writer: Writer

    # Opening

    def open(self) -> Checkpoint | None:
        """Lock the folder, and find the checkpoint to resume from. Raises if the fit must not begin."""
        team = self._team
        lock_name, unwritable, entries, self._run = team.on_first("rank 0 to open the checkpoints", self._lock_and_list)
        run = self._run
        sketches = self._sketch_weights()
        team.on_first("rank 0 to examine the fit", partial(self._examine, sketches), no_timeout=True)
        number, checkpoint, damaged = self._find(entries)
        self._ask_matcher("rank 0 to take a sample of the fit", lambda matcher: matcher.begin(number))
        self._remember()
        pruner = folder.Pruner(self._storage, number, self._keep)
        pruner.damaged = damaged
        pruner.needs = dict(checkpoint.state.get("needs", {})) if checkpoint else {}
        self.writer = Writer(self._storage, team, self._sharded, pruner, run.frozen, run.best)
        self.writer.serial = max((entry.serial for entry in entries if entry.fit == number), default=0) + 1
        self.writer.lock = self._lock if self.is_first and not unwritable else None
        self.fit = number
        if checkpoint and checkpoint.state["finished"]:  # that can be loaded from a read-only folder
            return checkpoint
        if unwritable:
            raise unwritable
        if self._sharded and not all(
            team.on_each("the checkpoint folder", lambda: is_claimed(self._storage, lock_name))
        ):
            raise not_shared(self._storage)
        return checkpoint

    def _ask_matcher(self, what: str, func: Callable[[Any], Any]) -> Any:
        """Rank 0 calls `func` with its matcher. That runs the user's code, for as long as it takes."""
        return self._team.on_first(what, partial(func, self._matcher), no_timeout=True)

    def _remember(self) -> None:
        if self._matcher:
            ledger.write(self._ledger_key, self._run)

    def _lock_and_list(self) -> tuple[str, OSError | None, list[folder.Entry], Run]:
        unwritable = None
        try:
            if self.is_first:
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
        run = Run() if self.is_first and not entries else self._run  # the folder may have been deleted
        present = {entry.name for entry in entries}
        run.best.forget_all_but(present)
        if run.frozen.file not in present:
            run.frozen.note_written(None)
        return self._lock.name, unwritable, entries, run

    def _sketch_weights(self) -> dict[str, np.ndarray]:
        """Return the sketches of the whole starting weights, on rank 0."""
        is_split = contents.has_dtensors(self.learn)
        if self._team.rank and not is_split:
            return {}
        weights = start.Weights(self.learn)
        sketches = weights.local_sketches()
        if is_split:
            parts = {name: row for name, row in sketches.items() if is_sharded(weights.compared[name])}
            by_rank = self._team.all_gather("the starting weights", parts)
            sketches.update({name: np.sum([of_rank[name] for of_rank in by_rank], axis=0) for name in parts})
        return sketches

    def _examine(self, sketches: dict[str, np.ndarray]) -> None:
        self._matcher = Matcher(self._session, self._run, sketches)

    def _find(self, entries: list[folder.Entry]) -> tuple[int, Checkpoint | None, set[str]]:
        """Return the fit's number, its newest checkpoint if it has one, and the names of newer, damaged ones."""
        run = self._run
        stored = sorted({entry.fit for entry in entries if entry.is_checkpoint})
        expected = next(iter(run.ahead(stored)), None)
        candidates = run.candidates(stored)
        run.may_repeat = True
        self._remember()
        for number in candidates:
            names = [entry.name for entry in entries if entry.is_checkpoint and entry.fit == number]
            checkpoint = open_newest(self._storage, names, self._team, contents.has_dtensors(self.learn))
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
            if self._ask_matcher("rank 0 to compare the experiments", matches):
                return number, checkpoint, set(names[names.index(checkpoint.name) + 1 :]) if checkpoint else set()
        if expected is not None:
            self._ask_matcher("rank 0 to compare the experiments", lambda matcher: matcher.refuse(expected))
        return max([0, *stored, *run.finished]) + 1, None, set()

    # Loading

    def begin(self, checkpoint: Checkpoint | None) -> None:
        """The callbacks are set up. Load the checkpoint, if there is one."""
        self._owned = Owned(self.learn)
        self._owned.note_start()
        self._per_rank.note_start()
        if checkpoint:
            self.load(checkpoint)
        weights, _ = self.take_weights()
        untrained = contents.untrained(self.learn.model, weights)
        tensors = {name: tensor for name, tensor in self.own_tensors(weights).items() if name in untrained}
        self.writer.note_start(tensors, checkpoint.state.get("frozen") if checkpoint else None)

    def load(self, checkpoint: Checkpoint) -> None:
        """Restore the model, the optimizer, the gradients, what `Owned` finds, and the files of the best models."""
        learn = self.learn
        state = checkpoint.state
        with contents.receiving(learn, self._session.placement):
            contents.free_sharded_state(learn)
            weights = checkpoint.weights(contents.layout(learn, self._owned.survey().tensors))
            contents.put_weights(learn, weights)
        owned = {name.removeprefix("owned/"): value for name, value in weights.items() if name.startswith("owned/")}
        self._loaded_owned = [(self._owned, state["owned"], owned)] if "owned" in state else []
        if len(by_rank := state.get("owned_by_rank", ())) == self._team.size:
            tree, tensors = by_rank[self._team.rank]
            self._loaded_owned.append((self._per_rank, tree, tensors))
        self.put_owned(is_last=not state["pass"])
        missing = self._team.on_first("rank 0 to restore the best model", lambda: self._restore_best(checkpoint))
        for name, callback, path in best_files(learn):
            if name in missing:
                state["progress"]["callbacks"][name]["attributes"].pop("best", None)
            elif name in state.get("best", {}):
                callback.last_saved_path = path

    def load_again(self, name: str) -> None:
        """Load a checkpoint once more."""
        self.load(Checkpoint(self._storage, name, self._team, contents.has_dtensors(self.learn)))

    def put_owned(self, is_last: bool) -> None:
        """Restore what the loss and the callbacks own. In mid-epoch that is done again after `before_train`."""
        lost = [path for owned, tree, tensors in self._loaded_owned for path in owned.put(tree, tensors)]
        if is_last:
            self._loaded_owned = []
        if is_last and lost and self.is_first:
            warnings.warn(
                f"The checkpoint has tensors for {', '.join(lost)}, and the Learner has no such object to put them in. "
                "If a callback makes it in mid-fit, make it in before_fit, or give that callback state_dict() and "
                "load_state_dict(state).",
                stacklevel=1,
            )

    def _restore_best(self, checkpoint: Checkpoint) -> list[str]:
        """Returns the callbacks whose best model is lost, as it can be with a checkpoint of format 1."""
        state = checkpoint.state
        if self.is_first:
            restore = partial(self._run.best.restore, self.learn, self._storage, state, checkpoint.frozen_tensors)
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

    def take_weights(self) -> tuple[dict[str, Any], Any]:
        """Return all that goes into a checkpoint's `weights` but the gradients, and the tree of what is owned."""
        weights = contents.take_weights(self.learn)
        if not self.writes_tensors:
            return weights, None
        survey = self._owned.survey()
        owned = {name: tensor for name, tensor in survey.tensors.items() if self.is_first or is_sharded(tensor)}
        return {**weights, **{f"owned/{name}": tensor for name, tensor in owned.items()}}, survey.tree

    def take_per_rank(self) -> tuple[Any, dict[str, Tensor]]:
        """Return what the callbacks with `per_rank = True` own on this rank."""
        if self._team.size == 1:
            return None, {}
        survey = self._per_rank.survey()
        return survey.tree, to_plain(survey.tensors)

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
        if self._matcher and self.is_first:
            state = {**state, "fit": self._matcher.record, "layers": layers(self.learn.model), "weights": rest}
            best_models = self._run.best.open(self.learn)
        untrained = contents.untrained(self.learn.model, weights)
        return Snapshot(state, list(weights), self.own_tensors(weights), untrained, best_models, state["steps"])

    # Ending

    def record_of_end(self) -> Any:
        """See `Matcher.record_of_end`."""
        return self._ask_matcher("rank 0 to take a sample of the fit", lambda matcher: matcher.record_of_end())

    def note_skipped(self, record: Any) -> None:
        """See `Matcher.note_skipped`."""
        self._ask_matcher("rank 0 to take a sample of the fit", lambda matcher: matcher.note_skipped(record))

    def note_finished(self) -> None:
        """The run's next fit is another."""
        start.note_training(self.learn.model, has_checkpoints=True)
        if self._matcher:
            self._run.finish()
            self._remember()

    def note_interrupted(self) -> None:
        """See `Matcher.note_interrupted`. Any rank may call this alone."""
        if self._matcher:
            try:
                self._matcher.note_interrupted()
            finally:  # what it knows of frozen weights and best models stays out: those files may yet be deleted
                before = ledger.read(self._ledger_key)
                ledger.write(self._ledger_key, replace(before, unfinished=self._run.unfinished))

    def close(self) -> None:
        """Let the write that is under way end, and unlock the folder. Any rank may call this alone."""
        try:
            error = self.writer.abandon() if self.fit else None
        finally:
            self._lock.release()
        if error:  # the fit has failed for another reason before this could be raised
            warnings.warn(str(error), stacklevel=1)
