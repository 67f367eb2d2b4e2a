"""Scenarios in which one plain process is the caller, and starts its own workers."""

import os
import sys
from contextlib import nullcontext

import psutil
from fastai.callback.core import Callback

from tests.harness import Processes, assert_close, job, values


def ctx(w, learn, nprocs=2, **options):
    return nullcontext() if w.is_oracle else learn.distrib_ctx(nprocs=nprocs, **options)


def same_as_one(scenario, n, tol=1e-5, **options):
    """Assert that a caller with `n` ranks returns what the oracle does. Returns the caller's outcome."""
    plain_process = Processes(scenario, oracle_of=n, gpus=options.get("gpus"))
    try:
        outcomes = job(scenario, 1, limit=220, **options)
        assert_close(values(outcomes)[0], values(plain_process.wait())[0], tol)
    finally:
        plain_process.kill()
    return outcomes[0]


def pool():
    return sys.modules["fastai_dist.live.caller"].pool


def workers():
    return [psutil.Process(worker.process.pid) for worker in pool().workers]


class On(Callback):
    """Calls `action()` on one rank (None: on all), at an event of training batch number `at`."""

    run_valid = False

    def __init__(self, rank, action, at=2, when="after_pred"):
        self.on_rank, self.action, self.at = rank, action, at
        setattr(self, when, self.act)

    def act(self):
        if self.on_rank in (None, int(os.environ.get("RANK", 0))) and self.train_iter == self.at:
            self.action()
