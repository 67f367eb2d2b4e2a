"""The socket between the caller and one worker, and the messages that pass over it.

In each call, the caller sends a `CallRequest` and the buffers that the worker asks for. The worker answers `READY`, and
later its `CallOutcome`; meanwhile it may be sent a `Position` to stop at. Last, each sends `LEAVE`.
"""

import pickle
import select
import socket
import struct
from typing import Any, NamedTuple

import numpy as np

from ..errors import PackedError
from ..launchers.transfer.caller_state import PickledCall
from ..process.rank_info import RankInfo

_LENGTH = struct.Struct("!Q")
READY = "ready"  # from a worker that has loaded the call
LEAVE = "leave"  # from the caller, once all ranks have ended the call; and in reply


class CallRequest(NamedTuple):
    """A call. The worker replies with the digests of the buffers that it lacks, and is sent those."""

    environment: dict[str, str]
    folder: str
    pickled: PickledCall
    buffers: list[tuple[bytes, int]]  # the digest and the size of each that `pickled` refers to
    info: RankInfo
    gpu: int | None
    over_gloo: bool
    threads: int


class CallOutcome(NamedTuple):
    """How a worker's call has ended. It takes the place of READY if the call cannot be loaded."""

    raised: PackedError | None = None
    warnings: tuple[str, ...] = ()


class Channel:
    """One end of a socket pair. Only the two processes hold it, so nothing is signed."""

    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected
        self._poller = select.poll()
        self._poller.register(connected, select.POLLIN)

    def has_message(self) -> bool:
        """Return whether `receive` would not block. It is quick enough to call in every batch."""
        return bool(self._poller.poll(0))

    def send(self, message: object) -> None:
        """Send a picklable message."""
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self.socket.sendall(_LENGTH.pack(len(data)) + data)

    def receive(self) -> Any:
        """Wait for a message. Raises EOFError if the other end has closed."""
        (size,) = _LENGTH.unpack(self.receive_buffer(_LENGTH.size).data)
        return pickle.loads(self.receive_buffer(size).data)

    def receive_buffer(self, size: int) -> np.ndarray:
        """Wait for `size` raw bytes, and return them."""
        buffer = np.empty(size, np.uint8)
        rest = buffer.data
        while len(rest):
            if not (count := self.socket.recv_into(rest)):
                raise EOFError
            rest = rest[count:]
        return buffer
