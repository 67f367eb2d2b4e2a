"""Writing a file so that a failure leaves its old content. Imports nothing heavy, so that launchers can use it."""

import os
import time
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

DRAFT_SUFFIX = ".fastai_dist-draft"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write a file atomically: yields a temporary path, which replaces `path` if the block ends without an error."""
    if os.path.exists(path) and not os.path.isfile(path):  # a device or a pipe, which may have no real path
        yield Path(path)
        return
    path = Path(os.path.realpath(path))
    for old in path.parent.glob(f".*{DRAFT_SUFFIX}"):  # left by a kill
        with suppress(OSError):
            if old.name.startswith(f".{path.name[:100]}.") and time.time() - old.stat().st_mtime > 600:
                old.unlink()
    draft = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:8]}{DRAFT_SUFFIX}")
    try:
        yield draft
        with draft.open("rb") as written:
            os.fsync(written.fileno())
            if written.read(2) == b"PK" and not zipfile.is_zipfile(written):  # torch 2.9 can miss a failed write
                raise OSError(f"{path} could not be written in full, and is left as it was. Is the disk full?")
        if path.exists():
            draft.chmod(path.stat().st_mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
