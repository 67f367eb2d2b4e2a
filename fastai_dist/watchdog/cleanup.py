"""Removing the files that a rank would leave if the watchdog ends it, or if it exits while its loaders' workers run."""

import multiprocessing.util
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil

from ..compat.stdlib_internals import multiprocessing_folder, run_finalizers


def flush_output() -> None:
    """Flush stdout and stderr, unless the main thread is stuck while it holds them."""
    _try_for(0.2, lambda: (sys.stdout.flush(), sys.stderr.flush()))


def exit_now(code: int) -> NoReturn:
    """End this process and its loaders' workers, whatever its main thread is in, and remove their temporary files."""
    try:
        workers = _workers()
        _signal(workers, signal.SIGSTOP)  # so that they make no more files, and the main thread notices nothing
        _try_for(1.5, lambda: _remove_files(workers))
        _signal(workers, signal.SIGKILL)
    finally:
        os._exit(code)


def remove_worker_folders_at_exit() -> None:
    """Remove the loader workers' temporary folders at exit, when multiprocessing terminates those that still run."""
    for folder in _worker_folders(_workers()):
        # With a negative priority, it runs after the workers have ended.
        multiprocessing.util.Finalize(None, shutil.rmtree, (folder,), {"ignore_errors": True}, exitpriority=-1)


def _workers() -> list[int]:
    return [child.pid for child in multiprocessing.active_children() if child.daemon and child.pid]


def _worker_folders(workers: list[int]) -> set[str]:
    """Return the folders that these workers have made for the sockets through which they send batches."""
    folders = set()
    with suppress(psutil.Error):
        sockets = psutil.net_connections("unix") if workers else []
        folders = {os.path.dirname(str(socket.laddr)) for socket in sockets if socket.pid in workers}
    return {
        folder for folder in folders if Path(folder).name.startswith("pymp-") and folder != multiprocessing_folder()
    }


def _remove_files(workers: list[int]) -> None:
    """Remove what torch makes to send batches between processes, and this one's TemporaryDirectories."""
    for pid in (*workers, os.getpid()):
        for file in Path("/dev/shm").glob(f"torch_{pid}_*"):
            file.unlink(missing_ok=True)
    for folder in _worker_folders(workers):
        shutil.rmtree(folder, ignore_errors=True)
    if (own := multiprocessing_folder()) and multiprocessing.parent_process() is None:  # else it may be the parent's
        shutil.rmtree(own, ignore_errors=True)
    run_finalizers()


def _signal(pids: list[int], number: int) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)


def _try_for(seconds: float, func: Callable[[], object]) -> None:
    """Call `func` on a thread of its own, since it may block on a lock or a disk, and ignore how it ends."""

    def call() -> None:
        with suppress(Exception):
            func()

    with suppress(RuntimeError):  # no thread can start while the interpreter shuts down
        thread = threading.Thread(target=call, daemon=True)
        thread.start()
        thread.join(seconds)
