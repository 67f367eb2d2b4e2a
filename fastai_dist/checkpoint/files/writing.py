"""Writing checkpoints asynchronously: training pauses while the tensors are copied, and a thread writes the copy.

A checkpoint's parts are written first: shards, frozen weights and best models. Rank 0 then commits it by writing the
`.pt` file atomically. The threads make no collective calls: for a sharded checkpoint, each tells rank 0's through the
job's store what it has written.
"""

import threading
import time
import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import IO, TYPE_CHECKING, Any

import torch
from torch import Tensor

from ... import settings
from ...common.nested import plain
from ...compat.pytorch.torch_internals import local_shard
from ...errors import DistributedError
from ...model.optimizers import is_sharded
from ...process.job import Job
from .best_models import BestModelCopies
from .folder import FORMAT, Pruner, file_name, shards_name
from .frozen import FrozenFile, FrozenWeightsTracker
from .group import RankGroup
from .lock import FolderLock
from .retrying import is_transient, retrying
from .staging import StagingBuffers, buffer_specs
from .storage import Storage

if TYPE_CHECKING:
    from torch.distributed.checkpoint import SavePlan

OUTAGE_SECONDS = 900.0  # for so long, training goes on while saves fail with transient errors
ShardChecksums = dict[str, dict[str, int]]  # of the files in a folder of shards, by the kind of archive


@dataclass
class CheckpointSnapshot:
    """What one rank writes of a checkpoint."""

    state: dict[str, Any]  # on rank 0: plain data, with those `weights` that are no tensors
    order: list[str]  # of the names of all the weights
    tensors: dict[str, Tensor]  # the Learner's own, unless `is_copied`
    untrained: set[str]  # the names of those that may be frozen weights
    best_models: dict[str, IO[bytes]]
    step: int
    is_staged: bool = False
    is_copied: bool = False
    frozen: FrozenFile | None = None
    plans: dict[str, "SavePlan"] = field(default_factory=dict)  # of the shards, by the kind of archive

    def close(self) -> None:
        """Close the files that it holds."""
        for file in self.best_models.values():
            file.close()

    def tensors_for(self, kind: str) -> dict[str, Tensor]:
        """Return the tensors that belong in the archive of this kind."""
        frozen = set(self.frozen.names if self.frozen else ())
        return {name: tensor for name, tensor in self.tensors.items() if (name in frozen) == (kind == "frozen")}

    @property
    def kinds(self) -> list[str]:
        """The suffixes of the archives to write: the checkpoint's own, after any new file of frozen weights."""
        return ["frozen", "pt"] if self.frozen and self.frozen.is_new else ["pt"]


def local_shards(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return this rank's shard of each tensor, as a plain tensor. Tied weights stay one object."""
    parts = {id(tensor): plain(local_shard(tensor).detach()) for tensor in tensors.values()}
    return {name: parts[id(tensor)] for name, tensor in tensors.items()}


class AsyncWriter:
    """Writes a fit's checkpoints, one at a time. Every rank must call `begin`, `stage`, `write` and `wait`."""

    def __init__(
        self,
        storage: Storage,
        group: RankGroup,
        sharded: bool,
        pruner: Pruner,
        frozen: FrozenWeightsTracker,
        best: BestModelCopies,
    ) -> None:
        self.lock: FolderLock | None = None  # on the process that writes the checkpoints' own files
        self.serial = 1  # of the next checkpoint
        self.error: Exception | None = None  # of the last write, if it ends the fit
        self._transient_error: Exception | None = None  # of the last write, if it is transient
        self._failing_since: float | None = None
        self._superseded = threading.Event()  # the next save has come, so the last need not try again
        self._storage = storage
        self._group = group
        self._sharded = sharded
        self._writers = group if sharded else RankGroup(None)
        self._pruner = pruner
        self._frozen = frozen
        self._best = best
        job = self._writers.job
        self._staging = StagingBuffers(job.nodes.count(job.node_rank) if job else 1)
        self._thread: threading.Thread | None = None
        self._written: FrozenFile | None = None

    def _name(self, kind: str) -> str:
        return file_name(self._pruner.fit, self.serial, kind)

    def begin(self, untrained: dict[str, Tensor], loaded: dict[str, Any] | None) -> None:
        """Record the digests of the untrained tensors. `loaded` is the resumed checkpoint's `frozen` entry, if any."""
        self._frozen.begin(local_shards(untrained), self._writers, loaded)

    def _can_copy(self, tensors: dict[str, Tensor]) -> bool:
        """Return whether there is memory for a copy. With a model that is sharded over CPUs, there is none."""
        if any(is_sharded(tensor) and tensor.is_cpu for tensor in tensors.values()):
            return False
        return self._staging.has_room(local_shards(tensors))

    def reserve(self, tensors: dict[str, Tensor]) -> None:
        """Prepare the memory for copies of these tensors in the background, so that the first save is as quick."""
        if self._thread is None and self._can_copy(tensors):
            self._start(partial(self._staging.reserve, buffer_specs(local_shards(tensors))))

    def stage(self, snapshot: CheckpointSnapshot) -> None:
        """Leave out the frozen weights that are stored already, and copy the other tensors if there is room."""
        if snapshot.is_staged:
            return
        snapshot.is_staged = True
        self.wait(is_last=False)  # that write reads the same buffers
        untrained = local_shards({name: t for name, t in snapshot.tensors.items() if name in snapshot.untrained})
        snapshot.frozen = self._frozen.choose(untrained, self._writers, self._name("frozen"), snapshot.step)
        if "frozen" not in snapshot.kinds:
            snapshot.tensors = snapshot.tensors_for("pt")
        if self._sharded:
            from . import shards

            snapshot.plans = {kind: shards.plan(snapshot.tensors_for(kind)) for kind in snapshot.kinds}
        snapshot.is_copied = self._can_copy(snapshot.tensors)
        snapshot.tensors = local_shards(snapshot.tensors)
        if snapshot.is_copied:
            snapshot.tensors = self._staging.copy(snapshot.tensors)

    @settings.saving()
    def write(self, snapshot: CheckpointSnapshot) -> None:
        """Start writing a checkpoint. Training can go on when this returns."""
        self.stage(snapshot)
        self._frozen.set_current(snapshot.frozen)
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
                if is_transient(error, self._storage):
                    self._transient_error = for_user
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
        """Wait for the write that is under way, without further retries, and return its error."""
        self._superseded.set()
        self.join()
        return self.error or self._transient_error

    @settings.saving()
    def wait(self, is_last: bool = True) -> None:
        """Wait until the last checkpoint is complete. If it has failed on any rank, all raise its error.

        Unless it `is_last`, a transient error is only a warning, until saves have failed for `OUTAGE_SECONDS`.
        """

        def finish() -> str:
            if not is_last:
                self._superseded.set()
            self.join()
            error = self.error
            transient = self._transient_error
            self.error = self._transient_error = None
            is_too_long = self._failing_since is not None and time.monotonic() - self._failing_since > OUTAGE_SECONDS
            if error := error or (transient if is_last or is_too_long else None):
                raise error
            return str(transient or "")

        failure = next(filter(None, self._group.run_on_all("a checkpoint to be written", finish)), "")
        if failure and self._written and self._written.is_new:
            self._frozen.set_current(None)
        if failure and self._failing_since is None and self._group.rank == 0:
            warnings.warn(
                f"{failure.partition(' Earlier')[0]} Training goes on, and later saves try again.", stacklevel=1
            )
        self._failing_since = (self._failing_since or time.monotonic()) if failure else None

    # In the thread. `stem` is the checkpoint's name without its last suffix.

    def _write(self, snapshot: CheckpointSnapshot, stem: str, key: str) -> None:
        with closing(snapshot):
            checksums = self._write_shards(snapshot, stem, key) if self._sharded else {k: {} for k in snapshot.kinds}
            if self.lock and checksums:
                self._retrying(partial(self._commit, snapshot, stem, checksums))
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
            if not is_transient(error, self._storage):
                reason = type(error).__name__
                warnings.warn(f"Old checkpoints cannot be deleted from {self._storage} ({reason}).", stacklevel=1)

    def _write_shards(self, snapshot: CheckpointSnapshot, stem: str, key: str) -> ShardChecksums:
        """Write this rank's shards, and on rank 0 the index. Returns the checksums there, unless a rank has failed."""
        from . import shards

        job = self._group.job
        assert job is not None
        own = None
        try:
            own = {
                kind: self._retrying(
                    partial(shards.write, self._storage, shards_name(stem + kind), job.rank, plan, snapshot.tensors)
                )
                for kind, plan in snapshot.plans.items()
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
            kind: self._retrying(
                partial(shards.write_index, self._storage, shards_name(stem + kind), [part[kind] for part in by_rank])
            )
            for kind in snapshot.kinds
        }

    def _commit(self, snapshot: CheckpointSnapshot, stem: str, checksums: ShardChecksums) -> None:
        """On rank 0, write the frozen weights, the best models, and last the file that commits the checkpoint."""
        assert self.lock is not None
        self.lock.check()
        if "frozen" in snapshot.kinds:
            self._save(snapshot, stem, "frozen", {"weights": {}, "shards": checksums["frozen"]})
        best = self._best.store(self._storage, snapshot.best_models, f"{stem}best", snapshot.frozen)
        frozen: dict[str, Any] | None = None
        if snapshot.frozen:
            frozen = {"file": snapshot.frozen.file, "names": snapshot.frozen.names}
        self._pruner.needs[f"{stem}pt"] = [part["file"] for part in (*best.values(), frozen) if part]
        parts = {"shards": checksums["pt"], "frozen": frozen, "best": best, "needs": self._pruner.needs}
        self._save(snapshot, stem, "pt", {**snapshot.state, **parts})

    def _save(self, snapshot: CheckpointSnapshot, stem: str, kind: str, state: dict[str, Any]) -> None:
        weights = state["weights"]
        if not self._sharded:
            merged = {**weights, **snapshot.tensors_for(kind)}
            weights = {key: merged[key] for key in snapshot.order if key in merged}
        with self._storage.creating(stem + kind) as file:
            torch.save({"format": FORMAT, "torch": str(torch.__version__), **state, "weights": weights}, file)  # type: ignore[arg-type]


def _receive(job: Job, key: str, rank: int) -> Any:
    """Wait for the message of another rank's writer thread. Returns None if the rank or the job ends first."""
    while True:
        # Read this first: a rank sets its key before it ends.
        is_over = rank in job.monitor.ended or job.monitor.failure_reported.is_set()
        if job.store.check([key]):
            break
        if is_over:
            return None
        time.sleep(0.02)
    (message,) = job.signed_store.get(key)
    job.store.delete_key(key)
    return message
