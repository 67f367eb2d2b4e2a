"""Two machines that share neither a network stack, a host name nor a disk."""

import subprocess
import uuid

import pytest

from tests.launchers.jobs import CLI, write

pytestmark = pytest.mark.system
ADDRESSES = "192.0.2.1", "192.0.2.2"  # reserved for examples, and here on a cable between two private networks


@pytest.fixture
def machines(jobs, tmp_path):
    """Starts a command on each of two machines, which have one and two ranks."""
    names = [f"fastai-dist-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]

    def ip(words):
        subprocess.run(["ip", *words.split()], check=True)

    def start(command, *arguments, endpoint=ADDRESSES[0]):
        started = []
        for node, name in enumerate(names):
            folder = tmp_path / f"machine{node}"
            # As on Debian, each machine's own name stands for a loopback address there.
            hosts = write(
                folder / "hosts", f"127.0.0.1 localhost\n127.0.1.1 host{node}\n{ADDRESSES[1 - node]} host{1 - node}\n"
            )
            sources = write(folder / "nsswitch.conf", "hosts: files\n")  # this network has no name server
            mounts = " && ".join(f"mount --bind {file} /etc/{file.name}" for file in (hosts, sources))
            shell = f'hostname host{node} && {mounts} && exec "$@"'
            inside = "ip", "netns", "exec", name, "unshare", "--uts", "--mount", "sh", "-c", shell, "sh"
            place = "-n", node + 1, "--nnodes", 2, "--node-rank", node, "--rdzv-endpoint", endpoint
            env = {"GLOO_SOCKET_IFNAME": None, "OMP_NUM_THREADS": "1"}
            started.append(jobs.start(*inside, *CLI, command, *place, *arguments, folder=folder, env=env))
        return started

    try:
        for name in names:
            ip(f"netns add {name}")
        ip(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
        for name, address in zip(names, ADDRESSES):
            for words in (f"addr add {address}/24 dev cable", "link set cable up", "link set lo up"):
                ip(f"-n {name} {words}")
        yield start
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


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


def test_doctor_passes_with_an_endpoint_whose_name_is_loopback_on_machine_0(machines):
    assert [job.ends().lines[-1] for job in machines("doctor", endpoint="host0:29400")] == ["All checks passed."] * 2
