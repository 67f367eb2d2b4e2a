"""The files of `SaveModelCallback`, kept beside the checkpoints: a new machine needs them at the end of the fit."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from fastai.callback.tracker import SaveModelCallback
from fastai.learner import Learner

from ..process.replacing import replacing
from .contents import named_callbacks
from .storage import CHUNK, Storage

Stored = dict[str, dict[str, Any]]  # by callback: the `file` in the checkpoints' folder, and its `checksum`


def best_files(learn: Learner) -> Iterator[tuple[str, SaveModelCallback, Path]]:
    """Each callback that keeps a best model, with its name in a checkpoint and its file."""
    for name, callback in named_callbacks(learn):
        if isinstance(callback, SaveModelCallback) and not callback.every_epoch:
            yield name, callback, learn.path / learn.model_dir / f"{callback.fname}.pth"


def _version(file: Path | int) -> tuple[int, int, int]:
    stat = os.stat(file)
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


class BestModels:
    """Copies each best model to the storage once, and back when a fit is resumed. Used on rank 0."""

    def __init__(self) -> None:
        self._copies: dict[tuple[int, int, int], dict[str, Any]] = {}  # by the version of the callback's file

    def forget_all_but(self, present: set[str]) -> None:
        """Forget the copies that are no longer in the storage."""
        self._copies = {version: copy for version, copy in self._copies.items() if copy["file"] in present}

    def open(self, learn: Learner) -> dict[str, IO[bytes]]:
        """The files as they are now. A better model replaces its file, and does not change the one that is open."""
        files = best_files(learn)
        return {name: path.open("rb") for name, cb, path in files if cb.last_saved_path and path.exists()}

    def store(self, storage: Storage, files: dict[str, IO[bytes]], stem: str) -> Stored:
        """Copy those files that have not been, under names that begin with `stem`."""
        versions = {name: _version(file.fileno()) for name, file in files.items()}
        for number, (name, version) in enumerate(versions.items(), 1):
            if version not in self._copies:
                with storage.creating(f"{stem}{number}", is_part=True) as copy:
                    shutil.copyfileobj(files[name], copy, CHUNK)
                self._copies[version] = {"file": f"{stem}{number}", "checksum": copy.checksum}
        self._copies = {version: self._copies[version] for version in versions.values()}
        return {name: self._copies[version] for name, version in versions.items()}

    def restore(self, learn: Learner, storage: Storage, stored: Stored, finished: bool) -> None:
        """Put the files back. That of a finished fit does not replace a file that may be a later fit's."""
        for name, _, path in best_files(learn):
            if name not in stored or (finished and path.exists() and _version(path) not in self._copies):
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            with storage.open(stored[name]["file"]) as source, replacing(path) as draft, draft.open("wb") as target:
                shutil.copyfileobj(source, target, CHUNK)
            self._copies[_version(path)] = stored[name]
