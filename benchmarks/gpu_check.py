"""`make gpu-check`: run the GPU tests, time a network beside the alternatives, and write a short report.

It uses what is installed and downloads nothing. Whatever has not finished when its time is up is stopped, and the
report says so.
"""

import argparse
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", MPLBACKEND="Agg", PYTHONWARNINGS="ignore", TEST_GPUS="real")
os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
STARTED = time.monotonic()

import torch  # noqa: E402 - it reads the number of threads when it is imported

from tests.harness import Gpus, Processes  # noqa: E402
from tests.simulated_cuda import is_simulated  # noqa: E402

from .applications import Application, collab, vision  # noqa: E402
from .gpu_check_contenders import CONTENDERS, Workload, application  # noqa: E402

ROOT = Path(__file__).parent.parent
SMALL = Workload("a network of one convolution", image_size=8, bs=4, steps=3, compiler="aot_eager")
COLLAB, RESNET = "collab_learner", "vision_learner, resnet18, frozen"
APPLICATIONS = {
    COLLAB: Application(partial(collab, 200_000, 30_000), 256, 100, is_table=True),
    RESNET: Application(partial(vision, 128, True), 64, 6),
}
SMALL_APPLICATIONS = {
    COLLAB: Application(partial(collab, 4000, 100), 8, 2, is_table=True),
    RESNET: Application(partial(vision, 16, True), 4, 1),
}
SMALL_TESTS = "share_one_card or own_card_and_shared"
TESTS_SHARE = 0.4  # of the time limit
RESERVED_SHARE = 0.04  # of the time limit, for each timing that is still to come


@dataclass
class Result:
    """How the tests, or one timing, came out."""

    summary: str
    passed: bool = True
    details: str = ""


def run_tests(limit, small):
    """Run the tests marked gpu, for at most `limit` seconds."""
    if find_spec("pytest") is None:
        return Result("not run: pytest is not installed", passed=False)
    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in path.read_text()]
    command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "--color=no", "-p", "no:cacheprovider"]
    command += ["-m", "gpu and not system", *map(str, files)]
    if small:
        command += ["-k", SMALL_TESTS]
    if find_spec("xdist") and (os.cpu_count() or 1) >= 8:
        command += ["-n", "2"]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=subprocess.STDOUT, start_new_session=True)
        try:
            code = process.wait(limit)
        except subprocess.TimeoutExpired:
            code = None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        output = log.read()
    progress = re.split(r"^=+ (?:FAILURES|ERRORS|short test summary info) =+$", output, flags=re.MULTILINE)[0]
    failed = [line for line in progress.splitlines() if re.search(r"\b(FAILED|ERROR)\b", line)]
    summary = f"{progress.count('PASSED')} passed, {len(failed)} failed"
    if code is None:
        summary += f"; stopped after {limit:.0f} s, before the rest had run"
    details = "" if code == 0 else "\n".join([*failed, "...", last_lines(output)])
    return Result(summary, code == 0, details)


def run_timing(name, scenario, bs, ranks, limit):
    """Time one contender's `scenario`, which trains on `bs` items a rank, for at most `limit` seconds."""
    if name == "fastai.distributed" and find_spec("accelerate") is None:
        return Result("not run: accelerate is not installed")
    gpus = Gpus(cards=torch.cuda.device_count(), own_card_only=False)
    try:
        outcomes = Processes(scenario, ranks, imports=False, gpus=gpus).wait(limit)
    except AssertionError as still_running:
        return Result(f"stopped after {limit:.0f} s", False, last_lines(str(still_running)))
    if any(outcome.code for outcome in outcomes):
        return Result("failed", False, last_lines(max((outcome.err for outcome in outcomes), key=len)))
    seconds = max(outcome.value for outcome in outcomes)
    return Result(f"{1000 * seconds:.1f} ms, {ranks * bs / seconds:.0f} items/s")


def last_lines(text):
    return "\n".join(line[:200] for line in text.splitlines()[-25:])


def version_of(package):
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def output_of(*command):
    """The first line that a program prints; "unknown" if it cannot be run."""
    with suppress(OSError, subprocess.SubprocessError, IndexError):
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=10, check=True)
        return done.stdout.splitlines()[0]
    return "unknown"


def describe_machine():
    """The hardware and the software, as lines of a list."""
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    names = [f"{card.name} ({card.total_memory / 2**30:.0f} GiB)" for card in cards]
    driver = output_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    nccl = "unknown"
    with suppress(AttributeError, RuntimeError):  # a build of torch without it
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
    packages = ", ".join(f"{name} {version_of(name)}" for name in ("fastai", "accelerate"))
    commit = output_of("git", "describe", "--always", "--dirty")
    return [
        "- GPUs: " + ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names)),
        f"- Driver {driver}, CUDA {torch.version.cuda}, NCCL {nccl}",
        f"- Host: {platform.system()} {platform.machine()}, {os.cpu_count()} CPUs, Python {platform.python_version()}",
        f"- torch {torch.__version__}, {packages}, fastai_dist at {commit}",
    ]


def write_report(workload, ranks, tests, timings):
    """The report, in Markdown."""
    lines = ["# fastai_dist GPU check", ""]
    if is_simulated():
        lines += ["**The GPUs were simulated on the CPU. The times below mean nothing.**", ""]
    lines += [*describe_machine(), "", f"GPU tests: {tests.summary}.", ""]
    size = workload.image_size
    lines.append(f"A training step of {workload.name} in fp16, {size} x {size}, {workload.bs} images a rank.")
    lines.append("Then fastai's applications in fp32, through their own loaders.")
    if ranks > torch.cuda.device_count():
        lines.append("Two ranks shared the one card over gloo: NCCL was not used, and the times say little about it.")
    else:
        lines.append(f"{ranks} ranks, over NCCL.")
    lines += ["", f"| | eager | compiled ({workload.compiler}) | {COLLAB} | {RESNET} |", "|---|---|---|---|---|"]
    for name in CONTENDERS:
        cells = (timings[name, case].summary for case in ("eager", "compiled", COLLAB, RESNET))
        lines.append(f"| {name} | {' | '.join(cells)} |")
    results = {"GPU tests": tests, **{", ".join(key): result for key, result in timings.items()}}
    for title, result in results.items():
        if result.details:
            lines += ["", f"## {title}", "", "```", result.details, "```"]
    return "\n".join([*lines, "", f"The check took {time.monotonic() - STARTED:.0f} s.", ""])


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-check.md"), help="default: %(default)s")
    parser.add_argument("--limit", type=float, default=450, help="seconds for the whole check; default: %(default)s")
    parser.add_argument("--bs", type=int, help=f"images a rank; default: {Workload.bs}")
    parser.add_argument("--small", action="store_true", help="a tiny network and few tests, to try the check itself")
    arguments = parser.parse_args()
    if arguments.limit <= 0 or (arguments.bs is not None and arguments.bs <= 0):
        parser.error("--limit and --bs must be positive")
    if not arguments.report.parent.is_dir():
        parser.error(f"--report: there is no folder {arguments.report.parent}")
    return arguments


def main():
    arguments = parse_arguments()
    if not torch.cuda.device_count():
        sys.exit(f"{sys.executable} sees no GPU. Check nvidia-smi, or name another Python: make gpu-check PYTHON=...")
    workload = SMALL if arguments.small else Workload()
    workload = replace(workload, bs=arguments.bs or workload.bs)
    ranks = max(2, torch.cuda.device_count())

    print("Running the GPU tests", file=sys.stderr)
    tests = run_tests(TESTS_SHARE * arguments.limit, arguments.small)
    timings = {}
    apps = SMALL_APPLICATIONS if arguments.small else APPLICATIONS
    to_come = [(name, mode) for mode in ("eager", *apps, "compiled") for name in CONTENDERS]
    while to_come:
        name, mode = to_come.pop(0)
        print(f"Timing {name}, {mode}", file=sys.stderr)
        time_left = STARTED + arguments.limit - time.monotonic()
        limit = max(1, time_left - len(to_come) * RESERVED_SHARE * arguments.limit)
        if mode in apps:
            scenario = partial(application, contender=name, app=apps[mode])
        else:
            scenario = partial(CONTENDERS[name], workload=workload, compiled=mode == "compiled")
        timings[name, mode] = run_timing(name, scenario, apps.get(mode, workload).bs, ranks, limit)

    report = write_report(workload, ranks, tests, timings)
    arguments.report.write_text(report)
    print(report)
    print(f"Written to {arguments.report}", file=sys.stderr)
    ours = [tests, *(result for (name, _), result in timings.items() if name == "fastai_dist")]
    sys.exit(0 if all(result.passed for result in ours) else 1)


if __name__ == "__main__":
    main()
