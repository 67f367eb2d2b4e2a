"""Small values that one run of a script or a notebook remembers from one fit to the next, such as its finished fits.

A run is usually one process. But the ranks of `launch(fn)` are new for each call, and belong to the caller's run. So
they are given its values, and what they write reaches the caller through a file, even if they fail.
"""

import pickle
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .replacing import replacing

_entries: dict[Hashable, bytes] = {}
_for_caller: dict[Hashable, bytes] = {}  # what this rank of `launch(fn)` has written
_file: Path | None = None  # from which the caller reads that


def read(key: Hashable) -> Any:
    """Return a copy of what was last written under `key`, or None."""
    return pickle.loads(_entries[key]) if key in _entries else None


def write(key: Hashable, value: Any) -> None:
    """Remember a small value for the rest of the run."""
    _entries[key] = pickle.dumps(value)
    if _file is not None:
        _for_caller[key] = _entries[key]
        with replacing(_file) as temporary:
            temporary.write_bytes(pickle.dumps(_for_caller))


@contextmanager
def shared_through(folder: Path) -> Iterator[None]:
    """Write the caller's values to a private folder for the ranks, and merge in what they have written afterwards."""
    (folder / "ledger").write_bytes(pickle.dumps(_entries))
    try:
        yield
    finally:
        for file in sorted(folder.glob("ledger-*"), reverse=True):  # rank 0 has the last word
            with suppress(OSError):
                _entries.update(pickle.loads(file.read_bytes()))


def attach(folder: Path, rank: int) -> None:
    """Load, in a rank, the values of the caller that has given `folder` to `shared_through`."""
    global _file
    _entries.update(pickle.loads((folder / "ledger").read_bytes()))
    _file = folder / f"ledger-{rank}"
