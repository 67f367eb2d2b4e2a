"""What the agent asks of a job's machines, and the answers where there is only one. `Cluster` has those for several."""

import uuid

from ...network.addresses import host_store
from ...process.rank_info import LOOPBACK
from ..ranks.launch_options import LaunchOptions
from .roster import History, Member, NodeResult, Roster


class OneMachine:
    """A job that has no other launcher to meet."""

    def __init__(self, options: LaunchOptions) -> None:
        self._options = options
        self._run_id = uuid.uuid4().hex
        self.results: dict[int, NodeResult] = {}  # of this attempt, by machine, in the order of their arrival
        self.newcomer_waits = False  # on machine 0: a new machine asks to be let in

    def join(self, history: History) -> Roster:
        """Wait for the machines of the next attempt."""
        self.results = {}
        store = host_store(LOOPBACK, 0)
        options = self._options
        own = Member(ranks=options.ranks, max_restarts=options.max_restarts, store_port=store.port, **vars(history))
        return Roster([own], 0, self._run_id, store)

    def announce(self, result: NodeResult) -> None:
        """Tell all machines this one's result."""
        self.results[0] = result

    def announce_leaving(self) -> None:
        """Tell all machines that this one has had a signal, in case it is gone before it has a result."""

    def poll(self) -> None:
        """Take in the news of the other machines."""

    def give_up(self) -> None:
        """Count the machines whose results are not in as lost."""

    def close(self, code: int) -> None:
        """Leave the job, which has ended with `code`."""
