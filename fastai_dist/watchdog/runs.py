"""A run is a fit or an evaluation that all ranks take part in. One that some ranks leave by an exception ends the job.

The script may catch that exception, and would catch the errors that it causes on the other ranks too. So those are
never raised: the other ranks wait, and the watchdog ends the job with the first error.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from ..errors import PeerError
from .monitor import Monitor
from .stacks import format_error
from .stalls import is_abandoned
from .status import Wait, Waiting

_NEWS_SECONDS = 1.0  # for the watchdog to hear why a connection has closed
_LONGEST_ERROR = 12_000  # characters, since it goes into every heartbeat


def is_lost_connection(error: BaseException) -> bool:
    """Whether the error probably only shows that another rank has gone."""
    lost = isinstance(error, RuntimeError) and any(word in str(error) for word in ("gloo", "NCCL"))
    return lost or isinstance(error, PeerError | dist.DistError)


@contextmanager
def running(monitor: Monitor, what: str, number: int) -> Iterator[None]:
    """Show the run in this rank's status, and any exception that leaves it. `number` is equal on all ranks."""
    status = monitor.status
    outer_runs = status.open_runs
    outer_doing = status.doing
    status.open_runs = [*outer_runs, number]
    status.has_run = True
    status.doing = what
    try:
        yield
    except BaseException as error:
        if is_lost_connection(error) and _is_deserted(monitor):
            wait_for_the_end(monitor, what)
        if not status.failed_run or number <= status.failed_run:  # the other ranks may be in the earliest
            status.error = f"It left {what}, in {status.doing}, with:\n{format_error(error)[-_LONGEST_ERROR:]}"
            status.failed_run = number
        raise
    finally:
        status.open_runs = outer_runs
        status.doing = outer_doing


def _is_deserted(monitor: Monitor) -> bool:
    deadline = time.monotonic() + _NEWS_SECONDS
    monitor.poll(lambda: monitor.ended or time.monotonic() > deadline)
    return any(is_abandoned(monitor.status, run) for run in list(monitor.deserted_runs))


def wait_for_the_end(monitor: Monitor, what: str) -> None:
    """Never return: wait for a rank that has left the run, until the watchdog ends the job."""
    with Waiting(monitor.status, Wait(what)):
        monitor.poll(lambda: False)
