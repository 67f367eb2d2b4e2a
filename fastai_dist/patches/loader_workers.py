"""How a loader's workers are started in a rank, and in any process that handles SIGTERM to save a checkpoint."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing import resource_tracker
from multiprocessing.context import BaseContext
from typing import Any

from ..process.state import joined_job


@contextmanager
def starting_workers(loader: Any) -> Iterator[dict[str, Any]]:
    """Prepare for a loader to start its workers, and yield the attributes that replace the loader's own meanwhile.

    A scheduler may send SIGTERM to every process of a job. If this process handles that signal, its workers must
    outlast it, or the fit would fail before the checkpoint is written.
    """
    must_outlast = callable(signal.getsignal(signal.SIGTERM)) and hasattr(signal, "sigwaitinfo")
    if not must_outlast and joined_job() is None:
        yield {}
        return
    method = _start_method(loader.multiprocessing_context)
    values: dict[str, Any] = {"multiprocessing_context": multiprocessing.get_context(method)}
    if not must_outlast:
        yield values
        return
    if method == "spawn":
        resource_tracker.ensure_running()  # its start would unblock the signal
    # Workers inherit the mask, so they are safe while they import, and so are the threads that their imports start.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield {**values, "worker_init_fn": partial(_init_worker, os.getpid(), loader.worker_init_fn)}
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _start_method(context: object) -> str:
    """Return the loader's start method, or else the process's, with spawn in place of forkserver.

    A fork server would not outlast a SIGTERM, and gives every worker the environment of its own start.
    """
    chosen = context.get_start_method() if isinstance(context, BaseContext) else multiprocessing.get_start_method()
    return "fork" if chosen == "fork" else "spawn"


def _init_worker(parent: int, own_init: Callable[[int], None] | None, worker: int) -> None:
    threading.Thread(target=_exit_on_sigterm_from, args=(parent,), daemon=True).start()
    if own_init:
        own_init(worker)


def _exit_on_sigterm_from(parent: int) -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
        pass
    os._exit(0)
