"""Atomic file writes: a failure leaves the old content. Imports nothing heavy, so that launchers can use it."""

import errno
import os
import shutil
import time
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

TEMPORARY_SUFFIX = ".fastai_dist-draft"
# The errors with which a mounted bucket, a network share or a bind-mounted file refuses an fsync.
_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EINVAL, errno.EPERM, errno.EACCES, errno.EBUSY, errno.EXDEV)
_without_rename: set[Path] = set()  # folders whose file system cannot rename


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write a file atomically: yields a temporary path, which replaces `path` if the block ends without an error.

    Where the file system does not allow that, the file is written in place.
    """
    if os.path.exists(path) and not os.path.isfile(path):  # a device or a pipe, which may have no real path
        yield Path(path)
        return
    path = Path(os.path.realpath(path))
    if path.parent in _without_rename or (path.exists() and not os.access(path.parent, os.W_OK)):
        yield path
        return
    for old in path.parent.glob(f".*{TEMPORARY_SUFFIX}"):  # left by a kill
        with suppress(OSError):
            if old.name.startswith(f".{path.name[:100]}.") and time.time() - old.stat().st_mtime > 600:
                old.unlink()
    temporary = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:8]}{TEMPORARY_SUFFIX}")
    try:
        yield temporary
        _sync(temporary)
        with temporary.open("rb") as written:
            if written.read(2) == b"PK" and not zipfile.is_zipfile(written):  # torch 2.9 can miss a failed write
                raise OSError(f"{path} could not be written in full, and is left as it was. Is the disk full?")
        with suppress(OSError):
            temporary.chmod(path.stat().st_mode)
    except BaseException:
        _discard(temporary)
        raise
    _move(temporary, path)


def _sync(file: Path) -> None:
    try:
        with file.open("r+b" if os.name == "nt" else "rb") as opened:  # Windows syncs only what is open for writing
            os.fsync(opened.fileno())
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def _move(temporary: Path, path: Path) -> None:
    """Rename a complete temporary file, or else copy it. If that fails too, keep it, and name it in the error."""
    try:
        temporary.replace(path)
        return
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.ENOTSUP):
            _without_rename.add(path.parent)
    try:
        shutil.copyfile(temporary, path)
    except OSError as error:
        message = f"{path} cannot be written ({error.strerror}). Its content is in {temporary}"
        raise OSError(error.errno, message) from None
    _discard(temporary)


def _discard(temporary: Path) -> None:
    try:
        temporary.unlink(missing_ok=True)
    except OSError:  # a bucket may be mounted without the right to delete
        with suppress(OSError):
            os.truncate(temporary, 0)
