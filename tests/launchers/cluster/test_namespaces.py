"""Two machines that share neither a network stack, a host name nor a disk."""

import sys

import pytest

from tests.launchers.jobs import CLI, write
from tests.launchers.network import OWN_INTERFACE, Network, address
from tests.launchers.two_ranks import ONE_ON_EACH, TRAIN, ranks

pytestmark = pytest.mark.system


@pytest.fixture
def network(tmp_path):
    with Network(tmp_path, 2) as network:
        yield network


@pytest.fixture
def machines(network, jobs, tmp_path):
    """Starts a launcher on each of two machines, which have one and two ranks."""

    def start(node, command, arguments, endpoint):
        folder = tmp_path / f"machine{node}"
        folder.mkdir()
        place = "-n", node + 1, "--nnodes", 2, "--node-rank", node, "--rdzv-endpoint", endpoint or address(0)
        env = {**OWN_INTERFACE, "FASTAI_DIST_SECRET": "open sesame"}
        return jobs.start(*network.on(node), *CLI, command, *place, *arguments, folder=folder, env=env)

    return lambda command, *arguments, endpoint=None: [start(node, command, arguments, endpoint) for node in range(2)]


LEARNER = """
    import json, os
    from fastai.basics import *
    from fastai.callback.all import *
    from fastai_dist import *

    def learner(bs):
        set_seed(1)
        sets = [[(x, 2 * x + 1) for x in torch.rand(n, 1)] for n in (50, 13)]
        return Learner(DataLoaders.from_dsets(*sets, bs=bs, num_workers=0), nn.Linear(1, 1), loss_func=MSELossFlat())

    def weights(learn):
        return [p.item() for p in learn.model.parameters()]
"""


def test_training_saving_and_lr_find_need_no_shared_disk(machines, tmp_path):
    source = """
    def download():
        with open("data", "a") as file:
            file.write("once")
        return Path("data")

    def train(learn):
        learn.lr_find(num_it=12, show_plot=False, suggest_funcs=None)
        learn.fit(3, 0.1, cbs=SaveModelCallback())
        return weights(learn)

    print("read", json.dumps(once_per_node(download).read_text()))
    learn = learner(4)
    with learn.distrib_ctx():
        together = train(learn)
    print("weights", json.dumps([together, rank0_first(lambda: train(learner(12)))]))
    """
    first, second = (job.ends() for job in machines("launch", write(tmp_path / "a.py", LEARNER + source)))
    assert first.said("read") + second.said("read") == ["once"] * 3
    results = first.said("weights") + second.said("weights")
    assert len(results) == 3 and all(together == pytest.approx(alone, abs=1e-5) for together, alone in results)
    assert (tmp_path / "machine0/models/model.pth").exists() and not (tmp_path / "machine1/models/model.pth").exists()
    assert first.err == second.err == ""


def test_a_restart_resumes_from_the_checkpoint_on_machine_0(machines, tmp_path):
    source = """
    class Crash(Callback):
        def before_batch(self):
            if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and process_state().rank == 2 and self.train_iter == 7:
                os.kill(os.getpid(), 9)

    def train(*cbs):
        learn = learner(4)
        with learn.distrib_ctx():
            learn.fit_one_cycle(3, 0.1, cbs=list(cbs))
        return weights(learn)

    print("weights", json.dumps([train(Crash(), CheckpointCallback("checkpoints", every=2)), train()]))
    """
    script = write(tmp_path / "a.py", LEARNER + source)
    first, second = (job.ends() for job in machines("launch", "--max-restarts", 1, script))
    results = first.said("weights") + second.said("weights")
    assert len(results) == 3 and all(resumed == unbroken for resumed, unbroken in results)
    assert "resum" in (first.out + first.err).lower() and "rank 2 was killed by SIGKILL" in first.err


def test_doctor_waits_for_a_name_that_then_is_loopback_on_machine_0(network, machines):
    hosts = network.hosts(1).read_text()
    network.hosts(1).write_text("127.0.0.1 localhost\n")
    both = machines("doctor", endpoint="host0:29400")
    both[1].wait_until(lambda: "whose name has no IPv4 address" in both[1].err)
    network.hosts(1).write_text(hosts)
    assert [job.ends().lines[-1] for job in both] == ["All checks passed."] * 2


def test_each_launcher_names_the_machine_that_has_vanished_whatever_the_ranks_do(network, machines, tmp_path):
    both = machines(
        "launch", "--timeout", 20, write(tmp_path / "a.py", "import time\nprint('ready 1')\ntime.sleep(600)")
    )
    for job in both:
        job.wait_until_said("ready", 1)
    network.unplug(0)
    for job, node in zip(both, (1, 0)):
        machine = f"machine {node} (host{node}, {address(node)})"
        assert job.ends(1).err == f"fastai_dist: the launcher of {machine} has died or is cut off.\n"


def test_bare_ranks_wait_for_a_name_that_then_is_loopback_on_machine_0(network, jobs, tmp_path):
    script = write(tmp_path / "a.py", TRAIN + "\n    train()")
    hosts = network.hosts(1).read_text()
    network.hosts(1).write_text("127.0.0.1 localhost\n")
    env = {**OWN_INTERFACE, "WORLD_SIZE": "2", "MASTER_ADDR": "host0"}
    both = [jobs.start(*network.on(node), sys.executable, script, env={**env, "RANK": str(node)}) for node in range(2)]
    both[1].wait_until(lambda: "has no IPv4 address" in both[1].err)
    network.hosts(1).write_text(hosts)
    for job in both:
        job.ends()
    assert ranks(tmp_path) == ONE_ON_EACH


def test_torchrun_works_where_machine_0_knows_its_name_as_loopback(network, jobs, tmp_path):
    script = write(tmp_path / "a.py", TRAIN + "\n    train()")
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=host0"
    for job in [jobs.start(*network.on(n), *torchrun, f"--node-rank={n}", script, env=OWN_INTERFACE) for n in range(2)]:
        job.ends()
    assert ranks(tmp_path) == ONE_ON_EACH


@pytest.mark.parametrize(
    ("launcher", "own_name"),
    [("torchrun", "127.0.0.1"), ("bare", "localhost"), ("fastai-dist", "0.0.0.0")],
)
def test_machine_0_may_call_itself_localhost_as_under_plain_torch(network, jobs, tmp_path, launcher, own_name):
    source = (
        "import torch.distributed as dist, fastai_dist\ndist.barrier()\nprint('met', fastai_dist.gather_objects(1))"
    )
    script = write(tmp_path / "a.py", source)

    def start(node, host):
        flags = "--nproc-per-node=1", "--nnodes=2", f"--node-rank={node}", f"--master-addr={host}"
        command = {
            "torchrun": [sys.executable, "-m", "torch.distributed.run", *flags],
            "bare": ["env", f"RANK={node}", "WORLD_SIZE=2", f"MASTER_ADDR={host}", sys.executable],
            "fastai-dist": [*CLI, "launch", *flags],
        }
        return jobs.start(*network.on(node), *command[launcher], script, env=OWN_INTERFACE)

    assert [job.ends().said("met") for job in (start(0, own_name), start(1, address(0)))] == [[[1, 1]]] * 2
