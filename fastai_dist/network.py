"""Addresses and the key-value store, for ranks and launchers alike."""

import errno
import ipaddress
import socket
from contextlib import suppress
from datetime import timedelta

import psutil
import torch.distributed as dist

from .errors import DistributedError

TRUST_NOTICE = (
    "this job spans machines and has no secret, so it trusts its network: anyone who can reach its ports can run "
    "code in it. Give every machine the same FASTAI_DIST_SECRET."
)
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


def resolves(host: str) -> bool:
    """Whether `host` has an address yet. On Kubernetes, a name appears some time after its pod."""
    with suppress(DistributedError):
        return bool(resolve(host))
    return False


def is_own_name(host: str) -> bool:
    """Whether `host` is a name that stands for loopback here and for this machine elsewhere, as on Debian."""
    return host.partition(".")[0] not in ("localhost", "127") and is_loopback(host)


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


def listen(host: str, port: int) -> socket.socket:
    """Listen where other machines look for `host`, and nowhere else if that is known. Port 0 takes a free one."""
    return socket.create_server(("" if is_own_name(host) else resolve(host), port), backlog=4096)


def serve_store(listener: socket.socket) -> dist.TCPStore:
    """Serve a store on this socket, which it takes over. By itself, c10d listens on every interface."""
    address, port = listener.getsockname()
    return dist.TCPStore(
        "127.0.0.1" if address == "0.0.0.0" else address,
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
