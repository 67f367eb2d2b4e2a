"""Writing a file so that a failure leaves its old content. Imports nothing heavy, so that launchers can use it."""

import errno
import os
import shutil
import time
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

DRAFT_SUFFIX = ".fastai_dist-draft"
# How a mounted bucket, a network share or a file that is a mount of its own turns down a call that a disk takes.
_REFUSALS = (errno.ENOSYS, errno.ENOTSUP, errno.EINVAL, errno.EPERM, errno.EACCES, errno.EBUSY, errno.EXDEV)
_without_rename: set[Path] = set()  # folders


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
    for old in path.parent.glob(f".*{DRAFT_SUFFIX}"):  # left by a kill
        with suppress(OSError):
            if old.name.startswith(f".{path.name[:100]}.") and time.time() - old.stat().st_mtime > 600:
                old.unlink()
    draft = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:8]}{DRAFT_SUFFIX}")
    try:
        yield draft
        _sync(draft)
        with draft.open("rb") as written:
            if written.read(2) == b"PK" and not zipfile.is_zipfile(written):  # torch 2.9 can miss a failed write
                raise OSError(f"{path} could not be written in full, and is left as it was. Is the disk full?")
        with suppress(OSError):
            draft.chmod(path.stat().st_mode)
    except BaseException:
        _discard(draft)
        raise
    _move(draft, path)


def _sync(file: Path) -> None:
    try:
        with file.open("r+b" if os.name == "nt" else "rb") as opened:  # Windows syncs only what is open for writing
            os.fsync(opened.fileno())
    except OSError as error:
        if error.errno not in _REFUSALS:
            raise


def _move(draft: Path, path: Path) -> None:
    """Rename a complete draft, or else copy it. If that fails too, the draft is kept, and the error names it."""
    try:
        draft.replace(path)
        return
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.ENOTSUP):
            _without_rename.add(path.parent)
    try:
        shutil.copyfile(draft, path)
    except OSError as error:
        raise OSError(error.errno, f"{path} cannot be written ({error.strerror}). Its content is in {draft}") from None
    _discard(draft)


def _discard(draft: Path) -> None:
    try:
        draft.unlink(missing_ok=True)
    except OSError:  # a bucket may be mounted without the right to delete
        with suppress(OSError):
            os.truncate(draft, 0)
