"""`Writer`: training pauses for a copy of the tensors, and a thread writes that.

A checkpoint's parts are written first: shards, frozen weights and best models. Its own file comes last, from rank 0,
and until that has its name the checkpoint does not exist. The threads make no collective calls: for a sharded
checkpoint, each tells rank 0's through the job's store what it has written.
"""

import threading
import time
import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any

import torch
from torch import Tensor

from ... import settings
from ...common.nested import plain
from ...compat.pytorch.torch_internals import local_shard
from ...errors import DistributedError
from ...model.optimizers import is_sharded
from ...process.job import Job
from .best_models import BestModels
from .folder import FORMAT, Pruner, file_name, shards_name
from .frozen import FrozenUse, FrozenWeights
from .lock import FolderLock
from .retrying import may_pass, retrying
from .staging import Staging, outlines
from .storage import Storage
from .team import Team

OUTAGE_SECONDS = 900.0  # for so long, training goes on while saves fail with an error that may pass
Checksums = dict[bool, dict[str, int]]  # of the files in a folder of shards, by whether those are the frozen weights


@dataclass
class Snapshot:
    """What one rank writes of a checkpoint."""

    state: dict[str, Any]  # on rank 0: plain data, with those `weights` that are no tensors
    order: list[str]  # of the names of all the weights
    tensors: dict[str, Tensor]  # the Learner's own, unless `is_copied`
    untrained: set[str]  # the names of those that may be frozen weights
    best_models: dict[str, IO[bytes]]
    step: int
    is_staged: bool = False
    is_copied: bool = False
    frozen: FrozenUse | None = None
    plans: dict[bool, Any] = field(default_factory=dict)  # of the shards, by whether they are frozen

    def close(self) -> None:
        """Close the files that it holds."""
        for file in self.best_models.values():
            file.close()

    def part(self, frozen: bool) -> dict[str, Tensor]:
        """The tensors for the file of frozen weights, or those for the checkpoint itself."""
        names = set(self.frozen.names if self.frozen else ())
        return {name: tensor for name, tensor in self.tensors.items() if (name in names) == frozen}

    @property
    def parts(self) -> list[bool]:
        """The values of `frozen` for which there is something to write."""
        return [True, False] if self.frozen and self.frozen.is_new else [False]


def local_parts(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """What this rank has of each tensor, as a plain one. Tied weights stay one object."""
    parts = {id(tensor): plain(local_shard(tensor).detach()) for tensor in tensors.values()}
    return {name: parts[id(tensor)] for name, tensor in tensors.items()}


class Writer:
    """Writes the checkpoints of one fit, one at a time. All ranks call `stage`, `write` and `wait` together."""

    def __init__(
        self, storage: Storage, team: Team, sharded: bool, pruner: Pruner, frozen: FrozenWeights, best: BestModels
    ) -> None:
        self.lock: FolderLock | None = None  # on the process that writes the checkpoints' own files
        self.serial = 1  # of the next checkpoint
        self.error: Exception | None = None  # of the last write, if it ends the fit
        self._passing_error: Exception | None = None  # or else
        self._failing_since: float | None = None
        self._superseded = threading.Event()  # the next save has come, so the last need not try again
        self._storage = storage
        self._team = team
        self._sharded = sharded
        self._writers = team if sharded else Team(None)
        self._pruner = pruner
        self._frozen = frozen
        self._best = best
        job = self._writers.job
        self._staging = Staging(job.nodes.count(job.node_rank) if job else 1)
        self._thread: threading.Thread | None = None
        self._written: FrozenUse | None = None

    def _name(self, kind: str) -> str:
        return file_name(self._pruner.fit, self.serial, kind)

    def note_start(self, untrained: dict[str, Tensor], loaded: dict[str, Any] | None) -> None:
        """See `FrozenWeights.note_start`."""
        self._frozen.note_start(local_parts(untrained), self._writers, loaded)

    def can_copy(self, tensors: dict[str, Tensor]) -> bool:
        """Whether there is memory to spare. A model that is sharded over CPUs is so because there is not."""
        if any(is_sharded(tensor) and tensor.is_cpu for tensor in tensors.values()):
            return False
        return self._staging.has_room(local_parts(tensors))

    def reserve(self, tensors: dict[str, Tensor]) -> None:
        """Prepare the memory for copies of these tensors in the background, so that the first save is as quick."""
        if self._thread is None and self.can_copy(tensors):
            self._start(partial(self._staging.reserve, outlines(local_parts(tensors))))

    def stage(self, snapshot: Snapshot) -> None:
        """Leave out the frozen weights that are stored already, and copy the other tensors if there is room."""
        if snapshot.is_staged:
            return
        snapshot.is_staged = True
        self.wait(is_last=False)  # that write reads the same buffers
        untrained = local_parts({name: t for name, t in snapshot.tensors.items() if name in snapshot.untrained})
        snapshot.frozen = self._frozen.choose(untrained, self._writers, self._name("frozen"), snapshot.step)
        if True not in snapshot.parts:
            snapshot.tensors = snapshot.part(frozen=False)
        if self._sharded:
            from . import shards

            snapshot.plans = {frozen: shards.plan(snapshot.part(frozen)) for frozen in snapshot.parts}
        snapshot.is_copied = self.can_copy(snapshot.tensors)
        snapshot.tensors = local_parts(snapshot.tensors)
        if snapshot.is_copied:
            snapshot.tensors = self._staging.copy(snapshot.tensors)

    @settings.saving()
    def write(self, snapshot: Snapshot) -> None:
        """Begin to write a checkpoint. Training can go on when this returns."""
        self.stage(snapshot)
        self._frozen.note_written(snapshot.frozen)
        self._written = snapshot.frozen
        self._writers.all_gather("a checkpoint", None)  # rank 0's thread may now count on the others
        job = self._writers.job
        key = f"checkpoint/{job.sequence_number if job else 0}"
        self._start(partial(self._write, snapshot, self._name(""), key))
        self.serial += 1
        if not snapshot.is_copied:
            self.join()

    def _start(self, work: Callable[[], None]) -> None:
        @settings.saving()
        def run() -> None:
            try:
                work()
            except Exception as error:
                for_user = error if isinstance(error, DistributedError) else self._storage.write_error(error)
                if may_pass(error, self._storage):
                    self._passing_error = for_user
                else:
                    self.error = for_user

        self._superseded.clear()
        self._thread = threading.Thread(target=run, name="fastai_dist checkpoint", daemon=True)
        self._thread.start()

    def join(self) -> None:
        """Wait for this rank's thread."""
        if self._thread:
            self._thread.join()

    def abandon(self) -> Exception | None:
        """Let the write that is under way end without another try, and return its error."""
        self._superseded.set()
        self.join()
        return self.error or self._passing_error

    @settings.saving()
    def wait(self, is_last: bool = True) -> None:
        """Wait until the last checkpoint is complete. If that has failed on any rank, all raise its error.

        Unless it `is_last`, an error that may pass costs only a warning, until saves have failed for too long.
        """

        def finish() -> str:
            if not is_last:
                self._superseded.set()
            self.join()
            error, passing = self.error, self._passing_error
            self.error = self._passing_error = None
            is_too_long = self._failing_since is not None and time.monotonic() - self._failing_since > OUTAGE_SECONDS
            if error := error or (passing if is_last or is_too_long else None):
                raise error
            return str(passing or "")

        failure = next(filter(None, self._team.on_each("a checkpoint to be written", finish)), "")
        if failure and self._written and self._written.is_new:
            self._frozen.note_written(None)
        if failure and self._failing_since is None and self._team.rank == 0:
            warnings.warn(
                f"{failure.partition(' Earlier')[0]} Training goes on, and later saves try again.", stacklevel=1
            )
        self._failing_since = (self._failing_since or time.monotonic()) if failure else None

    # In the thread. `stem` is the checkpoint's name without its last suffix.

    def _write(self, snapshot: Snapshot, stem: str, key: str) -> None:
        names = {frozen: stem + ("frozen" if frozen else "pt") for frozen in snapshot.parts}
        with closing(snapshot):
            checksums = self._write_shards(snapshot, names, key) if self._sharded else {name: {} for name in names}
            if self.lock and checksums:
                self._retrying(partial(self._commit, snapshot, names, checksums, f"{stem}best"))
                self._prune(self.lock)

    def _retrying(self, func: Callable[[], Any]) -> Any:
        return retrying(func, self._storage, self._superseded)

    def _prune(self, lock: FolderLock) -> None:
        try:
            lock.check()
            self._pruner.prune()
        except DistributedError:
            raise
        except Exception as error:  # the next save tries again
            if not may_pass(error, self._storage):
                reason = type(error).__name__
                warnings.warn(f"Old checkpoints cannot be deleted from {self._storage} ({reason}).", stacklevel=1)

    def _write_shards(self, snapshot: Snapshot, names: dict[bool, str], key: str) -> Checksums:
        """Returns the checksums on rank 0, unless another rank has failed. That rank reports it."""
        from . import shards

        job = self._team.job
        assert job is not None
        own = None
        try:
            own = {
                frozen: self._retrying(
                    partial(shards.write, self._storage, shards_name(names[frozen]), job.rank, plan, snapshot.tensors)
                )
                for frozen, plan in snapshot.plans.items()
            }
        finally:
            if job.rank:
                job.signed_store.set(f"{key}/{job.rank}", own)
        if job.rank:
            return {}
        by_rank = [own, *(_receive(job, f"{key}/{rank}", rank) for rank in range(1, job.world_size))]
        if None in by_rank:
            return {}
        return {
            frozen: self._retrying(
                partial(shards.write_index, self._storage, shards_name(name), [written[frozen] for written in by_rank])
            )
            for frozen, name in names.items()
        }

    def _commit(self, snapshot: Snapshot, names: dict[bool, str], checksums: Checksums, best_stem: str) -> None:
        assert self.lock is not None
        self.lock.check()
        if True in names:
            self._save(names[True], {"weights": {}, "shards": checksums[True]}, snapshot, frozen=True)
        best = self._best.store(self._storage, snapshot.best_models, best_stem, snapshot.frozen)
        frozen: dict[str, Any] | None = None
        if snapshot.frozen:
            frozen = {"file": snapshot.frozen.file, "names": snapshot.frozen.names}
        self._pruner.needs[names[False]] = [part["file"] for part in (*best.values(), frozen) if part]
        parts = {"shards": checksums[False], "frozen": frozen, "best": best, "needs": self._pruner.needs}
        self._save(names[False], {**snapshot.state, **parts}, snapshot, frozen=False)

    def _save(self, name: str, state: dict[str, Any], snapshot: Snapshot, frozen: bool) -> None:
        weights = state["weights"]
        if not self._sharded:
            merged = {**weights, **snapshot.part(frozen)}
            weights = {key: merged[key] for key in snapshot.order if key in merged}
        with self._storage.creating(name) as file:
            torch.save({"format": FORMAT, "torch": str(torch.__version__), **state, "weights": weights}, file)  # type: ignore[arg-type]


def _receive(job: Job, key: str, rank: int) -> Any:
    """What a rank's thread has posted. None if the rank or the job ends first."""
    while True:
        # Read this first: a rank sets its key before it ends.
        is_over = rank in job.monitor.ended or job.monitor.failure_reported.is_set()
        if job.store.check([key]):
            break
        if is_over:
            return None
        time.sleep(0.02)
    (posted,) = job.signed_store.get(key)
    job.store.delete_key(key)
    return posted
