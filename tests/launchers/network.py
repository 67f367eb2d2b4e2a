"""Machines that share neither a network stack nor a host name, on a switch that leads nowhere else. Needs root."""

import subprocess
import uuid
from pathlib import Path

from tests.launchers.jobs import write

OWN_INTERFACE = {"GLOO_SOCKET_IFNAME": None, "OMP_NUM_THREADS": "1"}  # variables for a job that spans the machines


def address(node: int) -> str:
    return f"192.0.2.{node + 1}"  # a range that is reserved for examples


def _ip(words: str) -> None:
    subprocess.run(["ip", *words.split()], check=True)


class Network:
    """The machines host0, host1 and so on. As on Debian, each knows its own name as 127.0.1.1."""

    def __init__(self, folder: Path, size: int) -> None:
        self._folder = folder
        self._switch = f"fastai-dist-{uuid.uuid4().hex[:8]}"
        self._names = [f"{self._switch}-{node}" for node in range(size)]

    def __enter__(self) -> "Network":
        _ip(f"netns add {self._switch}")
        _ip(f"-n {self._switch} link add switch up type bridge")
        for node, name in enumerate(self._names):
            _ip(f"netns add {name}")
            _ip(f"-n {name} link add cable type veth peer name port{node} netns {self._switch}")
            for words in (f"addr add {address(node)}/24 dev cable", "link set cable up", "link set lo up"):
                _ip(f"-n {name} {words}")
            _ip(f"-n {self._switch} link set port{node} up")
            self.plug(node)
            known = {"127.0.1.1" if other == node else address(other): other for other in range(len(self._names))}
            lines = ["127.0.0.1 localhost", *(f"{number} host{other}" for number, other in known.items())]
            write(self.hosts(node), "\n".join(lines) + "\n")
        write(self._folder / "nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\n")  # no name server
        return self

    def __exit__(self, *_) -> None:
        for name in (*self._names, self._switch):
            _ip(f"netns delete {name}")

    def hosts(self, node: int) -> Path:
        """The machine's /etc/hosts."""
        return self._folder / f"hosts-{node}"

    def on(self, node: int) -> list[str]:
        """The words that run a command on a machine."""
        files = {self.hosts(node): "hosts", self._folder / "nsswitch.conf": "nsswitch.conf"}
        mounts = " && ".join(f"mount --bind {file} /etc/{name}" for file, name in files.items())
        shell = f'hostname host{node} && {mounts} && exec "$@"'
        enter = "nsenter", f"--net=/run/netns/{self._names[node]}"  # `ip netns exec` hides the cgroups from SLURM
        return [*enter, "unshare", "--uts", "--mount", "sh", "-c", shell, "sh"]

    def unplug(self, node: int) -> None:
        """From now on nothing comes from the machine, not even the close of a connection, as after a loss of power."""
        _ip(f"-n {self._switch} link set port{node} nomaster")

    def plug(self, node: int) -> None:
        _ip(f"-n {self._switch} link set port{node} master switch")
