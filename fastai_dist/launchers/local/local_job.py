"""Running a program on this machine's ranks, from start to end."""

import os
import secrets
import tempfile
from pathlib import Path

from ... import settings
from ...common.cgroups import usable_cores, visible_cores
from ..ranks.launch_options import LaunchOptions
from ..ranks.program import Program
from .foreground import run_detached
from .fork_server import ForkServer, die_with_parent
from .preload import preload


def run_job(program: Program, options: LaunchOptions) -> int:
    """Run `program` on this machine's ranks, and return the job's exit code.

    Forked ranks leave through here by SystemExit, so callers must not clean up.
    """
    if options.report:
        die_with_parent()  # the caller of `launch(fn)`
    _prepare_environment(options)
    preloaded = preload(program)
    short = len(os.fsencode(tempfile.gettempdir())) < 50  # sockets go there, and their paths have a limit
    scratch = Path(tempfile.mkdtemp(prefix="fastai_dist-", dir=None if short else "/tmp"))
    fork_server = ForkServer(program, preloaded, scratch)
    try:
        from .agent import Agent  # imports torch, which a program may want to configure first

        return run_detached(lambda signals: Agent(options, fork_server, scratch, signals).run())
    finally:
        fork_server.close()


def _prepare_environment(options: LaunchOptions) -> None:
    """Set the variables that all ranks of this machine inherit."""
    os.environ.pop(settings.JOINED_RANK, None)
    threads = max(1, usable_cores() // options.ranks)
    if threads < visible_cores():
        os.environ.setdefault("OMP_NUM_THREADS", str(threads))  # read when torch is imported
    if options.machines.most > 1:
        return
    if not os.environ.get(settings.SECRET, "").strip():
        os.environ[settings.SECRET] = secrets.token_hex()
    if os.path.exists("/sys/class/net/lo"):  # also for groups that the program makes
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo")
