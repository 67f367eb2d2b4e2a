"""Coordinating a job's attempts across machines: joining each one, and collecting every machine's result."""

import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import asdict

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import RendezvousConnectionError

from ... import settings
from ...common.clock import AwakeClock
from ...compat.pytorch.elastic_internals import tune_rendezvous
from ...errors import DistributedError
from ..ranks.launch_options import LaunchOptions
from ..ranks.output import say
from .endpoint import POLL_SECONDS
from .membership import AttemptHistory, Membership, NodeResult
from .one_machine import OneMachine
from .rendezvous import LauncherRendezvous, ResultMessage

_START_UP_SECONDS = 10.0  # on top of the timeout: launchers import at different speeds
_WARNING_SECONDS = 30.0
_LINGER_SECONDS = 15.0  # that machine 0 keeps its store up, for the others to read the last results
_CONNECTION_ERRORS = (dist.DistError, RendezvousConnectionError)


class Cluster(OneMachine):
    """A job on several machines. No method blocks on another machine without a limit, or ignores a signal."""

    def __init__(self, options: LaunchOptions, check_signals: Callable[[], None]) -> None:
        super().__init__(options)
        tune_rendezvous()
        self._check_signals = check_signals
        self._rendezvous = LauncherRendezvous(options)
        self._own: NodeResult | None = None
        self._outgoing: list[ResultMessage] = []
        self._exchange: Future[tuple[list[ResultMessage], bool]] | None = None

    def join(self, history: AttemptHistory) -> Membership:
        self.results = {}
        self.newcomer_waits = False
        self._own = None
        self._outgoing = []
        self._exchange = None
        clock = AwakeClock()
        start = 0.0
        warned = False
        joined = self._rendezvous.endpoint.submit(self._rendezvous.join, history)
        while not wait([joined], POLL_SECONDS).done or isinstance(joined.exception(), _CONNECTION_ERRORS):
            self._check_signals()
            if joined.done() or self._rendezvous.endpoint.is_lost():
                self._reconnect()
                time.sleep(0.2)
                joined = self._rendezvous.endpoint.submit(self._rendezvous.join, history)
            if clock.now() > _WARNING_SECONDS and not warned:
                say(f"fastai_dist: {self._waiting(clock)}\n")
                warned = True
            if self._options.machines.elastic and self._rendezvous.has_spares():
                start = clock.now()  # a spare waits for as long as the job runs
            if clock.now() - start > settings.timeout() + _START_UP_SECONDS:
                raise DistributedError(
                    f"{self._waiting(clock)} Start the launcher on {self._options.machines.nnodes} machines, with the "
                    "same command and secret, and an --rdzv-endpoint that all can reach."
                )
        self._membership = joined.result()
        return self._membership

    def _waiting(self, clock: AwakeClock) -> str:
        endpoint = self._options.machines.endpoint
        return f"This machine has waited {clock.now():.0f} s at {endpoint} for {self._rendezvous.missing()}."

    def _reconnect(self) -> None:
        """Drop the connection, and start again with whichever launcher serves the endpoint next."""
        self._rendezvous.endpoint.close()
        self._rendezvous = LauncherRendezvous(self._options)

    def publish_result(self, result: NodeResult) -> None:
        self._own = result
        self._publish(self._membership.node, result)

    def publish_leaving(self) -> None:
        self._outgoing.append((self._membership.node, None))

    def _publish(self, node: int, result: NodeResult) -> None:
        """Queue a machine's result for the store. Only its first one there counts, so all launchers agree."""
        self._outgoing.append((node, asdict(result)))

    def poll(self) -> None:
        rendezvous = self._rendezvous
        exchange = self._exchange
        if exchange and exchange.done() and not isinstance(exchange.exception(), _CONNECTION_ERRORS):
            published, self.newcomer_waits = exchange.result()
            leavers = set()
            for node, result in published:
                if result is None:
                    leavers.add(node)
                elif node not in self.results:
                    self.results[node] = NodeResult(**result)
                    self.results[node].leaving |= node in leavers
            exchange = None
        if (exchange and exchange.done()) or rendezvous.endpoint.is_lost():
            self._finish_without_store(lost=0)
            return
        for node in [node for node, monitor in rendezvous.monitors.items() if monitor.is_broken()]:
            del rendezvous.monitors[node]
            self._publish(node, self._lost_result(node))
        if exchange is None:
            self._exchange = rendezvous.endpoint.submit(rendezvous.exchange, self._outgoing)
            self._outgoing = []

    def give_up(self) -> None:
        if self._membership.node:
            self._finish_without_store()
            return
        for node in self._unreported():
            self._rendezvous.monitors.pop(node, None)
            self._publish(node, self._lost_result(node))

    def _unreported(self) -> list[int]:
        """Return the other machines whose results have not arrived."""
        nodes = range(len(self._membership.members))
        return [node for node in nodes if node not in self.results and node != self._membership.node]

    def _finish_without_store(self, lost: int | None = None) -> None:
        """Fill in the missing results when machine 0 does not answer.

        Each missing machine counts as lost. If `lost` is given, the report names that machine instead.
        """
        if self._own:
            self.results.setdefault(self._membership.node, self._own)
        for node in self._unreported():
            self.results[node] = self._lost_result(node if lost is None else lost)

    def _lost_result(self, node: int) -> NodeResult:
        machine = self._membership.describe(node)
        return NodeResult(1, f"fastai_dist: the launcher of {machine} has died or is cut off.\n", lost=True)

    def close(self, code: int) -> None:
        rendezvous = self._rendezvous
        if not rendezvous.endpoint.is_host:
            return
        wait([rendezvous.endpoint.submit(rendezvous.end, code)], _LINGER_SECONDS)
        clock = AwakeClock()
        monitors = rendezvous.monitors.values()
        while not all(monitor.is_broken() for monitor in monitors) and clock.now() < _LINGER_SECONDS:
            time.sleep(POLL_SECONDS)
