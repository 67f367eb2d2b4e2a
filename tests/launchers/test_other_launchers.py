"""torchrun, accelerate, Open MPI, MPICH and SLURM start a job with no configuration."""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.launchers.jobs import CLI, Jobs, free_port, wait_for, write, write_notebook

pytestmark = pytest.mark.system

TRAIN = """
    import json, os
    from fastai.test_utils import synth_learner
    from fastai_dist import *

    def train(**options):
        learn = synth_learner()
        before = learn.model.a.item()
        with learn.distrib_ctx(**options):
            learn.fit(1, 0.1)
        weights = gather_objects(learn.model.a.item())
        state = process_state()
        place = [state.rank, state.local_rank, state.world_size, os.environ.get("RANK")]
        with open(f"rank-{state.rank}", "w") as file:
            json.dump([*place, len(set(weights)) == 1 and weights[0] != before], file)
"""
TWO = ['[0, 0, 2, "0", true]', '[1, 1, 2, "1", true]']
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


@pytest.fixture
def script(tmp_path):
    return write(tmp_path / "train.py", TRAIN + "\n    train()")


def ranks(folder):
    return [path.read_text() for path in sorted(folder.glob("rank-*"))]


@pytest.mark.parametrize(
    "command",
    [
        "python -m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port PORT",
        "python -m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port PORT",
        "mpirun.openmpi --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo -n 2 python",
        "mpirun.mpich -iface lo -hosts 127.0.0.1 -n 2 python",
    ],
    ids=["torchrun", "accelerate", "openmpi", "mpich"],
)
def test_a_launcher_starts_two_ranks_that_train_together(jobs, tmp_path, script, command):
    words = [{"python": sys.executable, "PORT": free_port()}.get(word, word) for word in command.split()]
    job = jobs.start(*words, script, env=ONE_THREAD).ends()
    assert ranks(tmp_path) == TWO and "Traceback" not in job.err


def test_accelerates_notebook_launcher_works_after_the_import(jobs, tmp_path):
    last = f"""
        from accelerate import notebook_launcher
        os.environ.update(ACCELERATE_USE_CPU="true")
        notebook_launcher(lambda: train(in_notebook=True), num_processes=2, use_port="{free_port()}")
    """
    forget = """
        import os, re
        for name in filter(re.compile("RANK|WORLD_SIZE|ELASTIC|MASTER_|_FASTAI").search, list(os.environ)):
            del os.environ[name]  # as in a kernel that Jupyter started
    """
    jobs.launch("-n", 1, write_notebook(tmp_path / "a.ipynb", forget, TRAIN, last), env=ONE_THREAD).ends()
    assert ranks(tmp_path) == TWO


SLURM_CONF = """
    ClusterName=test
    SlurmctldHost={host}(127.0.0.1)
    SlurmctldPort={ports[0]}
    SlurmdPort={ports[1]}
    CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
    AuthInfo=socket={folder}/munge.socket
    SlurmUser=root
    StateSaveLocation={folder}
    SlurmdSpoolDir={folder}/spool
    SlurmctldPidFile={folder}/slurmctld.pid
    SlurmdPidFile={folder}/slurmd.pid
    ProctrackType=proctrack/linuxproc
    TaskPlugin=task/none
    MpiDefault=none
    SlurmdParameters=config_overrides
    ReturnToService=2
    NodeName={host} NodeAddr=127.0.0.1 CPUs=4
    PartitionName=all Nodes=ALL Default=YES State=UP
"""


@pytest.fixture(scope="module")
def slurm():
    """A cluster of one node, with its own keys, files and network. Gives the words that run a command in it."""
    with tempfile.TemporaryDirectory() as name, Jobs(Path(name)) as daemons:
        folder, host = Path(name), socket.gethostname().partition(".")[0]
        folder.chmod(0o755)
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o600)
        conf = write(
            folder / "slurm.conf", SLURM_CONF.format(host=host, folder=folder, ports=[free_port(), free_port()])
        )
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("pid", "log", "seed")]
        daemons.start("munged", "-F", f"--socket={folder}/munge.socket", f"--key-file={folder}/key", *files)
        wait_for((folder / "munge.socket").exists, 30)
        inside = ["env", f"SLURM_CONF={conf}"]
        started = [daemons.start(*inside, daemon, "-D") for daemon in ("slurmctld", "slurmd")]
        state = [*inside, "sinfo", "-h", "-o", "%T"]
        started[1].wait_until(lambda: subprocess.run(state, capture_output=True, text=True).stdout.strip() == "idle")
        yield inside


def test_srun_starts_two_ranks(slurm, jobs, tmp_path, script):
    jobs.start(*slurm, "srun", "-n", 2, sys.executable, script, env=ONE_THREAD).ends()
    assert ranks(tmp_path) == TWO


def test_a_plain_sbatch_shell_is_one_process(slurm, jobs, tmp_path, script):
    jobs.start(*slurm, "sbatch", "--wait", "-n", 2, "--wrap", f"{sys.executable} {script}").ends()
    assert ranks(tmp_path) == ["[0, 0, 1, null, true]"]


def test_our_launcher_under_srun_is_no_rank_itself(slurm, jobs, tmp_path, script):
    jobs.start(*slurm, "srun", "-n", 1, *CLI, "launch", "-n", 2, script).ends()
    assert ranks(tmp_path) == TWO
