"""torchelastic's rendezvous as the launcher uses it, and the private names that this takes."""

import ctypes
import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.elastic.rendezvous import RendezvousStoreInfo
from torch.distributed.elastic.rendezvous import dynamic_rendezvous as elastic

_POLL_SECONDS = 0.05
_FOREVER = timedelta(days=3650)
_FATAL = 3


class Rendezvous(elastic.DynamicRendezvousHandler):
    """One round of torchelastic's rendezvous. The machines are ranked in the order of their names.

    No machine expires. torchelastic judges that by wall clocks, and so takes a suspended machine for a dead one.
    """

    def __init__(
        self, backend: elastic.RendezvousBackend, name: str, min_nodes: int, max_nodes: int, last_call: float
    ) -> None:
        timeout = elastic.RendezvousTimeout(join=_FOREVER, last_call=timedelta(seconds=last_call))
        settings = elastic.RendezvousSettings("fastai_dist", min_nodes, max_nodes, timeout, _FOREVER, 1)
        holder = elastic._BackendRendezvousStateHolder(backend, settings, cache_duration=0)
        unused = dist.HashStore()
        super().__init__(elastic._NodeDesc(name, 0, 0), settings, backend.name, unused, holder)
        # Left to itself, the handler would now start a store for the ranks, on every network interface.
        self._shared_tcp_store_server = unused
        self._bootstrap_store_info = RendezvousStoreInfo("", 0)

    def names(self) -> list[str]:
        """Return the machines that had joined at the last read of the store, in order."""
        return sorted(node.addr for node in list(self._state_holder.state.participants))

    def has_spares(self) -> bool:
        """Return whether a machine that came too late was waiting, at the last read of the store."""
        state = self._state_holder.state
        return bool(state.wait_list or state.redundancy_list)

    def _start_heartbeats(self) -> None:
        """Send no heartbeats, since no machine expires."""


def tune_rendezvous() -> None:
    """Make the rendezvous quick and silent, for the life of this process. No rank may be forked from it afterwards."""
    os.environ.pop("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", None)  # is about the ranks' store, which we make
    elastic._delay = lambda seconds: time.sleep(_POLL_SECONDS)  # it polls once a second
    elastic.get_method_name = lambda depth=2: ""  # inspects every loaded module, for a log that is switched off
    # c10d logs a C++ stack for each broken connection, and reads TORCH_CPP_LOG_LEVEL only as torch is imported.
    ctypes.c_int.in_dll(ctypes.CDLL(torch._C.__file__), "FLAGS_caffe2_log_level").value = _FATAL
