"""The placement of a model that was built on the meta device, and so stays sharded between runs."""

import sys

import torch
from torch import nn

from .fsdp import ShardedModel, mesh_of
from .sharded import add_advice


class PersistentShardedModel(ShardedModel):
    """A `ShardedModel` that is entered for each run, and gathers nothing on leaving."""

    def leave(self, final: bool = True) -> None:
        self._run_stack.close()

    def abandon(self) -> None:
        """Apply FSDP2 afresh, since an exception may have left it in mid-pass. No other rank is needed."""
        add_advice(sys.exc_info()[1])
        self._run_stack.close()
        if not self.is_unsharded:
            self._undo.undo()
            self._apply_fsdp(mesh_of(self.job))

    def _add_hooks(self) -> None:
        super()._add_hooks()
        self.model.register_forward_pre_hook(self._before_forward, prepend=True)

    @torch.compiler.disable
    def _before_forward(self, module: nn.Module, args: object) -> None:
        if not self.job.in_run:
            self.all_gather_object("a call of the sharded model outside learn.unsharded()")
