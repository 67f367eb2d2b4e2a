"""The job's machines, as one launcher sees them: who takes part in an attempt, and how it went on each."""

import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import asdict
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import RendezvousConnectionError

from ... import settings
from ...compat.pytorch.elastic_internals import tune_rendezvous
from ...errors import DistributedError
from ..ranks.clock import AwakeClock
from ..ranks.launch_options import LaunchOptions
from ..ranks.output import say
from .endpoint import POLL_SECONDS
from .meeting import Meeting
from .one_machine import OneMachine
from .roster import History, NodeResult, Roster

_START_UP_SECONDS = 10.0  # on top of the timeout: launchers import at different speeds
_WARNING_SECONDS = 30.0
_FAREWELL_SECONDS = 15.0  # that machine 0 keeps its store up, for the others to read the last results
_CONNECTION_ERRORS = (dist.DistError, RendezvousConnectionError)


class Cluster(OneMachine):
    """A job on several machines. No method blocks on another machine without a limit, or ignores a signal."""

    def __init__(self, options: LaunchOptions, check_signals: Callable[[], None]) -> None:
        super().__init__(options)
        tune_rendezvous()
        self._check_signals = check_signals
        self._meeting = Meeting(options)
        self._own: NodeResult | None = None
        self._outgoing: list[Any] = []
        self._exchange: Future[tuple[list[Any], bool]] | None = None

    def join(self, history: History) -> Roster:
        self.results = {}
        self.newcomer_waits = False
        self._own = None
        self._outgoing = []
        self._exchange = None
        clock = AwakeClock()
        start = 0.0
        warned = False
        joined = self._meeting.endpoint.submit(self._meeting.join, history)
        while not wait([joined], POLL_SECONDS).done or isinstance(joined.exception(), _CONNECTION_ERRORS):
            self._check_signals()
            if joined.done() or self._meeting.endpoint.is_lost():
                self._reconnect()
                time.sleep(0.2)
                joined = self._meeting.endpoint.submit(self._meeting.join, history)
            if clock.now() > _WARNING_SECONDS and not warned:
                say(f"fastai_dist: {self._waiting(clock)}\n")
                warned = True
            if self._options.machines.elastic and self._meeting.has_spares():
                start = clock.now()  # a spare waits for as long as the job runs
            if clock.now() - start > settings.timeout() + _START_UP_SECONDS:
                raise DistributedError(
                    f"{self._waiting(clock)} Start the launcher on {self._options.machines.nnodes} machines, with the "
                    "same command and secret, and an --rdzv-endpoint that all can reach."
                )
        self._roster = joined.result()
        return self._roster

    def _waiting(self, clock: AwakeClock) -> str:
        endpoint = self._options.machines.endpoint
        return f"This machine has waited {clock.now():.0f} s at {endpoint} for {self._meeting.missing()}."

    def _reconnect(self) -> None:
        """Start afresh, with whichever launcher serves the endpoint next."""
        self._meeting.endpoint.close()
        self._meeting = Meeting(self._options)

    def announce(self, result: NodeResult) -> None:
        self._own = result
        self._publish(self._roster.node, result)

    def announce_leaving(self) -> None:
        self._outgoing.append([self._roster.node, None])

    def _publish(self, node: int, result: NodeResult) -> None:
        """A machine's first result in the store counts, so all launchers come to the same ones, in the same order."""
        self._outgoing.append([node, asdict(result)])

    def poll(self) -> None:
        meeting = self._meeting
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
        if (exchange and exchange.done()) or meeting.endpoint.is_lost():
            self._go_on_alone(lost=0)
            return
        for node in [node for node, watch in meeting.watches.items() if watch.is_broken()]:
            del meeting.watches[node]
            self._publish(node, self._loss(node))
        if exchange is None:
            self._exchange = meeting.endpoint.submit(meeting.exchange, self._outgoing)
            self._outgoing = []

    def give_up(self) -> None:
        if self._roster.node:
            self._go_on_alone()
            return
        for node in self._silent():
            self._meeting.watches.pop(node, None)
            self._publish(node, self._loss(node))

    def _silent(self) -> list[int]:
        """The other machines whose results are not in."""
        return [node for node in range(len(self._roster.members)) if node not in (*self.results, self._roster.node)]

    def _go_on_alone(self, lost: int | None = None) -> None:
        """Complete the results without machine 0. If that is known to be `lost`, it is blamed for the silent ones."""
        if self._own:
            self.results.setdefault(self._roster.node, self._own)
        for node in self._silent():
            self.results[node] = self._loss(node if lost is None else lost)

    def _loss(self, node: int) -> NodeResult:
        machine = self._roster.describe(node)
        return NodeResult(1, f"fastai_dist: the launcher of {machine} has died or is cut off.\n", lost=True)

    def close(self, code: int) -> None:
        meeting = self._meeting
        if not meeting.endpoint.is_host:
            return
        wait([meeting.endpoint.submit(meeting.end, code)], _FAREWELL_SECONDS)
        clock = AwakeClock()
        while not all(watch.is_broken() for watch in meeting.watches.values()) and clock.now() < _FAREWELL_SECONDS:
            time.sleep(POLL_SECONDS)
