"""How the launchers of a job meet before each attempt, and tell each other how it went.

Machine 0 listens at the rendezvous endpoint, and the others call it anew for each attempt. So a launcher that is
late, or that was itself started again, joins like any other, and the death of one closes its line at once. Each
attempt has a new store, which no key of an earlier one can confuse.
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
from ..process.seat import LOOPBACK
from .options import Options

_LARGEST_MESSAGE = 1 << 24


@dataclass
class Outcome:
    """How an attempt went on one machine."""

    code: int
    report: str = ""
    final: bool = False  # this machine will take part in no other attempt


class Cluster(RendezvousHandler):
    def __init__(self, options: Options, check_signals: Callable[[], None]) -> None:
        self._node, self._nodes = options.node_rank, options.nnodes
        self._host, self._port = options.endpoint or (LOOPBACK, 0)
        self._check_signals = check_signals
        self._run_id = uuid.uuid4().hex
        self._lines: dict[int, Connection] = {}
        self._door = self._listen() if self._node == 0 and self._nodes > 1 else None
        self.outcomes: dict[int, Outcome] = {}  # of this attempt, by machine

    def next_rendezvous(self) -> RendezvousInfo:
        self.outcomes = {}
        self._hang_up()
        if self._node == 0:
            address = self._admit()
            store = host_store(address, 0)
            port = store.port
            self._send({"address": address, "port": port, "run": self._run_id})
        else:
            start = self._apply()
            address, port, self._run_id = start["address"], start["port"], start["run"]
            store = connect_store(address, port)
        store.set_timeout(timedelta(seconds=120))
        return RendezvousInfo(store, self._node, self._nodes, RendezvousStoreInfo(address, port))

    def announce(self, outcome: Outcome) -> None:
        self.outcomes[self._node] = outcome
        self._send({"node": self._node, "outcome": asdict(outcome)})

    def listen(self) -> None:
        """Take in the other machines' outcomes. Machine 0 passes them on."""
        for peer, line in list(self._lines.items()):
            try:
                while line.poll():
                    message = _receive(line)
                    self._note(message["node"], Outcome(**message["outcome"]))
            except (EOFError, OSError):
                self._lines.pop(peer).close()
                self.give_up(peer)

    def give_up(self, peer: int | None = None) -> None:
        """Expect no outcome from `peer`, nor from those that we hear through it; by default, from anyone."""
        for node in range(self._nodes):
            if node != self._node and node not in self.outcomes and peer in (None, 0, node):
                lost = node if peer is None else peer
                self._note(node, Outcome(1, f"fastai_dist: the launcher of machine {lost} has died or is cut off.\n"))

    @property
    def complete(self) -> bool:
        return len(self.outcomes) == self._nodes

    def _note(self, node: int, outcome: Outcome) -> None:
        if node not in self.outcomes:
            self.outcomes[node] = outcome
            if self._node == 0:
                self._send({"node": node, "outcome": asdict(outcome)}, skip=node)

    def _send(self, message: dict[str, Any], skip: int | None = None) -> None:
        for peer, line in self._lines.items():
            if peer != skip:
                _tell(line, message)

    def _listen(self) -> socket.socket:
        # Debian gives a machine's own name a loopback address, which is not where the others will call.
        own_name = is_loopback(self._host) and self._host != "localhost" and not self._host.startswith("127.")
        try:
            door = socket.create_server(("" if own_name else resolve(self._host), self._port), backlog=4096)
        except OSError as error:
            raise DistributedError(
                f"Cannot listen at {self._host}:{self._port}: {error.strerror}. "
                "--rdzv-endpoint must name the machine with --node-rank 0, and a port that is free there."
            ) from None
        door.setblocking(False)
        return door

    def _admit(self) -> str:
        """Wait for the other machines, and return the address at which they reach this one."""
        callers: list[Connection] = []
        addresses = {LOOPBACK}

        def missing() -> str:
            with suppress(BlockingIOError):
                while self._door:
                    call = self._door.accept()[0]
                    addresses.add(call.getsockname()[0])
                    callers.append(_connection(call))
            for peer in [peer for peer, line in self._lines.items() if line.poll()]:
                self._lines.pop(peer).close()  # it has hung up
            for line in [line for line in callers if line.poll()]:
                callers.remove(line)
                self._greet(line)
            return ", ".join(str(node) for node in range(1, self._nodes) if node not in self._lines)

        self._wait(missing)
        return min(addresses, key=is_loopback)

    def _greet(self, line: Connection) -> None:
        with suppress(EOFError, OSError, ValueError, TypeError, KeyError):
            hello = _receive(line)
            if hello["nodes"] != self._nodes:
                refusal = (
                    f"This machine has --nnodes {hello['nodes']}, but machine 0 has {self._nodes}. Make them equal."
                )
            elif hello["node"] in self._lines and not self._lines[hello["node"]].poll():
                refusal = f"Another machine has --node-rank {hello['node']} already. Give each machine its own."
            else:
                self._lines[hello["node"]] = line
                return
            _tell(line, {"refusal": refusal})
        line.close()

    def _apply(self) -> dict[str, Any]:
        address, answer = resolve(self._host), {}

        def missing() -> str:
            try:
                if not self._lines:
                    self._lines[0] = _connection(socket.create_connection((address, self._port), timeout=2))
                    self._send({"node": self._node, "nodes": self._nodes})
                if self._lines[0].poll():
                    answer.update(_receive(self._lines[0]))
            except (EOFError, OSError, ValueError):
                self._hang_up()
            return "" if answer else "0 and those that it waits for" if self._lines else "0"

        self._wait(missing)
        if "refusal" in answer:
            raise DistributedError(answer["refusal"])
        return answer

    def _wait(self, missing: Callable[[], str]) -> None:
        start, timeout, warned = time.monotonic(), settings.timeout(), False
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

    def _hang_up(self) -> None:
        while self._lines:
            self._lines.popitem()[1].close()

    def shutdown(self) -> bool:
        self._hang_up()
        if self._door:
            self._door.close()
        return True

    def get_backend(self) -> str:
        return "fastai_dist"

    def get_run_id(self) -> str:
        return self._run_id

    def num_nodes_waiting(self) -> int:
        return 0  # the number of machines is fixed

    def is_closed(self) -> bool:
        return any(outcome.final for outcome in self.outcomes.values())

    def set_closed(self) -> None:
        self.announce(Outcome(1, final=True))


def _connection(call: socket.socket) -> Connection:
    call.setblocking(True)
    call.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return Connection(call.detach())


def _tell(line: Connection, message: dict[str, Any]) -> None:
    with suppress(OSError):
        line.send_bytes(json.dumps(message).encode())


def _receive(line: Connection) -> Any:
    return json.loads(line.recv_bytes(_LARGEST_MESSAGE))
