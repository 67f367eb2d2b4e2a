"""torch's default process group, which we make on joining but which the script may make or destroy too."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..backends.base import Backend
from ..compat.patching import rebind
from ..errors import DistributedError

_init_process_group, _destroy_process_group = dist.init_process_group, dist.destroy_process_group


@contextmanager
def without_greeting() -> Iterator[None]:
    """torch 2.9's gloo writes a line to stdout on every rank whenever a group is made."""
    if not torch.__version__.startswith("2.9."):
        yield
        return
    sys.stdout.flush()
    kept = os.dup(1)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


class DefaultGroup:
    def __init__(
        self,
        store: dist.Store,
        rank: int,
        world_size: int,
        backend: Backend,
        setting: Callable[[], AbstractContextManager[timedelta]],
    ) -> None:
        self._store, self._rank, self._world_size = store, rank, world_size
        self._backend, self._setting = backend, setting
        self._made = 0
        rebind(dist.init_process_group, self._init_for_script)
        rebind(dist.destroy_process_group, self._destroy_for_script)

    def ensure(self) -> None:
        """Make the group unless there is one. Every rank must call this."""
        if dist.is_initialized():
            return
        self._made += 1
        hook = sys.excepthook
        with self._setting() as timeout:
            _init_process_group(
                self._backend.group,
                store=dist.PrefixStore(f"group {self._made}", self._store),
                rank=self._rank,
                world_size=self._world_size,
                timeout=timeout,
                device_id=self._backend.device if self._backend.group == "nccl" else None,
            )
        sys.excepthook = hook  # torch's would print each rank's traceback

    def destroy(self) -> None:
        if dist.is_initialized():
            _destroy_process_group()

    def _init_for_script(self, *args: Any, **kwargs: Any) -> None:
        """Stands in for `init_process_group`: the import has made the group, and torch refuses to make it twice."""
        for name, ours in (("rank", self._rank), ("world_size", self._world_size)):
            if kwargs.get(name, -1) not in (-1, ours):
                raise DistributedError(
                    f"init_process_group was given {name}={kwargs[name]}, but the launcher's is {ours}. Leave it out."
                )
        self.ensure()

    def _destroy_for_script(self, group: Any = None) -> None:
        """Stands in for `destroy_process_group`, and may be called twice."""
        if dist.is_initialized():
            _destroy_process_group(group)
