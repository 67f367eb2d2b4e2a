"""How much host memory this process can still take."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil


def free_bytes(root: Path = Path("/")) -> int:
    """What the machine has free, or less if a container or a SLURM job sets a limit, which psutil does not see."""
    return min([psutil.virtual_memory().available, *_below_cgroup_limits(root)])


def _below_cgroup_limits(root: Path) -> Iterator[int]:
    """The room in this process's memory cgroup and in those above it. The page cache counts as room."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in ("", "memory"):  # version 2, and version 1
            continue
        for group in (Path(path), *Path(path).parents):
            folder = root / "sys/fs/cgroup" / controller / str(group).lstrip("/")
            with suppress(OSError, ValueError):  # it is not mounted here, or has no limit
                limit = int((folder / ("memory.limit_in_bytes" if controller else "memory.max")).read_text())
                used = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                yield limit - sum(int(used.get(name, 0)) for name in ("anon", "shmem", "total_rss", "total_shmem"))
