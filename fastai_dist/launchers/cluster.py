"""The rendezvous of a job's launchers before each attempt, and their exchange of results after it.

Machine 0 listens at the rendezvous endpoint, and the others connect anew for each attempt. So a launcher that is
late, or that was itself started again, joins like any other, and the death of one closes its connection at once.
Each attempt has a new store, which no key of an earlier one can confuse.
"""

import json
import socket
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any

from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousInfo, RendezvousStoreInfo

from .. import settings
from ..errors import DistributedError
from ..network import connect_store, host_store, is_loopback, resolve
from ..process.rank_info import LOOPBACK
from .launch_options import LaunchOptions

_LARGEST_MESSAGE = 1 << 24


@dataclass
class NodeResult:
    """How an attempt went on one machine."""

    code: int
    report: str = ""
    final: bool = False  # this machine will take part in no other attempt


class Cluster(RendezvousHandler):
    """One launcher's connections to the job's other launchers, as a torchelastic rendezvous handler."""

    def __init__(self, options: LaunchOptions, check_signals: Callable[[], None]) -> None:
        self._node = options.node_rank
        self._nodes = options.nnodes
        self._host, self._port = options.endpoint or (LOOPBACK, 0)
        self._check_signals = check_signals
        self._run_id = uuid.uuid4().hex
        self._connections: dict[int, Connection] = {}
        self._listener = self._listen() if self._node == 0 and self._nodes > 1 else None
        self.results: dict[int, NodeResult] = {}  # of this attempt, by machine

    def next_rendezvous(self) -> RendezvousInfo:
        """Wait for all machines, and return the new attempt's store."""
        self.results = {}
        self._disconnect()
        if self._node == 0:
            address = self._accept_machines()
            store = host_store(address, 0)
            port = store.port
            self._send({"address": address, "port": port, "run": self._run_id})
        else:
            start = self._connect_to_machine0()
            address = start["address"]
            port = start["port"]
            self._run_id = start["run"]
            store = connect_store(address, port)
        store.set_timeout(timedelta(seconds=120))
        return RendezvousInfo(store, self._node, self._nodes, RendezvousStoreInfo(address, port))

    def announce(self, result: NodeResult) -> None:
        """Tell the other machines this one's result."""
        self.results[self._node] = result
        self._send({"node": self._node, "result": asdict(result)})

    def receive_results(self) -> None:
        """Take in the other machines' results. Machine 0 passes them on."""
        for peer, connection in list(self._connections.items()):
            try:
                while connection.poll():
                    message = _receive(connection)
                    self._record(message["node"], NodeResult(**message["result"]))
            except (EOFError, OSError):
                self._connections.pop(peer).close()
                self.give_up(peer)

    def give_up(self, peer: int | None = None) -> None:
        """Expect no result from `peer`, nor from those that we hear through it; by default, from anyone."""
        for node in range(self._nodes):
            if node != self._node and node not in self.results and peer in (None, 0, node):
                lost = node if peer is None else peer
                self._record(
                    node, NodeResult(1, f"fastai_dist: the launcher of machine {lost} has died or is cut off.\n")
                )

    @property
    def complete(self) -> bool:
        """Whether every machine's result is in."""
        return len(self.results) == self._nodes

    def _record(self, node: int, result: NodeResult) -> None:
        if node not in self.results:
            self.results[node] = result
            if self._node == 0:
                self._send({"node": node, "result": asdict(result)}, skip=node)

    def _send(self, message: dict[str, Any], skip: int | None = None) -> None:
        for peer, connection in self._connections.items():
            if peer != skip:
                _send_to(connection, message)

    def _listen(self) -> socket.socket:
        # Debian gives a machine's own name a loopback address, which is not where the others will connect.
        own_name = is_loopback(self._host) and self._host != "localhost" and not self._host.startswith("127.")
        try:
            listener = socket.create_server(("" if own_name else resolve(self._host), self._port), backlog=4096)
        except OSError as error:
            raise DistributedError(
                f"Cannot listen at {self._host}:{self._port}: {error.strerror}. "
                "--rdzv-endpoint must name the machine with --node-rank 0, and a port that is free there."
            ) from None
        listener.setblocking(False)
        return listener

    def _accept_machines(self) -> str:
        """Wait for the other machines, and return the address at which they reach this one."""
        pending: list[Connection] = []
        addresses = {LOOPBACK}

        def missing() -> str:
            with suppress(BlockingIOError):
                while self._listener:
                    sock = self._listener.accept()[0]
                    addresses.add(sock.getsockname()[0])
                    pending.append(_wrap(sock))
            for peer in [peer for peer, connection in self._connections.items() if connection.poll()]:
                self._connections.pop(peer).close()  # it has disconnected
            for connection in [connection for connection in pending if connection.poll()]:
                pending.remove(connection)
                self._handshake(connection)
            return ", ".join(str(node) for node in range(1, self._nodes) if node not in self._connections)

        self._wait(missing)
        return min(addresses, key=is_loopback)

    def _handshake(self, connection: Connection) -> None:
        """Read a new connection's first message, and keep the connection or refuse it."""
        with suppress(EOFError, OSError, ValueError, TypeError, KeyError):
            hello = _receive(connection)
            if hello["nodes"] != self._nodes:
                refusal = (
                    f"This machine has --nnodes {hello['nodes']}, but machine 0 has {self._nodes}. Make them equal."
                )
            elif hello["node"] in self._connections and not self._connections[hello["node"]].poll():
                refusal = f"Another machine has --node-rank {hello['node']} already. Give each machine its own."
            else:
                self._connections[hello["node"]] = connection
                return
            _send_to(connection, {"refusal": refusal})
        connection.close()

    def _connect_to_machine0(self) -> dict[str, Any]:
        """Connect until machine 0 answers, and return the store's address and port and the run's id."""
        address = resolve(self._host)
        answer: dict[str, Any] = {}

        def missing() -> str:
            try:
                if not self._connections:
                    self._connections[0] = _wrap(socket.create_connection((address, self._port), timeout=2))
                    self._send({"node": self._node, "nodes": self._nodes})
                if self._connections[0].poll():
                    answer.update(_receive(self._connections[0]))
            except (EOFError, OSError, ValueError):
                self._disconnect()
            if answer:
                return ""
            return "0 and those that it waits for" if self._connections else "0"

        self._wait(missing)
        if "refusal" in answer:
            raise DistributedError(answer["refusal"])
        return answer

    def _wait(self, missing: Callable[[], str]) -> None:
        """Poll until no machine is `missing`."""
        start = time.monotonic()
        timeout = settings.timeout()
        warned = False
        while who := missing():
            self._check_signals()
            waited = time.monotonic() - start
            text = f"Machine {self._node} has waited {waited:.0f} s at {self._host}:{self._port} for machine {who}."
            if waited > timeout + 10:
                raise DistributedError(
                    f"{text} Start the launcher on all {self._nodes} machines, with the same --rdzv-endpoint."
                )
            if waited > 60 and not warned:
                print(f"fastai_dist: {text}", file=sys.stderr, flush=True)
                warned = True
            time.sleep(0.05)

    def _disconnect(self) -> None:
        while self._connections:
            self._connections.popitem()[1].close()

    def shutdown(self) -> bool:
        """Close all sockets."""
        self._disconnect()
        if self._listener:
            self._listener.close()
        return True

    def get_backend(self) -> str:
        return "fastai_dist"

    def get_run_id(self) -> str:
        return self._run_id

    def num_nodes_waiting(self) -> int:
        return 0  # the number of machines is fixed

    def is_closed(self) -> bool:
        """Whether some machine will take part in no further attempt."""
        return any(result.final for result in self.results.values())

    def set_closed(self) -> None:
        self.announce(NodeResult(1, final=True))


def _wrap(sock: socket.socket) -> Connection:
    sock.setblocking(True)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return Connection(sock.detach())


def _send_to(connection: Connection, message: dict[str, Any]) -> None:
    with suppress(OSError):
        connection.send_bytes(json.dumps(message).encode())


def _receive(connection: Connection) -> Any:
    return json.loads(connection.recv_bytes(_LARGEST_MESSAGE))
