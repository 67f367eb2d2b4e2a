"""The environment variables that this package reads, and the files through which a rank reports to our launcher.

Imports nothing heavy, so that the CLI can use it.
"""

import math
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .errors import DistributedError

DEVICE = "FASTAI_DIST_DEVICE"
TIMEOUT = "FASTAI_DIST_TIMEOUT"
SECRET = "FASTAI_DIST_SECRET"
TRUST_NETWORK = "FASTAI_DIST_TRUST_NETWORK"
DEVICES = ("cpu", "cuda", "xla")
DEFAULT_TIMEOUT = 1800.0

# Between our own processes; not for users.
REPORT_FILE = "_FASTAI_DIST_REPORT"  # where our launcher wants the reason for a failure
SAVING_MARK = ".saving-"  # follows that name in the files of `saving`
JOINED_RANK = "_FASTAI_DIST_JOINED"  # tells a rank's children that the RANK they inherit is not theirs
FOLLOWER_EXIT_CODE = 75  # a healthy rank that ends because another failed


def timeout() -> float:
    """Return the seconds that ranks wait for a stuck one before the job is ended."""
    text = os.environ.get(TIMEOUT) or str(DEFAULT_TIMEOUT)
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise DistributedError(f"{TIMEOUT}={text!r} is not a positive number. Give it in seconds, as in {TIMEOUT}=600.")


def device() -> str | None:
    """Return the kind of device that the user asked for, if any."""
    name = os.environ.get(DEVICE, "").strip().lower()
    if name and name not in DEVICES:
        raise DistributedError(f"{DEVICE}={name!r} is not a device. Set it to one of {', '.join(DEVICES)}.")
    return name or None


def trusts_network() -> bool:
    """Return whether the user wants the job to run without a secret."""
    text = os.environ.get(TRUST_NETWORK, "").strip()
    if text not in ("", "0", "1"):
        raise DistributedError(f"{TRUST_NETWORK}={text!r} is not 0 or 1. Set it to 1 to run without a secret.")
    return text == "1"


def write_failure_report(text: str) -> bool:
    """Give our launcher the reason for a failure; only the first is kept. Return False under any other launcher."""
    path = os.environ.get(REPORT_FILE)
    if not path:
        return False
    temporary = Path(f"{path}.{os.getpid()}")
    with suppress(OSError):
        temporary.write_text(text, encoding="utf-8", errors="replace")
        os.link(temporary, path)
    return os.path.exists(path)


@contextmanager
def saving() -> Iterator[None]:
    """Tell our launcher that this rank writes a checkpoint or waits for one, so that it is given the time."""
    report = os.environ.get(REPORT_FILE)
    marker = Path(f"{report}{SAVING_MARK}{uuid.uuid4().hex}")
    with suppress(OSError):
        if report:
            marker.touch()
    try:
        yield
    finally:
        with suppress(OSError):
            marker.unlink()


@contextmanager
def patched_environ(**values: str) -> Iterator[None]:
    """Set environment variables for a while, then put back exactly what was there."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
