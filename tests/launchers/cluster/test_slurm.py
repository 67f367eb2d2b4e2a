"""srun and sbatch, on a cluster of two nodes that has its own keys, files and network.

The nodes' names in SLURM are no host names, and do not resolve.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests.launchers.jobs import CLI, Jobs, wait_for, write
from tests.launchers.network import OWN_INTERFACE, Network, address
from tests.launchers.recipes import RECIPES, assert_trained_as_by_plain_fastai
from tests.launchers.two_ranks import ONE_ON_EACH, TRAIN, ranks

pytestmark = pytest.mark.system

CONF = """
    ClusterName=test
    SlurmctldHost=host0({addresses[0]})
    AuthInfo=socket={folder}/munge.socket
    SlurmUser=root
    StateSaveLocation={folder}
    SlurmdSpoolDir={folder}/spool-%n
    SlurmctldPidFile={folder}/slurmctld.pid
    SlurmdPidFile={folder}/slurmd-%n.pid
    ProctrackType=proctrack/linuxproc
    TaskPlugin=task/none
    MpiDefault=none
    MessageTimeout=60
    SchedulerParameters=sched_interval=1,batch_sched_delay=0
    SlurmdParameters=config_overrides
    ReturnToService=2
    NodeName=first NodeHostname=host0 NodeAddr={addresses[0]} CPUs=4
    NodeName=second NodeHostname=host1 NodeAddr={addresses[1]} CPUs=4
    PartitionName=all Nodes=ALL Default=YES State=UP
"""


@pytest.fixture(scope="module")
def slurm():
    """Gives the words that run a command on the cluster's first node."""
    with tempfile.TemporaryDirectory() as name, Network(Path(name), 2) as network, Jobs(Path(name)) as daemons:
        folder = Path(name)
        folder.chmod(0o755)
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o600)
        conf = write(folder / "slurm.conf", CONF.format(folder=folder, addresses=[address(0), address(1)]))
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("pid", "log", "seed")]
        keys = f"--socket={folder}/munge.socket", f"--key-file={folder}/key"
        daemons.start(*network.on(0), "munged", "-F", *keys, *files)
        wait_for((folder / "munge.socket").exists, 30)
        first, second = ([*network.on(node), "env", f"SLURM_CONF={conf}"] for node in range(2))
        controller = daemons.start(*first, "slurmctld", "-D")
        for node in (first, second):
            daemons.start(*node, "slurmd", "-D")
        controller.wait_until(lambda: ask(first, "sinfo -h -o %D:%T") == "2:idle")
        yield first


def ask(slurm, words):
    return subprocess.run([*slurm, *words.split()], capture_output=True, text=True, timeout=90).stdout.strip()


@pytest.fixture
def script(tmp_path):
    return write(tmp_path / "a.py", TRAIN + "\n    train()")


def test_srun_starts_a_rank_on_each_node(slurm, jobs, tmp_path, script):
    jobs.start(*slurm, "srun", "-N", 2, sys.executable, script, env=OWN_INTERFACE).ends()
    assert ranks(tmp_path) == ONE_ON_EACH


def test_a_plain_sbatch_shell_is_one_process_and_refuses_a_launcher_for_one_of_its_nodes(slurm, jobs, tmp_path, script):
    command = f"{sys.executable} {script} && {' '.join(CLI)} launch {script}"
    jobs.start(*slurm, "sbatch", "--wait", "-N", 2, "--output=log", "--wrap", command).ends(2)
    assert ranks(tmp_path) == ["[0, 0, 1, null, true]"]
    assert "SLURM_NNODES=2 shows several machines" in (tmp_path / "log").read_text()


def test_what_is_typed_in_an_interactive_shell_is_one_process(slurm, jobs, tmp_path, script):
    shell = "srun", "-n", 2, "--pty", "sh", "-c", f'[ "$SLURM_PROCID" != 0 ] || {sys.executable} {script}; exit'
    in_a_terminal = sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])"
    jobs.start(*slurm, *in_a_terminal, *shell).ends()
    assert ranks(tmp_path) == ["[0, 0, 1, null, true]"]


HELD = f"""
    from fastai.basics import *
    import signal
    sys.path.insert(0, {str(RECIPES)!r})
    from train import train

    class Hold(Callback):
        "Makes the first run outlast its time limit."
        def before_batch(self):
            if self.training and self.train_iter == 30 and "SLURM_RESTART_COUNT" not in os.environ:
                reader, writer = os.pipe2(os.O_NONBLOCK)
                os.set_blocking(reader, True)
                signal.set_wakeup_fd(writer)
                Path(f"held-{{rank_distrib()}}").write_text(os.environ["FASTAI_DIST_SECRET"])
                while os.read(reader, 1)[0] != signal.SIGUSR1:
                    pass

    defaults.callbacks.append(Hold)
    train("run")
"""


@pytest.mark.timeout(480)
def test_the_sbatch_recipe_saves_on_the_warning_requeues_itself_and_finishes(slurm, jobs, tmp_path):
    env = {**OWN_INTERFACE, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    recipe = RECIPES / "requeue.sbatch", "-n", 1, write(tmp_path / "held.py", HELD)
    submitted = time.monotonic()
    sbatch = jobs.start(*slurm, "sbatch", "--parsable", "--nodes=2", "--output=log", *recipe, env=env)
    sbatch.wait_until(lambda: sbatch.lines)
    job = sbatch.lines[0]

    def wait_for_state(*states):
        wait_for(lambda: time.sleep(0.5) or ask(slurm, f"squeue -h -t all -j {job} -o %T") in states)

    wait_for(lambda: len(list(tmp_path.glob("held-*"))) == 2)
    minutes = int(time.monotonic() - submitted) // 60 + 2  # so the warning is due
    ask(slurm, f"scontrol update JobId={job} TimeLimit={minutes}")
    wait_for_state("PENDING")
    ask(slurm, f"scontrol update JobId={job} TimeLimit=60 StartTime=now+2")  # SLURM would wait for two minutes
    wait_for_state("COMPLETED", "FAILED")
    log = (tmp_path / "log").read_text()
    assert re.search(r"JobState=COMPLETED .* Restarts=1 ", ask(slurm, f"scontrol -o show job {job}")), log
    assert "stopped by SIGUSR1 after step 31 " in log and "after step 31, from" in log
    assert log.count("2 ranks on 2 machines") == 2 and "Traceback" not in log
    (secret,) = {path.read_text() for path in tmp_path.glob("held-*")}
    assert len(secret) == 64 and secret not in log
    assert_trained_as_by_plain_fastai(tmp_path / "run")
