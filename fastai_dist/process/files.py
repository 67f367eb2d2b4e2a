"""Lets every rank load a file that only rank 0 has saved, with or without a shared disk.

Nothing here is collective, so rank 0 may save and load alone. When it loads, it keeps the file open and announces in
the store which version it had. Another rank that comes to the same load waits for that. If it asks for the same path,
or for one that it gave to a save that rank 0 made, it reads rank 0's version: from its own disk if it is there, else
from rank 0. Any other path is a file of that rank's own.
"""

import os
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import IO, Any, NamedTuple
from weakref import WeakKeyDictionary

from ..common.digest import digest_text
from ..errors import DistributedError
from ..network.signing import BadSignature
from .job import Job

_CHUNK = 4 << 20
_MOST_OPEN_FILES = 64
_MOST_SAVES = 256  # paths that are remembered
_FIRST_FRAMES = ("<module>", "run_on_this_rank")  # the stacks of the ranks are alike from there on
_LOADS_ALONE = "The ranks have taken different paths: one loads a file in mid-fit, and rank 0 does not. Load it on all."


class _Version(NamedTuple):
    """Identifies a file: it differs from that of any other, and from what the same path held before."""

    inode: int
    size: int
    modified: int


def _version(file: Path | int) -> _Version | None:
    with suppress(OSError):
        stat = os.stat(file)
        return _Version(stat.st_ino, stat.st_size, stat.st_mtime_ns)
    return None


class _Save(NamedTuple):
    """A call that saved to some path. Only rank 0 wrote."""

    key: str  # equal on all ranks, even if they gave different paths, as they do in `lr_find`
    before: _Version | None  # what this rank had at that path then


class _Announcement(NamedTuple):
    """What rank 0 puts in the store when it loads a file."""

    path: str  # as it was given
    absolute: str
    version: _Version | None
    saved: dict[str, _Version | None]  # what it has of each save, by key


class _FileServer:
    """Sends the files that rank 0 has loaded to other ranks, through the store.

    It forgets them after each of the job's store collectives, by when every rank has made its loads.
    """

    def __init__(self, job: Job) -> None:
        self.store = job.store
        self.signed_store = job.signed_store
        self.sequence_number = job.sequence_number
        self.calls: Counter[str] = Counter()  # by call site
        self.saves: dict[Path, _Save] = {}  # the latest to each absolute path
        self.open_files: dict[_Version | None, IO[bytes]] = {}
        self.has_published = False
        self._thread: threading.Thread | None = None
        self._stop = threading.Event()

    def next_key(self, sequence_number: int) -> str:
        """Return the store key for this save or load. It names the call site, so a call by rank 0 alone shifts none."""
        if sequence_number != self.sequence_number:
            self.sequence_number = sequence_number
            self.calls = Counter()
            self.open_files = {}
            self.has_published = False
        frame: FrameType | None = sys._getframe()  # noqa: SLF001
        lines = []
        while frame:
            lines.append(f"{frame.f_code.co_name}:{frame.f_lineno}")
            frame = frame.f_back if frame.f_code.co_name not in _FIRST_FRAMES else None
        call_site = digest_text(" ".join(lines))
        self.calls[call_site] += 1
        return f"file/{sequence_number}/{call_site}/{self.calls[call_site]}"

    def publish(self, key: str, path: Path) -> None:
        """On rank 0: hold `path` open, and announce its version under `key`."""
        saved = {save.key: _version(target) for target, save in self.saves.items()}
        self.signed_store.set(key, _Announcement(str(path), str(path.absolute()), self._keep_open(path), saved))
        self.has_published = True
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="fastai_dist files", daemon=True)
            self._thread.start()

    def _keep_open(self, path: Path) -> _Version | None:
        with suppress(OSError):
            file = path.open("rb")
            version = _version(file.fileno())
            # A new dict, since two threads come here. Files are closed as the last reference to them goes.
            self.open_files = dict([*self.open_files.items(), (version, file)][-_MOST_OPEN_FILES:])
            return version
        return None

    def stop(self) -> None:
        """End the serving thread."""
        self._stop.set()
        if self._thread:
            self._thread.join(1)

    def _serve(self) -> None:
        served = 0
        with suppress(RuntimeError):  # the store has gone: the job is over
            while not self._stop.wait(0.02):
                while self.has_published and self.store.check([f"wanted/{served + 1}"]):
                    served += 1
                    chunk = b""
                    with suppress(BadSignature, OSError):  # a stranger's request gets nothing
                        chunk = self._read(*self.signed_store.get(f"wanted/{served}")[0])
                    self.signed_store.set(f"chunk/{served}", chunk)

    def _read(self, version: _Version, offset: int) -> bytes:
        if version not in self.open_files:  # a rank loads another of the job's files than rank 0 does
            for path in [path for path in list(self.saves) if _version(path) == version]:
                self._keep_open(path)
        file = self.open_files.get(version)
        return os.pread(file.fileno(), _CHUNK, offset) if file else b""

    def fetch(self, job: Job, path: Path, version: _Version, into: IO[bytes]) -> None:
        """On other ranks: copy that version of a file from rank 0."""
        while into.tell() < version.size:
            with job.waiting(f"rank 0 to send {path.name}"):  # one wait for each chunk, so that progress shows
                number = self.store.add("wanted", 1)
                self.signed_store.set(f"wanted/{number}", (version, into.tell()))
                job.poll(lambda: self.store.check([f"chunk/{number}"]))  # noqa: B023 - called at once
                (chunk,) = self.signed_store.get(f"chunk/{number}")
                self.store.delete_key(f"chunk/{number}")
            if not into.write(chunk):
                raise DistributedError(
                    f"Rank {job.rank} came to load {path} after rank 0 had replaced it. Call "
                    "process_state().barrier() between the load and the next save."
                )
        into.seek(0)


_servers: WeakKeyDictionary[Job, _FileServer] = WeakKeyDictionary()


def is_serving(job: Job) -> bool:
    """Return whether another rank may still ask this one for a file."""
    server = _servers.get(job)
    return server is not None and server.sequence_number == job.sequence_number and server.has_published


def stop_serving() -> None:
    """Stop the threads that send files, before the interpreter shuts down or a temporary job ends."""
    while _servers:
        _servers.popitem()[1].stop()


def record_save(job: Job | None, file: object) -> None:
    """Record that rank 0 is about to write what this rank calls `file`. Every rank calls this from the same line."""
    if job is None or not isinstance(file, str | os.PathLike):
        return
    path = Path(file).absolute()
    server = _servers.setdefault(job, _FileServer(job))
    server.saves.pop(path, None)
    server.saves[path] = _Save(server.next_key(job.sequence_number), _version(path))
    if len(server.saves) > _MOST_SAVES:
        del server.saves[next(iter(server.saves))]


@contextmanager
def reading(job: Job | None, file: Any) -> Iterator[Any]:
    """Yield the path or open file to give `torch.load`, so that this rank reads the version that rank 0 reads."""
    if job is None or not isinstance(file, str | os.PathLike):
        yield file
        return
    path = Path(file)
    server = _servers.setdefault(job, _FileServer(job))
    key = server.next_key(job.sequence_number)
    if job.rank == 0:
        server.publish(key, path)
        yield file
        return
    announcement = _await_announcement(job, key, path)
    version = announcement and _rank0_version(job, path, announcement, server.saves.get(path.absolute()))
    if version is None:  # a file of this rank's own
        if announcement and announcement.path != str(path) and not path.exists():
            raise FileNotFoundError(
                f"Rank {job.rank} has no file {path}, and rank 0 loads another, {announcement.path}. Put it on this "
                "rank's machine, or give every rank the same path to load rank 0's."
            )
        yield file
        return
    with tempfile.TemporaryFile() as copy:
        own = None
        with suppress(OSError):
            own = path.open("rb")
        with own or copy as candidate:
            if own and _version(own.fileno()) == version:
                yield candidate
            else:
                server.fetch(job, path, version, copy)
                yield copy


def _await_announcement(job: Job, key: str, path: Path) -> _Announcement | None:
    """Wait for rank 0 to announce this load. Return None if it has gone on without making it."""
    moved_on = f"{job.sequence_number + 1}/0"
    with job.waiting(f"rank 0 to load {path.name}", no_timeout=not job.in_run, mismatch=_LOADS_ALONE):
        job.poll(lambda: 0 in job.monitor.ended or job.store.check([key]) or job.store.check([moved_on]))
        return job.signed_store.get(key)[0] if job.store.check([key]) else None


def _rank0_version(job: Job, path: Path, announcement: _Announcement, save: _Save | None) -> _Version | None:
    """Return the version of rank 0's file that `path` means on this rank. None if it is this rank's own file."""
    # On one machine, a relative path from another working directory is another file. Two machines' may just differ.
    is_other_file = job.node_rank == job.nodes[0] and announcement.absolute != str(path.absolute()) and path.exists()
    if announcement.path == str(path) and not is_other_file:
        return announcement.version
    if save is None or save.key not in announcement.saved:
        return None
    theirs = announcement.saved[save.key]
    is_written_since = _version(path) not in (save.before, theirs)  # by this rank, or on a shared disk
    return None if is_written_since else theirs
