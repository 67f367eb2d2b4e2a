"""What the code that is running has been given: a slice, the global batch, or a probe's sample.

It is a module's variable, since the functions that ask are called from deep inside the user's code.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ..common.rows import Partition
from ..process.collectives import Collectives


@dataclass
class OnSlice:
    """A divided call that is under way. In a probe it has no `collectives`."""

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
