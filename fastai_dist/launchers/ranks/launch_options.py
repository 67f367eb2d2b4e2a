"""The launcher's options, as `cli.py` hands them to the rest."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Machines:
    """How many machines the job has, and its rendezvous endpoint."""

    least: int = 1
    most: int = 1
    node_rank: int | None = None  # None: the rendezvous gives it
    host: str = ""
    port: int = 0
    rdzv_id: str = ""

    @property
    def elastic(self) -> bool:
        """Whether the job goes on with more machines, or fewer."""
        return self.least < self.most

    @property
    def nnodes(self) -> str:
        """The number of machines, as `--nnodes` spells it."""
        return f"{self.least}:{self.most}" if self.elastic else str(self.most)

    @property
    def endpoint(self) -> str:
        """The rendezvous endpoint, as HOST:PORT."""
        return f"{self.host}:{self.port}"


@dataclass(frozen=True)
class LaunchOptions:
    """The launcher's command-line options, after checking."""

    ranks: int  # on this machine
    machines: Machines = field(default_factory=Machines)
    command: tuple[str, ...] = ()  # the target's name and its arguments, by which a job's launchers know each other
    max_restarts: int = 0
    log_dir: Path | None = None
    report: Path | None = None  # for `launch(fn)`: leave a failure's reason here, and end when the caller does
    shutdown_timeout: int | None = None  # seconds that the ranks get after a signal. None: as long as they save
