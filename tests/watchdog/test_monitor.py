"""When the watchdog's thread samples a stack, and that nothing stops it."""

import socket
import time
from contextlib import closing

import pytest

from fastai_dist.watchdog import stacks
from fastai_dist.watchdog.connection import Connection
from fastai_dist.watchdog.monitor import Monitor
from fastai_dist.watchdog.status import DeviceWork, Status


@pytest.fixture
def watched():
    """A Monitor of this thread as rank 1, and a function that gives the status in its next heartbeat."""
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()) as own:
        with listener.accept()[0] as accepted, closing(Monitor(1, {0: own}, 1800)) as monitor:
            rank0 = Connection(accepted, 0, 1, 1800)
            accepted.settimeout(30)

            def heartbeat():
                messages = rank0.receive()
                rank0.send({"status": vars(Status()), "ended": [], "in_run": [], "failed_runs": []})
                return messages[-1]["status"]

            yield monitor, heartbeat


def fail(*args):
    raise AttributeError("'code' object has no attribute 'f_lineno'")


def test_a_stack_is_sampled_only_after_seconds_without_progress(watched):
    monitor, heartbeat = watched
    began = time.monotonic()
    monitor.status.activity = "batch 1"
    while (status := heartbeat())["activity"] != "batch 1" or not status["stack"]:
        assert time.monotonic() - began < 60
    assert time.monotonic() - began >= 2 and "test_a_stack_is_sampled" in status["stack"]
    monitor.status.activity = "batch 2"
    while (status := heartbeat())["activity"] != "batch 2":
        pass
    assert status["stack"] == ""


def test_heartbeats_go_on_when_sampling_and_the_device_raise(watched, monkeypatch):
    monitor, heartbeat = watched
    samples = []
    monkeypatch.setattr(stacks, "sample", lambda thread: fail(samples.append(thread)))
    monitor.device_work = DeviceWork("batch norm", fail)
    statuses = [heartbeat() for _ in range(12)]  # 3 s
    assert samples and not any(status["wait"] for status in statuses)
    assert "no attribute" in statuses[-1]["device_error"]


def test_the_thread_survives_an_exception_anywhere(watched):
    monitor, heartbeat = watched
    failures = []
    monitor._check_for_stall = lambda status: fail(failures.append(status))
    while len(failures) < 2:
        heartbeat()  # times out if the thread has ended
