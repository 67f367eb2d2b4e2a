"""A torch or a system that cannot work is named before anything else fails."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest
import torch

from tests.harness import job, ranks
from tests.learners import learner


def test_pyproject_requires_the_same_range_of_torch():
    from fastai_dist.compat import supported

    (major, minor), oldest = supported.NEWEST_TORCH, ".".join(map(str, supported.OLDEST_TORCH))
    declared = re.search(r'"torch(>.*?)"', (Path(__file__).parents[2] / "pyproject.toml").read_text())[1]
    assert declared == f">={oldest},<{major}.{minor + 1}"


@pytest.mark.parametrize("version", ["2.8.0+cu126", "2.99.0a0+git1234"])
def test_another_torch_is_named_ahead_of_an_import_that_it_would_break(version):
    def scenario(w):
        torch.__version__ = version
        sys.modules["torch.distributed.fsdp"] = None
        __import__("fastai_dist")

    [outcome] = job(scenario, 1, imports=False)
    assert "ImportError: fastai_dist works with torch 2.9 to" in outcome.err and f"is torch {version}." in outcome.err


def as_on_windows():
    """Hide what CPython lacks there. fastai and torch have been imported, so only fastai_dist meets the stand-in."""
    sys.modules.update(dict.fromkeys(["fcntl", "termios", "tty", "pty", "resource", "pwd", "grp"]))
    missing = "fork getuid geteuid killpg setsid openpty mkfifo pread pwrite fchmod register_at_fork memfd_create"
    for name in [*missing.split(), "sched_getaffinity", "statvfs", "sysconf", "O_DIRECTORY", "O_NONBLOCK"]:
        delattr(os, name)
    for name in ["SIGUSR1", "SIGHUP", "SIGKILL", "SIGSTOP", "sigwaitinfo", "pthread_sigmask"]:
        delattr(signal, name)
    sys.platform = "win32"


def test_on_windows_one_process_fits_checkpoints_and_saves_and_ranks_are_one_error():
    def scenario(w):
        as_on_windows()
        __import__("fastai_dist")
        learn = learner(w)
        with learn.distrib_ctx():
            learn.fit(2, cbs=w.fd.CheckpointCallback("checkpoints", every=3))
        learn.save("model")
        learn.load("model")
        learn.load_checkpoint("checkpoints")
        with pytest.raises(RuntimeError, match="cannot be started on Windows"):
            w.fd.launch(print, nprocs=2)
        with pytest.raises(RuntimeError, match="cannot be started on Windows"), learn.distrib_ctx(nprocs=2):
            learn.fit(1)
        with pytest.raises(SystemExit, match="fastai-dist: Ranks cannot be started on Windows"):
            w.fd.compat.supported.check_cli()
        os.environ.update(RANK="0", WORLD_SIZE="2")
        with pytest.raises(RuntimeError, match="cannot be started on Windows"):
            w.fd.process_state()

    ranks(scenario, 1, imports=False)
