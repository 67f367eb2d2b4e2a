"""`launch(fn)`: running a function on several ranks from a live notebook or a script.

The ranks are started by the CLI in a new interpreter. The caller is never forked: it may have threads, or CUDA.
"""

import codecs
import gc
import os
import pickle
import re
import selectors
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..compat.launch_internals import keeping_history
from ..errors import DistributedError
from ..process import pickling
from ..process.state import current_job
from .caller_state import pack
from .output import open_terminal, read_some

T = TypeVar("T")
_STOP_SECONDS = 5.0  # seconds that interrupted workers get
_MEMORY_WORTH_A_WARNING = 0.1  # the share of a card that the caller holds


def launch(fn: Callable[..., T], /, *args: Any, nprocs: int | None = None) -> T:
    """Run `fn(*args)` on `nprocs` new processes, and return rank 0's result or raise a worker's exception.

    By default there is one process for each GPU or TPU chip, and with neither there are two. The workers get copies
    of `fn`, of `args` and of what those use, so return whatever is to be kept.

    Example:
        def train(epochs):
            learn = make_learner()
            with learn.distrib_ctx():
                learn.fit(epochs)
            return learn

        learn = launch(train, 3, nprocs=2)
    """
    if not callable(fn):
        raise TypeError(f"launch needs a function, not {type(fn).__name__}. Write launch(train), not launch(train()).")
    if nprocs is not None and (type(nprocs) is not int or nprocs < 1):
        raise ValueError(f"nprocs={nprocs!r} is not a whole number from 1 up.")
    if job := current_job():  # a launcher has started the ranks already
        if nprocs not in (None, job.world_size):
            raise DistributedError(
                f"launch was given nprocs={nprocs} inside a job of {job.world_size} ranks. Leave nprocs out."
            )
        result = fn(*args)
        with keeping_history():
            return job.all_gather_user_object("the result of launch", result if job.rank == 0 else None)[0]
    with tempfile.TemporaryDirectory(prefix="fastai_dist-") as name:
        folder = Path(name)
        imports, data = pack((fn, args))
        (folder / "call").write_bytes(pickle.dumps((imports, data)))
        del data
        _release_gpu_memory()
        (folder / "launch.py").write_text(_script(imports, folder), encoding="utf-8")
        ranks = ["-n", str(nprocs)] if nprocs else []
        code = _run_cli(["launch", *ranks, "--report", str(folder / "report"), str(folder / "launch.py")])
        if code or not (folder / "result").exists():
            raise _failure(folder, code)
        return _load((folder / "result").read_bytes())


def _release_gpu_memory() -> None:
    """Give the GPU memory that this process only caches back to the driver, and warn if it still holds much."""
    if not torch.cuda.is_initialized():
        return
    gc.collect()
    torch.cuda.empty_cache()
    for card in range(torch.cuda.device_count()):
        held = torch.cuda.memory_reserved(card)
        if held and held > _MEMORY_WORTH_A_WARNING * torch.cuda.get_device_properties(card).total_memory:
            warnings.warn(
                f"launch: this session holds {held / 2**30:.1f} GiB of GPU {card}, which the rank on that card cannot "
                "use. If it runs out of memory, delete the Learners and tensors that you no longer need.",
                stacklevel=3,
            )


def _script(imports: list[str], folder: Path) -> str:
    """The workers' script. It begins with plain imports, which the launcher does once for all ranks."""
    lines = [f"import {name}" for name in imports if name.startswith("fastai.") and name != "fastai.distributed"]
    lines += ["import pathlib", "import fastai_dist.launchers.worker"]
    return "\n".join([*lines, f"fastai_dist.launchers.worker.work(pathlib.Path({str(folder)!r}))\n"])


def _load(data: bytes) -> Any:
    on_gpu = torch.cuda.is_initialized()
    return pickling.loads(data, torch.device("cuda", torch.cuda.current_device() if on_gpu else 0))


def _failure(folder: Path, code: int) -> BaseException:
    """The exception to raise for a failed job: the worker's own if there is one."""
    path = folder / "report"
    report = path.read_text(encoding="utf-8").replace("fastai_dist: ", "").strip() if path.exists() else ""
    blamed = re.match(r"rank (\d+) failed", report)
    if blamed and (raised := folder / f"raised-{blamed[1]}").exists():
        return pickle.loads(raised.read_bytes()).unpack(_load)
    return DistributedError(report or f"launch: the workers ended with exit code {code} and no result.")


def _environment() -> dict[str, str]:
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(os.path.abspath(str(entry)) for entry in sys.path)}
    if "inline" in env.get("MPLBACKEND", ""):  # it needs a kernel
        env["MPLBACKEND"] = "agg"
    return env


def _run_cli(arguments: list[str]) -> int:
    """Run the CLI, with its output going to `sys.stdout` and `sys.stderr`, and so to the cell."""
    live = sys.stdout.isatty() or "ipykernel" in sys.modules
    out = open_terminal() if live else os.pipe()
    err = os.pipe()
    with selectors.DefaultSelector() as selector:
        for reader, stream in ((out[0], sys.stdout), (err[0], sys.stderr)):
            selector.register(reader, selectors.EVENT_READ, (stream, codecs.getincrementaldecoder("utf-8")("replace")))
        command = [sys.executable, "-m", "fastai_dist", *arguments]
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=out[1], stderr=err[1], env=_environment(), start_new_session=True
        )
        os.close(out[1])
        os.close(err[1])
        try:
            _relay(selector)
        except BaseException:
            process.send_signal(signal.SIGINT)
            with suppress(KeyboardInterrupt):
                _relay(selector, time.monotonic() + _STOP_SECONDS)
            raise
        finally:
            if selector.get_map():
                process.kill()  # and its fork server kills the ranks
            process.wait()
            os.close(out[0])
            os.close(err[0])
    return process.returncode


def _relay(selector: selectors.BaseSelector, deadline: float = float("inf")) -> None:
    """Copy the CLI's output until it ends, or until `deadline`."""
    while selector.get_map() and time.monotonic() < deadline:
        for key, _ in selector.select(0.1):
            stream, decoder = key.data
            if data := read_some(key.fd):
                stream.write(decoder.decode(data))
                stream.flush()
            else:
                selector.unregister(key.fd)
