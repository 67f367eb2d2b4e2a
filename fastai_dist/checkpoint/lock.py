"""`FolderLock`: one job at a time writes to a folder of checkpoints.

Object stores have no locks, and those of shared disks cannot be relied on, so this is a lease. A job writes a file of
its own, and holds the lock if it then finds no other job's. It renews the file while it lives. Ages are taken from the
storage's clock, so the machines' clocks need not agree.
"""

import os
import random
import re
import socket
import threading
import time
import uuid
import zlib
from contextlib import suppress

import psutil

from ..errors import DistributedError
from .storage import Storage

RENEW_SECONDS = 2.0
EXPIRE_SECONDS = 8.0
_NAME = re.compile(r"\.fastai_dist-lock\.(?P<host>.*)\.(?P<machine>[0-9a-f]{8})\.(?P<pid>\d+)\.[0-9a-f]{8}")


def _machine() -> str:
    """The same for processes that can see each other's ids. Containers on one host may not."""
    namespace = os.readlink("/proc/self/ns/pid") if os.path.exists("/proc/self/ns/pid") else ""
    return f"{zlib.crc32(f'{socket.gethostname()} {psutil.boot_time()} {namespace}'.encode()):08x}"


def _has_ended(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True


class FolderLock:
    """This process's claim on a folder."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._machine = _machine()
        self.name = f".fastai_dist-lock.{socket.gethostname()}.{self._machine}.{os.getpid()}.{uuid.uuid4().hex[:8]}"
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="fastai_dist checkpoint lock", daemon=True)

    def acquire(self) -> None:
        """Take the lock, after waiting for a dead job's to expire. Raises if another job is alive."""
        deadline = time.monotonic() + EXPIRE_SECONDS + RENEW_SECONDS
        first_seen: dict[str, float] = {}
        self._storage.make_folder()
        while True:
            is_last_try = time.monotonic() > deadline
            self._storage.touch(self.name)
            others = self._other_claims()
            if not others:
                break
            self._storage.delete(self.name)  # two jobs that start together both step back, for random times
            for claim, renewed in others.items():
                was_renewed = first_seen.setdefault(claim[0], renewed) != renewed
                # A job on another machine may be this one's last attempt, which is about to end.
                if is_last_try or (was_renewed and claim["machine"] == self._machine):
                    raise DistributedError(
                        f"The checkpoint folder {self._storage} is in use by another job: process {claim['pid']} on "
                        f"{claim['host']}. Give each job a folder of its own, or end that one."
                    )
            time.sleep(random.SystemRandom().uniform(0.1, 0.5))
        self._renewer.start()

    def _other_claims(self) -> dict[re.Match[str], float]:
        """When each was last renewed. Those of dead jobs are deleted."""
        claims = {}
        for claim in filter(None, map(_NAME.fullmatch, self._storage.names())):
            if claim[0] == self.name:
                continue
            with suppress(FileNotFoundError):
                renewed = self._storage.modified(claim[0])
                has_expired = self._storage.modified(self.name) - renewed > EXPIRE_SECONDS
                if has_expired or (claim["machine"] == self._machine and _has_ended(int(claim["pid"]))):
                    self._storage.delete(claim[0])
                else:
                    claims[claim] = renewed
        return claims

    def _renew(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            with suppress(Exception):  # a storage that stays out of reach fails the next save, which says so
                if self._storage.exists(self.name):
                    self._storage.touch(self.name)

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
            with suppress(Exception):  # then it expires
                self._storage.delete(self.name)
