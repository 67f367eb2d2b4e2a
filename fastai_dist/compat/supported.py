"""Checks the version of torch and the operating system. Imports nothing heavy, so it can run first."""

import sys
from importlib import metadata

from ..errors import DistributedError

OLDEST_TORCH = (2, 9)
NEWEST_TORCH = (2, 15)  # pyproject.toml has the same range


def check_torch() -> None:
    """Raise an ImportError unless torch is of a supported version. Does not import torch."""
    version = getattr(sys.modules.get("torch"), "__version__", None) or metadata.version("torch")
    major, minor = (int(part) for part in version.split(".")[:2])
    if not OLDEST_TORCH <= (major, minor) <= NEWEST_TORCH:
        oldest, newest = (".".join(map(str, bound)) for bound in (OLDEST_TORCH, NEWEST_TORCH))
        raise ImportError(
            f"fastai_dist works with torch {oldest} to {newest}, and this is torch {version}. "
            f"Run: pip install 'torch=={newest}.*' torchvision"
        )


def check_can_start_ranks() -> None:
    """Raise an error on a system where only one process can train."""
    if sys.platform == "win32":
        raise DistributedError(
            "Ranks cannot be started on Windows. Use WSL 2, or run the script with plain `python`, as one process."
        )


def check_cli() -> None:
    """Exit with one line if the command line could start no job here."""
    try:
        check_can_start_ranks()
        check_torch()
    except (DistributedError, ImportError) as error:
        sys.exit(f"fastai-dist: {error}")
