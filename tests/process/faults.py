"""Faults to put into a rank."""

import sys
import time
from pathlib import Path

from tests.learners import at, fitted, learner

LIMIT = 90  # seconds for a job: less than a nap, so a job that only outlasts one fails


def nap():
    time.sleep(100)


def own_job():
    return sys.modules["fastai_dist.process.state"].current_job()


def set_timeout(seconds):
    """Change this rank's timeout from here on. A short one from the start would trip on a busy machine."""
    own_job().monitor.timeout = seconds


def fault_in_fit(rank, fault, event="after_pred", timeout=None):
    """A scenario in which `rank` calls `fault` in the second epoch, and writes the time to the file `when`."""

    def scenario(w):
        def strike(learn):
            Path("when").write_text(str(time.time()))
            fault()

        cbs = [at(event, strike, lambda learn: learn.epoch == 1 and w.on(rank))]
        if timeout:
            cbs.append(at("after_epoch", lambda learn: set_timeout(timeout)))
        fitted(w, learner(w, norm=True, train=48), 3, cbs=cbs)

    return scenario
