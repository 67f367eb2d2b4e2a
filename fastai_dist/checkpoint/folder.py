"""The files of one fit's checkpoints. docs/checkpoints.md describes the format."""

import re
import shutil
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from ..errors import DistributedError
from ..process.files import DRAFT_SUFFIX, replacing
from . import shards

FORMAT = 1


class Folder:
    """The checkpoints of fit number `fit` in the folder `path`, of which the last `keep` are kept."""

    def __init__(self, path: Path, fit: int, keep: int) -> None:
        self.path = path
        self.fit = fit
        self.keep = keep
        self._damaged: set[Path] = set()

    def _numbered(self) -> dict[int, Path]:
        """This fit's files, oldest first."""
        matches = (re.fullmatch(rf"fit{self.fit}-(\d+)\.fastai_dist\.pt", file.name) for file in self.path.glob("*"))
        return dict(sorted((int(match[1]), self.path / match[0]) for match in matches if match))

    def next_file(self) -> Path:
        """The name of the next checkpoint."""
        self.path.mkdir(parents=True, exist_ok=True)
        file = self.path / f"fit{self.fit}-{max(self._numbered(), default=0) + 1:06}.fastai_dist.pt"
        shutil.rmtree(shards.folder_of(file), ignore_errors=True)  # of a save that was cut short
        return file

    def write(self, file: Path, state: dict[str, Any]) -> None:
        """Write a checkpoint, and then delete the oldest and any damaged ones."""
        with replacing(file) as draft:
            torch.save({"format": FORMAT, **state}, draft)
        intact = [file for file in self._numbered().values() if file not in self._damaged]
        for old in (*intact[: -self.keep], *self._damaged):
            old.unlink(missing_ok=True)
            shutil.rmtree(shards.folder_of(old), ignore_errors=True)
        self._damaged.clear()
        for draft in self.path.glob(f".fit{self.fit}-*.fastai_dist.pt.*{DRAFT_SUFFIX}"):
            draft.unlink(missing_ok=True)

    def read_newest(self) -> dict[str, Any] | None:
        """The newest checkpoint that is not damaged; None if there is no checkpoint."""
        for file in reversed(self._numbered().values()):
            try:
                return {**_read(file), "file": str(file)}
            except (DistributedError, PermissionError, MemoryError):
                raise
            except Exception as error:
                self._damaged.add(file)
                reason = (str(error).splitlines() or [type(error).__name__])[0]
                warnings.warn(f"The checkpoint {file} is damaged ({reason}), and is skipped.", stacklevel=1)
        if self._damaged:
            raise DistributedError(
                f"Every checkpoint of fit {self.fit} in {self.path} is damaged. Restore one, or delete them to train "
                "from the start."
            )
        return None


def _read(file: Path) -> dict[str, Any]:
    with zipfile.ZipFile(file) as archive:
        if (member := archive.testzip()) is not None:  # torch.load does not check, and would take a flipped bit
            raise ValueError(f"wrong checksum in {member}")
    state: dict[str, Any] = torch.load(file, map_location="cpu", weights_only=True)
    if state["format"] > FORMAT:
        raise DistributedError(
            f"The checkpoint {file} has format {state['format']}, and this fastai_dist reads up to {FORMAT}. "
            "Upgrade it."
        )
    if state["shards"]:
        state["weights"].update(shards.read(file, state["shards"]))
    return state
