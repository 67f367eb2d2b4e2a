"""Which rank of which job this process is, read from the variables that launchers set."""

import multiprocessing
import os
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import psutil

from ..errors import DistributedError
from ..settings import REPORT_FILE

Environment = Mapping[str, str]
LOOPBACK = "127.0.0.1"
_TORCH_NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK")


@dataclass(frozen=True)
class RankInfo:
    """A process's place in its job, as its launcher gave it."""

    launcher: str
    rank: int
    world_size: int
    address: str = LOOPBACK  # where rank 0 and the store are
    port: int = 29500
    local_rank: int | None = None  # None: counted among the ranks of this machine
    node: str = ""  # tells apart machines that have one host name
    launcher_hosts_store: bool = False  # the launcher runs the store, not rank 0
    one_machine: bool = False  # the launcher says that all ranks are here

    @property
    def key(self) -> str:
        """Identifies this rank of this job, among the processes of a machine."""
        return f"{self.port}/{self.rank}/{self.world_size}"


def find_rank_info(env: Environment, from_runtime: Environment | None = None) -> RankInfo | None:
    """Read this process's rank from `env`. Return None under plain python.

    `from_runtime` holds RANK, WORLD_SIZE and LOCAL_RANK if the device's own launcher has started the process. Inner
    launchers inherit the variables of outer ones, so the innermost is tried first.
    """
    if from_runtime and "RANK" not in env:
        return _torch_xla({**from_runtime, **env})
    env = {**(from_runtime or {}), **env}
    info = _torchrun(env) or _open_mpi(env) or _mpich(env) or _srun(env)
    if info is None and "WORLD_SIZE" in env and "SLURM_JOB_ID" not in env and _number(env, "WORLD_SIZE") > 1:
        raise DistributedError(
            f"WORLD_SIZE={env['WORLD_SIZE']} is set but RANK is not. Set both, or unset WORLD_SIZE to run one process."
        )
    return info


def _number(env: Environment, name: str) -> int:
    if name not in env:
        raise DistributedError(f"{name} is not set, though this process was started as a rank. Set it, or unset RANK.")
    if not env[name].strip().isdecimal():
        raise DistributedError(f"{name}={env[name]!r} is not a whole number from 0 up. Correct it, or unset it.")
    return int(env[name])


def _read(env: Environment, launcher: str, names: tuple[str, str, str], host: str | None, job: str = "") -> RankInfo:
    """Read and check one launcher's variables.

    `names` are the variables for the rank, the world size and the local rank. `host` is used if MASTER_ADDR is not
    set, and a port derived from `job` if MASTER_PORT is not.
    """
    rank = _number(env, names[0])
    world_size = _number(env, names[1])
    local_rank = _number(env, names[2]) if names[2] in env else None
    for name, value in ((names[0], rank), (names[2], local_rank or 0)):
        if value >= world_size:
            raise DistributedError(
                f"{name}={value} does not fit {names[1]}={world_size}. Ranks count from 0, and stay below the size."
            )
    address = env.get("MASTER_ADDR") or host
    if not address:
        raise DistributedError(
            f"{launcher} does not say which machine has rank 0. Export MASTER_ADDR=<that machine> to every rank."
        )
    if not is_host_name(address):
        raise DistributedError(f"MASTER_ADDR={address!r} is not a host name or an address. Name rank 0's machine.")
    port = port_for(job) if job else 29500
    if env.get("MASTER_PORT"):
        port = _number(env, "MASTER_PORT")
        if not 0 < port < 65536:
            raise DistributedError(f"MASTER_PORT={port} is not a port. Choose a free one from 1024 to 65535.")
    return RankInfo(launcher, rank, world_size, address, port, local_rank, one_machine=host == LOOPBACK)


def is_host_name(text: str) -> bool:
    """Return whether `text` has the form of a host name or an address. It need not resolve yet."""
    with suppress(UnicodeError):
        return bool(text.encode("idna"))
    return False


def port_for(job: str) -> int:
    """Derive a port from a job's id, so that all its machines get the same. It is below the ephemeral ports."""
    return 20000 + zlib.crc32(job.encode()) % 10000


def _torchrun(env: Environment) -> RankInfo | None:
    if "RANK" not in env:
        return None
    elastic = "TORCHELASTIC_RUN_ID" in env
    if REPORT_FILE in env:
        launcher = "fastai-dist"
    elif elastic:
        launcher = "torchrun"
    else:
        launcher = "RANK and WORLD_SIZE"
    info = _read(env, launcher, _TORCH_NAMES, LOOPBACK)
    # These launchers number each machine's ranks in a row, so the first of them identifies the machine.
    node = "" if info.local_rank is None else str(info.rank - info.local_rank)
    is_spawned = info.address == "localhost" and multiprocessing.parent_process() is not None  # as by mp.spawn
    return replace(
        info,
        node=node,
        launcher_hosts_store=elastic and env.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        one_machine=env["LOCAL_WORLD_SIZE"] == env["WORLD_SIZE"] if "LOCAL_WORLD_SIZE" in env else is_spawned,
    )


def _torch_xla(env: Environment) -> RankInfo:
    """Read a replica of `torch_xla.launch`. Its ordinals may have gaps, so only the host name identifies a machine."""
    one_machine = env.get("PJRT_LOCAL_PROCESS_COUNT", env["WORLD_SIZE"]) == env["WORLD_SIZE"]
    return _read(env, "torch_xla.launch", _TORCH_NAMES, LOOPBACK if one_machine else None)


def _open_mpi(env: Environment) -> RankInfo | None:
    if "OMPI_COMM_WORLD_RANK" not in env:
        return None
    host: str | None = LOOPBACK
    if env.get("OMPI_COMM_WORLD_LOCAL_SIZE") != env.get("OMPI_COMM_WORLD_SIZE"):
        mpirun = re.search(r"tcp://([^,:]+)", env.get("OMPI_MCA_orte_hnp_uri", ""))
        host = mpirun[1] if mpirun else None
    names = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK")
    return _read(env, "Open MPI", names, host, env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid", ""))


def _mpich(env: Environment) -> RankInfo | None:
    if "PMI_RANK" not in env or "MPI_LOCALRANKID" not in env:  # srun can set PMI_RANK too
        return None
    mpiexec = _hydra_endpoint()
    host = LOOPBACK if env.get("MPI_LOCALNRANKS") == env.get("PMI_SIZE") else mpiexec.rpartition(":")[0]
    return _read(env, "MPICH", ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"), host, mpiexec)


def _hydra_endpoint() -> str:
    """Return mpiexec's host:port, from the arguments of the proxy that started us. No variable names MPICH's job."""
    for parent in psutil.Process(os.getpid()).parents():
        try:
            words = parent.cmdline()
        except psutil.Error:
            break
        if "--control-port" in words:
            return str(words[words.index("--control-port") + 1])
    return ""


def _srun(env: Environment) -> RankInfo | None:
    if not is_srun_task(env):
        return None
    one_node = env.get("SLURM_STEP_NUM_NODES") == "1"
    host = LOOPBACK if one_node else first_host(env.get("SLURM_STEP_NODELIST", ""))
    return _read(env, "srun", ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"), host, slurm_step(env))


def slurm_step(env: Environment) -> str:
    """Return the id of this SLURM step."""
    return f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}"


def is_srun_task(env: Environment) -> bool:
    """Return whether srun has started this command on all its tasks.

    A plain sbatch shell has SLURM_PROCID, but is no step. The shell of `srun --pty bash` is a step, but what is typed
    there runs once.
    """
    if "SLURM_STEP_NUM_TASKS" not in env:
        return False
    if "SLURM_PTY_PORT" not in env:
        return True
    # An srun that is typed in such a shell hands that variable on, to tasks that have no terminal.
    with suppress(KeyError, ValueError, psutil.Error):
        task = psutil.Process(int(env["SLURM_TASK_PID"]))
        return task.pid == os.getpid() or task.terminal() is None
    return False


def first_host(node_list: str) -> str:
    """Return the first name in a SLURM node list: 'gpu[07-09,12],cpu1' gives 'gpu07'."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]
