"""torchelastic's agent, whose hooks are all private, behind public names."""

from abc import abstractmethod
from typing import Any

from torch.distributed.elastic.agent.server.api import RunResult, SimpleElasticAgent, WorkerGroup
from torch.distributed.elastic.events import Event, EventSource


class ElasticAgent(SimpleElasticAgent):
    """Base class for an agent that stops its own workers, and waits for the other machines by itself."""

    @abstractmethod
    def start_workers(self, worker_group: WorkerGroup) -> dict[int, int]:
        """Start one attempt's workers, and return their process ids by local rank."""

    @abstractmethod
    def monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        """Poll the workers. Report an end only when they are dead, on every machine."""

    @abstractmethod
    def close(self) -> None:
        """Release what the agent holds. Called once, at the end of `run`."""

    @property
    def remaining_restarts(self) -> int:
        """How many more times a failed attempt will be started again."""
        return self._remaining_restarts

    def forbid_restarts(self) -> None:
        """Make the current attempt the last."""
        self._remaining_restarts = 0

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        return self.start_workers(worker_group)

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        return self.monitor_workers(worker_group)

    def _shutdown(self, *args: Any, **kwargs: Any) -> None:
        self.close()

    def _stop_workers(self, worker_group: WorkerGroup, *args: Any, **kwargs: Any) -> None:
        """Do nothing: the workers are dead by the time that `monitor_workers` reports a failure."""

    def _exit_barrier(self) -> None:
        """Do nothing: `monitor_workers` has waited for the other machines, without torchelastic's 5-minute limit."""

    def _construct_event(self, state: str, source: EventSource, *args: Any, **kwargs: Any) -> Event:
        """Make a bare event. torchelastic's asks DNS for the machine's name each time, which can take seconds."""
        return Event(f"torchelastic.worker.status.{state}", source)
