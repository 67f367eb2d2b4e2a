"""Ranks whose process group another library has made, as Ray Train does."""

import os
import signal
import time

import pytest
import torch.distributed as dist

from tests.harness import job


@pytest.mark.parametrize("disbanded", [True, False])
def test_a_rank_that_is_killed_once_the_group_is_destroyed_has_not_failed(disbanded):
    def scenario(w):
        dist.init_process_group("gloo")
        __import__("fastai_dist")
        pids = w.fd.gather_objects(os.getpid())
        if disbanded:
            dist.destroy_process_group()
        w.fd.process_state().barrier()
        if w.rank == 0:
            os.kill(pids[1], signal.SIGKILL)
        time.sleep(1 if disbanded and w.rank == 0 else 60)

    first, _ = job(scenario, imports=False)
    assert (first.code, "rank 1 died" in first.err) == ((0, False) if disbanded else (1, True))
