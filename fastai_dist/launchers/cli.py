"""The `fastai-dist` command. It imports neither torch nor fastai until the input has been checked."""

import argparse
import importlib.util
import math
import os
import re
import sys
from pathlib import Path
from typing import NoReturn

from .. import settings
from ..errors import DistributedError
from . import cluster_flags
from .local.devices import CPU_RANKS, default_ranks
from .notebook.reading import is_notebook, notebook_program
from .ranks.console import OTHER_RANKS_MODES, set_up_launcher
from .ranks.launch_options import LaunchOptions
from .ranks.program import Program


class _Parser(argparse.ArgumentParser):
    """An argument parser whose errors are one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"fastai-dist: {message}\n")


def _seconds(text: str) -> str:
    if not text.replace(".", "", 1).isdecimal() or not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return text


def _parser() -> _Parser:
    parser = _Parser(prog="fastai-dist", description="Train fastai models on several processes.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="{launch,doctor}")
    about = "Run a script, a module or a notebook on every rank."
    launch = commands.add_parser("launch", help=about, description=about, allow_abbrev=False)
    about = "Check that this machine can train on several processes."
    doctor = commands.add_parser("doctor", help=about, description=about, allow_abbrev=False)

    def option(command: argparse.ArgumentParser, *flags: str, **details: object) -> None:
        action = command.add_argument(*flags, **details)  # type: ignore[arg-type]
        if "-" in flags[-1][2:]:  # torchrun takes underscores too
            alias = {**details, "dest": action.dest, "help": argparse.SUPPRESS}
            command.add_argument("--" + flags[-1][2:].replace("-", "_"), **alias)  # type: ignore[arg-type]

    for command in (launch, doctor):
        ranks = f"ranks on this machine (default: one for each GPU or TPU chip; with neither, {CPU_RANKS})"
        option(command, "-n", "--nproc-per-node", type=cluster_flags.ranks, metavar="N", help=ranks)
        option(command, "--device", choices=settings.DEVICES, help="what to train on (default: the best there is)")
        wait = f"end the job when a rank holds it up for this long (default: {settings.DEFAULT_TIMEOUT:.0f})"
        option(command, "--timeout", type=_seconds, metavar="SECONDS", help=wait)
        for name, flag in cluster_flags.FLAGS.items():
            option(command, "--" + name.replace("_", "-"), type=flag.parse, metavar=flag.metavar, help=flag.help)
        option(command, "--standalone", action="store_true", help="this machine alone, whatever the environment shows")
    option(launch, "--max-restarts", type=cluster_flags.count(0), metavar="N", help="start again after a failure")
    grace = "kill the ranks this long after a signal (default: 30, or later if they are saving a checkpoint)"
    option(launch, "--shutdown-timeout", type=cluster_flags.count(0), metavar="SECONDS", help=grace)
    option(launch, "--log-dir", type=Path, metavar="DIR", help="also keep each rank's output in DIR/rank-R.log")
    option(launch, "--other-ranks", choices=OTHER_RANKS_MODES, help="the output of ranks above 0 (default: show)")
    option(launch, "-m", "--module", action="store_true", help="TARGET is a module, as in python -m")
    _add_notebook_options(launch)
    launch.add_argument("--report", type=Path, help=argparse.SUPPRESS)
    launch.add_argument("target", nargs=argparse.PARSER, metavar="TARGET", help="train.py ARGS, or train.ipynb")
    return parser


def _add_notebook_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, metavar="FILE", help="write rank 0's executed notebook here")
    # Without this, -1e-3 would be taken for an option.
    parser._negative_number_matcher = re.compile(r"-\.?\d")  # noqa: SLF001
    about = "override a variable of the notebook's cell that is tagged 'parameters'"
    parser.add_argument("-p", "--parameter", nargs=2, action="append", metavar=("NAME", "VALUE"), help=about)


def _target_and_arguments(args: argparse.Namespace) -> list[str]:
    return list(args.target[1:] if args.target[0] == "--" else args.target)


def _program(args: argparse.Namespace) -> Program:
    """Check the target of `launch`, and return what each rank is to run."""
    target, *rest = _target_and_arguments(args)
    if not args.module and not os.path.isfile(target):
        problem = "is a folder" if os.path.isdir(target) else "does not exist"
        raise DistributedError(f"{target} {problem}. Name a script or a notebook, or a module after -m.")
    if not args.module and not os.access(target, os.R_OK):
        raise DistributedError(f"{target} cannot be read. Check its permissions.")
    if not args.module and is_notebook(Path(target)):
        trailing = _Parser(allow_abbrev=False, add_help=False)  # papermill's users put these after the notebook
        _add_notebook_options(trailing)
        if unknown := trailing.parse_known_args(rest, args)[1]:
            raise DistributedError(
                f"A notebook takes no arguments ({' '.join(unknown)}). Use -p NAME VALUE, and put other options first."
            )
        return notebook_program(Path(target), args.output, args.parameter or [])
    if args.output or args.parameter:
        raise DistributedError(f"--output and -p are for notebooks. Put a script's own arguments after {target}.")
    package = target.partition(".")[0]
    if args.module and not (os.path.exists(package) or os.path.exists(f"{package}.py") or _installed(package)):
        raise DistributedError(f"There is no module named {target!r}. Install it, or run from the folder that has it.")
    return Program("module" if args.module else "script", target, rest)


def _installed(package: str) -> bool:
    return package.isidentifier() and importlib.util.find_spec(package) is not None


def _options(args: argparse.Namespace) -> LaunchOptions:
    """Check the flags, fill in their defaults, and return them as `LaunchOptions`."""
    is_nested = bool(vars(args).get("report")) or settings.JOINED_RANK in os.environ
    env = {} if is_nested else os.environ  # under `launch(fn)` or a rank, a cluster's variables are the parent's
    cluster_flags.take_defaults(args, env)
    machines = cluster_flags.find_machines(args, env)
    if args.command == "doctor":
        return LaunchOptions(args.nproc_per_node or default_ranks(), machines)
    if args.log_dir:
        try:
            args.log_dir.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise DistributedError(
                f"Cannot make the folder {args.log_dir}: {error.strerror}. Change --log-dir."
            ) from None
    target, *rest = _target_and_arguments(args)
    command = os.path.basename(target), *rest, *map(str, args.parameter or [])
    return LaunchOptions(
        args.nproc_per_node or default_ranks(),
        machines,
        command,
        args.max_restarts or 0,
        args.log_dir,
        args.report,
        args.shutdown_timeout,
    )


def main() -> int:
    """Run the command in `sys.argv`, and return its exit code."""
    parser = _parser()
    args = parser.parse_args()
    for name, value in ((settings.DEVICE, args.device), (settings.TIMEOUT, args.timeout)):
        if value:
            os.environ[name] = value
    try:
        settings.device()
        settings.timeout()
        settings.trusts_network()
        program = _program(args) if args.command == "launch" else None
        options = _options(args)
        set_up_launcher(vars(args).get("other_ranks"), options.log_dir)
    except (DistributedError, OSError) as error:
        parser.error(str(error))
    try:
        if program is None:
            from .doctor import run_doctor

            return run_doctor(options)
        from .local.local_job import run_job

        return run_job(program, options)
    except (DistributedError, OSError) as error:
        print(f"fastai-dist: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
