"""The flags that say which machines a job has, with their defaults from Kubeflow's and SLURM's variables."""

import argparse
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ..common.cgroups import usable_cores
from ..errors import DistributedError
from ..process.rank_info import Environment, first_host, is_host_name, is_srun_task, port_for, slurm_step
from .ranks.launch_options import Machines

_RENDEZVOUS_PORT = 29400  # torchrun's defaults
_MASTER_PORT = 29500


def count(least: int) -> Callable[[str], int]:
    """Return a parser of whole numbers from `least` up."""

    def parse(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} up")
        return int(text)

    return parse


def ranks(text: str) -> int | None:
    """Parse `--nproc-per-node`, with torchrun's words too. None stands for the default."""
    if text == "cpu":
        return usable_cores()
    return None if text in ("auto", "gpu") else count(1)(text)


def _nnodes(text: str) -> tuple[int, int]:
    least, colon, most = text.partition(":")
    fewest = count(1)(least)
    return fewest, count(fewest)(most) if colon else fewest


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port")
    return int(text)


def _endpoint(text: str) -> tuple[str, int]:
    host, colon, port = text.partition(":")
    if not host or (colon and not (port.isdecimal() and int(port) < 65536)):
        raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT, as in 10.0.0.1:29400")
    return host, int(port or _RENDEZVOUS_PORT)


def _backend(text: str) -> str:
    if text not in ("c10d", "static"):
        raise argparse.ArgumentTypeError(f"{text!r} is not supported. Use c10d, which needs no server")
    return text


class Flag(NamedTuple):
    """A flag that takes a value."""

    parse: Callable[[str], Any]
    metavar: str
    help: str


FLAGS = {
    "nnodes": Flag(_nnodes, "N|MIN:MAX", "machines in the job; with a range, they may come and go"),
    "node_rank": Flag(count(0), "I", "which of them this is, from 0 (default: the rendezvous decides)"),
    "rdzv_endpoint": Flag(_endpoint, "HOST:PORT", "machine 0, and a free port there"),
    "master_addr": Flag(str, "HOST", "with --master-port, another way to give the endpoint"),
    "master_port": Flag(_port, "PORT", f"(default: {_MASTER_PORT})"),
    "rdzv_id": Flag(str, "ID", "the job's name; machines that have one may differ in the script's arguments"),
    "rdzv_backend": Flag(_backend, "c10d|static", "as in torchrun: with c10d, --node-rank is ignored"),
}
_PARSERS = {name: flag.parse for name, flag in FLAGS.items()}
_PARSERS |= {"nproc_per_node": ranks, "max_restarts": count(0), "shutdown_timeout": count(0)}


def take_defaults(args: argparse.Namespace, env: Environment) -> None:
    """Give each flag that was left out the value of its PET_ variable, as torchrun does."""
    has_master_addr = args.master_addr is not None
    for name, parse in _PARSERS.items():
        overruled = (name == "rdzv_endpoint" and has_master_addr) or (name in FLAGS and args.standalone)
        if vars(args).get(name, "") is None and not overruled:
            setattr(args, name, _variable(env, f"PET_{name.upper()}", parse))
    if vars(args).get("shutdown_timeout", "") is None:
        args.shutdown_timeout = _variable(os.environ, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT", count(0))


def _variable(env: Environment, name: str, parse: Callable[[str], Any]) -> Any:
    try:
        return parse(env[name]) if env.get(name) else None
    except (argparse.ArgumentTypeError, ValueError) as error:
        raise DistributedError(f"{name}: {error}. Correct it, or unset it.") from None


def find_machines(args: argparse.Namespace, env: Environment) -> Machines:
    """Return the job's machines, from the flags or else from the SLURM step that this launcher is a task of."""
    if args.standalone and args.nnodes not in (None, (1, 1)):
        raise DistributedError("--standalone means one machine. Leave out either it or --nnodes.")
    step_nodes = 1
    if is_srun_task(env) and not args.standalone:
        step_nodes = _variable(env, "SLURM_STEP_NUM_NODES", count(1)) or 1
        if args.nnodes is None and env["SLURM_STEP_NUM_TASKS"] != str(step_nodes):
            raise DistributedError(
                f"srun has started {env['SLURM_STEP_NUM_TASKS']} launchers on {step_nodes} machine(s), and each would "
                "start ranks. Give srun --ntasks-per-node=1, or add --standalone for a job on each."
            )
    least, most = args.nnodes or (step_nodes, step_nodes)
    if most == 1 and args.command == "launch":
        _check_one_machine(args.standalone, env)
    node_rank = None if least < most or args.rdzv_backend == "c10d" else args.node_rank
    if (node_rank or 0) >= most:
        raise DistributedError(f"--node-rank {node_rank} does not fit --nnodes {most}. They count from 0.")
    if most == 1:
        return Machines()

    host = args.master_addr or env.get("MASTER_ADDR")
    port = args.master_port or _variable(env, "MASTER_PORT", _port)
    if args.rdzv_endpoint:
        host, port = args.rdzv_endpoint
    elif not host and step_nodes == most:
        host = first_host(env.get("SLURM_STEP_NODELIST", ""))
        port = port or port_for(slurm_step(env))
        if node_rank is None and least == most:
            node_rank = _variable(env, "SLURM_NODEID", count(0))
    machines = Machines(least, most, node_rank, host or "", _MASTER_PORT if port is None else port, args.rdzv_id or "")
    if not machines.host or not machines.port:
        raise DistributedError(
            f"--nnodes {machines.nnodes} needs --rdzv-endpoint HOST:PORT: machine 0 and a port above 0, the same "
            "on every machine."
        )
    if not is_host_name(machines.host):
        raise DistributedError(f"{machines.host!r} is not a host name or an address. Correct --rdzv-endpoint.")
    return machines


def _check_one_machine(standalone: bool, env: Environment) -> None:
    """Refuse a job on one machine where the environment shows several: each would silently train a job of its own."""
    if not (found := _multi_machine_variable(env)):
        return
    if standalone:
        print(f"fastai-dist: {found}, but with --standalone this machine runs a job of its own.", file=sys.stderr)
        return
    raise DistributedError(
        f"{found}, but this job would have one machine. Start a launcher on each, with srun or with --nnodes and "
        "--rdzv-endpoint. For a job on this machine alone, add --standalone."
    )


def _multi_machine_variable(env: Environment) -> str:
    """Describe the environment variable that shows several machines. Return "" if there is none."""
    slurm = next((name for name in ("SLURM_STEP_NUM_NODES", "SLURM_NNODES") if name in env), "SLURM_JOB_NUM_NODES")
    several = {
        "PET_NNODES": env.get("PET_NNODES", "").rpartition(":")[2] not in ("", "1"),
        slurm: env.get(slurm, "") not in ("", "1"),
        "SM_HOSTS": "," in env.get("SM_HOSTS", ""),
        "OMPI_COMM_WORLD_SIZE": env.get("OMPI_COMM_WORLD_SIZE") != env.get("OMPI_COMM_WORLD_LOCAL_SIZE"),
        "PMI_SIZE": env.get("PMI_SIZE") != env.get("MPI_LOCALNRANKS", env.get("PMI_SIZE")),
    }
    return next((f"{name}={env[name]} shows several machines" for name in several if several[name] and name in env), "")
