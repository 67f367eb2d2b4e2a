"""Running a program on this machine's ranks, from start to end."""

import os
import secrets
import shutil
import tempfile
from pathlib import Path

from ... import settings
from ...common.cgroups import visible_cores
from ..ranks.launch_options import LaunchOptions
from ..ranks.program import Program
from .devices import threads_per_rank
from .foreground import run_detached
from .fork_server import ForkServer
from .preload import preload


def run_job(program: Program, options: LaunchOptions) -> int:
    """Run `program` on this machine's ranks, and return the job's exit code.

    Forked ranks leave through here by SystemExit, so callers must not clean up.
    """
    caller = os.getppid() if options.report else None
    _prepare_environment(options)
    preloaded = preload(program)
    short = len(os.fsencode(tempfile.gettempdir())) < 50  # sockets go there, and their paths have a limit
    scratch = Path(tempfile.mkdtemp(prefix="fastai_dist-", dir=None if short else "/tmp"))
    fork_server = ForkServer(program, preloaded, scratch)
    try:
        from .agent import Agent  # imports torch, which a program may want to configure first

        return run_detached(lambda signals: Agent(options, fork_server, scratch, signals).run(), caller)
    finally:
        fork_server.close()
        if options.report and os.getppid() != caller and options.report.parent.name.startswith("fastai_dist-"):
            shutil.rmtree(options.report.parent, ignore_errors=True)  # the caller of `launch(fn)` no longer can


def _prepare_environment(options: LaunchOptions) -> None:
    """Set the variables that all ranks of this machine inherit."""
    os.environ.pop(settings.JOINED_RANK, None)
    if (threads := threads_per_rank(options.ranks)) < visible_cores():
        os.environ.setdefault("OMP_NUM_THREADS", str(threads))  # read when torch is imported
    if options.machines.most > 1:
        return
    if not os.environ.get(settings.SECRET, "").strip():
        os.environ[settings.SECRET] = secrets.token_hex()
    if os.path.exists("/sys/class/net/lo"):  # also for groups that the program makes
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo")
