"""What it costs to get 4 ranks to their first line after `from fastai.vision.all import *`."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

from tests.ports import free_port

SCRIPT = """from fastai.vision.all import *
Path(f"ready{os.environ['RANK']}").touch()
while not Path("go").exists(): time.sleep(0.05)
"""


def measure(command):
    """CPU seconds and proportional set size, over the launcher and all its descendants."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "script.py").write_text(SCRIPT)
        launcher = psutil.Popen([sys.executable, "-m", *command, "script.py"], cwd=folder, stderr=subprocess.DEVNULL)
        while len(list(folder.glob("ready*"))) < 4:
            assert launcher.poll() is None, f"{command[0]} failed"
            time.sleep(0.05)
        family = [launcher, *launcher.children(recursive=True)]
        cost = sum(sum(p.cpu_times()[:4]) for p in family), sum(p.memory_full_info().pss for p in family) / 2**20
        (folder / "go").touch()
        launcher.wait(60)
    return cost


def run(rounds):
    theirs = lambda: ["torch.distributed.run", "--nproc-per-node=4", f"--master-port={free_port()}"]
    pairs = [(*measure(["fastai_dist", "launch", "-n", "4"]), *measure(theirs())) for _ in range(rounds)]
    cpu, memory, their_cpu, their_memory = map(median, zip(*pairs))
    print("\n| 4 ranks to their first line | CPU seconds | MiB |\n|---|---|---|")
    print(f"| torchrun | {their_cpu:.1f} | {their_memory:.0f} |")
    print(f"| fastai-dist launch | {cpu:.1f} ({cpu / their_cpu:.0%}) | {memory:.0f} ({memory / their_memory:.0%}) |")
