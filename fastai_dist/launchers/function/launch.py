"""`launch(fn)`: running a function on several ranks from a live notebook or a script.

The ranks are started by the CLI in a new interpreter. The caller is never forked: it may have threads, or CUDA.
"""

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
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

import torch

from ...common import ledger, pickling
from ...compat.supported import check_can_start_ranks
from ...errors import DistributedError
from ...process import rng
from ...process.state import current_job
from ..ranks.console import other_ranks
from ..ranks.output import open_terminal, read_some, write_all
from ..transfer.caller_settings import worker_environment
from ..transfer.caller_state import pack
from ..transfer.unsendable import paths_to
from .cell_output import CellOutput, find_frontend
from .worker import CALL, RESULT, LaunchResult, pack_result

T = TypeVar("T")
_STOP_SECONDS = 5.0  # seconds that interrupted workers get
_MEMORY_WORTH_A_WARNING = 0.1  # the share of a GPU that the caller holds
# Reads the launcher's process id, and then a line when the call is over. If the input ends first, the caller is dead.
# A rank may add a file while the folder is being removed, hence the second try.
_GUARD = 'read -r launcher && { read -r ended || kill -KILL "$launcher"; }; rm -rf -- "$0" || rm -rf -- "$0"'


def launch(
    fn: Callable[..., T],  # What every rank runs
    /,
    *args: Any,  # Passed to `fn`
    nprocs: int | None = None,  # Ranks to start. By default one for each GPU or TPU chip; with neither, two
    **kwargs: Any,  # Passed to `fn`
) -> T:
    """Run `fn(*args, **kwargs)` on `nprocs` new processes, and return rank 0's result or raise a worker's exception.

    In a notebook, rank 0's progress bars, tables, `display` calls and figures appear in the cell. The workers get
    copies of `fn`, of its arguments and of what those use, so return whatever is to be kept.

    Returns what `fn` returns on rank 0. Where a launcher has started the ranks already, each runs `fn` itself.

    Example:
        from fastai.test_utils import synth_learner

        def train(epochs, lr):
            learn = synth_learner()
            with learn.distrib_ctx():
                learn.fit(epochs, lr)
            return learn

        learn = launch(train, 3, lr=0.1, nprocs=2)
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
        value = fn(*args, **kwargs)
        sent = job.broadcast_object("the result of launch", pack_result(value, []) if job.rank == 0 else None)
        return value if job.rank == 0 else pickling.loads(sent.data, job.backend.device)
    check_can_start_ranks()
    other_ranks()  # refuses a bad setting
    with _guarded_folder() as (folder, guard):
        _write_call(folder, fn, args, kwargs)
        _release_gpu_memory()
        ranks = ["-n", str(nprocs)] if nprocs else []
        arguments = ["launch", *ranks, "--report", str(folder / "report"), str(folder / "launch.py")]
        received = bytearray()
        with ledger.shared_through(folder):
            code = _run_cli(arguments, folder, guard, received.extend)
        if code or not received:
            raise _failure(folder, code)
    result: LaunchResult = pickle.loads(received)
    del received
    value = _load(result.data)
    rng.set_state(result.random_state)  # or each call would repeat the last one's splits, weights and batches
    for text in result.warnings:
        with suppress(UserWarning):  # not even a filter that makes warnings errors may lose the result
            warnings.warn(text, stacklevel=2)
    return value


def _write_call(folder: Path, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Write the pickled call and the workers' script to `folder`."""
    packed = pack((fn, args, kwargs, find_frontend()))
    if packed.left_out:
        paths = dict.fromkeys(paths_to(packed.left_out, {"fn": fn, "args": args, **kwargs}))
        raise DistributedError(
            f"launch: the function cannot be sent to the workers ({packed.left_out[0].reason}). It, or an argument, "
            f"uses something that cannot be pickled ({', '.join(paths)}). Make that inside the function."
        )
    for change, reason in packed.unsent_changes:
        name = f"{change.owner.__name__}.{change.name}"
        text = f"launch: the workers will not have your {name} ({reason}). Define it inside the function."
        warnings.warn(text, stacklevel=3)
    try:
        (folder / CALL).write_bytes(pickle.dumps(packed.pickled))
        (folder / "launch.py").write_text(_script(packed.pickled.imports, folder), encoding="utf-8")
    except OSError as error:
        raise DistributedError(
            f"launch: cannot write the function and its data to {folder.parent}: {error.strerror}. Make room there, "
            "or set TMPDIR to another folder."
        ) from None


@contextmanager
def _guarded_folder() -> Iterator[tuple[Path, IO[bytes]]]:
    """Yield a temporary folder, and the input of a `_GUARD` process, which cleans up even if this one is killed."""
    folder = tempfile.mkdtemp(prefix="fastai_dist-")
    command = ["/bin/sh", "-c", _GUARD, folder]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True) as guard:
        assert guard.stdin is not None
        try:
            yield Path(folder), guard.stdin
        finally:
            write_all(guard.stdin.fileno(), b"\n\n")  # a child that was forked meanwhile keeps the pipe open


def _release_gpu_memory() -> None:
    """Give the GPU memory that this process only caches back to the driver, and warn if it still holds much."""
    if not torch.cuda.is_initialized():
        return
    gc.collect()
    torch.cuda.empty_cache()
    for gpu in range(torch.cuda.device_count()):
        held = torch.cuda.memory_reserved(gpu)
        if held and held > _MEMORY_WORTH_A_WARNING * torch.cuda.get_device_properties(gpu).total_memory:
            warnings.warn(
                f"launch: this process holds {held / 2**30:.1f} GiB of GPU {gpu}, which the rank on that card cannot "
                "use. If it runs out of memory, delete the Learners and tensors that you no longer need.",
                stacklevel=3,
            )


def _script(imports: list[str], folder: Path) -> str:
    """Return the workers' script. It begins with plain imports, which the launcher does once for all ranks."""
    lines = [f"import {name}" for name in imports if name.startswith("fastai.") and name != "fastai.distributed"]
    lines += ["import pathlib", "import fastai_dist.launchers.function.worker"]
    lines += ['if __name__ == "__main__":']  # a loader's worker imports this script, unless it is forked
    return "\n".join([*lines, f"    fastai_dist.launchers.function.worker.work(pathlib.Path({str(folder)!r}))\n"])


def _load(data: bytes) -> Any:
    on_gpu = torch.cuda.is_initialized()
    return pickling.loads(data, torch.device("cuda", torch.cuda.current_device() if on_gpu else 0))


def _failure(folder: Path, code: int) -> BaseException:
    """Return the exception to raise for a failed job: the worker's own if there is one."""
    path = folder / "report"
    report = path.read_text(encoding="utf-8").replace("fastai_dist: ", "").strip() if path.exists() else ""
    blamed = re.match(r"rank (\d+) failed", report)
    if blamed and (raised := folder / f"raised-{blamed[1]}").exists():
        return pickle.loads(raised.read_bytes()).unpack(_load)
    return DistributedError(report or f"launch: the workers ended with exit code {code} and no result.")


def _run_cli(arguments: list[str], folder: Path, guard: IO[bytes], on_result: Callable[[bytes], None]) -> int:
    """Run the CLI, with its output going to `sys.stdout` and `sys.stderr`, and rank 0's displays to the cell."""
    out = open_terminal() if sys.stdout and sys.stdout.isatty() else os.pipe()
    err = os.pipe()
    os.mkfifo(folder / RESULT)
    result = os.open(folder / RESULT, os.O_RDWR | os.O_NONBLOCK)
    with selectors.DefaultSelector() as selector, closing(CellOutput(folder)) as cell:
        selector.register(result, selectors.EVENT_READ, on_result)
        selector.register(cell.descriptor, selectors.EVENT_READ, cell.feed)
        selector.register(out[0], selectors.EVENT_READ, partial(cell.feed_text, "stdout"))
        selector.register(err[0], selectors.EVENT_READ, partial(cell.feed_text, "stderr"))
        command = [sys.executable, "-m", "fastai_dist", *arguments]
        stdin = None if os.isatty(0) else subprocess.DEVNULL  # a terminal is for breakpoints
        process = subprocess.Popen(
            command, stdin=stdin, stdout=out[1], stderr=err[1], env=worker_environment(), start_new_session=True
        )
        os.close(out[1])
        os.close(err[1])
        try:
            write_all(guard.fileno(), b"%d\n" % process.pid)
            _relay(selector)
        except BaseException:
            process.send_signal(signal.SIGINT)
            with suppress(KeyboardInterrupt):
                _relay(selector, time.monotonic() + _STOP_SECONDS)
            raise
        finally:
            if _is_running(selector):
                process.kill()  # and its fork server kills the ranks
            process.wait()
            for descriptor in (out[0], err[0], result):
                os.close(descriptor)
    return process.returncode


def _is_running(selector: selectors.BaseSelector) -> bool:
    """Return whether the CLI's stdout or stderr is still open. The pipes for displays and the result always are."""
    return len(selector.get_map()) > 2


def _relay(selector: selectors.BaseSelector, deadline: float = float("inf")) -> None:
    """Show the job's output until it ends, or until `deadline`."""
    while time.monotonic() < deadline:
        running = _is_running(selector)
        ready = selector.select(0.1 if running else 0)
        if not ready and not running:
            return
        for key, _ in ready:
            if data := read_some(key.fd):
                key.data(data)
            else:
                selector.unregister(key.fd)
