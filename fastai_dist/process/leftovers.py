"""Exiting from the watchdog's thread, with the tidying up that `os._exit` would skip."""

import multiprocessing
import os
import shutil
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil


def flush_output() -> None:
    """Flush stdout and stderr, unless the main thread is stuck while it holds them."""
    _try_for(0.2, lambda: (sys.stdout.flush(), sys.stderr.flush()))


def exit_now(code: int) -> NoReturn:
    """End this process and its loaders' workers, whatever its main thread is in, and remove their temporary files."""
    try:
        workers = [child.pid for child in multiprocessing.active_children() if child.daemon and child.pid]
        _signal(workers, signal.SIGSTOP)  # so that they make no more files, and the main thread notices nothing
        _try_for(1.5, lambda: _remove_files([*workers, os.getpid()]))
        _signal(workers, signal.SIGKILL)
    finally:
        os._exit(code)


def _remove_files(pids: list[int]) -> None:
    """Remove what torch makes to send batches between these processes, and this one's TemporaryDirectories."""
    for pid in pids:
        for file in Path("/dev/shm").glob(f"torch_{pid}_*"):
            file.unlink(missing_ok=True)
    if len(pids) > 1:
        for listener in psutil.net_connections("unix"):
            folder = Path(str(listener.laddr)).parent
            if listener.pid in pids and listener.fd >= 0 and folder.name.startswith("pymp-"):
                shutil.rmtree(folder, ignore_errors=True)
    weakref.finalize._exitfunc()  # type: ignore[attr-defined]  # noqa: SLF001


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
