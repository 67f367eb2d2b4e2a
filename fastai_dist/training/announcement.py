"""The line with which a job's first fit says what is training."""

from fastai.callback.progress import ProgressCallback
from fastai.imports import noop
from fastai.learner import Learner
from fastprogress.fastprogress import ConsoleProgressBar

from ..common.batching import Shares, rank_slice
from ..data.loader import source_for, unwrap
from ..options import Options
from ..process.job import Job


def announce(job: Job, learn: Learner, options: Options) -> bool:
    """Log the ranks, machines, device and batch sizes, on rank 0 in the first fit that logs. Return whether it did."""
    if job.rank or job.is_announced or learn.logger is noop:
        return False
    job.is_announced = True
    machines = len(set(job.nodes))
    where = f"{machines} machine{'s' * (machines > 1)}, {job.backend.device.type}"
    sizes = _batch_sizes(unwrap(learn.dls.train), job.world_size, options.split_batches, options.shares)
    log(learn, f"fastai_dist: {job.world_size} ranks on {where}; {sizes}")
    return True


def _batch_sizes(dl: object, world_size: int, split_batches: bool, shares: Shares = None) -> str:
    source = source_for(dl, 0, world_size, split_batches, training=True)
    size = source.size
    if source.presharded:
        size = world_size * (getattr(dl, "bs", None) or getattr(dl, "batch_size", None) or 0)
    if not size:
        return "each rank takes whole batches of the loader"
    if shares and not source.presharded:
        rows = [len(rank_slice(size, rank, world_size, shares)) for rank in range(world_size)]
        return f"batch sizes {rows} by rank, {size} global"
    least, rest = divmod(size, world_size)
    return f"batch size {f'{least} or {least + 1}' if rest else least} per rank, {size} global"


def log(learn: Learner, text: str) -> None:
    """Give a text to the Learner's logger."""
    # After a fit with a CSVLogger, fastai leaves the logger of the closed progress bar in place, which shows nothing.
    is_stale = isinstance(getattr(learn.logger, "__self__", None), ProgressCallback)
    logger = print if is_stale else learn.logger
    erase_progress_bar(learn)
    try:
        logger(text)
    except Exception:  # a logger of the user's may take only the Recorder's rows of numbers
        print(text)


def erase_progress_bar(learn: Learner) -> None:
    """Erase the console's progress bar, so that the next text begins its own line. The bar's next update redraws it."""
    for callback in learn.cbs:
        bar = vars(callback).get("pbar")
        if isinstance(bar, ConsoleProgressBar) and "mbar" in vars(callback):  # a finished fit leaves only its `pbar`
            print("\r" + " " * bar.max_len, end="\r")
