"""A seeded chaos run: `python -m tests.chaos ROUNDS [SEED]`.

Each round strikes a random rank of a job at a random moment, and then runs the job again. It passes if the job ends
in time, leaves no process behind, and ends up with the very bits of an unbroken run.
"""

import os
import random
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from tests.harness import Processes, assert_close, free_port

SCRIPT = str(Path(__file__).with_name("chaos_script.py"))
FAULTS = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP, "raise": signal.SIGUSR2, "SIGTERM": signal.SIGTERM}
TIMEOUT = 5
LIMITS = {"kill": 10, "stop": TIMEOUT + 10, "raise": 5, "SIGTERM": 10}  # seconds until every rank has gone
ENV = {
    "FASTAI_DIST_TIMEOUT": str(TIMEOUT),
    "FASTAI_DIST_DEVICE": "cpu",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}
os.environ.update(ENV)


def start(launcher, n, folder):
    """Returns a function that waits for the job, and gives whether it succeeded, and its output."""
    if launcher == "bare":
        ranks = Processes(lambda w: runpy.run_path(SCRIPT) and None, n, folder)

        def wait():
            outcomes = ranks.wait(90)
            return not any(o.code for o in outcomes), "".join(o.out + o.err for o in outcomes)

        return wait
    command = ["fastai_dist", "launch", "-n", str(n), "--max-restarts", "1"]
    if launcher == "torchrun":
        command = ["torch.distributed.run", f"--nproc-per-node={n}", f"--master-port={free_port()}"]
    with open(folder / "log", "w") as log:
        process = subprocess.Popen([sys.executable, "-m", *command, SCRIPT], cwd=folder, stdout=log, stderr=log)
    return lambda: (process.wait(120) == 0, (folder / "log").read_text())


def until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.001)
    return met


def is_running(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def left_in(folder):
    return [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(folder) and is_running(p)]


def started(n, folder):
    assert until(lambda: all((folder / f"pid{rank}").exists() for rank in range(n)), 90), "the job did not start"
    return [psutil.Process(int((folder / f"pid{rank}").read_text())) for rank in range(n)]


def results(n, folder):
    return [torch.load(folder / f"result{rank}") for rank in range(n)]


def unbroken(n, folder):
    wait = start("bare", n, folder)
    started(n, folder)
    began = time.monotonic()
    succeeded, output = wait()
    assert succeeded, output
    return results(n, folder), time.monotonic() - began


def play(dice, folder, references):
    launcher = dice.choices(["bare", "fastai-dist", "torchrun"], [8, 1, 1])[0]
    n, fault, in_save = dice.choice([2, 3]), dice.choice(list(FAULTS)), dice.random() < 0.3
    rank, (expected, seconds) = dice.randrange(n), references[n]
    wait = start(launcher, n, folder)
    ranks = started(n, folder)
    time.sleep(dice.uniform(0, 0.8 * seconds))
    in_save = in_save and until(lambda: any(folder.glob("*/.*-draft")), 1)
    with suppress(psutil.NoSuchProcess):
        ranks[rank].send_signal(FAULTS[fault])
    struck = time.monotonic()
    until(lambda: not any(map(is_running, ranks)), 60)
    took = time.monotonic() - struck
    succeeded, output = wait()
    what = f"{launcher}, {n} ranks, {fault} on rank {rank}{' in a save' * in_save}: ended in {took:.1f} s"
    assert took < LIMITS[fault], f"{what}\n{output}"
    assert until(lambda: not left_in(folder), 10), f"{what}, and left {left_in(folder)}"
    broke = not succeeded or "restart" in output.lower()
    if not succeeded:
        succeeded, again = start("bare", n, folder)()
        assert succeeded, f"{what}\n{output}\n{again}"
    assert_close(results(n, folder), expected, 0)
    return what, [launcher, fault, *["in a save"] * in_save, "broke the job" if broke else "came too late"]


def main(rounds=100, seed=0):
    tally = Counter()
    with tempfile.TemporaryDirectory() as scratch:

        def folder(name):
            (path := Path(scratch, name).resolve()).mkdir()
            return path

        references = {n: unbroken(n, folder(f"unbroken{n}")) for n in (2, 3)}
        for index in range(rounds):
            what, labels = play(random.Random(f"{seed}/{index}"), folder(str(index)), references)
            tally.update(labels)
            print(f"round {index + 1}: {what}", flush=True)
    print(
        f"{rounds} of {rounds} rounds passed: "
        + ", ".join(f"{label} {count}" for label, count in sorted(tally.items()))
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
