"""How many worker processes a rank starts for a loader."""

from fastai.data.load import DataLoader

from ..common.cgroups import usable_cores
from ..compat.fastai_internals import worker_settings
from ..process.state import current_job


def worker_count(dl: DataLoader) -> int:
    """How many workers this rank starts for a loader. With `nprocs`, it was made before there were other ranks."""
    settings = worker_settings(dl)
    count: int = settings.num_workers
    job = current_job()
    if job is None or count != getattr(settings, "workers_by_default", None):
        return count
    return min(count, max(1, usable_cores() // job.nodes.count(job.node_rank)))
