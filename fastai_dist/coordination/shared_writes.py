"""Runs a call that writes files once for all the ranks that make it, without knowing which ranks will.

This is no collective. The first rank to arrive makes the call, and later ones wait for it and take its result. Merely
taking turns would not do: the second call would rewrite the files while the first rank reads them.
"""

import heapq
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from ..common import pickling
from ..errors import PackedError
from ..process.job import Job
from ..process.state import joined_job

T = TypeVar("T")
Outputs = Callable[[Any], Iterable[Path]]  # lists what a call has written, given its result

_LARGEST_RESULT = 4 << 20  # bytes; the store takes 8 MiB
_FILES_COMPARED = 16  # to tell whether another machine shares the disk

_calls: Counter[str] = Counter()  # how often this rank has made each call
_pinned_sequence_number: int | None = None
_is_writing = ContextVar("is_writing", default=False)  # the calls within a call are plain ones


@dataclass
class _WriteResult:
    """What the rank that made a call tells the others."""

    node: int
    result: bytes | None = None  # None if it cannot be sent
    raised: PackedError | None = None
    newest_files: dict[str, int] = field(default_factory=dict)  # with the time of their last change

    def is_visible_on(self, node: int) -> bool:
        """Return whether this rank's machine, `node`, has the files: it wrote them, or shares the disk."""
        return node == self.node or any(_changed_at(path) == time for path, time in self.newest_files.items())


def write_once(what: str, key: str, call: Callable[[], T], outputs: Outputs) -> T:
    """Make `call` once for each file system, and return its result on every rank that gives the same `key`.

    A rank's n-th call with a key since the last store collective matches each other rank's n-th. This holds in
    `run_alone` too.
    """
    job = joined_job()
    if job is None or _is_writing.get():
        return call()
    sequence_number = job.sequence_number if _pinned_sequence_number is None else _pinned_sequence_number
    key = f"writing/{sequence_number}/{key}"
    _calls[key] += 1
    for scope in ("job", f"machine {job.node_rank}"):
        name = f"{key}/{_calls[key]}/{scope}"
        if job.store.add(f"{name}/callers", 1) == 1:
            return _write(job, name, call, outputs)
        is_watched = threading.current_thread() is threading.main_thread()
        with job.waiting(f"another rank's {what}", no_timeout=True) if is_watched else nullcontext():
            job.poll(lambda: job.store.check([name]))  # noqa: B023
        [outcome] = job.signed_store.get(name)
        if outcome.raised:
            raise outcome.raised.unpack(lambda data: pickling.loads(data, job.backend.device))
        if outcome.is_visible_on(job.node_rank):
            break
    return call() if outcome.result is None else pickling.loads(outcome.result, job.backend.device)


@contextmanager
def matching_across_collectives(job: Job) -> Iterator[None]:
    """Have the ranks' calls of `write_once` in this block match, even with a collective between them."""
    global _pinned_sequence_number
    outer = _pinned_sequence_number
    _pinned_sequence_number = job.sequence_number
    try:
        yield
    finally:
        _pinned_sequence_number = outer


def _write(job: Job, name: str, call: Callable[[], T], outputs: Outputs) -> T:
    outcome = _WriteResult(job.node_rank)
    _is_writing.set(True)
    try:
        result = call()
        with suppress(Exception):
            data = pickling.dumps(result)
            outcome.result = data if len(data) < _LARGEST_RESULT else None
        if len(set(job.nodes)) > 1:
            times = ((_changed_at(path), os.path.abspath(path)) for path in outputs(result))
            outcome.newest_files = {path: time for time, path in heapq.nlargest(_FILES_COMPARED, times) if time}
        return result
    except BaseException as error:
        outcome.raised = PackedError.pack(error, job.rank, pickling.dumps)
        raise
    finally:
        _is_writing.set(False)
        job.signed_store.set(name, outcome)


def _changed_at(path: Path | str) -> int:
    """Return the time of a file's last change, which no copy of it shares; 0 if there is no such file."""
    try:
        return os.stat(path).st_ctime_ns
    except OSError:
        return 0
