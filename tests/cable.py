"""Two machines for the harness's forked ranks: network namespaces, joined by a cable that can be cut. Needs root."""

import ctypes
import subprocess
import sys
import uuid

import cloudpickle

from tests.harness import Processes

ADDRESSES = "192.0.2.1", "192.0.2.2"  # reserved for examples
_CLONE_NEWNET = 0x40000000


def _ip(words):
    subprocess.run(["ip", *words.split()], check=True)


class Cable:
    def __enter__(self):
        self.names = [f"fastai-dist-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]
        for name in self.names:
            _ip(f"netns add {name}")
        _ip(f"-n {self.names[0]} link add cable type veth peer name cable netns {self.names[1]}")
        for name, address in zip(self.names, ADDRESSES):
            for words in (f"addr add {address}/24 dev cable", "link set cable up", "link set lo up"):
                _ip(f"-n {name} {words}")
        return self

    def __exit__(self, *_):
        for name in self.names:
            _ip(f"netns delete {name}")

    @staticmethod
    def machine_of(rank, n):
        return rank // -(-n // 2)

    def start(self, scenario, n, folder=None, env=None, imports=True):
        """Start `n` ranks, the first half of them on machine 0."""
        paths = [f"/run/netns/{self.names[self.machine_of(rank, n)]}" for rank in range(n)]
        cloudpickle.register_pickle_by_value(sys.modules[scenario.__module__])  # its import might join the job

        def on_own_machine(w):
            with open(paths[w.rank]) as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0
            if imports:
                __import__("fastai_dist")
            return scenario(w)

        variables = {"MASTER_ADDR": ADDRESSES[0], "GLOO_SOCKET_IFNAME": "", **(env or {})}
        return Processes(on_own_machine, n, folder, variables, imports=False, machines=2)

    def cut(self, machine):
        """From now on the machine sends nothing, not even the close of a connection, as after a loss of power."""
        _ip(f"-n {self.names[machine]} addr flush dev cable")
