"""How the ranks find each other: a store, a key prefix that is new for each attempt, and a line to rank 0."""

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
from .seat import LOOPBACK, Seat
from .verdict import name_ranks, warn_after

_START_UP = 10.0  # seconds on top of the timeout: ranks import at different speeds


@dataclass
class Meeting:
    store: dist.Store  # holds this attempt's keys only
    lines: dict[int, socket.socket]  # by rank: rank 0 has one to every rank, the others have one to rank 0
    address: str  # the address at which the other ranks reach this one


def meet(seat: Seat, timeout: float, store: dist.Store | None = None) -> Meeting:
    """Wait for every rank. Pass `store` if the script has made a process group already."""
    if store is not None:
        address = _address_in(store, seat)
    else:
        address = own_address(seat.address)
        if seat.rank == 0 and not seat.hosted:
            store = host_store(seat.address, seat.port)
        else:
            _wait(lambda: None if _listening(seat) else f"rank 0 at {seat.address}:{seat.port}", seat, timeout)
            store = connect_store(seat.address, seat.port)
    lobby = dist.PrefixStore("fastai_dist/lobby", store)
    attempt, lines = _admit(lobby, seat, address, timeout) if seat.rank == 0 else _apply(lobby, seat, timeout)
    return Meeting(dist.PrefixStore(f"fastai_dist/{attempt}", store), lines, address)


def _address_in(store: dist.Store, seat: Seat) -> str:
    store.set(f"fastai_dist/host/{seat.rank}", socket.gethostname())
    hosts = [store.get(f"fastai_dist/host/{rank}").decode() for rank in range(seat.world_size)]
    return (
        LOOPBACK
        if is_loopback(seat.address) and len(set(hosts)) == 1
        else own_address(hosts[0] if is_loopback(seat.address) else seat.address)
    )


def _listening(seat: Seat) -> bool:
    """c10d's own retries fill stderr, so the store is asked only when its port answers."""
    with suppress(OSError), socket.create_connection((seat.address, seat.port), timeout=2):
        return True
    return False


def _wait(missing: Callable[[], str | None], seat: Seat, timeout: float) -> None:
    """Poll until nothing is `missing`."""
    start, warned = time.monotonic(), False
    while who := missing():
        waited = time.monotonic() - start
        text = f"rank {seat.rank} has waited {waited:.0f} s for {who} to join the job"
        if waited > timeout + _START_UP:
            raise DistributedError(
                f"{text}. Check that all {seat.world_size} ranks were started, import fastai_dist, "
                "and have the same MASTER_ADDR and MASTER_PORT."
            )
        if waited > warn_after(timeout) + _START_UP and not warned:
            print(f"fastai_dist: {text}", file=sys.stderr, flush=True)
            warned = True
        time.sleep(min(0.05, 0.002 + waited / 10))


def _admit(lobby: dist.Store, seat: Seat, address: str, timeout: float) -> tuple[str, dict[int, socket.socket]]:
    """Rank 0 answers each rank's ticket. A store can outlive a restart, so an old ticket proves nothing."""
    attempt = uuid.uuid4().hex
    lines: dict[int, socket.socket] = {}
    with socket.create_server((address, 0), backlog=seat.world_size) as door:
        door.setblocking(False)
        invitation = json.dumps([attempt, address, door.getsockname()[1], seat.world_size])

        def missing() -> str | None:
            with suppress(OSError, ValueError):
                while True:
                    line = door.accept()[0]
                    line.settimeout(5)
                    greeting = line.recv(len(attempt) + 8, socket.MSG_WAITALL).decode()
                    if greeting.startswith(attempt):
                        lines[int(greeting[len(attempt) :])] = line
            absent = [rank for rank in range(1, seat.world_size) if rank not in lines]
            for rank in absent:
                if lobby.check([f"ticket/{rank}"]):
                    lobby.set(lobby.get(f"ticket/{rank}").decode(), invitation)
            return name_ranks(absent) if absent else None

        _wait(missing, seat, timeout)
    return attempt, lines


def _apply(lobby: dist.Store, seat: Seat, timeout: float) -> tuple[str, dict[int, socket.socket]]:
    ticket = f"{os.getpid()}-{uuid.uuid4().hex}"
    lobby.set(f"ticket/{seat.rank}", ticket)
    _wait(lambda: None if lobby.check([ticket]) else "rank 0", seat, timeout)
    attempt, address, port, world_size = json.loads(lobby.get(ticket))
    if world_size != seat.world_size:
        raise DistributedError(
            f"Rank {seat.rank} has a world size of {seat.world_size}, but rank 0 has {world_size}. Give every rank "
            "the same WORLD_SIZE, and each job a MASTER_PORT of its own."
        )
    line = socket.create_connection((address, port), timeout=30)
    line.sendall(f"{attempt}{seat.rank:8}".encode())
    return attempt, {0: line}
