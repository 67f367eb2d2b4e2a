"""Finding how much host memory this process can still allocate."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from ...common.cgroups import cgroup_folders


def free_bytes(root: Path = Path("/")) -> int:
    """Return the machine's free memory, or less under a container's or a SLURM job's limit, which psutil misses."""
    return min([psutil.virtual_memory().available, *_below_cgroup_limits(root), *_below_address_limit()])


def _below_address_limit() -> Iterator[int]:
    """Yield the room under `ulimit -v`, which some schedulers set."""
    if psutil.LINUX:
        process = psutil.Process()
        limit, _ = process.rlimit(psutil.RLIMIT_AS)
        if limit != psutil.RLIM_INFINITY:
            yield limit - process.memory_info().vms


def _below_cgroup_limits(root: Path) -> Iterator[int]:
    """Yield the room in this process's memory cgroup and in each above it. The page cache counts as room."""
    for folder, version in cgroup_folders("memory", root):
        with suppress(OSError, ValueError):  # it is not mounted here, or has no limit
            limit = int((folder / ("memory.max" if version == 2 else "memory.limit_in_bytes")).read_text())
            used = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
            yield limit - sum(int(used.get(name, 0)) for name in ("anon", "shmem", "total_rss", "total_shmem"))
