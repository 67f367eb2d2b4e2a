"""The job's temporary folder, which a cleaner of /tmp may delete while the job runs."""

import shutil
from contextlib import suppress
from pathlib import Path

from ...errors import DistributedError

_NEARLY_FULL = 1 << 20  # bytes free


class Scratch:
    """A folder that only this user can enter. It must exist when this object is made."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._access = _access(path)

    def restore(self, inner: Path) -> None:
        """Make the folder again if it has gone, and the folder `inner` in it."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _access(self.path) != self._access:  # in a shared /tmp, its name was free for anyone to take
            raise DistributedError(f"{self.path} was deleted, and is now open to another user. Set TMPDIR.")
        inner.mkdir(mode=0o700, exist_ok=True)

    def is_full(self) -> bool:
        """Return whether the folder's disk has next to no room."""
        with suppress(OSError):
            return shutil.disk_usage(self.path).free < _NEARLY_FULL
        return False


def _access(path: Path) -> tuple[int, int]:
    found = path.lstat()
    return found.st_uid, found.st_mode & 0o777
