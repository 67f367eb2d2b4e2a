"""The private name of `tempfile` that a forked rank needs."""

import tempfile
from pathlib import Path


def renew(folder: tempfile.TemporaryDirectory[str], parent: Path) -> None:
    """Have the object stand for a new, empty folder in `parent`. This process will not delete the old one."""
    folder._finalizer.detach()  # type: ignore[attr-defined]
    tempfile.TemporaryDirectory.__init__(folder, dir=parent)
