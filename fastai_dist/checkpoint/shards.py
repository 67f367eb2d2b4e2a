"""Sharded tensors, through torch.distributed.checkpoint: each rank writes its part, and they are read back whole."""

import pickle
import warnings
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import DistributedError

_ALSO_ALLOWED = {
    *(("torch", "Size"), ("torch.serialization", "_get_layout")),
    *(("pathlib", "PosixPath"), ("pathlib._local", "PosixPath")),
}


def folder_of(file: Path) -> Path:
    """The folder that holds a checkpoint's shards."""
    return file.with_suffix(".shards")


def write(file: Path, tensors: dict[str, Tensor]) -> None:
    """Write this rank's part of the tensors. Every rank must call this."""
    from torch.distributed import checkpoint as dcp  # slow to import, and seldom needed

    dcp.save(tensors, checkpoint_id=folder_of(file))


def checksums(file: Path) -> dict[str, int]:
    """The checksum of each file of a checkpoint's shards, by name."""
    folder = folder_of(file)
    names = {".metadata", *(place.relative_path for place in _metadata(folder).storage_data.values())}
    if not all((folder / name).exists() for name in names):
        raise DistributedError(
            f"A sharded checkpoint needs a disk that all machines share, and {folder} is not on one."
        )
    return {name: _checksum(folder / name) for name in sorted(names)}


def _checksum(file: Path) -> int:
    total = 0
    with file.open("rb") as opened:
        while chunk := opened.read(1 << 22):
            total = zlib.crc32(chunk, total)
    return total


class _MetadataReader(pickle.Unpickler):
    """torch keeps its index as a pickle. Only its own records are let through, so reading it runs no other code."""

    def find_class(self, module: str, name: str) -> Any:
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


def _metadata(folder: Path) -> Any:
    with (folder / ".metadata").open("rb") as opened:
        return _MetadataReader(opened).load()


def read(file: Path, sums: dict[str, int]) -> dict[str, Tensor]:
    """A checkpoint's sharded tensors, whole. `sums` is what `checksums` gave when it was written."""
    from torch.distributed import checkpoint as dcp

    folder = folder_of(file)
    for name, expected in sums.items():
        if _checksum(folder / name) != expected:
            raise ValueError(f"wrong checksum in {folder.name}/{name}")
    metadata = _metadata(folder)

    class Reader(dcp.FileSystemReader):
        """Uses the index that has been read safely."""

        def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
            return metadata

    entries = metadata.state_dict_metadata
    tensors = {name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in entries.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it loads in one process, which is the intent
        dcp.load(tensors, storage_reader=Reader(folder), no_dist=True)
    return tensors
