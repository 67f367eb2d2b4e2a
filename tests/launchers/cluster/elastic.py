"""One elastic job on three machines, of which the last is stopped, comes back, is cut off, and comes back again.

`python -m tests.launchers.cluster.elastic [LAUNCHER OPTIONS]` prints what each change costs. Needs root.
"""

import json
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tests.launchers.jobs import CLI, Job, Jobs, write
from tests.launchers.network import OWN_INTERFACE, Network

STEPS = 150
EVERY = 5
TRAIN = f"""
    from fastai.basics import *
    from fastai.callback.all import *

    def learner():
        set_seed(1)
        sets = [[(x, x.sum(0, True).sin()) for x in torch.randn(n, 3)] for n in ({STEPS // 3} * 7 + 2, 11)]
        dls = DataLoaders.from_dsets(*sets, bs=7, num_workers=0)
        model = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))
        return Learner(dls, model, loss_func=MSELossFlat())

    def train(learn, *cbs):
        with learn.no_bar():
            learn.fit_one_cycle(3, 0.02, cbs=list(cbs))
        print("weights", json.dumps([x for t in learn.model.state_dict().values() for x in t.flatten().tolist()]))
"""
_ELASTIC = f"""
    from fastai_dist import *

    class Pace(Callback):
        "Logs each step. After a start's first two it goes slowly, so that the fit outlasts the changes."
        taken = 0  # by this process: a checkpoint would hold an attribute of the instance

        def after_step(self):
            Pace.taken += 1
            state = process_state()
            state.print("step", json.dumps([time.time(), self.train_iter, state.world_size]))

        def before_batch(self):
            if self.training and self.taken > 1 and not os.path.exists("../hurry"):
                time.sleep(1)

    learn = learner()
    with learn.distrib_ctx(split_batches=True):
        train(learn, Pace(), CheckpointCallback("checkpoints", every={EVERY}))
"""


@dataclass
class Change:
    name: str
    seconds: float  # from the last step before it to the first after it
    repeated: int  # steps


def run(jobs: Jobs, *options) -> tuple[list[Change], list[Job]]:
    """Returns the changes, and the launchers: machine 0's, machine 1's, and machine 2's first and second."""
    script = write(jobs.folder / "elastic.py", TRAIN + _ELASTIC)
    flags = "-n", 1, "--nnodes", "1:4", "--max-restarts", 1, "--rdzv-endpoint", "host0:29400", *options
    changes = []

    def start(node):
        folder = jobs.folder / f"machine{node}"
        folder.mkdir(exist_ok=True)
        env = {**OWN_INTERFACE, "XDG_CONFIG_HOME": str(jobs.folder / "shared home")}
        return jobs.start(*network.on(node), *CLI, "launch", *flags, script, folder=folder, env=env)

    def steps():
        return [json.loads(line[5:]) for line in launchers[0].lines if line.startswith("step ")]

    def settle(machines):
        launchers[0].wait_until(lambda: [size for _, _, size in steps()[-3:]] == [machines] * 3)

    def note(name, machines):
        settle(machines)
        log = steps()
        last = max(index for index, (_, _, size) in enumerate(log) if size != machines)
        before, after = log[last : last + 2]
        changes.append(Change(name, after[0] - before[0], before[1] + 1 - after[1]))

    with Network(jobs.folder, 3) as network:
        launchers = [start(node) for node in range(3)]
        settle(3)
        launchers[2].process.terminate()
        note("a machine gets SIGTERM", 2)
        launchers.append(start(2))
        note("a new machine comes", 3)
        network.unplug(2)
        note("a machine is cut off", 2)
        network.plug(2)
        note("it is connected again", 3)
        (jobs.folder / "hurry").touch()
        for launcher, code in zip(launchers, (0, 0, 143, 0)):
            launcher.ends(code)
    return changes, launchers


if __name__ == "__main__":
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as name, Jobs(Path(name)) as jobs:
        for change in run(jobs, *sys.argv[1:])[0]:
            print(f"{change.name:24} {change.seconds:5.1f} s without a step, {change.repeated} step(s) repeated")
    print(f"in all {time.monotonic() - began:.0f} s")
