"""The TCP connection between two ranks' watchdogs: signed JSON messages, and an error if the other machine is lost."""

import errno
import json
import socket
import struct
import threading
from contextlib import suppress
from typing import Any

from ..network.signing import Signer

_LENGTH = struct.Struct("!I")
_SEND_SECONDS = 2.0
_MOST_UNANSWERED = 3  # heartbeats
_UNREACHABLE = (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN, errno.ENETDOWN)


def lost_after(timeout: float) -> int:
    """Return the seconds after which a machine whose kernel does not answer counts as lost."""
    return int(min(60, max(10, timeout)))


class Connection:
    """This rank's end of a connection to `peer`.

    A machine that loses power closes nothing, so the kernel is asked to fail the connection when data or keep-alive
    probes go unacknowledged. The kernel of a rank that is only stopped or busy still acknowledges them.
    """

    def __init__(self, connected: socket.socket, rank: int, peer: int, timeout: float) -> None:
        self.socket = connected
        self.address = ""
        with suppress(OSError):  # the peer has died already, which `receive` will show
            self.address = connected.getpeername()[0]
        self.is_unreachable = False  # it failed for want of an answer, and was not closed
        self._rank = rank
        self._peer = peer
        self._signer = Signer("watchdog")
        self._lock = threading.Lock()
        self._unread = b""
        self._sent = 0
        self._received = 0
        self._unanswered = 0

        connected.settimeout(_SEND_SECONDS)
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        seconds = lost_after(timeout)
        options = {
            "TCP_NODELAY": 1,
            "TCP_USER_TIMEOUT": 1000 * seconds,
            "TCP_KEEPIDLE": seconds // 2,
            "TCP_KEEPINTVL": seconds // 10,
            "TCP_KEEPCNT": 5,
        }
        for name, value in options.items():
            if hasattr(socket, name):  # macOS lacks some
                connected.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def send(self, message: dict[str, Any]) -> None:
        """Send a message. A failure shows in `receive`."""
        with self._lock:
            self._sent += 1
            signed = self._signer.sign(json.dumps(message).encode(), f"{self._rank}/{self._peer}/{self._sent}")
            try:
                self.socket.sendall(_LENGTH.pack(len(signed)) + signed)
            except OSError as error:
                self.is_unreachable |= error.errno in _UNREACHABLE

    def send_heartbeat(self, message: dict[str, Any]) -> None:
        """Like `send`, but not to a peer that reads nothing: a full buffer would pass for a lost machine."""
        if self._unanswered < _MOST_UNANSWERED:
            self._unanswered += 1
            self.send(message)

    def receive(self) -> list[dict[str, Any]] | None:
        """Return the messages that have arrived, or None if the connection has closed or failed.

        Call it only when the socket is readable.
        """
        try:
            data = self.socket.recv(1 << 20)
        except OSError as error:
            self.is_unreachable |= error.errno in _UNREACHABLE
            return None
        if not data:
            return None
        self._unanswered = 0
        self._unread += data
        messages = []
        while len(self._unread) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._unread)[0]
            if len(self._unread) < end:
                break
            signed = self._unread[_LENGTH.size : end]
            self._unread = self._unread[end:]
            self._received += 1
            messages.append(json.loads(self._signer.verified(signed, f"{self._peer}/{self._rank}/{self._received}")))
        return messages
