"""One live job at a time has a folder, and a dead one's lock blocks nobody."""

import itertools
import os
import signal
import threading
import time
from functools import partial
from pathlib import Path

import pytest

from tests.harness import Processes, job, values
from tests.learners import at, fitted, learner


def test_a_live_job_is_not_disturbed_and_a_killed_one_blocks_nothing(tmp_path):
    def scenario(w, holds=False):
        from fastai_dist.checkpoint.files import lock

        lock.RENEW_SECONDS, lock.EXPIRE_SECONDS = 0.1, 600  # so only the dead process's id can free it
        wait = at("before_epoch", lambda _: (Path("holding").touch(), time.sleep(100)), lambda x: holds and x.epoch)
        fitted(w, learner(w), cbs=[w.fd.CheckpointCallback("checkpoints"), wait])

    first = Processes(partial(scenario, holds=True), 1, tmp_path)
    try:
        deadline = time.monotonic() + 60
        while not ((tmp_path / "holding").exists() and list(tmp_path.glob("checkpoints/fit*.pt"))):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        before = sorted(tmp_path.glob("checkpoints/fit*"))
        second = job(scenario, folder=tmp_path)
        assert all(o.code for o in second) and f"in use by another job: process {first.members[0].pid}" in second[0].err
        assert sorted(tmp_path.glob("checkpoints/fit*")) == before
    finally:
        first.kill()
    assert first.wait()[0].code == -signal.SIGKILL
    third = job(scenario, 1, folder=tmp_path)
    values(third)
    assert "resuming" in third[0].out and not list(tmp_path.glob("checkpoints/.*"))


@pytest.fixture
def lock_on(tmp_path, monkeypatch):
    """Makes locks on one folder, as if on machines with these numbers."""
    from fastai_dist.checkpoint.files import lock
    from fastai_dist.checkpoint.files.storage import Storage

    made = []

    def make(machine, expiry=0.3):
        monkeypatch.setattr(lock, "RENEW_SECONDS", 0.05)
        monkeypatch.setattr(lock, "EXPIRE_SECONDS", expiry)
        monkeypatch.setattr(lock, "_machine", lambda: f"{machine:08x}")
        made.append(lock.FolderLock(Storage(tmp_path)))
        return made[-1]

    yield make
    for each in made:
        each.release()


def stopped(lock):
    """It holds the folder, and renews no more."""
    lock.acquire()
    lock._released.set()
    lock._renewer.join()
    return lock


@pytest.mark.parametrize("machine", [1, 2])
def test_the_lock_of_a_silent_job_expires_whatever_its_date_and_that_job_writes_no_more(lock_on, tmp_path, machine):
    frozen = stopped(lock_on(1))
    for file in tmp_path.iterdir():
        os.utime(file, (time.time() + 3600,) * 2)
    successor = lock_on(machine)
    successor.acquire()
    assert {name.rpartition("-")[0] for name in os.listdir(tmp_path)} == {successor.name}
    with pytest.raises(RuntimeError, match="no longer holds"):
        frozen.check()


def test_a_job_on_another_machine_is_waited_for_only_if_it_is_ending(lock_on, monkeypatch, tmp_path):
    holder, waiting = stopped(lock_on(1)), lock_on(2)

    def renewed_before_each_look(lock, counts):
        def names():
            for count in itertools.islice(counts, 1):
                (tmp_path / f"{holder.name}-{count}").touch()
            return os.listdir(tmp_path)

        monkeypatch.setattr(lock._storage, "names", names)

    renewed_before_each_look(waiting, itertools.count(100))
    with pytest.raises(RuntimeError, match=f"in use by another job: process {os.getpid()}"):
        waiting.acquire()
    holder.check()

    restarted = lock_on(2)
    renewed_before_each_look(restarted, iter([10_001, 10_002]))
    restarted.acquire()
    restarted.check()


def test_of_jobs_that_start_together_one_gets_the_folder(lock_on):
    results = []

    def start(lock):
        try:
            lock.acquire()
            results.append("held")
        except RuntimeError as error:
            results.append("refused" if "in use" in str(error) else error)

    threads = [threading.Thread(target=start, args=(lock_on(1, expiry=600),)) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(results) == ["held", "refused", "refused", "refused"]
