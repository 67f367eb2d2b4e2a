"""What a run of a script or a notebook remembers from one fit to the next.

A run is a process. The ranks of `launch(fn)` are new for each call and belong to the caller's run, so they are given
its ledger, and what they write there reaches the caller even if they fail.
"""

import pickle
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .replacing import replacing

_entries: dict[Hashable, bytes] = {}
_for_caller: dict[Hashable, bytes] = {}  # what this rank of `launch(fn)` has written
_file: Path | None = None  # where it leaves that


def read(key: Hashable) -> Any:
    """Return a copy of what was last written under `key`, or None."""
    return pickle.loads(_entries[key]) if key in _entries else None


def write(key: Hashable, value: Any) -> None:
    """Remember a small value for the rest of the run."""
    _entries[key] = pickle.dumps(value)
    if _file is not None:
        _for_caller[key] = _entries[key]
        with replacing(_file) as draft:
            draft.write_bytes(pickle.dumps(_for_caller))


@contextmanager
def shared_through(folder: Path) -> Iterator[None]:
    """In the caller: leave the ledger in a private folder for the ranks, and take over their entries afterwards."""
    (folder / "ledger").write_bytes(pickle.dumps(_entries))
    try:
        yield
    finally:
        for file in sorted(folder.glob("ledger-*"), reverse=True):  # rank 0 has the last word
            with suppress(OSError):
                _entries.update(pickle.loads(file.read_bytes()))


def attach(folder: Path, rank: int) -> None:
    """In a rank: join the run whose caller has given `folder` to `shared_through`."""
    global _file
    _entries.update(pickle.loads((folder / "ledger").read_bytes()))
    _file = folder / f"ledger-{rank}"
