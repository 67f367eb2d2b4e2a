"""The private names of `torch.distributed` that the process layer uses, and its patches of that module."""

import io
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import IO, Any

import torch
import torch.distributed as dist

from ..patching import rebind

# torch's own functions, which stay reachable here after `replace_group_functions`.
init_process_group = dist.init_process_group
destroy_process_group = dist.destroy_process_group


def replace_group_functions(init: Callable[..., None], destroy: Callable[..., None]) -> None:
    """Replace `init_process_group` and `destroy_process_group` in every loaded module, for the life of the process.

    Importing fastai_dist makes the default group. Scripts make it too, and torch refuses to make it twice.
    """
    rebind(dist.init_process_group, init)
    rebind(dist.destroy_process_group, destroy)


def abort_process_groups() -> None:
    """Drop all process groups without waiting for their work, or for any other rank."""
    if dist.is_initialized():
        dist.distributed_c10d._abort_process_group()


def default_store() -> dist.Store:
    """Return the store behind the default process group."""
    return dist.distributed_c10d._get_default_store()


def collectives_begun(group: dist.ProcessGroupGloo) -> int:
    """Return how many collectives this rank has begun on one back end of a group."""
    return int(group._get_sequence_number_for_group())  # type: ignore[attr-defined]


def collectives_begun_by_group() -> dict[str, int]:
    """Return `collectives_begun` for each back end of each group that torch has registered."""
    return {
        f"{name}/{device.type}": collectives_begun(group._get_backend(device))  # type: ignore[arg-type]
        for group, name in list(dist.distributed_c10d._world.pg_names.items())
        for device in group._device_types
    }


def wrap_object_pickles(wrap: Callable[[bytes], bytes], unwrap: Callable[[bytes], bytes]) -> None:
    """Pass the pickles of torch's object collectives through these functions, for the life of the process."""

    def pickler(file: IO[bytes]) -> Any:
        return SimpleNamespace(dump=lambda obj: file.write(wrap(pickle.dumps(obj))))

    def unpickler(file: IO[bytes]) -> pickle.Unpickler:
        return pickle.Unpickler(io.BytesIO(unwrap(file.read())))

    vars(dist.distributed_c10d).update(_pickler=pickler, _unpickler=unpickler)


@contextmanager
def patches_undone() -> Iterator[None]:
    """After this block, undo what `replace_group_functions` and `wrap_object_pickles` have done in it."""
    functions = {name: getattr(dist, name) for name in ("init_process_group", "destroy_process_group")}
    picklers = {name: getattr(dist.distributed_c10d, name) for name in ("_pickler", "_unpickler")}
    try:
        yield
    finally:
        vars(dist.distributed_c10d).update(picklers)
        for name, function in functions.items():
            rebind(getattr(dist, name), function, name)


@contextmanager
def silent_gloo() -> Iterator[None]:
    """Hide the line that the gloo of torch 2.9 and 2.10 writes to stdout on every rank whenever a group is made.

    See https://github.com/pytorch/gloo/issues/462
    """
    if not torch.__version__.startswith(("2.9.", "2.10.")):
        yield
        return
    sys.stdout.flush()
    stdout = os.dup(1)
    with open(os.devnull, "wb") as null:
        os.dup2(null.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
