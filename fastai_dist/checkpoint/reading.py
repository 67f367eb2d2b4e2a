"""Reading a checkpoint. Rank 0 reads and passes it on, so machines need no shared disk.

Only if the Learner's parameters are DTensors does each rank read shards, and then just its own part of them.
"""

import errno
import pickle
import warnings
import zipfile
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import DistributedError
from .folder import FORMAT, shards_name
from .plain import from_plain
from .staging import bytes_of, is_dense
from .storage import Damaged, Storage
from .team import Team

Layout = Callable[[str], Tensor | None]  # by the name of a stored tensor, the DTensor that it is to be sharded like
_FOREIGN = "CheckpointCallback did not write it"
_SMALL_BYTES = 1 << 16  # up to this size, tensors go to the other ranks in one message


class _Shards(NamedTuple):
    """A folder of shards that a checkpoint takes tensors from."""

    folder: str
    checksums: dict[str, int]
    names: list[str] | None  # None for all


def _load_archive(storage: Storage, name: str) -> dict[str, Any]:
    """The file's tensors are mapped, and take no memory until they are copied."""
    storage.require(name)
    with storage.on_disk(name) as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if (member := archive.testzip()) is not None:  # torch.load would take a flipped bit
                    raise ValueError(f"wrong checksum in {member}")
            state: dict[str, Any] = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
        except pickle.UnpicklingError:
            raise Damaged(_FOREIGN) from None
        except Exception as error:
            if isinstance(error, MemoryError) or getattr(error, "errno", None) not in (None, errno.EINVAL):
                raise  # the disk or the machine is at fault, and a damaged file would be deleted
            raise Damaged((str(error).splitlines() or [type(error).__name__])[0]) from error
    if not isinstance(state, dict) or not isinstance(state.get("format"), int):
        raise Damaged(_FOREIGN)
    if state["format"] > FORMAT:
        raise DistributedError(
            f"The checkpoint {storage}/{name} has format {state['format']}, and this fastai_dist reads up to {FORMAT}. "
            "Upgrade it."
        )
    return state


class Checkpoint:
    """A checkpoint whose files have been verified. All ranks make it together, and all raise if it is `Damaged`.

    `state` has all but the weights. With `in_parts`, the ranks read shards themselves.
    """

    def __init__(self, storage: Storage, name: str, team: Team, in_parts: bool) -> None:
        self.storage = storage
        self.name = name
        self._team = team
        self._readers = team if in_parts else Team(None)
        self._stored: dict[str, Any] = {}  # on rank 0
        self.state: dict[str, Any]
        self._shards: list[_Shards]
        self.state, self._shards = team.on_first("rank 0 to read a checkpoint", self._open)
        if self._shards:
            (team.on_each if in_parts else team.on_first)("the checksums of a checkpoint", self._verify_shards)

    def __str__(self) -> str:
        return f"{self.storage}/{self.name}"

    @property
    def layers(self) -> list[str]:
        """The names and shapes of the model's tensors."""
        state = self.state
        return list(state["fingerprint"]["the model's layers"] if state["format"] == 1 else state["layers"])

    def _open(self) -> tuple[dict[str, Any], list[_Shards]]:
        state = _load_archive(self.storage, self.name)
        self._stored = state.pop("weights")
        found = [_Shards(shards_name(self.name), state["shards"], None)]
        if frozen := state.get("frozen"):
            part = _load_archive(self.storage, frozen["file"])
            self._stored.update({name: part["weights"][name] for name in frozen["names"] if not part["shards"]})
            found.append(_Shards(shards_name(frozen["file"]), part["shards"], frozen["names"]))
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
            raise not_shared(self.storage)
        for name, checksum in files[self._readers.rank :: self._readers.size]:
            self.storage.verify(name, checksum)

    def weights(self, layout: Layout, wanted: Callable[[str], bool] = lambda name: True) -> dict[str, Any]:
        """The flat dict that `contents.take_weights` gave. All ranks call this together, and only once."""
        stored = {name: value for name, value in self._stored.items() if wanted(name)}
        self._stored = {}
        read: dict[str, Tensor] = {}
        if self._shards and self._readers is self._team:
            self._team.on_each("the shards of a checkpoint", partial(self._read_shards, read, layout, wanted))
        elif self._shards:
            self._team.on_first("the shards of a checkpoint", partial(self._read_shards, stored, layout, wanted))
        return {**self._pass_on(stored, layout), **read}

    def _read_shards(self, into: dict[str, Tensor], layout: Layout, wanted: Callable[[str], bool]) -> None:
        from .shards import Reader

        for shards in self._shards:
            reader = Reader(self.storage, shards.folder)
            outline = reader.outline()
            tensors = {name: _empty(outline[name], layout(name)) for name in shards.names or outline if wanted(name)}
            reader.fill(tensors)
            into.update(tensors)

    def _pass_on(self, stored: dict[str, Any], layout: Layout) -> dict[str, Any]:
        """Give every rank copies of rank 0's values. Large tensors go one by one, so a rank need hold only its part."""
        job = self._team.job
        weights: dict[str, Any] = self._team.on_first(
            "the contents of a checkpoint", lambda: {name: _outline(value) for name, value in stored.items()}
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
            like = layout(name)
            if like is not None and like.shape == value.shape:
                from .shards import part_of

                value = part_of(value, like)
            weights[name] = value
        return weights


def _outline(value: Any) -> Any:
    """A small value itself, and a meta tensor for a large one."""
    if not isinstance(value, Tensor):
        return from_plain(value)
    is_large = is_dense(value) and value.nbytes > _SMALL_BYTES
    return torch.empty_like(value, device="meta") if is_large else value.clone()


def _empty(stored: Tensor, like: Tensor | None) -> Tensor:
    if like is None or like.shape != stored.shape:
        return torch.empty_like(stored, device="cpu")
    return torch.empty_like(like, dtype=stored.dtype, requires_grad=False)


def not_shared(storage: Storage) -> DistributedError:
    """The error for a rank that cannot see what rank 0 has written."""
    return DistributedError(
        f"A sharded checkpoint needs a disk that all machines share, and {storage} is not on one. Put the folder on "
        "one, or in an object store."
    )


def open_newest(storage: Storage, names: list[str], team: Team, in_parts: bool) -> Checkpoint | None:
    """The last of these checkpoints that is not damaged, if there is one."""
    for name in reversed(names):
        try:
            return Checkpoint(storage, name, team, in_parts)
        except Damaged as reason:
            if team.rank == 0:
                warnings.warn(f"The checkpoint {storage}/{name} is damaged ({reason}), and is skipped.", stacklevel=1)
    return None
