"""The calling notebook's side of `launch(fn)`: showing what rank 0 prints and displays in the running cell."""

import base64
import codecs
import os
import pickle
import sys
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ...compat.launch_internals import uses_notebook_bars
from ..ranks.output import LineBuffer

PIPE = "display"  # the named pipe in the call's folder that rank 0 writes to
_WIDGET = "application/vnd.jupyter.widget-view+json"  # it would refer to a model that the browser never got


class _Origin(Enum):
    RANK_0 = auto()
    LAUNCHER = auto()  # the other ranks, and whatever bypasses rank 0's `sys.stdout` and `sys.stderr`


@dataclass(frozen=True)
class Frontend:
    """How the caller's IPython shows things. The workers do the same."""

    is_kernel: bool  # as opposed to IPython in a terminal
    notebook_bars: bool
    figure_printers: dict[str, Any]  # by MIME type; empty until the caller has drawn a figure or chosen a format


def find_frontend() -> Frontend | None:
    """Describe the IPython that this process runs in, or return None if there is none."""
    shell = _shell()
    if shell is None:
        return None
    is_kernel = hasattr(shell, "kernel")
    printers = {
        mime: formatter.type_printers[Figure]
        for mime, formatter in shell.display_formatter.formatters.items()
        if Figure in formatter.type_printers
    }
    return Frontend(is_kernel, is_kernel and uses_notebook_bars(), printers)


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def encode(kind: str, content: Any) -> bytes:
    """Encode a message for `CellOutput` as one line, so that one cut short by an interrupt spoils no other."""
    return b"\n" + base64.b64encode(pickle.dumps((kind, content))) + b"\n"


class _TextOutput:
    """Writes UTF-8 that arrives in pieces, from several sources, to `sys.stdout` or `sys.stderr`."""

    def __init__(self, name: str) -> None:
        self._stream = getattr(sys, name)
        self._decoders = {source: codecs.getincrementaldecoder("utf-8")("replace") for source in _Origin}
        self._flush = not hasattr(_shell(), "kernel")  # a kernel flushes by itself, at a rate that Jupyter accepts
        self._unfinished: _Origin | None = None  # whose line the cursor is in

    def feed(self, source: _Origin, data: bytes) -> None:
        """Write the characters that `data` completes. Two sources never share a line."""
        text = self._decoders[source].decode(data)
        if not text or self._stream is None:
            return
        if self._unfinished not in (None, source):
            text = "\n" + text
        self._unfinished = None if text.endswith("\n") else source
        print(text, end="", file=self._stream, flush=self._flush)


class CellOutput:
    """Makes the pipe in `folder`, and shows the messages that are read from its `descriptor`."""

    def __init__(self, folder: Path) -> None:
        os.mkfifo(folder / PIPE)
        self.descriptor = os.open(folder / PIPE, os.O_RDWR | os.O_NONBLOCK)  # as a writer too, so that it never ends
        self._buffer = LineBuffer()
        self._streams = {name: _TextOutput(name) for name in ("stdout", "stderr")}

    def feed(self, data: bytes) -> None:
        """Show the messages that `data` completes."""
        for line in self._buffer.feed(data).split():
            try:
                message = pickle.loads(base64.b64decode(line))
            except Exception:
                continue  # an interrupt has cut it short
            self._show(*message)

    def feed_text(self, name: str, data: bytes) -> None:
        """Show a piece of the launcher's "stdout" or "stderr"."""
        self._streams[name].feed(_Origin.LAUNCHER, data)

    def close(self) -> None:
        """Close the pipe."""
        os.close(self.descriptor)

    def _show(self, kind: str, content: Any) -> None:
        if kind == "display":
            content["data"].pop(_WIDGET, None)
            _shell().display_pub.publish(**content)
        elif kind == "clear":
            _shell().display_pub.clear_output(wait=content)
        else:
            self._streams[kind].feed(_Origin.RANK_0, content)
