"""Files that rank 0 writes and every rank reads.

Nothing here is collective, so rank 0 may save and load alone. When it loads, it keeps the file open and posts which
version it had. Another rank that comes to the same load waits for that post, and then reads that version: from its
own disk if it is there, else from rank 0.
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
from typing import IO, Any
from weakref import WeakKeyDictionary

from .job import Job

_CHUNK = 4 << 20
_MOST_OFFERS = 64
DRAFT_SUFFIX = ".fastai_dist-draft"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write to. What is written there replaces `path` at the end, wholly or not at all."""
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


class _Library:
    """The loads since the ranks last met, and on rank 0 the files that it holds open for them."""

    def __init__(self, job: Job) -> None:
        self.store, self.since = job.store, job.exchanges
        self.loads: Counter[str] = Counter()
        self.offered: dict[str, IO[bytes]] = {}
        self._server: threading.Thread | None = None

    def next_key(self, exchanges: int) -> str:
        """Loads are matched by where in the script they are made, so that those of rank 0 alone shift nothing."""
        if exchanges != self.since:
            self.since, self.loads, self.offered = exchanges, Counter(), {}
        frame: Any = sys._getframe()
        place = hashlib.md5(usedforsecurity=False)
        while frame:
            place.update(f"{frame.f_code.co_name}:{frame.f_lineno}".encode())
            frame = frame.f_back if frame.f_code.co_name != "<module>" else None
        self.loads[place.hexdigest()] += 1
        return f"load/{exchanges}/{place.hexdigest()}/{self.loads[place.hexdigest()]}"

    def offer(self, key: str, path: Path) -> None:
        post = None
        with suppress(OSError):
            self.offered[key] = path.open("rb")
            post = str(path), _version(self.offered[key])
        if len(self.offered) > _MOST_OFFERS:
            self.offered.pop(next(iter(self.offered))).close()
        self.store.set(key, pickle.dumps(post))  # type: ignore[arg-type]
        if self._server is None:
            self._server = threading.Thread(target=self._serve, name="fastai_dist files", daemon=True)
            self._server.start()

    def _serve(self) -> None:
        served = 0
        with suppress(RuntimeError):  # the store has gone: the job is over
            while not _stop.wait(0.02):
                while self.offered and self.store.check([f"wanted/{served + 1}"]):
                    served += 1
                    key, offset = pickle.loads(self.store.get(f"wanted/{served}"))
                    file = self.offered.get(key)
                    self.store.set(f"chunk/{served}", os.pread(file.fileno(), _CHUNK, offset) if file else b"")  # type: ignore[arg-type]

    def fetch(self, job: Job, key: str, size: int, into: IO[bytes]) -> bool:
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


_libraries: WeakKeyDictionary[Job, _Library] = WeakKeyDictionary()
_stop = threading.Event()


def offers(job: Job) -> bool:
    """Whether another rank may yet ask this one for a file."""
    library = _libraries.get(job)
    return library is not None and library.since == job.exchanges and bool(library.offered)


def stop_serving() -> None:
    _stop.set()
    for library in _libraries.values():
        if library._server:
            library._server.join(1)


@contextmanager
def reading(job: Job | None, file: Any) -> Iterator[Any]:
    """Gives what to hand to `torch.load` so that it reads what rank 0 reads at this point of the script."""
    if job is None or not isinstance(file, str | os.PathLike):
        yield file
        return
    path, library = Path(file), _libraries.setdefault(job, _Library(job))
    key = library.next_key(job.exchanges)
    if job.rank == 0:
        library.offer(key, path)
        yield file
        return
    moved_on = f"{job.exchanges + 1}/0"  # rank 0 has come to the next exchange without such a load
    with job.waiting(f"rank 0 to load {path.name}", no_timeout=not job.in_run):
        job.poll(lambda: 0 in job.monitor.ended or job.store.check([key]) or job.store.check([moved_on]))
    theirs, version = (job.store.check([key]) and pickle.loads(job.store.get(key))) or ("", (0, 0, 0))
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
                    fetched = library.fetch(job, key, version[1], copy)
                yield copy if fetched else file
