"""`FolderLock`: one job at a time writes to a folder of checkpoints.

Object stores have no locks, and those of shared disks cannot be relied on, so this is a lease. A job writes a claim, a
file of its own, and holds the lock if it then finds no other job's. While it lives, it counts up in that file. A claim
is dead if its count stands still, so no two clocks are ever compared.
"""

import itertools
import os
import random
import re
import socket
import threading
import time
import uuid
import zlib
from contextlib import suppress
from typing import NamedTuple

import psutil

from ..errors import DistributedError
from .storage import Storage

RENEW_SECONDS = 1.5
EXPIRE_SECONDS = 8.0
_CLAIM = re.compile(r"\.fastai_dist-lock\.(?P<host>.*)\.(?P<machine>[0-9a-f]{8})\.(?P<pid>\d+)\.[0-9a-f]{8}")


def _machine() -> str:
    """The same for processes that can see each other's ids. Containers on one host may not."""
    namespace = os.readlink("/proc/self/ns/pid") if os.path.exists("/proc/self/ns/pid") else ""
    return f"{zlib.crc32(f'{socket.gethostname()} {psutil.boot_time()} {namespace}'.encode()):08x}"


def _has_ended(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True


class _Sighting(NamedTuple):
    """What another job's claim holds, and since when by this process's clock."""

    content: bytes
    since: float


class FolderLock:
    """This process's claim on a folder. `name` is its file."""

    def __init__(self, storage: Storage) -> None:
        self.name = ""
        self._storage = storage
        self._machine = _machine()
        self._sightings: dict[str, _Sighting] = {}
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="fastai_dist checkpoint lock", daemon=True)

    def acquire(self) -> None:
        """Take the lock, after waiting for a dead job's to expire. Raises if another job is alive."""
        self._storage.make_folder()
        began = time.monotonic()
        while not self._try_to_claim(began):
            time.sleep(random.SystemRandom().uniform(0.05, 0.3))
        self._renewer.start()

    def _try_to_claim(self, began: float) -> bool:
        if not all([self._clear_if_dead(claim, began) for claim in self._claims()]):
            return False
        self.name = f".fastai_dist-lock.{socket.gethostname()}.{self._machine}.{os.getpid()}.{uuid.uuid4().hex[:8]}"
        self._storage.write(self.name, b"0")
        if all(claim[0] == self.name for claim in self._claims()):
            return True
        self._storage.delete(self.name)  # two jobs that start together both step back, for random times
        return False

    def _claims(self) -> list[re.Match[str]]:
        return list(filter(None, map(_CLAIM.fullmatch, self._storage.names())))

    def _clear_if_dead(self, claim: re.Match[str], began: float) -> bool:
        """Whether the claim is gone now. Raises if its job is alive."""
        name = claim[0]
        is_local = claim["machine"] == self._machine
        asked_at = time.monotonic()
        try:
            now = _Sighting(self._storage.read(name), time.monotonic())
        except FileNotFoundError:
            return True
        last = self._sightings.setdefault(name, now)
        if now.content != last.content:
            # A job on another machine may be this one's previous attempt, which is about to end.
            if is_local or last.since - began > EXPIRE_SECONDS:
                raise DistributedError(
                    f"The checkpoint folder {self._storage} is in use by another job: process {claim['pid']} on "
                    f"{claim['host']}. Give each job a folder of its own, or end that one."
                )
            self._sightings[name] = now
            return False
        is_dead = asked_at - last.since > EXPIRE_SECONDS or (is_local and _has_ended(int(claim["pid"])))
        if is_dead:
            self._storage.delete(name)
        return is_dead

    def _renew(self) -> None:
        for count in itertools.count(1):
            if self._released.wait(RENEW_SECONDS):
                return
            with suppress(Exception):  # a storage that stays out of reach fails the next save, which says so
                if self._storage.exists(self.name):
                    self._storage.write(self.name, str(count).encode())

    def check(self) -> None:
        """Raise unless the lock is still held. A job that was frozen must not write into its successor's folder."""
        if not self._storage.exists(self.name):
            raise DistributedError(
                f"This job no longer holds the checkpoint folder {self._storage}, so it writes nothing more there. "
                "The folder was deleted, or another job took it over while this one did not respond."
            )

    def release(self) -> None:
        """Give the lock up, if it is held."""
        self._released.set()
        if self._renewer.is_alive():
            self._renewer.join()
        if self.name:
            with suppress(Exception):  # then it expires
                self._storage.delete(self.name)
