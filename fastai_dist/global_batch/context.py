"""Says whether the running code has been given a slice (`current` is set) or the global batch (it is None).

That is a module's variable, since the functions that ask are called from deep inside the user's code.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ..common.rows import Partition
from ..process.collectives import Collectives


@dataclass
class OnSlice:
    """A call on a slice that is under way. In a probe it has no `collectives`."""

    partition: Partition
    collectives: Collectives | None = None
    activation_stats: list[Any] = field(default_factory=list)  # of this slice, to be merged when the call ends


current: OnSlice | None = None


@contextmanager
def on_slice(call: OnSlice | None) -> Iterator[None]:
    """Set `current` for a while."""
    global current
    outer = current
    current = call
    try:
        yield
    finally:
        current = outer
