"""Hiding the job from code that has all the data already, or is to give all of it."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..compat.pytorch.torch_patches import process_group_hidden
from ..process.state import alone


@contextmanager
def as_one_process() -> Iterator[None]:
    """Neither the variables nor torch.distributed show a job. So no metric adds up ranks, and no stream splits."""
    with alone(), process_group_hidden():
        yield
