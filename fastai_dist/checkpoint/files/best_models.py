"""The files of `SaveModelCallback`, kept beside the checkpoints: a new machine needs them at the end of the fit.

A copy leaves out the tensors that are in the file of frozen weights.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from fastai.callback.tracker import SaveModelCallback
from fastai.learner import Learner
from fastcore.foundation import L
from torch import Tensor

from ...common.replacing import replacing
from ...model.owned import named_callbacks
from .frozen import FrozenUse
from .storage import CHUNK, Storage

Stored = dict[str, dict[str, Any]]  # by callback: the `file`, its `checksum`, and the names that it lacks, as `frozen`


def best_files(learn: Learner) -> Iterator[tuple[str, SaveModelCallback, Path]]:
    """Each callback that keeps a best model, with its name in a checkpoint and its file."""
    for name, callback in named_callbacks(learn):
        if isinstance(callback, SaveModelCallback) and not callback.every_epoch:
            yield name, callback, learn.path / learn.model_dir / f"{callback.fname}.pth"


def _version(file: Path | int) -> tuple[int, int, int]:
    stat = os.stat(file)
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def _load(file: Path | str) -> tuple[Any, dict[str, Any]]:
    """What `learn.save` wrote, and the model's part of that. Its optimizer holds the types that are let through."""
    kinds: list[Any] = [L, np.dtype, np.float64(0).__reduce__()[0], *(getattr(np.dtypes, n) for n in np.dtypes.__all__)]
    # torch keeps one set for all threads. As pairs, ours are neither taken out by `learn.load`, nor take its own out.
    with torch.serialization.safe_globals([(kind, f"{kind.__module__}.{kind.__qualname__}") for kind in kinds]):
        saved = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    return saved, saved["model"] if set(saved) == {"model", "opt"} else saved


def _write_copy(file: IO[bytes], target: Any, frozen: FrozenUse | None) -> list[str]:
    """Returns the names of the tensors that were left out."""
    names = []
    if frozen:
        with suppress(Exception):  # it holds objects of other kinds, or cannot be mapped, and so is copied whole
            saved, weights = _load(f"/dev/fd/{file.fileno()}")
            names = [name for name, value in weights.items() if frozen.holds(f"model/{name}", value)]
    if names:
        weights.update(dict.fromkeys(names))
        torch.save(saved, target)
    else:
        file.seek(0)
        shutil.copyfileobj(file, target, CHUNK)
    return names


class BestModels:
    """Copies each best model to the storage once, and back when a fit is resumed. Used on rank 0."""

    def __init__(self) -> None:
        self._copies: dict[tuple[Any, ...], dict[str, Any]] = {}  # by the callback's file, and that of frozen weights

    def forget_all_but(self, present: set[str]) -> None:
        """Forget the copies that are no longer in the storage."""
        self._copies = {version: copy for version, copy in self._copies.items() if copy["file"] in present}

    def open(self, learn: Learner) -> dict[str, IO[bytes]]:
        """The files as they are now. A better model replaces its file, and does not change the one that is open."""
        files = best_files(learn)
        return {name: path.open("rb") for name, cb, path in files if cb.last_saved_path and path.exists()}

    def store(self, storage: Storage, files: dict[str, IO[bytes]], stem: str, frozen: FrozenUse | None) -> Stored:
        """Copy those files that have not been, under names that begin with `stem`."""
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
            with storage.on_disk(stored["file"]) as source, replacing(path) as draft:
                if left_out := stored.get("frozen"):
                    saved, weights = _load(source)
                    tensors = read([f"model/{key}" for key in left_out])
                    weights.update({key: tensors[f"model/{key}"] for key in left_out})
                    torch.save(saved, draft)
                else:
                    shutil.copyfile(source, draft)
            self._copies[(*_version(path), state["frozen"] and state["frozen"]["file"])] = stored
