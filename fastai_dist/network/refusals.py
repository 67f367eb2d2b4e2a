"""Reports a rank or a launcher that is refused for having another secret, on its own machine and on the first."""

import re
import socket

import torch.distributed as dist

from .. import settings
from .secret import secret_file

_KEY = "fastai_dist/refused"
_MOST_LINES = 10


def refuse_self(store: dist.Store, port: int) -> str:
    """Tell the job's first machine that this one has another secret, and return the line to exit with."""
    name = _sanitize(socket.gethostname())
    store.append(_KEY, f" {name}")  # type: ignore[attr-defined]
    store.check([_KEY])  # has a reply, so the name has arrived before this process exits
    return _line(name, port)


class RefusalLog:
    """Runs on the first machine, and gives a message once for each machine that was refused.

    Anyone may have written the names, so they decide nothing, and their number and characters are limited.
    """

    def __init__(self, port: int) -> None:
        self._port = port
        self._names: set[str] = set()

    def new_lines(self, store: dist.Store) -> list[str]:
        """Return the messages for the machines that were refused since the last call."""
        written = store.compare_set(_KEY, "", "")  # `get` would wait for the key
        names = set(map(_sanitize, written[-4096:].decode(errors="replace").split()))
        new = sorted(names - self._names)[: _MOST_LINES - len(self._names)]
        self._names.update(new)
        return [_line(name, self._port) for name in new]


def _sanitize(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]", "?", name[:64]) or "?"


def _line(name: str, port: int) -> str:
    return (
        f"a process on {name} is refused: the job at port {port} has another secret. Copy {secret_file()} from the "
        f"job's first machine to the others, or set {settings.SECRET} to the same value on all."
    )
