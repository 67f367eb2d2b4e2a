"""Verifying and reading a checkpoint. Rank 0 reads it and broadcasts it, so machines need no shared disk.

Only if the Learner's parameters are DTensors does each rank read shards, and then just its own part of them.
"""

import errno
import pickle
import warnings
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...errors import DistributedError
from .folder import FORMAT, shards_name
from .group import RankGroup
from .plain import from_plain
from .retrying import retrying
from .staging import bytes_of, is_dense
from .storage import DamagedFileError, Storage

DTensorLookup = Callable[[str], Tensor | None]  # by a stored tensor's name, the DTensor to shard it like
_KEYS_TO_RESUME = ("epoch", "steps", "finished", "random", "loaders", "pass", "progress", "shards")
_SMALL_BYTES = 1 << 16  # up to this size, tensors go to the other ranks in one message


class _ShardFolder(NamedTuple):
    """A folder of shards that a checkpoint takes tensors from."""

    folder: str
    checksums: dict[str, int]
    names: list[str] | None  # None for all


def _verify_archive(file: Path) -> None:
    """Raise `DamagedFileError` if a CRC in the zip archive is wrong. `torch.load` does not check them."""
    try:
        with zipfile.ZipFile(file) as archive:
            if (member := archive.testzip()) is not None:
                raise ValueError(f"wrong checksum in {member}")
    except Exception as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None) not in (None, errno.EINVAL):
            raise  # the disk or the machine is at fault, and a damaged file would be deleted
        raise DamagedFileError((str(error).splitlines() or [type(error).__name__])[0]) from error


def _load_archive(storage: Storage, name: str) -> dict[str, Any]:
    """Verify and load a file. Its tensors are memory-mapped if possible, and take no memory until they are copied."""
    storage.require(name)
    with storage.on_disk(name) as file:
        _verify_archive(file)
        try:
            try:
                state: dict[str, Any] = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
            except (RuntimeError, OSError):  # some file systems map nothing
                state = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            state = {}
        except (RuntimeError, MemoryError) as error:
            raise DistributedError(
                f"The checkpoint {storage}/{name} is intact, but this process cannot read it "
                f"({str(error).partition(chr(10))[0] or 'out of memory'}). If memory is short, raise the job's limit, "
                "such as `ulimit -v`."
            ) from None
    if not isinstance(state, dict) or not isinstance(state.get("format"), int):
        raise _foreign_file_error(storage, name)
    if state["format"] > FORMAT:
        raise DistributedError(
            f"The checkpoint {storage}/{name} has format {state['format']}, and this fastai_dist reads up to {FORMAT}. "
            "Upgrade it."
        )
    if "weights" not in state:
        raise _foreign_file_error(storage, name)
    return state


def _foreign_file_error(storage: Storage, name: str) -> DistributedError:
    return DistributedError(
        f"{storage}/{name} is no whole checkpoint: CheckpointCallback did not write it, or it was saved again with "
        "parts left out. Move it out of the folder."
    )


class Checkpoint:
    """A checkpoint whose files have been verified. Every rank must construct it, and all raise if it is damaged.

    `state` has everything but the weights. With `has_dtensors`, each rank reads its shards itself.
    """

    def __init__(self, storage: Storage, name: str, group: RankGroup, has_dtensors: bool) -> None:
        self.storage = storage
        self.name = name
        self._group = group
        self._readers = group if has_dtensors else RankGroup(None)
        self._stored: dict[str, Any] = {}  # on rank 0
        self._frozen: dict[str, Tensor] = {}  # on rank 0: all of that file, mapped
        self.state: dict[str, Any]
        self._shards: list[_ShardFolder]
        self.state, self._shards = group.run_on_rank0(
            "rank 0 to read a checkpoint", partial(retrying, self._open, storage)
        )
        if self._shards:
            verify = partial(retrying, self._verify_shards, storage)
            (group.run_on_all if has_dtensors else group.run_on_rank0)("the checksums of a checkpoint", verify)

    def __str__(self) -> str:
        return f"{self.storage}/{self.name}"

    def require_whole(self) -> None:
        """Raise unless a fit can be resumed from it."""
        if not all(key in self.state for key in _KEYS_TO_RESUME):
            raise _foreign_file_error(self.storage, self.name)

    def _open(self) -> tuple[dict[str, Any], list[_ShardFolder]]:
        """On rank 0, load the archives and check that all parts exist. Returns the state and the folders of shards."""
        state = _load_archive(self.storage, self.name)
        self._stored = state.pop("weights")
        found = [_ShardFolder(shards_name(self.name), state.get("shards", {}), None)]
        if "layers" not in state:  # the names and shapes of the model's tensors
            of_model = ((name, value) for name, value in self._stored.items() if name.startswith("model/"))
            of_weights = [f"{name[6:]} {tuple(value.shape)}" for name, value in of_model if isinstance(value, Tensor)]
            state["layers"] = state.get("fingerprint", {}).get("the model's layers", of_weights)
        if frozen := state.get("frozen"):
            part = _load_archive(self.storage, frozen["file"])
            self._frozen = part["weights"]
            self._stored.update({name: part["weights"][name] for name in frozen["names"] if not part["shards"]})
            found.append(_ShardFolder(shards_name(frozen["file"]), part["shards"], frozen["names"]))
        for shards in found:
            for name in shards.checksums:
                self.storage.require(f"{shards.folder}/{name}")
        for best in state.get("best", {}).values():
            self.storage.require(best["file"])
            self.storage.verify(best["file"], best["checksum"])
        return state, [shards for shards in found if shards.checksums]

    def _verify_shards(self) -> None:
        files = [(f"{shards.folder}/{name}", crc) for shards in self._shards for name, crc in shards.checksums.items()]
        if self._readers.rank and not self.storage.exists(files[0][0]):
            raise not_shared_error(self.storage)
        for name, checksum in files[self._readers.rank :: self._readers.size]:
            self.storage.verify(name, checksum)

    def weights(self, lookup: DTensorLookup, wanted: Callable[[str], bool] = lambda name: True) -> dict[str, Any]:
        """Return the flat dict that `contents.get_weights` gave. Every rank must call this, and only once."""
        stored = {name: value for name, value in self._stored.items() if wanted(name)}
        self._stored = {}
        read: dict[str, Tensor] = {}
        if self._shards and self._readers is self._group:
            self._group.run_on_all("the shards of a checkpoint", partial(self._read_shards, read, lookup, wanted))
        elif self._shards:
            self._group.run_on_rank0("the shards of a checkpoint", partial(self._read_shards, stored, lookup, wanted))
        return {**self._broadcast(stored, lookup), **read}

    def frozen_tensors(self, names: list[str]) -> dict[str, Tensor]:
        """Return whole tensors from the file of frozen weights. Rank 0 calls this alone."""
        if self._frozen:
            return {name: self._frozen[name] for name in names}
        return self._read(shards_name(self.state["frozen"]["file"]), names, lambda name: None, lambda name: True)

    def _read_shards(self, into: dict[str, Tensor], lookup: DTensorLookup, wanted: Callable[[str], bool]) -> None:
        for shards in self._shards:
            into.update(retrying(partial(self._read, shards.folder, shards.names, lookup, wanted), self.storage))

    def _read(
        self, folder: str, names: list[str] | None, lookup: DTensorLookup, wanted: Callable[[str], bool]
    ) -> dict[str, Tensor]:
        from .shards import ShardReader

        reader = ShardReader(self.storage, folder, self.state.get("torch"))
        specs = reader.specs()
        tensors = {name: _empty(specs[name], lookup(name)) for name in names or specs if wanted(name)}
        reader.fill(tensors)
        return tensors

    def _broadcast(self, stored: dict[str, Any], lookup: DTensorLookup) -> dict[str, Any]:
        """Broadcast rank 0's values. Large tensors go one by one, so that a rank need hold only its shards."""
        job = self._group.job
        weights: dict[str, Any] = self._group.run_on_rank0(
            "the contents of a checkpoint", lambda: {name: _value_or_spec(value) for name, value in stored.items()}
        )
        for name, value in weights.items():
            if not isinstance(value, Tensor):
                continue
            if value.is_meta:
                value = torch.empty_like(value, device="cpu")
                if name in stored:
                    value.copy_(stored.pop(name))
                if job:
                    with job.waiting("the weights of a checkpoint"):
                        job.host_group().broadcast(bytes_of(value), 0).wait()
            like = lookup(name)
            if like is not None and like.shape == value.shape:
                from .shards import shard_of

                value = shard_of(value, like)
            weights[name] = value
        return weights


def _value_or_spec(value: Any) -> Any:
    """Return a copy of a small value, and a meta tensor for a large one."""
    if not isinstance(value, Tensor):
        return from_plain(value)
    is_large = is_dense(value) and value.nbytes > _SMALL_BYTES
    return torch.empty_like(value, device="meta") if is_large else value.clone()


def _empty(stored: Tensor, like: Tensor | None) -> Tensor:
    if like is None or like.shape != stored.shape:
        return torch.empty_like(stored, device="cpu")
    return torch.empty_like(like, dtype=stored.dtype, requires_grad=False)


def not_shared_error(storage: Storage) -> DistributedError:
    """Return the error for a rank that cannot see what rank 0 has written."""
    return DistributedError(
        f"A sharded checkpoint needs a disk that all machines share, and {storage} is not on one. Put the folder on "
        "one, or in an object store."
    )


def open_newest(storage: Storage, names: list[str], group: RankGroup, has_dtensors: bool) -> Checkpoint | None:
    """Open the last of these checkpoints that is not damaged, if there is one. Every rank must call this."""
    for name in reversed(names):
        try:
            return Checkpoint(storage, name, group, has_dtensors)
        except DamagedFileError as reason:
            if group.rank == 0:
                warnings.warn(f"The checkpoint {storage}/{name} is damaged ({reason}), and is skipped.", stacklevel=1)
    return None
