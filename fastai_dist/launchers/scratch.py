"""The job's temporary folder, which a cleaner of /tmp may delete while the job runs."""

from pathlib import Path

from ..errors import DistributedError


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


def _access(path: Path) -> tuple[int, int]:
    found = path.lstat()
    return found.st_uid, found.st_mode & 0o777
