"""What it costs to start ranks: with the launcher, and with `nprocs`."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
from fastai.basics import *
from fastai.callback.training import ShortEpochCallback

from tests.harness import ranks
from tests.ports import free_port

ITEM = 3 * 128 * 128  # floats
SCRIPT = """from fastai.vision.all import *
Path(f"ready{os.environ['RANK']}").touch()
while not Path("go").exists(): time.sleep(0.05)
"""


def measure_launch(command):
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


def launching(rounds):
    """What it costs to get 4 ranks to their first line after `from fastai.vision.all import *`."""
    theirs = lambda: ["torch.distributed.run", "--nproc-per-node=4", f"--master-port={free_port()}"]
    pairs = [(*measure_launch(["fastai_dist", "launch", "-n", "4"]), *measure_launch(theirs())) for _ in range(rounds)]
    cpu, memory, their_cpu, their_memory = map(median, zip(*pairs))
    print("\n| 4 ranks to their first line | CPU seconds | MiB |\n|---|---|---|")
    print(f"| torchrun | {their_cpu:.1f} | {their_memory:.0f} |")
    print(f"| fastai-dist launch | {cpu:.1f} ({cpu / their_cpu:.0%}) | {memory:.0f} ({memory / their_memory:.0%}) |")


class FirstBatch(Callback):
    def before_batch(self):
        vars(self).setdefault("began", time.perf_counter())


def measure_call(learn):
    """Seconds from the call to its first batch, and the MiB sent."""
    from fastai_dist.live.caller import pool

    first, sent, start = FirstBatch(), pool.bytes_sent, time.perf_counter()
    with learn.distrib_ctx(nprocs=2), learn.no_logging():
        learn.fit(1, cbs=[first, ShortEpochCallback(pct=0.01)])
    return first.began - start, (pool.bytes_sent - sent) / 2**20


def make_learner(x):
    dl = DataLoader(torch.utils.data.TensorDataset(x, torch.zeros(len(x), 1)), bs=8)
    return Learner(DataLoaders(dl, dl), nn.Linear(x.shape[1], 1), loss_func=MSELossFlat())


def live(rounds):
    """How soon a call with `nprocs=2` reaches its first batch, and how much it sends to the worker."""

    def scenario(w):
        def repeated(learn):
            return tuple(map(median, zip(*(measure_call(learn) for _ in range(rounds)))))

        small = make_learner(torch.rand(64, 5))
        rows = {"A small Learner, first call": measure_call(small), "Later calls": repeated(small)}
        x = torch.rand(2**30 // 4 // ITEM, ITEM)
        large = make_learner(x)
        rows |= {"1 GiB of data in memory, first call": measure_call(large), "Later calls, unchanged": repeated(large)}
        x[0] = 0
        return rows | {"After a change to the data": measure_call(large)}

    print("\n| `nprocs=2` | Seconds to the first batch | MiB sent |\n|---|---|---|")
    for name, (seconds, sent) in ranks(scenario, 1)[0].items():
        print(f"| {name} | {seconds:.2f} | {sent:.1f} |")
