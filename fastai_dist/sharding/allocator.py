"""Giving memory back to the system: the buffers that FSDP2 frees, and the pages of a file that have been read."""

import ctypes
import mmap
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_LOW_THRESHOLD = 1 << 20
_USUAL_THRESHOLD = 32 << 20  # where glibc's own adjustment ends, in a process that frees large blocks

_depth = 0


@contextmanager
def releasing_freed_memory() -> Iterator[None]:
    """Have glibc return freed blocks of 1 MiB or more to the system, unless the user has set a threshold.

    glibc serves blocks of up to 32 MiB from its heap. FSDP2's short-lived buffers fragment that until a rank takes more
    memory than it would without sharding.
    """
    global _depth
    is_set = "MALLOC_MMAP_THRESHOLD_" in os.environ or "mmap_threshold" in os.environ.get("GLIBC_TUNABLES", "")
    if is_set or platform.libc_ver()[0] != "glibc":
        yield
        return
    _set_threshold(_LOW_THRESHOLD)
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1
        if not _depth:
            _set_threshold(_USUAL_THRESHOLD)


def _set_threshold(nbytes: int) -> None:
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, nbytes)
    libc.mallopt(_M_TRIM_THRESHOLD, 2 * nbytes)  # the ratio that glibc keeps by itself


def release_pages(mapped: Tensor) -> None:
    """Drop a memory-mapped tensor's pages from resident memory. They are read from the file again if needed."""
    storage = mapped.untyped_storage()
    start = -(-storage.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    length = (storage.data_ptr() + storage.nbytes() - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0 and not storage.resizable():  # a resizable one is a copy, whose values would be lost
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
