"""Trying again after an error of the storage that may pass, such as an object store's 503."""

import errno
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from ...errors import DistributedError
from .storage import Damaged, Storage

T = TypeVar("T")
PATIENCE_SECONDS = 60.0  # with one save or one read
_PASSING = (errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ENOTCONN, errno.EHOSTDOWN, errno.EHOSTUNREACH)
_LASTING = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EINVAL, errno.ENOMEM)
_ANSWERS = (DistributedError, Damaged, PermissionError, FileNotFoundError, NotADirectoryError, MemoryError)


def may_pass(error: Exception, storage: Storage) -> bool:
    """Whether trying again can help. Drivers raise classes of their own, so at a URL most errors count."""
    number = getattr(error, "errno", None)
    if storage.is_local:
        return number in _PASSING or isinstance(error, ConnectionError | TimeoutError)
    return number not in _LASTING and not isinstance(error, _ANSWERS)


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
            is_worth_it = may_pass(error, storage) and time.monotonic() + pause < deadline
            if not is_worth_it or (give_up or threading.Event()).wait(pause):
                raise
        pause = min(2 * pause, 8)
