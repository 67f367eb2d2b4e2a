"""What the user has asked of the launcher."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class LaunchOptions:
    """The launcher's command-line options, after checking."""

    ranks: int  # on this machine
    nnodes: int = 1
    node_rank: int = 0
    endpoint: tuple[str, int] | None = None
    max_restarts: int = 0
    log_dir: Path | None = None
    report: Path | None = None  # for `launch(fn)`: leave a failure's reason here, and end when the caller does
