"""Resolves addresses, and serves or connects to the key-value store, for ranks and launchers alike."""

import errno
import ipaddress
import os
import re
import socket
import subprocess
from contextlib import suppress
from datetime import timedelta
from functools import cache

import psutil
import torch.distributed as dist

from ..errors import DistributedError

EVERY_INTERFACE = "0.0.0.0"
_STORE_TIMEOUT = timedelta(days=30)  # time limits are the watchdog's business


def resolve(host: str) -> str:
    """Return the IPv4 address at which this machine reaches `host`, which may be the name of a SLURM node."""
    if host == EVERY_INTERFACE:
        return "127.0.0.1"
    with suppress(OSError):
        return socket.gethostbyname(host)
    with suppress(OSError):
        if "SLURM_JOB_ID" in os.environ and (address := _slurm_address(host)):
            return socket.gethostbyname(address)
    raise DistributedError(f"The host {host!r} has no IPv4 address here. Correct MASTER_ADDR (or --rdzv-endpoint).")


@cache
def _slurm_address(node: str) -> str | None:
    """Ask SLURM for the NodeAddr of a node, whose NodeName need not be a host name."""
    with suppress(OSError, subprocess.TimeoutExpired):
        shown = subprocess.run(["scontrol", "show", "node", node], capture_output=True, text=True, timeout=60)
        if found := re.search(r"\bNodeAddr=(\S+)", shown.stdout):
            return found[1]
    return None


def is_loopback(host: str) -> bool:
    """Return whether `host` resolves to a loopback address here."""
    return ipaddress.ip_address(resolve(host)).is_loopback


def resolves(host: str) -> bool:
    """Return whether `host` has an address yet. On Kubernetes, a name appears some time after its pod."""
    with suppress(DistributedError):
        return bool(resolve(host))
    return False


def is_own_name(host: str) -> bool:
    """Return whether `host` means this machine as a whole, and not one of its addresses.

    Such are localhost, 0.0.0.0, and a host name that resolves to loopback here, as on Debian.
    """
    return not host.startswith("127.") and is_loopback(host)


def own_address(peer: str) -> str:
    """Return this machine's address on the route to `peer`."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((resolve(peer), 9))  # sends nothing
        return str(probe.getsockname()[0])


def interface_of(address: str) -> str | None:
    """Return the name of the network interface that has `address`."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    return None


def listen(host: str, port: int) -> socket.socket:
    """Listen where other machines look for `host`, and nowhere else if that is known. Port 0 takes a free one."""
    return socket.create_server(("" if is_own_name(host) else resolve(host), port), backlog=4096)


def serve_store(listener: socket.socket) -> dist.TCPStore:
    """Serve a store on this socket, which it takes over.

    By itself, c10d listens on every interface: https://github.com/pytorch/pytorch/issues/173909
    """
    address, port = listener.getsockname()
    return dist.TCPStore(
        "127.0.0.1" if address == EVERY_INTERFACE else address,
        port,
        is_master=True,
        timeout=_STORE_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def host_store(host: str, port: int) -> dist.TCPStore:
    """Serve the ranks' store at `host`."""
    try:
        return serve_store(listen(host, port))
    except OSError as error:
        fix = "Choose another port" if error.errno == errno.EADDRINUSE else "Name the machine that runs rank 0"
        raise DistributedError(
            f"Cannot listen at {host}:{port}: {error.strerror}. {fix} in MASTER_ADDR and MASTER_PORT "
            "(or --rdzv-endpoint)."
        ) from None


def connect_store(host: str, port: int) -> dist.TCPStore:
    """Connect to a store that is being served."""
    return dist.TCPStore(resolve(host), port, is_master=False, timeout=_STORE_TIMEOUT)
