"""`fastai-dist doctor`: what is installed, and then a real job that checks itself."""

import os
import platform
from importlib import metadata

from .. import settings
from ..backends import tpu_chips
from ..errors import DistributedError
from ..process.seat import find_seat
from .job import run_job
from .options import Options
from .program import Program

_PACKAGES = ("fastai_dist", "fastai", "fastcore", "torch", "torch-xla", "nbclient")
_CHECKS = "import fastai.callback.progress\nfrom fastai_dist.launchers.checks import main\nmain()"


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def _surroundings() -> str:
    try:
        seat = find_seat(os.environ)
    except DistributedError as error:
        return f", in a shell where {error}"
    return f", itself started by {seat.launcher} as rank {seat.rank} of {seat.world_size}" if seat else ""


def run_doctor(options: Options) -> int:
    os.environ.setdefault(settings.TIMEOUT, "120")  # nothing here takes long, so a hang is soon explained
    print(f"python    {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(f"packages  {', '.join(map(_version, _PACKAGES))}")
    print(f"machine   {os.cpu_count()} cores, {tpu_chips()} TPU chips")
    print(f"launcher  fastai-dist, {options.ranks} rank(s) on this machine of {options.nnodes}{_surroundings()}")
    code = run_job(Program("code", _CHECKS), options)
    print("All checks passed." if code == 0 else "The checks did not pass. The lines above say what to do.")
    return code
