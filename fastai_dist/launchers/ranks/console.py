"""Setting up the console that a launcher shares with its ranks: standard streams, logs, warnings and the debugger."""

import os
import sys
import tempfile
from pathlib import Path

from ... import settings
from ...errors import DistributedError
from . import debugger, repeated_warnings

OTHER_RANKS = "FASTAI_DIST_OTHER_RANKS"
OTHER_RANKS_MODES = ("show", "label", "hide")


def other_ranks() -> str:
    """Return what is to be done with the output of ranks above 0: one of `OTHER_RANKS_MODES`."""
    mode = os.environ.get(OTHER_RANKS, "").strip().lower() or "show"
    if mode not in OTHER_RANKS_MODES:
        raise DistributedError(f"{OTHER_RANKS}={mode!r} is not known. Set it to one of {', '.join(OTHER_RANKS_MODES)}.")
    return mode


def set_up_launcher(mode: str | None, log_dir: Path | None) -> None:
    """Check that the output can be written, and share the terminal. Call it before any file is kept open."""
    _fill_closed_streams()
    os.environ[OTHER_RANKS] = mode or other_ranks()
    if log_dir:
        _check_logs(log_dir)
    debugger.share_terminal()


def set_up_rank() -> None:
    """Let this rank's debugger have the launcher's terminal, and show only the warnings that no other rank has."""
    debugger.install()
    repeated_warnings.install(warnings_folder())


def warnings_folder() -> str | None:
    """Return where this machine's ranks record the warnings they have shown; None if this rank is hidden."""
    if os.environ["RANK"] != "0" and other_ranks() == "hide":
        return None
    return os.path.dirname(os.environ[settings.REPORT_FILE])


def _fill_closed_streams() -> None:
    """Open /dev/null as each standard stream that is closed. Otherwise the next socket would get its number."""
    closed = [name for name in ("stdin", "stdout", "stderr") if getattr(sys, name) is None]
    for name in closed:
        descriptor = os.open(os.devnull, os.O_RDWR)  # it takes the lowest free number
        os.set_inheritable(descriptor, True)
        stream = open(descriptor, "r" if name == "stdin" else "w", closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    if "stdout" in closed:
        print("fastai_dist: standard output is closed. The job goes on without it.", file=sys.stderr)


def _check_logs(folder: Path) -> None:
    path = folder
    try:
        tempfile.TemporaryFile(dir=folder).close()
        for path in folder.glob("rank-*.log"):
            if not path.is_fifo():  # its reader would take the close for the end
                path.open("ab").close()
    except OSError as error:
        raise DistributedError(f"Cannot write to {path}: {error.strerror}. Change --log-dir.") from None
