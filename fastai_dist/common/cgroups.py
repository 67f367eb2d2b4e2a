"""The limits that a container or a scheduler sets through cgroups, which neither torch nor fastai sees."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def cgroup_folders(controller: str, root: Path = Path("/")) -> Iterator[tuple[Path, int]]:
    """Yield the folder and version of this process's cgroup and its ancestors. Some may not be mounted here."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            for group in (Path(path), *Path(path).parents):
                yield mount / str(group).lstrip("/"), 1 if controllers else 2


def visible_cores() -> int:
    """Return the number of cores that this process may be scheduled on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cores(root: Path = Path("/")) -> int:
    """Return `visible_cores`, or the cgroups' CPU quota, rounded up, if that is less."""
    cores = visible_cores()
    for folder, version in cgroup_folders("cpu", root):
        files = ("cpu.max",) if version == 2 else ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        with suppress(OSError, ValueError):  # version 2 has "max" for no quota, and version 1 has -1
            quota, period = (int(word) for name in files for word in (folder / name).read_text().split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores
