"""Rendezvous: the ranks find the store, agree on a key prefix that is new for each attempt, and connect to rank 0."""

import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, replace

import torch.distributed as dist

from ..common.clock import AwakeClock
from ..errors import DistributedError
from ..network.addresses import (
    EVERY_INTERFACE,
    connect_store,
    host_store,
    is_loopback,
    is_own_name,
    own_address,
    resolve,
    resolves,
)
from ..network.refusals import RefusalLog, refuse_self
from ..network.signed_store import SignedStore
from ..network.signing import BadSignature, Signer
from ..watchdog.stalls import name_ranks, warn_after
from .rank_info import LOOPBACK, RankInfo

_START_UP_SECONDS = 10.0  # on top of the timeout: ranks import at different speeds
_LONGEST_POLL = 5.0  # a longer gap between two polls means that the job was suspended
_SCOPE = "handshake"  # of the signatures, before the job has an id
_GREETING = "rank 0"
_FIELD_BYTES = 16  # of a rank's number or an IPv4 address, on a connection


@dataclass
class RendezvousResult:
    """What a rank holds once all ranks have joined."""

    store: dist.Store  # holds this attempt's keys only
    connections: dict[int, socket.socket]  # by rank: rank 0 has one to every rank, the others one to rank 0
    address: str  # the address at which the other ranks reach this one


def rendezvous(info: RankInfo, timeout: float, store: dist.Store | None = None) -> RendezvousResult:
    """Connect to the store and wait for every rank. Pass `store` if the script has made a process group already."""
    name = f"the host {info.address!r}, which has no IPv4 address here,"
    _wait(lambda: None if resolves(info.address) else name, info, timeout, warning_seconds=0)
    if info.one_machine and is_own_name(info.address):
        info = replace(info, address=resolve(info.address))  # no reason to listen on every interface
    elif info.launcher == "torchrun" and not info.one_machine and info.rank == 0 and is_loopback(info.address):
        info = replace(info, address=EVERY_INTERFACE)  # as torchrun's store listens, which the others have reached
    if store is not None:
        info = replace(info, address=_first_machine(store, info))
    elif info.rank == 0 and not info.launcher_hosts_store:
        store = host_store(info.address, info.port)
    else:
        store = _connect_to_store(info, timeout)
    handshake = dist.PrefixStore("fastai_dist/handshake", store)
    attempt, connections, address = (_connect_to_rank0 if info.rank else _accept_ranks)(handshake, info, timeout)
    return RendezvousResult(dist.PrefixStore(f"fastai_dist/{attempt}", store), connections, address)


def _first_machine(store: dist.Store, info: RankInfo) -> str:
    """Return the name of rank 0's machine, found through a store that the script has made."""
    store.set(f"fastai_dist/host/{info.rank}", socket.gethostname())
    hosts = [store.get(f"fastai_dist/host/{rank}").decode() for rank in range(info.world_size)]
    if not is_loopback(info.address):
        return info.address
    if len(set(hosts)) == 1:
        return LOOPBACK
    return info.address if hosts[info.rank] == hosts[0] and is_own_name(info.address) else hosts[0]


def _connect_to_store(info: RankInfo, timeout: float) -> dist.Store:
    """Connect to the store, in a thread: if what listens at the port is not a store, c10d never returns."""
    rank0 = f"rank 0 at {info.address}:{info.port}"
    _wait(lambda: None if _is_listening(info) else rank0, info, timeout)
    store: Future[dist.Store] = Future()

    def connect() -> None:
        try:
            store.set_result(connect_store(info.address, info.port))
        except Exception as error:
            store.set_exception(error)

    threading.Thread(target=connect, name="fastai_dist store", daemon=True).start()
    unanswered = f"{rank0}, a port that another program may have,"
    _wait(lambda: None if wait([store], 0.05).done else unanswered, info, timeout)
    return store.result()


def _is_listening(info: RankInfo) -> bool:
    """Return whether the store's port answers. Until it does, c10d's own retries would fill stderr."""
    with suppress(OSError, DistributedError), socket.create_connection((resolve(info.address), info.port), timeout=2):
        return True
    return False


def _wait(
    missing: Callable[[], str | None], info: RankInfo, timeout: float, warning_seconds: float | None = None
) -> None:
    """Poll until `missing()` returns None. Until then it names what is waited for, for the warning and the error."""
    warning_seconds = warn_after(timeout) if warning_seconds is None else warning_seconds
    clock = AwakeClock(_LONGEST_POLL)
    warned = False
    while who := missing():
        waited = clock.now()
        text = f"rank {info.rank} has waited {waited:.0f} s for {who} to join the job"
        if waited > timeout + _START_UP_SECONDS:
            raise DistributedError(
                f"{text}. Check that all {info.world_size} ranks were started, import fastai_dist, "
                "and have the same secret, the same MASTER_PORT, and a MASTER_ADDR that all can reach."
            )
        if waited > warning_seconds + _START_UP_SECONDS and not warned:
            print(f"fastai_dist: {text}", file=sys.stderr, flush=True)
            warned = True
        time.sleep(min(0.05, 0.002 + waited / 10))


def _field(value: object, attempt: str) -> bytes:
    """Sign `value`, padded to a fixed length, so that reading it takes nothing that follows on the connection."""
    return Signer().sign(str(value).ljust(_FIELD_BYTES).encode(), attempt)


def _accept_ranks(handshake: dist.Store, info: RankInfo, timeout: float) -> tuple[str, dict[int, socket.socket], str]:
    """On rank 0: reply to each rank's nonce with a port. Returns the attempt's id, the connections, and our address.

    torchrun keeps the store's keys across restarts, so a rank counts as present only once it has connected. If this
    machine knows its own name as loopback, it learns its address from the connections of the others.
    """
    attempt = uuid.uuid4().hex
    address = "" if is_own_name(info.address) else own_address(info.address)
    hello_bytes = len(_field(0, attempt))
    connections: dict[int, socket.socket] = {}
    pending: dict[socket.socket, bytes] = {}  # what each new connection has sent so far
    refusals = RefusalLog(info.port)
    signed = SignedStore(handshake, Signer(_SCOPE))

    def read_hello(connection: socket.socket) -> None:
        with suppress(OSError, BadSignature):
            try:
                data = connection.recv(hello_bytes - len(pending[connection]), socket.MSG_DONTWAIT)
            except BlockingIOError:
                return
            pending[connection] += data
            if data and len(pending[connection]) < hello_bytes:
                return
            connections[int(Signer().verified(pending[connection], attempt))] = connection
        del pending[connection]
        if connection not in connections.values():
            connection.close()

    with socket.create_server((address, 0), backlog=4096) as listener:
        listener.setblocking(False)
        reply = attempt, address, listener.getsockname()[1], info.world_size
        signed.set(_GREETING, None)

        def missing() -> str | None:
            with suppress(OSError):
                while True:
                    pending[listener.accept()[0]] = b""
            for connection in list(pending):
                read_hello(connection)
            for line in refusals.new_lines(handshake):
                print(f"fastai_dist: {line}", file=sys.stderr, flush=True)
            absent = [rank for rank in range(1, info.world_size) if rank not in connections]
            for rank in absent:
                with suppress(BadSignature):
                    if handshake.check([f"nonce/{rank}"]):
                        signed.set(signed.get(f"nonce/{rank}")[0], reply)
            return name_ranks(absent) if absent else None

        _wait(missing, info, timeout)
    for stray in pending:
        stray.close()
    if not address:
        address = min((connection.getsockname()[0] for connection in connections.values()), key=is_loopback)
        for connection in connections.values():
            with suppress(OSError):  # the watchdog names a rank that has died since
                connection.sendall(_field(address, attempt))
    return attempt, connections, address


def _connect_to_rank0(
    handshake: dist.Store, info: RankInfo, timeout: float
) -> tuple[str, dict[int, socket.socket], str]:
    """On other ranks: put a nonce in the store, and connect to the port that rank 0 replies with."""
    signed = SignedStore(handshake, Signer(_SCOPE))
    _wait(lambda: None if handshake.check([_GREETING]) else "rank 0", info, timeout)
    try:
        signed.get(_GREETING)
    except BadSignature:  # no nonce has been written yet, so the job is not disturbed
        raise SystemExit(f"fastai_dist: {refuse_self(handshake, info.port)}") from None
    nonce = f"{os.getpid()}-{uuid.uuid4().hex}"
    signed.set(f"nonce/{info.rank}", nonce)
    _wait(lambda: None if handshake.check([nonce]) else "rank 0", info, timeout)
    attempt, address, port, world_size = signed.get(nonce)[0]
    if world_size != info.world_size:
        raise DistributedError(
            f"Rank {info.rank} has a world size of {info.world_size}, but rank 0 has {world_size}. Give every rank "
            "the same WORLD_SIZE, and each job a MASTER_PORT of its own."
        )
    connection = socket.create_connection((address or resolve(info.address), port), timeout=30)
    connection.sendall(_field(info.rank, attempt))
    connection.settimeout(None)
    if not address:
        address = _receive_address(connection, attempt, info, timeout)
    return attempt, {0: connection}, own_address(address)


def _receive_address(connection: socket.socket, attempt: str, info: RankInfo, timeout: float) -> str:
    """Wait for rank 0 to send its address, which it does once all ranks have connected."""
    size = len(_field("", attempt))

    def missing() -> str | None:
        with suppress(BlockingIOError):
            if len(connection.recv(size, socket.MSG_PEEK | socket.MSG_DONTWAIT)) in (0, size):
                return None
        return "the other ranks"

    _wait(missing, info, timeout)
    if not (data := connection.recv(size)):
        raise DistributedError(f"Rank 0 ended while rank {info.rank} was joining the job. Its output says why.")
    return Signer().verified(data, attempt).decode().strip()
