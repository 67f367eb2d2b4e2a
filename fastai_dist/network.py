"""Addresses and the key-value store, for ranks and launchers alike."""

import errno
import ipaddress
import socket
from datetime import timedelta

import psutil
import torch.distributed as dist

from .errors import DistributedError

_STORE_TIMEOUT = timedelta(days=30)  # time limits are the watchdog's business


def resolve(host: str) -> str:
    """The IPv4 address of `host`."""
    try:
        return socket.gethostbyname(host)
    except OSError:
        raise DistributedError(
            f"The host {host!r} has no IPv4 address here. Correct MASTER_ADDR (or --rdzv-endpoint)."
        ) from None


def is_loopback(host: str) -> bool:
    """Whether `host` resolves to a loopback address here."""
    return ipaddress.ip_address(resolve(host)).is_loopback


def own_address(peer: str) -> str:
    """This machine's address on the route to `peer`."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((resolve(peer), 9))  # sends nothing
        return str(probe.getsockname()[0])


def interface_of(address: str) -> str | None:
    """The name of the network interface that has `address`."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    return None


def host_store(host: str, port: int) -> dist.TCPStore:
    """Serve a store at this address only: by itself, c10d listens on every interface. Port 0 takes a free one."""
    address = resolve(host)
    try:
        listener = socket.create_server((address, port), backlog=4096)
    except OSError as error:
        fix = "Choose another port" if error.errno == errno.EADDRINUSE else "Name the machine that runs rank 0"
        raise DistributedError(
            f"Cannot listen at {host}:{port}: {error.strerror}. {fix} in MASTER_ADDR and MASTER_PORT "
            "(or --rdzv-endpoint)."
        ) from None
    port = listener.getsockname()[1]
    return dist.TCPStore(
        address,
        port,
        is_master=True,
        timeout=_STORE_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def connect_store(host: str, port: int) -> dist.TCPStore:
    """Connect to a store that is being served."""
    return dist.TCPStore(resolve(host), port, is_master=False, timeout=_STORE_TIMEOUT)
