"""Manages torch's default process group, which we make on joining but which the script may make or destroy too."""

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ..backends.base import Backend
from ..compat.pytorch import c10d_internals
from ..errors import DistributedError


class DefaultGroup:
    """Makes and destroys the default process group, also for the script's own calls to torch.

    `group_setup` is a context to make a group in, which gives the group's timeout. `on_timeout` is called with the
    timeout that the script gives to `init_process_group`.
    """

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        world_size: int,
        backend: Backend,
        group_setup: Callable[[], AbstractContextManager[timedelta]],
        on_timeout: Callable[[timedelta], None],
    ) -> None:
        self._store = store
        self._rank = rank
        self._world_size = world_size
        self._backend = backend
        self._group_setup = group_setup
        self._on_timeout = on_timeout
        self._groups_made = 0
        c10d_internals.replace_group_functions(self._init_for_script, self.destroy)

    def ensure(self) -> None:
        """Make the group unless there is one. Every rank must call this."""
        if dist.is_initialized():
            return
        self._groups_made += 1
        nccl = self._backend.group == "nccl"
        excepthook = sys.excepthook
        with self._group_setup() as timeout:
            c10d_internals.init_process_group(
                "cpu:gloo,cuda:nccl" if nccl else self._backend.group,  # NCCL alone refuses CPU tensors
                store=dist.PrefixStore(f"group {self._groups_made}", self._store),
                rank=self._rank,
                world_size=self._world_size,
                timeout=timeout,
                device_id=self._backend.device if nccl else None,
            )
        sys.excepthook = excepthook  # torch's would print each rank's traceback

    def set_timeout(self, timeout: timedelta) -> None:
        """Change the time limit of the group's collectives, unless the script has made the group itself."""
        if self._groups_made and dist.group.WORLD is not None:
            dist.group.WORLD.set_timeout(timeout)

    def destroy(self, group: dist.ProcessGroup | None = None) -> None:
        """Like `destroy_process_group`, which it replaces, but it may be called twice."""
        if dist.is_initialized():
            c10d_internals.destroy_process_group(group)

    def _init_for_script(self, *args: Any, **kwargs: Any) -> None:
        """Check the script's arguments to `init_process_group`, and make the group only if there is none."""
        given = inspect.signature(c10d_internals.init_process_group).bind(*args, **kwargs).arguments
        for name, ours in (("rank", self._rank), ("world_size", self._world_size)):
            if given.get(name, -1) not in (-1, ours):
                raise DistributedError(
                    f"init_process_group was given {name}={given[name]}, but the launcher's is {ours}. Leave it out."
                )
        if given.get("timeout") is not None:
            self._on_timeout(given["timeout"])
        self.ensure()
