"""Rendezvous: the ranks find the store, agree on a key prefix that is new for each attempt, and connect to rank 0."""

import json
import os
import socket
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch.distributed as dist

from ..errors import DistributedError
from ..network import connect_store, host_store, is_loopback, own_address
from .rank_info import LOOPBACK, RankInfo
from .stalls import name_ranks, warn_after

_START_UP_SECONDS = 10.0  # on top of the timeout: ranks import at different speeds


@dataclass
class RendezvousResult:
    """What a rank holds once all ranks have joined."""

    store: dist.Store  # holds this attempt's keys only
    connections: dict[int, socket.socket]  # by rank: rank 0 has one to every rank, the others one to rank 0
    address: str  # the address at which the other ranks reach this one


def rendezvous(info: RankInfo, timeout: float, store: dist.Store | None = None) -> RendezvousResult:
    """Wait for every rank. Pass `store` if the script has made a process group already."""
    if store is not None:
        address = _address_in(store, info)
    else:
        address = own_address(info.address)
        if info.rank == 0 and not info.launcher_hosts_store:
            store = host_store(info.address, info.port)
        else:
            _wait(lambda: None if _is_listening(info) else f"rank 0 at {info.address}:{info.port}", info, timeout)
            store = connect_store(info.address, info.port)
    handshake = dist.PrefixStore("fastai_dist/handshake", store)
    if info.rank == 0:
        attempt, connections = _accept_ranks(handshake, info, address, timeout)
    else:
        attempt, connections = _connect_to_rank0(handshake, info, timeout)
    return RendezvousResult(dist.PrefixStore(f"fastai_dist/{attempt}", store), connections, address)


def _address_in(store: dist.Store, info: RankInfo) -> str:
    """This rank's address on the route to rank 0, found through a store that the script has made."""
    store.set(f"fastai_dist/host/{info.rank}", socket.gethostname())
    hosts = [store.get(f"fastai_dist/host/{rank}").decode() for rank in range(info.world_size)]
    if not is_loopback(info.address):
        return own_address(info.address)
    return LOOPBACK if len(set(hosts)) == 1 else own_address(hosts[0])


def _is_listening(info: RankInfo) -> bool:
    """Whether the store's port answers. Until it does, c10d's own retries would fill stderr."""
    with suppress(OSError), socket.create_connection((info.address, info.port), timeout=2):
        return True
    return False


def _wait(missing: Callable[[], str | None], info: RankInfo, timeout: float) -> None:
    """Poll until nothing is `missing`."""
    start = time.monotonic()
    warned = False
    while who := missing():
        waited = time.monotonic() - start
        text = f"rank {info.rank} has waited {waited:.0f} s for {who} to join the job"
        if waited > timeout + _START_UP_SECONDS:
            raise DistributedError(
                f"{text}. Check that all {info.world_size} ranks were started, import fastai_dist, "
                "and have the same MASTER_ADDR and MASTER_PORT."
            )
        if waited > warn_after(timeout) + _START_UP_SECONDS and not warned:
            print(f"fastai_dist: {text}", file=sys.stderr, flush=True)
            warned = True
        time.sleep(min(0.05, 0.002 + waited / 10))


def _accept_ranks(
    handshake: dist.Store, info: RankInfo, address: str, timeout: float
) -> tuple[str, dict[int, socket.socket]]:
    """On rank 0: reply to each rank's nonce with a port, and return the attempt's id and the connections made to it.

    torchrun keeps the store's keys across restarts, so a rank counts as present only once it has connected.
    """
    attempt = uuid.uuid4().hex
    connections: dict[int, socket.socket] = {}
    with socket.create_server((address, 0), backlog=info.world_size) as listener:
        listener.setblocking(False)
        reply = json.dumps([attempt, address, listener.getsockname()[1], info.world_size])

        def missing() -> str | None:
            with suppress(OSError, ValueError):
                while True:
                    connection = listener.accept()[0]
                    connection.settimeout(5)
                    hello = connection.recv(len(attempt) + 8, socket.MSG_WAITALL).decode()
                    if hello.startswith(attempt):
                        connections[int(hello[len(attempt) :])] = connection
            absent = [rank for rank in range(1, info.world_size) if rank not in connections]
            for rank in absent:
                if handshake.check([f"nonce/{rank}"]):
                    handshake.set(handshake.get(f"nonce/{rank}").decode(), reply)
            return name_ranks(absent) if absent else None

        _wait(missing, info, timeout)
    return attempt, connections


def _connect_to_rank0(handshake: dist.Store, info: RankInfo, timeout: float) -> tuple[str, dict[int, socket.socket]]:
    """On other ranks: put a nonce in the store, and connect to the port that rank 0 replies with."""
    nonce = f"{os.getpid()}-{uuid.uuid4().hex}"
    handshake.set(f"nonce/{info.rank}", nonce)
    _wait(lambda: None if handshake.check([nonce]) else "rank 0", info, timeout)
    attempt, address, port, world_size = json.loads(handshake.get(nonce))
    if world_size != info.world_size:
        raise DistributedError(
            f"Rank {info.rank} has a world size of {info.world_size}, but rank 0 has {world_size}. Give every rank "
            "the same WORLD_SIZE, and each job a MASTER_PORT of its own."
        )
    connection = socket.create_connection((address, port), timeout=30)
    connection.sendall(f"{attempt}{info.rank:8}".encode())
    return attempt, {0: connection}
