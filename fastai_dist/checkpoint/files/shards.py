"""Writing and reading sharded tensors with torch.distributed.checkpoint. Each rank handles only its own shards.

The steps of `dcp.save` are called one by one, since its collectives could not run in a thread beside the training's.
That package is slow to import, so this module is imported only when it is needed.
"""

import io
import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint import default_planner, filesystem
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.tensor import DTensor, distribute_tensor

from ...errors import DistributedError
from .storage import Storage

warnings.filterwarnings("ignore", "TypedStorage is deprecated", module="torch.distributed.checkpoint")  # torch 2.10's

_INDEX = ".metadata"
_ALSO_ALLOWED = {
    *(("torch", "Size"), ("torch.serialization", "_get_layout")),
    *(("pathlib", "PosixPath"), ("pathlib._local", "PosixPath")),
}


class _StorageFileSystem(filesystem.FileSystem):
    """Gives torch the files of a `Storage`, and keeps the checksums of those that it writes."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.checksums: dict[str, int] = {}

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        if mode == "rb":
            with self.storage.open(str(path)) as source:
                yield source
        else:
            with self.storage.creating(str(path), is_part=True) as target:
                yield target
            self.checksums[Path(path).name] = target.checksum


class _StagedSavePlanner(dcp.DefaultSavePlanner):
    """Takes each tensor's data from `copies`, since training goes on changing the tensor itself."""

    def __init__(self, copies: dict[str, Tensor]) -> None:
        super().__init__()
        self.copies = copies

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        return self.copies[write_item.index.fqn]


class WrittenShard(NamedTuple):
    """What one rank has written, for the index."""

    plan: dcp.SavePlan
    results: list[WriteResult]
    checksums: dict[str, int]


def plan(tensors: dict[str, Tensor]) -> dcp.SavePlan:
    """Return the save plan, which says where this rank's shards lie in the whole tensors."""
    return default_planner.create_default_local_save_plan(tensors, is_coordinator=True)


def write(storage: Storage, folder: str, rank: int, own: dcp.SavePlan, copies: dict[str, Tensor]) -> WrittenShard:
    """Write this rank's file."""
    storage.make_folder(folder)
    writer = dcp.FileSystemWriter(folder, sync_files=False, per_thread_copy_ahead=0)  # or it would use a CUDA stream
    writer.fs = files = _StorageFileSystem(storage)
    own = writer.prepare_global_plan([own] * (rank + 1))[rank]  # this names the file
    return WrittenShard(own, writer.write_data(own, _StagedSavePlanner(copies)).wait(), files.checksums)


def write_index(storage: Storage, folder: str, by_rank: list[WrittenShard]) -> dict[str, int]:
    """Write the `.metadata` that completes the folder, and return the checksum of each file in it."""
    _, metadata = default_planner.create_default_global_save_plan([written.plan for written in by_rank])
    metadata.storage_data = {result.index: result.storage_data for written in by_rank for result in written.results}
    with storage.creating(f"{folder}/{_INDEX}", is_part=True) as file:
        pickle.dump(metadata, file)
    return {_INDEX: file.checksum, **{name: crc for written in by_rank for name, crc in written.checksums.items()}}


def _enum_member(kind: object, name: str) -> Enum:
    """Replace `getattr` in the index: early releases of Python 3.11 pickle the member of an enum through it."""
    if isinstance(kind, type) and issubclass(kind, Enum) and name in kind.__members__:
        return kind[name]
    raise pickle.UnpicklingError(f"its index names the attribute {name} of {kind}")


class _IndexUnpickler(pickle.Unpickler):
    """Unpickles torch's index with only its own record types allowed, so that it runs no other code."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "getattr"):
            return _enum_member
        records = module in ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem")
        if "." not in name and (records or module == "torch" or (module, name) in _ALSO_ALLOWED):
            found = super().find_class(module, name)
            is_record = records and isinstance(found, type) and found.__module__ == module
            if (
                (is_record and "FileSystem" not in name)
                or isinstance(found, torch.dtype)
                or (module, name) in _ALSO_ALLOWED
            ):
                return found
        raise pickle.UnpicklingError(f"its index names {module}.{name}")


class ShardReader(dcp.FileSystemReader):
    """Reads a folder of shards."""

    def __init__(self, storage: Storage, folder: str, written_by: str | None = None) -> None:
        super().__init__(folder)
        self.fs = _StorageFileSystem(storage)
        with storage.open(f"{folder}/{_INDEX}") as file:
            data = file.read()
        try:
            self._index = _IndexUnpickler(io.BytesIO(data)).load()
        except (TypeError, ValueError, AttributeError) as error:  # its checksum was right, so its records have changed
            raise DistributedError(
                f"The shards in {storage}/{folder} are intact, but torch {torch.__version__} cannot read their index "
                f"({error}). Use the version that wrote them{f', {written_by}' if written_by else ''}."
            ) from None

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        return self._index

    def specs(self) -> dict[str, Tensor]:
        """Return a meta tensor for each stored tensor."""
        entries = self._index.state_dict_metadata.items()
        return {name: torch.empty(e.size, dtype=e.properties.dtype, device="meta") for name, e in entries}

    def fill(self, tensors: dict[str, Tensor]) -> None:
        """Read into these tensors. Of a DTensor, only this rank's part is read."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that it loads in one process, which is the intent
            try:
                dcp.load(tensors, storage_reader=self, no_dist=True)
            except dcp.CheckpointException as error:  # not an Exception, and its text is a traceback
                raise next(iter(error.failures.values()))[0] from None


def shard_of(whole: Tensor, like: Tensor) -> DTensor:
    """Return this rank's shard of `whole`, sharded as the DTensor `like` is. No collective."""
    assert isinstance(like, DTensor)
    part = distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)
    return part.clone()  # type: ignore[return-value]  # a view would keep the whole tensor alive
