"""The agent's interface to the job's machines, implemented for a single machine. `Cluster` overrides it for several."""

import uuid

from ...network.addresses import host_store
from ...process.rank_info import LOOPBACK
from ..ranks.launch_options import LaunchOptions
from .membership import AttemptHistory, Member, Membership, NodeResult


class OneMachine:
    """A job with a single launcher, which needs no rendezvous."""

    def __init__(self, options: LaunchOptions) -> None:
        self._options = options
        self._run_id = uuid.uuid4().hex
        self.results: dict[int, NodeResult] = {}  # of this attempt, by machine, in the order of their arrival
        self.newcomer_waits = False  # on machine 0: a new machine asks to be let in

    def join(self, history: AttemptHistory) -> Membership:
        """Wait for the machines of the next attempt, and return them."""
        self.results = {}
        store = host_store(LOOPBACK, 0)
        options = self._options
        own = Member(ranks=options.ranks, max_restarts=options.max_restarts, store_port=store.port, **vars(history))
        return Membership([own], 0, self._run_id, store)

    def publish_result(self, result: NodeResult) -> None:
        """Tell all machines this one's result."""
        self.results[0] = result

    def publish_leaving(self) -> None:
        """Tell all machines that this one has had a signal, in case it is gone before it has a result."""

    def poll(self) -> None:
        """Update `results` and `newcomer_waits` from the other machines, without blocking."""

    def give_up(self) -> None:
        """Count the machines whose results have not arrived as lost."""

    def close(self, code: int) -> None:
        """Leave the job, which has ended with `code`."""
