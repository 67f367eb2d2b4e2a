"""The workers' side of `launch(fn)` from a notebook: an IPython shell whose output on rank 0 goes to the caller's cell.

Rank 0's prints take the same pipe as its displays, which keeps them in order. Other ranks' displays are dropped.
"""

import atexit
import io
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from matplotlib.figure import Figure
from traitlets.config import Config

from ...compat.launch_internals import switch_to_notebook_bars
from ..ranks.output import write_all
from .cell_output import PIPE, Frontend, encode


class _Pipe:
    """Rank 0's end of the pipe to the caller. Its forked children, such as a loader's workers, do not write to it."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_WRONLY)
        self._pid = os.getpid()
        self._lock = threading.RLock()

    def send(self, kind: str, content: Any) -> bool:
        """Send a message, and return True. In a forked child, send nothing and return False."""
        if os.getpid() != self._pid:
            return False
        with self._lock:
            write_all(self._descriptor, encode(kind, content))
        return True


class _Stream(io.RawIOBase):
    """The raw stream under rank 0's `sys.stdout` or `sys.stderr`, which writes to the pipe."""

    def __init__(self, pipe: _Pipe, kind: str, descriptor: int) -> None:
        self.name = f"<{kind}>"
        self._pipe = pipe
        self._kind = kind
        self._descriptor = descriptor

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def write(self, data: Any) -> int:
        if not self._pipe.send(self._kind, bytes(data)):
            write_all(self._descriptor, bytes(data))
        return len(data)


class _Publisher(DisplayPublisher):
    """Sends displays down the pipe, if it has one."""

    pipe: _Pipe | None = None

    def publish(
        self,
        data: Any,
        metadata: Any = None,
        source: Any = None,
        *,
        transient: Any = None,
        update: bool = False,
        **_: Any,
    ) -> None:
        self._send("display", {"data": data, "metadata": metadata, "transient": transient, "update": update})

    def clear_output(self, wait: bool = False) -> None:
        self._send("clear", wait)

    def _send(self, kind: str, content: Any) -> None:
        if self.pipe:
            sys.stdout.flush()
            sys.stderr.flush()
            self.pipe.send(kind, content)


class _Shell(InteractiveShell):
    """A shell that runs no cells. `display` and Matplotlib's inline back end need one to exist."""

    def enable_gui(self, gui: Any = None) -> None:
        """There is no event loop to start."""

    def init_virtualenv(self) -> None:
        """`sys.path` is the caller's already."""


@contextmanager
def cell_context(frontend: Frontend, folder: Path, rank: int) -> Iterator[None]:
    """Run the body as the caller's IPython runs a cell. At its end, the figures that are still open are shown."""
    home = folder / f"ipython-{rank}"
    home.mkdir()
    shell: Any = _Shell.instance(
        config=Config(HistoryManager={"enabled": False}),
        ipython_dir=str(home),
        user_module=sys.modules["__main__"],
        display_pub_class=_Publisher,
    )
    atexit.unregister(shell.atexit_operations)  # it would empty `__main__` before the function's own exit handlers
    if frontend.is_kernel:
        shell.enable_matplotlib("inline")
    if frontend.notebook_bars:
        switch_to_notebook_bars()
    if rank == 0:
        _connect(shell, _Pipe(folder / PIPE))
        _copy_figure_formats(shell, frontend)
    else:
        shell.display_formatter.active_types = ["text/plain"]  # spares the drawing of figures
    try:
        yield
    finally:
        shell.events.trigger("post_execute")


def _connect(shell: Any, pipe: _Pipe) -> None:
    shell.display_pub.pipe = pipe
    for kind, descriptor in (("stdout", 1), ("stderr", 2)):
        buffer = io.BufferedWriter(_Stream(pipe, kind, descriptor))
        setattr(sys, kind, io.TextIOWrapper(buffer, "utf-8", "backslashreplace", line_buffering=True))


def _copy_figure_formats(shell: Any, frontend: Frontend) -> None:
    if not frontend.figure_printers:
        return
    for mime, formatter in shell.display_formatter.formatters.items():
        formatter.pop(Figure, None)
        if mime in frontend.figure_printers:
            formatter.for_type(Figure, frontend.figure_printers[mime])
