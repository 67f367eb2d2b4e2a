"""Several launchers make one job. Here they share loopback; test_namespaces.py gives each a network of its own."""

import pickle
import signal
import socket
import time
from base64 import b64decode, b64encode
from contextlib import suppress
from json import loads

import pytest
import torch.distributed as dist

from tests.launchers.jobs import wait_for, write
from tests.ports import free_port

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

    def start(node, *arguments, nodes=2, secret=None, **options):
        place = "--nnodes", nodes, *(() if node is None else ("--node-rank", node))
        env = {"FASTAI_DIST_SECRET": secret}
        return jobs.launch(*place, "--rdzv-endpoint", f"127.0.0.1:{port}", *arguments, env=env, **options)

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
    assert len(survivor.ends().said("ready")) == 2 and f"launcher of machine {victim} (" in survivor.err


@pytest.mark.system
def test_a_machine_that_froze_joins_the_next_attempt_when_it_wakes(machine, tmp_path):
    arguments = "-n", 1, "--max-restarts", 1, write(tmp_path / "a.py", WAITER + "    assert attempt == '1'")
    first, second = (machine(node, *arguments) for node in range(2))
    second.wait_until_said("ready", 1)
    second.send_to_all(signal.SIGSTOP)
    (tmp_path / "go").touch()
    first.wait_until(lambda: "starting again" in first.err)
    second.send_to_all(signal.SIGCONT)
    assert [len(job.ends().said("ready")) for job in (first, second)] == [2, 2]


def test_no_machine_restarts_when_one_was_told_to_stop(machine, tmp_path):
    both = [machine(node, "-n", 1, "--max-restarts", 3, write(tmp_path / "a.py", WAITER)) for node in range(2)]
    both[1].wait_until_said("ready", 1)
    both[1].process.terminate()
    both[1].wait_until(lambda: len(both[1].processes()) <= 3)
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


def test_a_machine_gives_up_on_an_endpoint_that_another_program_has(machine, tmp_path):
    with socket.create_server(("127.0.0.1", machine.port)):
        job = machine(1, "--timeout", 1, write(tmp_path / "a.py", "")).ends(1)
    assert "This machine has waited" in job.err and f"at 127.0.0.1:{machine.port}" in job.err


def connect(port):
    """A connection to a launcher's port, once it listens."""
    while True:
        with suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", port))
        time.sleep(0.05)


def test_strangers_are_refused_in_one_line_and_the_job_runs(machine, tmp_path):
    script = write(tmp_path / "a.py", "print('ran')")
    first = machine(0, "-n", 1, script, "0.1", secret="open sesame")
    with connect(machine.port) as telnet, connect(machine.port):  # the second sends nothing at all
        telnet.sendall(b"\r\n")
        strangers = [
            (machine(1, script, "0.1", secret="open barley"), "has another secret"),
            (machine(None, script, "0.5", secret="open sesame"), "other arguments"),
        ]
        for stranger, words in strangers:
            assert stranger.ends(1).out == "" and stranger.err.count("\n") == 1 and words in stranger.err
            assert "open " not in stranger.err
        second = machine(1, "-n", 1, script, "with a node rank, arguments may differ", secret="open sesame")
        assert [job.ends().out for job in (first, second)] == ["ran\n"] * 2 and second.err == ""
    assert first.err.partition(": ")[2] == strangers[0][0].err.partition(": ")[2]


def test_a_rendezvous_state_without_the_signature_is_not_unpickled(machine, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    first = machine(0, write(tmp_path / "a.py", ""), secret="open sesame")
    connect(machine.port).close()
    store = dist.TCPStore("127.0.0.1", machine.port)
    job = loads(b64decode(store.get("fastai_dist/job"))[32:])
    key = f"torch.rendezvous.fastai_dist/{job['id']}/1"
    wait_for(lambda: store.check([key]) and len(store.get(key)) > 100)
    store.set(key, b64encode(pickle.dumps(Touch())))
    assert "not signed with this job's secret" in first.ends(1).err and not (tmp_path / "unpickled").exists()


def test_of_two_machines_with_one_node_rank_one_is_refused(machine, tmp_path):
    arguments = "-n", 1, "--rdzv-id", "job", write(tmp_path / "a.py", "print('ran')")
    first, *twins = (machine(node, *arguments, f"own argument {node}", nodes=3) for node in (0, 1, 1))
    wait_for(lambda: any(twin.process.poll() for twin in twins))
    kept, refused = sorted(twins, key=lambda twin: twin.process.poll() or 0)
    assert "Another machine has --node-rank 1" in refused.ends(1).err
    assert [job.ends().out for job in (machine(2, *arguments, nodes=3), first, kept)] == ["ran\n"] * 3


def test_a_spare_machine_takes_the_place_of_one_that_dies_or_ends_with_the_job(machine, tmp_path):
    arguments = "-n", 1, "--max-restarts", 1, write(tmp_path / "a.py", WAITER)
    first = machine(None, *arguments)
    connect(machine.port).close()
    second = machine(None, *arguments)
    second.wait_until_said("ready", 1)
    spares = [machine(None, *arguments) for _ in range(2)]
    wait_for(lambda: all(any(process.net_connections() for process in job.processes()) for job in spares))
    before = len(first.said("ready"))
    second.kill()
    first.wait_until_said("ready", before + 1)
    (tmp_path / "go").touch()
    assert first.ends().lines[-1] == 'ready ["0", "2"]'
    unused, used = sorted((job.ends() for job in spares), key=lambda job: job.out)
    assert used.said("ready") == [["1", "2"]] and unused.err == "fastai_dist: the job has ended without this machine.\n"


def test_kubeflows_variables_make_one_job(jobs, tmp_path):
    script = write(tmp_path / "a.py", WAITER)
    (tmp_path / "go").touch()
    env = dict(PET_NNODES="2", PET_NPROC_PER_NODE="1", PET_MASTER_ADDR="127.0.0.1", PET_MASTER_PORT=str(free_port()))
    both = [jobs.launch(script, env={**env, "PET_NODE_RANK": node}) for node in "01"]
    assert [job.ends().said("ready") for job in both] == [[["0", "2"]], [["1", "2"]]]


ELASTIC = """
    import json, os, signal, sys, time
    open("data").close()
    def save(number, frame):
        time.sleep(600 if os.environ["RANK"] != "0" else 0)
        sys.exit(128 + number)
    signal.signal(signal.SIGTERM, save)
    signal.signal(signal.SIGUSR1, save)
    print("ready", os.environ["WORLD_SIZE"])
    while not os.path.exists("go"):
        if os.path.exists("save") and os.environ["WORLD_SIZE"] == "2":  # as a fit passes one rank's signal on
            save(signal.SIGTERM, None)
        time.sleep(0.05)
"""


def test_a_newcomer_that_keeps_failing_is_left_out_and_uses_no_restart(machine, tmp_path):
    arguments = "-n", 1, write(tmp_path / "a.py", ELASTIC)
    (tmp_path / "data").touch()
    (tmp_path / "empty").mkdir()
    healthy = machine(None, *arguments, nodes="1:2")
    healthy.wait_until_said("ready", 1)
    newcomer = machine(None, *arguments, nodes="1:2", folder=tmp_path / "empty").ends(1)
    assert newcomer.err.count("FileNotFoundError") == 2 and newcomer.err.endswith("the job goes on without it.\n")
    (tmp_path / "go").touch()
    assert healthy.ends().lines[-1] == "ready 1" and "which has failed twice in a row" in healthy.err


def test_a_machine_that_is_lost_after_its_signal_is_named_and_uses_no_restart(machine, tmp_path):
    arguments = "-n", 1, write(tmp_path / "a.py", ELASTIC)
    (tmp_path / "data").touch()
    steady = machine(None, *arguments, nodes="1:2")
    connect(machine.port).close()
    preempted = machine(None, *arguments, nodes="1:2")
    steady.wait_until(lambda: 2 in steady.said("ready") and preempted.said("ready"))
    preempted.process.terminate()
    (tmp_path / "save").touch()
    steady.wait_until(lambda: len(steady.processes()) <= 3)  # its rank has saved and ended
    time.sleep(1)
    preempted.kill()
    (tmp_path / "go").touch()
    assert steady.ends().lines[-1] == "ready 1"
    assert "launcher of machine 1 (" in steady.err and "starting again, without machine 1." in steady.err
