"""Several launchers make one job. Here they meet on loopback; test_namespaces.py gives each a network of its own."""

import signal
import socket

import pytest

from tests.launchers.jobs import free_port, write

pytestmark = pytest.mark.slow

WAITER = """
    import json, os, time
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    print("ready", json.dumps([os.environ["RANK"], os.environ["WORLD_SIZE"]]))
    while not os.path.exists("go"):
        time.sleep(0.05)
"""


@pytest.fixture
def machine(jobs):
    port = free_port()

    def start(node, *arguments, nodes=2):
        return jobs.launch("--nnodes", nodes, "--node-rank", node, "--rdzv-endpoint", f"127.0.0.1:{port}", *arguments)

    start.port = port
    return start


def test_machines_with_unequal_ranks_restart_together(machine, tmp_path):
    source = """
        import json, os
        from fastai_dist import *
        state = process_state()
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and state.rank == 2:
            raise ValueError("once only")
        print("met", json.dumps(gather_objects([state.node_rank, state.local_rank])))
    """
    script = write(tmp_path / "a.py", source)
    second, first = (machine(node, "-n", node + 1, "--max-restarts", 1, script) for node in (1, 0))
    for job, ranks in ((first, 1), (second, 2)):
        assert job.ends().said("met") == [[[0, 0], [1, 0], [1, 1]]] * ranks
        assert job.err.count("Traceback") == job.err.count("rank 2 failed") == job.err.count("restart 1 of 1") == 1


def test_every_machine_returns_the_code_of_a_failure_on_one(machine, tmp_path):
    script = write(tmp_path / "a.py", "import os, sys\nsys.exit(9 * (os.environ['RANK'] == '2'))")
    for job in [machine(node, "-n", 1, script, nodes=3) for node in range(3)]:
        assert job.ends(9).err == "fastai_dist: rank 2 exited with code 9.\n"


@pytest.mark.system
@pytest.mark.parametrize("victim", [0, 1])
def test_a_machine_that_died_can_come_back_later(machine, tmp_path, victim):
    arguments = "-n", 1, "--max-restarts", 1, write(tmp_path / "a.py", WAITER)
    both = [machine(node, *arguments) for node in range(2)]
    for job in both:
        job.wait_until_said("ready", 1)
    survivor = both[1 - victim]
    both[victim].process.kill()
    survivor.wait_until(lambda: "starting again" in survivor.err)
    (tmp_path / "go").touch()
    assert machine(victim, *arguments).ends().said("ready") == [[str(victim), "2"]]
    assert len(survivor.ends().said("ready")) == 2 and f"launcher of machine {victim} has died" in survivor.err


@pytest.mark.system
def test_a_machine_that_froze_joins_the_next_attempt_when_it_wakes(machine, tmp_path):
    arguments = "-n", 1, "--max-restarts", 1, write(tmp_path / "a.py", WAITER + "    assert attempt == '1'")
    first, second = (machine(node, *arguments) for node in range(2))
    second.wait_until_said("ready", 1)
    second.process.send_signal(signal.SIGSTOP)
    (tmp_path / "go").touch()
    first.wait_until(lambda: "starting again" in first.err)
    second.process.send_signal(signal.SIGCONT)
    assert [len(job.ends().said("ready")) for job in (first, second)] == [2, 2]


def test_no_machine_restarts_when_one_was_told_to_stop(machine, tmp_path):
    both = [machine(node, "-n", 1, "--max-restarts", 3, write(tmp_path / "a.py", WAITER)) for node in range(2)]
    both[1].wait_until_said("ready", 1)
    both[1].process.terminate()
    both[1].wait_until(lambda: len(both[1].processes()) <= 2)
    (tmp_path / "go").touch()
    assert [len(job.ends(143).said("ready")) for job in both] == [1, 1]


def test_a_machine_that_disagrees_is_refused_and_waiting_can_be_interrupted(machine, tmp_path):
    script = write(tmp_path / "a.py", "print('ran')")
    first = machine(0, script)
    assert "has --nnodes 3, but machine 0 has 2" in machine(1, script, nodes=3).ends(1).err
    first.process.send_signal(signal.SIGINT)
    assert first.ends(130).out == first.err == ""


def test_a_port_in_use_is_named(machine, tmp_path):
    with socket.create_server(("127.0.0.1", machine.port)):
        job = machine(0, write(tmp_path / "a.py", "")).ends(1)
    assert job.err.count("\n") == 1 and f"Cannot listen at 127.0.0.1:{machine.port}" in job.err
