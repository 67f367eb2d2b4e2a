"""Retrying with exponential backoff after a transient error of the storage, such as an object store's 503."""

import errno
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from ...errors import DistributedError
from .storage import DamagedFileError, Storage

T = TypeVar("T")
PATIENCE_SECONDS = 60.0  # for which one save or one read is retried
_TRANSIENT = (errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ENOTCONN, errno.EHOSTDOWN, errno.EHOSTUNREACH)
_PERMANENT = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EINVAL, errno.ENOMEM)
_PERMANENT_TYPES = (
    DistributedError,
    DamagedFileError,
    PermissionError,
    FileNotFoundError,
    NotADirectoryError,
    MemoryError,
)


def is_transient(error: Exception, storage: Storage) -> bool:
    """Return whether a retry can help. Drivers raise classes of their own, so at a URL most errors count."""
    number = getattr(error, "errno", None)
    if storage.is_local:
        return number in _TRANSIENT or isinstance(error, ConnectionError | TimeoutError)
    return number not in _PERMANENT and not isinstance(error, _PERMANENT_TYPES)


def retrying(
    func: Callable[[], T], storage: Storage, give_up: threading.Event | None = None, seconds: float | None = None
) -> T:
    """Call `func` until it succeeds, `seconds` have passed since it first failed, or `give_up` is set."""
    deadline = None
    pause = 0.25
    while True:
        try:
            return func()
        except Exception as error:
            deadline = deadline or time.monotonic() + (seconds or PATIENCE_SECONDS)
            is_worth_it = is_transient(error, storage) and time.monotonic() + pause < deadline
            if not is_worth_it or (give_up or threading.Event()).wait(pause):
                raise
        pause = min(2 * pause, 8)
