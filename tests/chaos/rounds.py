"""One round of the chaos run: what strikes the job, and how the job must end."""

import json
import random
import re
import signal
import time
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

import psutil
import torch

from tests.cable import Cable
from tests.chaos.jobs import GPUS, ONE_MACHINE, TIMEOUT, TWO_MACHINES, Job, is_running, send
from tests.faults import until
from tests.harness import assert_close


class Fault(NamedTuple):
    signal: int | None  # that the chosen rank is sent. Without one, the fault comes at the start of a batch.
    seconds: float  # until every rank must have gone
    message: str  # a pattern for the job's output, in which R is the chosen rank
    is_abrupt: bool = False  # a rank cannot remove its temporary files, so only our launcher can


LOST_MACHINE = "lost machine"
FAULTS = {
    "exit 0": Fault(signal.SIGUSR2, 10, "rank R has ended"),
    LOST_MACHINE: Fault(None, 20, r"is lost|is cut off|does not answer", is_abrupt=True),
    "kill": Fault(signal.SIGKILL, 10, "rank R (died|was killed)", is_abrupt=True),
    "other collective": Fault(None, 15, "rank R: waits for barrier"),
    "catch": Fault(signal.SIGUSR2, 10, "rank R (has ended|raised)"),
    "all hang": Fault(None, 2 * TIMEOUT + 10, "(?s)no rank has finished a batch.*in before_forward.*The job is ended"),
    "SIGTERM": Fault(signal.SIGTERM, 10, "stopped by SIGTERM|rank R (died|was killed)", is_abrupt=True),
    "stop": Fault(signal.SIGSTOP, TIMEOUT + 10, "rank R: is stopped", is_abrupt=True),
    "raise": Fault(signal.SIGUSR2, 5, "(?s)rank R failed.*injected"),
}
# Rounds take their kinds from these lists in turn. The lengths are coprime, so that every combination comes up.
NUISANCES = ["stray clients", None, None, "suspension", "slow rank"]  # before the fault; they must end nothing
LAUNCHERS = ["bare", "fastai-dist", *["bare"] * 6, "torchrun", "fastai-dist", "fastai-dist"]  # bare starts quickest
PLACES = [ONE_MACHINE, TWO_MACHINES, ONE_MACHINE, GPUS]
_EPOCHS = 3
_ITEMS = 103


def _batches_to_strike(n, nuisance):
    """The first and the last batch at which a fault may come. A nuisance has the first epoch to itself."""
    per_epoch = _ITEMS // (4 * n)
    return per_epoch + 1 if nuisance else 1, _EPOCHS * per_epoch - 4


@dataclass
class Round:
    fault: str
    nuisance: str | None
    place: str
    launcher: str
    n: int
    rank: int  # the one that is struck
    batch: int  # of the training batches, counted from 1
    delay: float  # seconds after that batch has begun
    in_save: bool  # wait for a checkpoint's write too

    @classmethod
    def draw(cls, index, seed, has_namespaces):
        """The kinds come in turn, so that a short run has most of them. The rest is drawn."""
        dice = random.Random(f"{seed}/{index}")
        faults = [fault for fault in FAULTS if has_namespaces or fault != LOST_MACHINE]
        places = [place for place in PLACES if has_namespaces or place != TWO_MACHINES]
        fault = faults[index % len(faults)]
        nuisance = NUISANCES[index % len(NUISANCES)]
        place = TWO_MACHINES if fault == LOST_MACHINE else places[index % len(places)]
        launcher = LAUNCHERS[index % len(LAUNCHERS)]
        if launcher == "torchrun" and place != ONE_MACHINE:
            launcher = "fastai-dist"
        n = dice.choice([2, 3])
        batch = dice.randint(*_batches_to_strike(n, nuisance))
        in_save = dice.random() < 0.3 and FAULTS[fault].signal is not None
        return cls(fault, nuisance, place, launcher, n, dice.randrange(n), batch, dice.uniform(0, 0.03), in_save)

    def sooner(self):
        """This round, with its fault at the first batch that may have one."""
        return replace(self, batch=_batches_to_strike(self.n, self.nuisance)[0], delay=0, in_save=False)

    def __str__(self):
        fault = f"{self.fault} on rank {self.rank} at batch {self.batch}{' in a save' * self.in_save}"
        return f"{self.launcher}, {self.n} ranks, {self.place}: {', then '.join(filter(None, [self.nuisance, fault]))}"

    def play(self, folder, expected):
        """Returns the seconds that the ranks took to end, or None if the fault came too late to break the job."""
        fault = FAULTS[self.fault]
        (folder / "plan").write_text(json.dumps(asdict(self)))
        (folder / "progress").touch()
        with Job(self.launcher, self.place, self.n, folder, restarts=int(self.fault != LOST_MACHINE)) as job:
            ranks = job.ranks()
            (folder / "plan").unlink()  # so that a restart is spared
            self._strike(job, ranks)
            struck = time.monotonic()
            until(lambda: not any(map(is_running, ranks)), 60)
            took = time.monotonic() - struck
            assert took < fault.seconds, f"took {took:.1f} s to end\n{job.output()}"
            succeeded, output = job.wait()
            assert until(lambda: not job.processes(), 10), f"left {job.processes()}\n{output}"
            if not fault.is_abrupt or (self.launcher == "fastai-dist" and self.fault != LOST_MACHINE):
                assert until(lambda: not job.temporary_files(), 5), f"left {job.temporary_files()}\n{output}"

        finished = [(folder / f"result{rank}").exists() for rank in range(self.n)]
        restarted = "starting again" in output
        broke = restarted or not any(finished)
        if broke:
            assert succeeded == restarted, f"the exit code is wrong\n{output}"
            assert re.search(fault.message.replace("rank R", f"rank {self.rank}"), output), f"no reason\n{output}"
        if not (succeeded and all(finished)):
            run_to_the_end(self.place, self.n, folder)
        assert_close(results(self.n, folder), expected, 0)
        return took if broke else None

    def _strike(self, job, ranks):
        def reach(batch):
            def has_reached():
                return (job.folder / "progress").stat().st_size >= batch

            until(lambda: has_reached() or not all(map(is_running, ranks)))
            assert has_reached(), f"the job did not reach batch {batch}\n{job.output()}"

        if self.nuisance == "suspension":
            reach(1)
            processes = job.processes()
            send(processes, psutil.Process.suspend)
            time.sleep(TIMEOUT + 2)
            send(processes, psutil.Process.resume)
        reach(self.batch)
        time.sleep(self.delay)
        self.in_save = self.in_save and until(lambda: any(job.folder.glob("*/.*-draft")), 0.2)
        if self.fault == LOST_MACHINE:
            machine = Cable.machine_of(self.rank, self.n)
            job.cable.cut(machine)
            send(job.processes(machine), psutil.Process.kill)
        elif number := FAULTS[self.fault].signal:
            send([ranks[self.rank]], lambda process: process.send_signal(number))


def run_to_the_end(place, n, folder):
    with Job("bare", place, n, folder) as job:
        succeeded, output = job.wait()
    assert succeeded, f"a job without a fault failed\n{output}"


def results(n, folder):
    return [torch.load(folder / f"result{rank}") for rank in range(n)]
