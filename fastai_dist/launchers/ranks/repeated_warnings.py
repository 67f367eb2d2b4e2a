"""Showing a warning once when several ranks give it. Kernels load this file by its path, without the package."""

import hashlib
import os
import warnings
from typing import TextIO


def install(folder: str | None) -> None:
    """Show a warning only if this rank is the first to record it in `folder`. With no folder, show them all."""
    if folder is None:
        return
    rank = os.environ["RANK"]
    show = warnings.showwarning

    def show_if_first(
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: TextIO | None = None,
        line: str | None = None,
    ) -> None:
        identity = ascii((category.__name__, str(message), lineno))  # each kernel has its own file name for a cell
        marker = os.path.join(folder, f"warning-{hashlib.sha256(identity.encode()).hexdigest()}")
        if file is not None or _first_rank(marker, rank) == rank:
            show(message, category, filename, lineno, file, line)

    warnings.showwarning = show_if_first


def _first_rank(marker: str, rank: str) -> str:
    """Return the rank that has made `marker` first. A symlink is created with its content, so exactly one wins."""
    try:
        os.symlink(rank, marker)
    except FileExistsError:
        return os.readlink(marker)
    except OSError:
        pass  # a full disk must not hide a warning
    return rank
