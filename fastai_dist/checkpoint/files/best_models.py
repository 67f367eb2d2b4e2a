"""Keeping copies of `SaveModelCallback`'s files beside the checkpoints: a fit resumed elsewhere needs them at its end.

A copy leaves out the tensors that are in the file of frozen weights.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import torch
from fastai.callback.tracker import SaveModelCallback
from fastai.learner import Learner
from torch import Tensor

from ...common.replacing import replacing
from ...model.owned import named_callbacks
from ...sharding.meta.weight_files import load_weights_only
from .frozen import FrozenFile
from .storage import CHUNK, ChecksumWriter, Storage

# By callback: the `file`, its `checksum`, and the names that it lacks, as `frozen`.
StoredCopies = dict[str, dict[str, Any]]


def best_files(learn: Learner) -> Iterator[tuple[str, SaveModelCallback, Path]]:
    """Yield each callback that keeps a best model, with its name in a checkpoint and its file."""
    for name, callback in named_callbacks(learn):
        if isinstance(callback, SaveModelCallback) and not callback.every_epoch:
            yield name, callback, learn.path / learn.model_dir / f"{callback.fname}.pth"


def _version(file: Path | int) -> tuple[int, int, int]:
    stat = os.stat(file)
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def _load(file: Path | str) -> tuple[Any, dict[str, Any]]:
    """Map a file of `learn.save`, and return its content and the model's state dict within that."""
    saved = load_weights_only(file, mmap=True)
    return saved, saved["model"] if set(saved) == {"model", "opt"} else saved


def _write_copy(file: IO[bytes], target: ChecksumWriter, frozen: FrozenFile | None) -> list[str]:
    """Copy `file` to `target` without the tensors that `frozen` has, and return the names of those."""
    names = []
    if frozen:
        with suppress(Exception):  # it holds objects of other kinds, or cannot be mapped, and so is copied whole
            saved, weights = _load(f"/dev/fd/{file.fileno()}")
            names = [name for name, value in weights.items() if frozen.contains(f"model/{name}", value)]
    if names:
        weights.update(dict.fromkeys(names))
        torch.save(saved, target)  # type: ignore[arg-type]
    else:
        file.seek(0)
        shutil.copyfileobj(file, target, CHUNK)
    return names


class BestModelCopies:
    """Copies each best model to the storage once, and back when a fit is resumed. Used on rank 0."""

    def __init__(self) -> None:
        self._copies: dict[tuple[Any, ...], dict[str, Any]] = {}  # by the callback's file, and that of frozen weights

    def forget_all_but(self, present: set[str]) -> None:
        """Forget the copies that are no longer in the storage."""
        self._copies = {version: copy for version, copy in self._copies.items() if copy["file"] in present}

    def open(self, learn: Learner) -> dict[str, IO[bytes]]:
        """Open the callbacks' files. A better model replaces its file atomically, so an open one keeps its content."""
        files = best_files(learn)
        return {name: path.open("rb") for name, cb, path in files if cb.last_saved_path and path.exists()}

    def store(
        self, storage: Storage, files: dict[str, IO[bytes]], stem: str, frozen: FrozenFile | None
    ) -> StoredCopies:
        """Copy the files that are not stored yet, under names that begin with `stem`, and return all entries."""
        versions = {name: (*_version(file.fileno()), frozen and frozen.file) for name, file in files.items()}
        for number, (name, version) in enumerate(versions.items(), 1):
            if version not in self._copies:
                with storage.creating(f"{stem}{number}", is_part=True) as copy:
                    left_out = _write_copy(files[name], copy, frozen)
                self._copies[version] = {"file": f"{stem}{number}", "checksum": copy.checksum, "frozen": left_out}
        self._copies = {version: self._copies[version] for version in versions.values()}
        return {name: self._copies[version] for name, version in versions.items()}

    def restore(
        self, learn: Learner, storage: Storage, state: dict[str, Any], read: Callable[[list[str]], dict[str, Tensor]]
    ) -> None:
        """Put the files of a checkpoint back. `read` gives tensors from its file of frozen weights."""
        for name, _, path in best_files(learn):
            if not (stored := state.get("best", {}).get(name)):
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            with storage.on_disk(stored["file"]) as source, replacing(path) as temporary:
                if left_out := stored.get("frozen"):
                    saved, weights = _load(source)
                    tensors = read([f"model/{key}" for key in left_out])
                    weights.update({key: tensors[f"model/{key}"] for key in left_out})
                    torch.save(saved, temporary)
                else:
                    shutil.copyfile(source, temporary)
            self._copies[(*_version(path), state["frozen"] and state["frozen"]["file"])] = stored
