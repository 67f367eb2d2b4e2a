"""A lock that lets one job at a time write to a folder of checkpoints.

Object stores have no locks, and those of shared disks cannot be relied on, so this is a lease. A job writes a claim, an
empty file of its own, and holds the lock if it then finds no other job's. As a heartbeat, it counts up in that file's
name: a mounted bucket may cache a file's content and size, but not a listing. A claim is dead if its count stands
still, so no two clocks are ever compared.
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
from typing import NamedTuple

import psutil

from ...errors import DistributedError
from .storage import Storage

RENEW_SECONDS = 1.5
EXPIRE_SECONDS = 8.0
_FILE = re.compile(
    r"(?P<claim>\.fastai_dist-lock\.(?P<host>.*)\.(?P<machine>[0-9a-f]{8})\.(?P<pid>\d+)\.[0-9a-f]{8})(-(?P<count>\d+))?"
)
_dead: set[str] = set()  # claims, whose files stay where deleting is not allowed


def _machine() -> str:
    """Return an id that is equal for processes that share a pid namespace. Containers on one host may not."""
    namespace = os.readlink("/proc/self/ns/pid") if os.path.exists("/proc/self/ns/pid") else ""
    return f"{zlib.crc32(f'{socket.gethostname()} {psutil.boot_time()} {namespace}'.encode()):08x}"


def _has_ended(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True


class _Heartbeat(NamedTuple):
    """The count last seen in another job's claim, and when it was first seen, by this process's clock."""

    number: int
    since: float


def _claims(storage: Storage) -> dict[str, list[re.Match[str]]]:
    """Return the parsed file names of each claim in the folder."""
    found: dict[str, list[re.Match[str]]] = {}
    for file in filter(None, map(_FILE.fullmatch, storage.names())):
        if file["claim"] not in _dead:
            found.setdefault(file["claim"], []).append(file)
    return found


def is_claimed(storage: Storage, claim: str) -> bool:
    """Return whether the folder has a file of this claim."""
    return claim in _claims(storage)


class FolderLock:
    """This process's claim on a folder. The names of its files begin with `name`."""

    def __init__(self, storage: Storage) -> None:
        self.name = ""
        self._storage = storage
        self._machine = _machine()
        self._heartbeats: dict[str, _Heartbeat] = {}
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
        self._clear(self.name)  # left by an attempt that failed
        asked_at = time.monotonic()
        if not all([self._clear_if_dead(files, began, asked_at) for files in _claims(self._storage).values()]):
            return False
        self.name = f".fastai_dist-lock.{socket.gethostname()}.{self._machine}.{os.getpid()}.{uuid.uuid4().hex[:8]}"
        self._storage.write(f"{self.name}-0", b"")
        if _claims(self._storage).keys() <= {self.name}:
            return True
        self._clear(self.name)  # two jobs that start together both step back, for random times
        return False

    def _clear(self, claim: str) -> None:
        if claim:
            try:
                for file in _claims(self._storage).get(claim, ()):
                    self._storage.delete(file[0])
            except Exception:  # then it expires
                _dead.add(claim)

    def _clear_if_dead(self, files: list[re.Match[str]], began: float, asked_at: float) -> bool:
        """Delete another job's claim if that job is dead, and return whether it was. Raises if it is alive."""
        claim = files[0]
        is_local = claim["machine"] == self._machine
        now = _Heartbeat(max(int(file["count"] or 0) for file in files), time.monotonic())
        last = self._heartbeats.setdefault(claim["claim"], now)
        if now.number != last.number:
            # A job on another machine may be this one's previous attempt, which is about to end.
            if is_local or last.since - began > EXPIRE_SECONDS:
                raise DistributedError(
                    f"The checkpoint folder {self._storage} is in use by another job: process {claim['pid']} on "
                    f"{claim['host']}. Give each job a folder of its own, or end that one."
                )
            self._heartbeats[claim["claim"]] = now
            return False
        is_dead = asked_at - last.since > EXPIRE_SECONDS or (is_local and _has_ended(int(claim["pid"])))
        if is_dead:
            self._clear(claim["claim"])
        return is_dead

    def _renew(self) -> None:
        """Renew the lease until it is released. The previous file stays for a round, so every listing shows one."""
        storage = None
        for count in itertools.count(1):
            if self._released.wait(RENEW_SECONDS):
                return
            try:
                storage = storage or self._storage.with_own_connection()
                if files := sorted(_claims(storage).get(self.name, ()), key=lambda file: int(file["count"])):
                    for file in files[:-1]:  # first, so that they do not pile up where deleting is not allowed
                        storage.delete(file[0])
                    storage.write(f"{self.name}-{count}", b"")
            except Exception:  # a storage that stays out of reach fails the next save, which says so
                storage = None

    def check(self) -> None:
        """Raise unless the lock is still held. A job that was frozen must not write into its successor's folder."""
        if not is_claimed(self._storage, self.name):
            raise DistributedError(
                f"This job no longer holds the checkpoint folder {self._storage}, so it writes nothing more there. "
                "The folder was deleted, or another job took it over while this one did not respond."
            )

    def release(self) -> None:
        """Give the lock up, if it is held."""
        self._released.set()
        if self._renewer.is_alive():
            self._renewer.join()
        self._clear(self.name)
