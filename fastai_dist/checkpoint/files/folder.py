"""Naming and pruning the files in a folder of checkpoints. See docs/architecture.md#the-checkpoint-format."""

import re
from typing import NamedTuple

from ...common.replacing import TEMPORARY_SUFFIX
from .storage import Storage

FORMAT = 3
_FILE = r"fit(\d+)-(\d+)\.fastai_dist\.(pt|shards|frozen|frozen\.shards|best\d+)"
_TEMPORARY_FILE = rf"\.{_FILE}\.\w+{re.escape(TEMPORARY_SUFFIX)}"


class FolderEntry(NamedTuple):
    """A checkpoint in the folder, or a file that checkpoints refer to."""

    fit: int
    serial: int
    name: str

    @property
    def is_checkpoint(self) -> bool:
        """Return whether this is the `.pt` file, which is written last and commits its checkpoint."""
        return self.name.endswith(".pt")


def entries(storage: Storage) -> list[FolderEntry]:
    """List the folder's checkpoint files, temporary ones included, oldest first."""
    matches = (re.fullmatch(_FILE, name) or re.fullmatch(_TEMPORARY_FILE, name) for name in storage.names())
    return sorted(FolderEntry(int(match[1]), int(match[2]), match[0]) for match in matches if match)


def file_name(fit: int, serial: int, kind: str = "pt") -> str:
    """Return the name of a checkpoint, or of one of its parts."""
    return f"fit{fit}-{serial:06}.fastai_dist.{kind}"


def shards_name(name: str) -> str:
    """Return the name of the folder that holds the sharded tensors of the file `name`."""
    return name.removesuffix(".pt") + ".shards"


class Pruner:
    """Keeps the last `keep` checkpoints of a fit, and the parts that they need.

    `needs` gives those parts by checkpoint. It is stored in each, so that a later run need not open them all.
    """

    def __init__(self, storage: Storage, fit: int, keep: int) -> None:
        self.needs: dict[str, list[str]] = {}
        self.damaged: set[str] = set()
        self._storage = storage
        self.fit = fit
        self._keep = keep

    def prune(self) -> None:
        """Delete the fit's old and damaged checkpoints, and what saves that were cut short have left."""
        own = [entry for entry in entries(self._storage) if entry.fit == self.fit]
        kept = [entry.name for entry in own if entry.is_checkpoint and entry.name not in self.damaged][-self._keep :]
        self.needs = {name: self.needs.get(name, []) for name in kept}
        needed = {file for name in kept for file in (name, *self.needs[name])}
        needed.update(list(map(shards_name, needed)))
        for entry in sorted(own, key=lambda entry: not entry.is_checkpoint):  # checkpoints go before their parts
            if entry.name not in needed:
                self._storage.delete(entry.name)
