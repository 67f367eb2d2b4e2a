"""Files that rank 0 writes and every rank reads.

Nothing here is collective, so rank 0 may save and load alone. When it loads, it keeps the file open and announces in
the store which version it had. Another rank that comes to the same load waits for that, and then reads that version:
from its own disk if it is there, else from rank 0.
"""

import hashlib
import os
import pickle
import sys
import tempfile
import threading
import time
import uuid
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import IO, Any
from weakref import WeakKeyDictionary

from .job import Job

_CHUNK = 4 << 20
_MOST_OPEN_FILES = 64
DRAFT_SUFFIX = ".fastai_dist-draft"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write a file atomically: yields a temporary path, which replaces `path` if the block ends without an error."""
    path = Path(os.path.realpath(path))
    if path.exists() and not path.is_file():  # a device or a pipe
        yield path
        return
    for old in path.parent.glob(f".*{DRAFT_SUFFIX}"):  # left by a kill
        with suppress(OSError):
            if old.name.startswith(f".{path.name[:100]}.") and time.time() - old.stat().st_mtime > 600:
                old.unlink()
    draft = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:8]}{DRAFT_SUFFIX}")
    try:
        yield draft
        with draft.open("rb") as written:
            os.fsync(written.fileno())
            if written.read(2) == b"PK" and not zipfile.is_zipfile(written):  # torch 2.9 can miss a failed write
                raise OSError(f"{path} could not be written in full, and is left as it was. Is the disk full?")
        if path.exists():
            draft.chmod(path.stat().st_mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _version(file: IO[bytes]) -> tuple[int, int, int]:
    stat = os.fstat(file.fileno())
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


class _FileServer:
    """Sends the files that rank 0 has loaded to other ranks, through the store. It forgets them at each exchange."""

    def __init__(self, job: Job) -> None:
        self.store = job.store
        self.exchanges = job.exchanges
        self.loads: Counter[str] = Counter()  # by call site
        self.open_files: dict[str, IO[bytes]] = {}
        self._thread: threading.Thread | None = None

    def next_key(self, exchanges: int) -> str:
        """The store key for the load being made. It names the call site, so loads of rank 0 alone shift nothing."""
        if exchanges != self.exchanges:
            self.exchanges = exchanges
            self.loads = Counter()
            self.open_files = {}
        frame: FrameType | None = sys._getframe()  # noqa: SLF001
        call_site = hashlib.md5(usedforsecurity=False)
        while frame:
            call_site.update(f"{frame.f_code.co_name}:{frame.f_lineno}".encode())
            frame = frame.f_back if frame.f_code.co_name != "<module>" else None
        self.loads[call_site.hexdigest()] += 1
        return f"load/{exchanges}/{call_site.hexdigest()}/{self.loads[call_site.hexdigest()]}"

    def publish(self, key: str, path: Path) -> None:
        """On rank 0: hold `path` open, and announce its version under `key`."""
        announcement = None
        with suppress(OSError):
            self.open_files[key] = path.open("rb")
            announcement = str(path), _version(self.open_files[key])
        if len(self.open_files) > _MOST_OPEN_FILES:
            self.open_files.pop(next(iter(self.open_files))).close()
        self.store.set(key, pickle.dumps(announcement))  # type: ignore[arg-type]
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="fastai_dist files", daemon=True)
            self._thread.start()

    def join(self) -> None:
        """Wait for the serving thread, which `stop_serving` has told to stop."""
        if self._thread:
            self._thread.join(1)

    def _serve(self) -> None:
        served = 0
        with suppress(RuntimeError):  # the store has gone: the job is over
            while not _stop.wait(0.02):
                while self.open_files and self.store.check([f"wanted/{served + 1}"]):
                    served += 1
                    key, offset = pickle.loads(self.store.get(f"wanted/{served}"))
                    file = self.open_files.get(key)
                    self.store.set(f"chunk/{served}", os.pread(file.fileno(), _CHUNK, offset) if file else b"")  # type: ignore[arg-type]

    def fetch(self, job: Job, key: str, size: int, into: IO[bytes]) -> bool:
        """On other ranks: copy the file published under `key`. Returns False if rank 0 no longer has it."""
        while into.tell() < size:
            number = self.store.add("wanted", 1)
            self.store.set(f"wanted/{number}", pickle.dumps((key, into.tell())))  # type: ignore[arg-type]
            job.poll(lambda: self.store.check([f"chunk/{number}"]))  # noqa: B023 - called at once
            written = into.write(self.store.get(f"chunk/{number}"))
            self.store.delete_key(f"chunk/{number}")
            if not written:
                return False
        into.seek(0)
        return True


_servers: WeakKeyDictionary[Job, _FileServer] = WeakKeyDictionary()
_stop = threading.Event()


def is_serving(job: Job) -> bool:
    """Whether another rank may yet ask this one for a file."""
    server = _servers.get(job)
    return server is not None and server.exchanges == job.exchanges and bool(server.open_files)


def stop_serving() -> None:
    """Stop the threads that send files, before the interpreter shuts down."""
    _stop.set()
    for server in _servers.values():
        server.join()


@contextmanager
def reading(job: Job | None, file: Any) -> Iterator[Any]:
    """Yield what to hand to `torch.load` so that it reads what rank 0 reads at this point of the script."""
    if job is None or not isinstance(file, str | os.PathLike):
        yield file
        return
    path = Path(file)
    server = _servers.setdefault(job, _FileServer(job))
    key = server.next_key(job.exchanges)
    if job.rank == 0:
        server.publish(key, path)
        yield file
        return
    moved_on = f"{job.exchanges + 1}/0"  # rank 0 has come to the next exchange without such a load
    with job.waiting(f"rank 0 to load {path.name}", no_timeout=not job.in_run):
        job.poll(lambda: 0 in job.monitor.ended or job.store.check([key]) or job.store.check([moved_on]))
    announcement = pickle.loads(job.store.get(key)) if job.store.check([key]) else None
    theirs, version = announcement or ("", (0, 0, 0))
    elsewhere = job.node_rank != job.nodes[0] or not path.exists()
    if theirs != str(path) and not (Path(theirs).name == path.name and elsewhere):
        yield file  # a file of this rank's own
        return
    with tempfile.TemporaryFile() as copy:
        own = None
        with suppress(OSError):
            own = path.open("rb")
        with own or copy as candidate:
            if own and _version(own) == version:
                yield candidate
            else:
                with job.waiting(f"rank 0 to send {path.name}"):
                    fetched = server.fetch(job, key, version[1], copy)
                yield copy if fetched else file
