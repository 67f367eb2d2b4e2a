"""Ends the job when only some ranks leave a run with an exception. A run is a fit or an evaluation on all ranks.

The script may catch that exception, and would catch the errors that it causes on the other ranks too. So those are
never raised: the other ranks wait, and the watchdog ends the job with the first error.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from ..errors import PeerError
from .monitor import Monitor
from .stacks import format_error
from .stalls import is_abandoned
from .status import Wait, Waiting

_REPORT_SECONDS = 1.0  # for the watchdog to hear why a connection has closed
_LONGEST_ERROR = 12_000  # characters, since it goes into every heartbeat


def is_lost_connection(error: BaseException) -> bool:
    """Return whether the error probably only shows that another rank has gone."""
    lost = isinstance(error, RuntimeError) and any(word in str(error) for word in ("gloo", "NCCL"))
    return lost or isinstance(error, PeerError | dist.DistError)


@contextmanager
def running(monitor: Monitor, what: str, number: int) -> Iterator[None]:
    """Record the run in this rank's status, and any exception that leaves it. `number` is equal on all ranks."""
    status = monitor.status
    outer_runs = status.open_runs
    outer_activity = status.activity
    status.open_runs = [*outer_runs, number]
    status.has_run = True
    status.activity = what
    try:
        yield
    except BaseException as error:
        if is_lost_connection(error) and _peer_left_with_error(monitor):
            wait_for_abort(monitor, what)
        if not status.failed_run or number <= status.failed_run:  # the other ranks may be in the earliest
            status.error = f"It left {what}, in {status.activity}, with:\n{format_error(error)[-_LONGEST_ERROR:]}"
            status.failed_run = number
        raise
    finally:
        status.open_runs = outer_runs
        status.activity = outer_activity


def _peer_left_with_error(monitor: Monitor) -> bool:
    monitor.poll(lambda: monitor.ended, _REPORT_SECONDS)
    return any(is_abandoned(monitor.status, run) for run in list(monitor.failed_runs))


def wait_for_abort(monitor: Monitor, what: str) -> None:
    """Block until the watchdog ends the job, because a rank has left the run with an exception."""
    with Waiting(monitor.status, Wait(what)):
        monitor.poll(lambda: False)
