"""`fastai-dist doctor`: print what is installed, and then run `doctor_checks.py` as a real job."""

import os
import platform
from importlib import metadata

from .. import settings
from ..backends import tpu_chips
from ..errors import DistributedError
from ..process.rank_info import find_rank_info
from .local.local_job import run_job
from .ranks.launch_options import LaunchOptions
from .ranks.program import Program

_PACKAGES = ("fastai_dist", "fastai", "fastcore", "torch", "torch-xla", "nbclient")
_CHECKS = "import fastai.callback.progress\nfrom fastai_dist.launchers.doctor_checks import main\nmain()"


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def _outer_launcher() -> str:
    """Describe another launcher's variables in this shell, as the end of a sentence. Return "" if there are none."""
    try:
        info = find_rank_info(os.environ)
    except DistributedError as error:
        return f", in a shell where {error}"
    return f", itself started by {info.launcher} as rank {info.rank} of {info.world_size}" if info else ""


def run_doctor(options: LaunchOptions) -> int:
    """Print what is installed, run the checks on real ranks, and return the exit code."""
    os.environ.setdefault(settings.TIMEOUT, "120")  # nothing here takes long, so a hang is soon explained
    print(f"python    {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(f"packages  {', '.join(map(_version, _PACKAGES))}")
    print(f"machine   {os.cpu_count()} cores, {tpu_chips()} TPU chips")
    ranks = f"{options.ranks} rank(s) on this machine of {options.machines.nnodes}"
    print(f"launcher  fastai-dist, {ranks}{_outer_launcher()}")
    code = run_job(Program("code", _CHECKS), options)
    print("All checks passed." if code == 0 else "The checks did not pass. The lines above say what to do.")
    return code
