"""A launcher's connection to the rendezvous store, and the TCP keepalive by which it notices a lost machine."""

import errno
import json
import socket
import time
from base64 import b64decode, b64encode
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import torch.distributed as dist

from ... import settings
from ...errors import DistributedError
from ...network.addresses import connect_store, listen, own_address, resolve, resolves, serve_store
from ...network.signing import BadSignature, Signer
from ..ranks.launch_options import Machines

T = TypeVar("T")
POLL_SECONDS = 0.05
_LONGEST_SILENCE = 45  # seconds after which a machine that answers nothing is lost
_SHORTEST_SILENCE = 10
_PROBES = 4


class PeerMonitor:
    """An idle connection to another launcher, which breaks when that one exits or its machine vanishes.

    The kernels send and answer the probes, so a launcher that is suspended or starved is not taken for lost.
    """

    def __init__(self, address: str, port: int) -> None:
        self._socket = socket.create_connection((address, port), timeout=5)
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        interval = int(max(_SHORTEST_SILENCE, min(_LONGEST_SILENCE, settings.timeout()))) // (_PROBES + 1)
        for option, value in (("TCP_KEEPIDLE", interval), ("TCP_KEEPINTVL", interval), ("TCP_KEEPCNT", _PROBES)):
            if hasattr(socket, option):
                self._socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)

    def is_broken(self) -> bool:
        """Return whether the other launcher has gone. It never sends data, so anything readable is the end."""
        try:
            self._socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True


class Disconnected(Exception):
    """Raised in the thread of a closed `Endpoint`, to end the call that is running there."""


class Endpoint:
    """One connection to the rendezvous store, which this launcher serves if it is machine 0's.

    A call to a store whose machine has vanished never returns, so all calls are made in the thread of `submit`.
    """

    store: dist.Store
    monitor_socket: socket.socket  # for machine 0's `PeerMonitor`; the kernel completes that connection by itself

    def __init__(self, machines: Machines) -> None:
        self.machines = machines
        self.is_host = False
        self.is_open = False
        self._closed = False
        self._host: PeerMonitor | None = None
        self._thread = ThreadPoolExecutor(1)

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        """Call `function` in this connection's thread."""
        return self._thread.submit(function, *args)

    def pause(self, seconds: float = POLL_SECONDS) -> None:
        """Sleep between two polls. Raises `Disconnected` once the connection is closed."""
        time.sleep(seconds)
        if self._closed:
            raise Disconnected

    def open(self) -> None:
        """Serve the store or connect to it, waiting for as long as it takes."""
        host = self.machines.host
        while not (resolves(host) and (self._serve() or self._connect())):
            self.pause(0.2)
        self.monitor_socket = socket.create_server((own_address(host), 0), backlog=4096)
        self.is_open = True

    def _serve(self) -> bool:
        """Serve the store if this is machine 0, and return whether it is.

        Without a node rank, machine 0 is whichever can listen at the endpoint.
        """
        if self.machines.node_rank:
            return False
        try:
            listener = listen(self.machines.host, self.machines.port)
        except OSError as error:
            if self.machines.node_rank is None and error.errno in (errno.EADDRINUSE, errno.EADDRNOTAVAIL):
                return False
            raise DistributedError(
                f"Cannot listen at {self.machines.endpoint}: {error.strerror}. "
                "--rdzv-endpoint must name the machine with --node-rank 0, and a port that is free there."
            ) from None
        self.store = serve_store(listener)
        self.is_host = True
        return True

    def _connect(self) -> bool:
        try:
            self._host = PeerMonitor(resolve(self.machines.host), self.machines.port)
        except OSError:
            return False
        self.store = connect_store(self.machines.host, self.machines.port)
        return True

    def is_lost(self) -> bool:
        """Return whether machine 0 has gone since this connection was made."""
        return self._host is not None and self._host.is_broken()

    def close(self) -> None:
        """Close the connection. Machine 0 then counts this launcher as lost."""
        self._closed = True
        self._thread.shutdown(wait=False)
        if self.is_open:
            self.monitor_socket.close()

    def set_json(self, key: str, value: Any) -> None:
        """Store `value` as signed JSON."""
        self.store.set(key, _encode(value, key))

    def get_json(self, key: str) -> Any:
        """Return the value at `key`, or None. Raises `BadSignature` if it was signed with another secret."""
        return _decode(self.store.get(key), key) if self.store.check([key]) else None

    def append_json(self, key: str, value: Any) -> None:
        """Add `value` to the list at `key`."""
        self.store.append(key, f" {_encode(value, key)} ")  # type: ignore[attr-defined]

    def get_json_list(self, key: str) -> list[Any]:
        """Return the values that were appended at `key`, in order, skipping any with a bad signature."""
        values = []
        for entry in self.store.get(key).split() if self.store.check([key]) else []:
            with suppress(BadSignature):
                values.append(_decode(entry, key))
        return values


def _encode(value: Any, key: str) -> str:
    return b64encode(Signer().sign(json.dumps(value).encode(), key)).decode()


def _decode(data: bytes, key: str) -> Any:
    try:
        signed = b64decode(data)
    except ValueError:
        signed = b""
    return json.loads(Signer().verified(signed, key))
