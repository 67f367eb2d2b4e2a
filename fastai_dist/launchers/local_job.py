"""Running a program on this machine's ranks, from start to end."""

import os
import tempfile
from pathlib import Path

from .. import settings
from .devices import threads_per_rank
from .fork_server import ForkServer
from .launch_options import LaunchOptions
from .preload import preload
from .program import Program


def run_job(program: Program, options: LaunchOptions) -> int:
    """Run `program` on this machine's ranks, and return the job's exit code.

    Forked ranks leave through here by SystemExit, so callers must not clean up.
    """
    os.environ.pop(settings.JOINED_RANK, None)
    if options.ranks > 1:
        os.environ.setdefault("OMP_NUM_THREADS", str(threads_per_rank(options.ranks)))  # read when torch is imported
    if options.nnodes == 1 and os.path.exists("/sys/class/net/lo"):  # also for groups that the program makes
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo")
    forkable = preload(program)
    short = len(os.fsencode(tempfile.gettempdir())) < 60  # kernels' sockets go there, and their paths have a limit
    scratch = Path(tempfile.mkdtemp(prefix="fastai_dist-", dir=None if short else "/tmp"))
    fork_server = ForkServer(program, forkable, scratch)
    try:
        from .agent import Agent  # imports torch, which a program may want to configure first

        agent = Agent(options, fork_server, scratch)
        agent.catch_signals()
        agent.run()
        return agent.code
    finally:
        fork_server.close()
