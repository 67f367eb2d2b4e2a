import argparse
import multiprocessing
import os

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", MPLBACKEND="Agg", PYTHONWARNINGS="ignore")

from . import (  # noqa: E402 - torch reads that
    application_speed,
    checkpoints,
    comparison,
    global_batch,
    memory,
    options,
    speed,
    startup,
    throughput,
)

parser = argparse.ArgumentParser("python -m benchmarks")
parser.add_argument(
    "parts",
    nargs="*",
    help="speed, applications, calls, shares, recompute, own-code, dropout, alone, startup, planning, predictions, "
    "sharding, never-whole, checkpoints, throughput, live or comparison; default: all",
)
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--workloads", nargs="+", choices=speed.WORKLOADS, default=list(speed.WORKLOADS))
parser.add_argument("--contenders", nargs="+", choices=speed.CONTENDERS, default=list(speed.CONTENDERS))
parser.add_argument("--applications", nargs="+", choices=application_speed.APPLICATIONS)
parser.add_argument("--chart", default="docs/speed.png")
args = parser.parse_args()

PARTS = {
    "speed": lambda: speed.run(args.rounds, args.workloads, args.contenders, args.chart),
    "applications": lambda: application_speed.training(args.rounds, args.applications),
    "calls": lambda: application_speed.calls(args.rounds),
    "shares": lambda: options.shares(args.rounds),
    "recompute": options.recompute,
    "own-code": lambda: global_batch.own_code(args.rounds),
    "dropout": lambda: global_batch.dropout(args.rounds),
    "alone": lambda: speed.alone(args.rounds),
    "startup": lambda: startup.launching(args.rounds),
    "live": lambda: startup.live(args.rounds),
    "planning": memory.planning,
    "predictions": memory.predictions,
    "sharding": memory.sharding,
    "never-whole": memory.never_whole,
    "checkpoints": lambda: checkpoints.run(args.rounds),
    "throughput": lambda: throughput.run(args.rounds),
    "comparison": comparison.run,
}
multiprocessing.set_forkserver_preload(["accelerate", "lightning", "tests.preload", "tests.harness"])
for part in args.parts or PARTS:
    PARTS[part]()
