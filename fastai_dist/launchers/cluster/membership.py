"""The data that launchers exchange: which machines take part in an attempt, and how it ended on each."""

from dataclasses import dataclass

import torch.distributed as dist

from ...network.addresses import is_loopback
from ...process.rank_info import LOOPBACK


@dataclass(frozen=True)
class AttemptHistory:
    """What a launcher remembers of earlier attempts."""

    restarts: int = 0  # that it knows the job to have used
    is_new: bool = True  # it has been in no attempt yet
    failed_alone: bool = False  # in the last one, its ranks failed and the other machines' did not


@dataclass(frozen=True)
class Member:
    """One launcher's entry in the rendezvous."""

    order: str = "0"  # the rendezvous ranks machines by their descriptions, and so by this first
    name: str = ""  # the host name
    address: str = LOOPBACK  # where machine 0's `PeerMonitor` connects
    port: int = 0
    node_rank: int | None = None  # as the user gave it
    ranks: int = 1
    restarts: int = 0  # these three are its `AttemptHistory`
    is_new: bool = True
    failed_alone: bool = False
    max_restarts: int = 0
    host_address: str = LOOPBACK  # where it has found machine 0
    store_port: int = 0  # on machine 0: of the ranks' store, which is new for each attempt


@dataclass(frozen=True)
class Membership:
    """The machines of one attempt, in order."""

    members: list[Member]
    node: int  # which of them this is
    run_id: str
    store: dist.Store | None  # on machine 0: the ranks' store, which is served while this object lives

    @property
    def first_rank(self) -> int:
        """The lowest rank on this machine."""
        return sum(member.ranks for member in self.members[: self.node])

    @property
    def world_size(self) -> int:
        """The number of ranks on all machines."""
        return sum(member.ranks for member in self.members)

    @property
    def master_address(self) -> str:
        """Machine 0's address, preferring one that is not loopback: it may resolve its own name to that."""
        return min((member.host_address for member in self.members), key=is_loopback)

    @property
    def restarts(self) -> int:
        """How many restarts the job has used. It is the largest count, since a new launcher has none."""
        return max(member.restarts for member in self.members)

    @property
    def max_restarts(self) -> int:
        """How many restarts all machines allow."""
        return min(member.max_restarts for member in self.members)

    def is_newcomer(self, node: int) -> bool:
        """Return whether a machine has joined a running job with this attempt."""
        return self.members[node].is_new and not self.members[0].is_new

    def describe(self, node: int) -> str:
        """Return a machine's number, name and address, for a message."""
        member = self.members[node]
        return f"machine {node} ({member.name}, {member.address if node else self.master_address})"


@dataclass
class NodeResult:
    """How an attempt went on one machine."""

    code: int
    report: str = ""
    leaving: bool = False  # its launcher has had a signal, and will take part in no other attempt
    making_room: bool = False  # its launcher has asked the ranks to save and exit, to let a new machine in
    lost: bool = False  # its launcher has died or is cut off, and another has published this
