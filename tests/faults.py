"""Faults to put into a rank."""

import atexit
import multiprocessing.util
import sys
import tempfile
import time
import weakref
from pathlib import Path

from tests.learners import at, fitted, learner

LIMIT = 90  # seconds for a job: less than a nap, so a job that only outlasts one fails


def nap():
    time.sleep(100)


def tidy_up_as_python_does():
    """Have a forked rank use TMPDIR, and remove its files at exit, as a new interpreter would. Call it first."""
    tempfile.tempdir = None
    multiprocessing.current_process()._config.pop("tempdir", None)  # the fork server's
    atexit.register(multiprocessing.util._exit_function)
    atexit.register(weakref.finalize._exitfunc)


def own_job():
    return sys.modules["fastai_dist.process.state"].current_job()


def set_timeout(seconds):
    """Change this rank's timeout from here on. A short one from the start would trip on a busy machine."""
    own_job().monitor.timeout = seconds


def fault_in_fit(rank, fault, event="after_pred", timeout=None):
    """A scenario in which `rank` calls `fault` in the second epoch, and writes the time to the file `when`."""

    def scenario(w):
        def strike(learn):
            note_time()
            fault()

        cbs = [at(event, strike, lambda learn: learn.epoch == 1 and w.on(rank))]
        if timeout:
            cbs.append(at("after_epoch", lambda learn: set_timeout(timeout)))
        fitted(w, learner(w, norm=True, train=48), 3, cbs=cbs)

    return scenario


def until(condition, seconds=LIMIT):
    """Wait for `condition()`, and return whether it came true in time."""
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.002)
    return met


def note_time():
    Path("when").write_text(str(time.time()))


def seconds_to_end(outcomes, folder):
    """From `note_time` until the last rank had ended."""
    return max(o.ended for o in outcomes) - float((folder / "when").read_text())
