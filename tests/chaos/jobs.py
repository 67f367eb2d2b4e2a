"""Starting the chaos run's job, under each launcher and in each place."""

import os
import runpy
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tests.cable import ADDRESSES, Cable
from tests.faults import tidy_up_as_python_does, until
from tests.harness import Gpus, Processes
from tests.ports import free_port

SCRIPT = str(Path(__file__).with_name("script.py"))
TIMEOUT = 5
ONE_MACHINE, TWO_MACHINES, GPUS = "one machine", "two machines", "simulated GPUs"
_GPUS = Gpus(lazy_nccl=True)
_LIMIT = 180  # seconds; only a hang comes near it


def is_running(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _run_script(w):
    tidy_up_as_python_does()
    runpy.run_path(SCRIPT)


class Job(ExitStack):
    """A context in which the script runs on `n` ranks in `folder`. Whatever is left of it is killed on leaving."""

    def __init__(self, launcher, place, n, folder, restarts=0):
        super().__init__()
        self.n = n
        self.folder = folder
        self.temporary = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.cable = self.enter_context(Cable()) if place == TWO_MACHINES else None
        self.callback(lambda: send(self.processes(), psutil.Process.kill))
        self._bare = None
        self._launchers = []
        env = {"FASTAI_DIST_TIMEOUT": str(TIMEOUT), "FASTAI_DIST_SECRET": "chaos", "TMPDIR": str(self.temporary)}
        for file in folder.glob("pid*"):
            file.unlink()
        if launcher == "bare" and self.cable:
            self._bare = self.cable.start(_run_script, n, folder, env, imports=False)
        elif launcher == "bare":
            self._bare = Processes(_run_script, n, folder, env, imports=False, gpus=_GPUS if place == GPUS else None)
        else:
            env |= _GPUS.env(n) if place == GPUS else {"FASTAI_DIST_DEVICE": "cpu"}
            env |= {"GLOO_SOCKET_IFNAME": "cable"} if self.cable else {}
            with open(folder / "log", "a") as log:
                options = {"cwd": folder, "env": os.environ | env, "stdout": log, "stderr": log}
                for command in self._commands(launcher, restarts):
                    self._launchers.append(subprocess.Popen([*command, SCRIPT], stdin=subprocess.DEVNULL, **options))

    def _commands(self, launcher, restarts):
        python = [sys.executable, "-m"]
        if launcher == "torchrun":
            return [[*python, "torch.distributed.run", f"--nproc-per-node={self.n}", f"--master-port={free_port()}"]]
        launch = [*python, "fastai_dist", "launch", f"--max-restarts={restarts}"]
        if not self.cable:
            return [[*launch, "-n", str(self.n)]]
        machines = [Cable.machine_of(rank, self.n) for rank in range(self.n)]
        launch += ["--nnodes=2", f"--rdzv-endpoint={ADDRESSES[0]}:29400"]
        return [
            ["ip", "netns", "exec", name, *launch, f"--node-rank={node}", "-n", str(machines.count(node))]
            for node, name in enumerate(self.cable.names)
        ]

    def ranks(self):
        """Wait until the ranks have started, and return their processes."""
        files = [self.folder / f"pid{rank}" for rank in range(self.n)]
        assert until(lambda: all(map(Path.exists, files)), _LIMIT), f"the job did not start\n{self.output()}"
        return [psutil.Process(int(file.read_text())) for file in files]

    def processes(self, machine=None):
        """All that work in the job's folder, launchers and loader workers included; or those of one machine."""
        found = [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(self.folder) and is_running(p)]
        if machine is None:
            return found
        pids = subprocess.check_output(["ip", "netns", "pids", self.cable.names[machine]], text=True).split()
        return [process for process in found if str(process.pid) in pids]

    def output(self):
        """What the job has printed so far."""
        if self._bare:
            return "".join(self._bare.text(rank, suffix) for rank in range(self.n) for suffix in (".out", ".err"))
        return (self.folder / "log").read_text()

    def wait(self):
        """Wait for the end. Returns whether the job succeeded, and its output."""
        if self._bare:
            outcomes = self._bare.wait(_LIMIT)
            return not any(o.code for o in outcomes), "".join(o.out + o.err for o in outcomes)
        codes = [launcher.wait(_LIMIT) for launcher in self._launchers]
        return not any(codes), self.output()

    def temporary_files(self):
        """What the job has in its temp folder, but for the folders that torch and torchrun always leave."""
        return [name for name in os.listdir(self.temporary) if not name.startswith(("torchinductor", "torchelastic"))]


def send(processes, action):
    """Call `action` on each of the processes that is still there."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            action(process)
