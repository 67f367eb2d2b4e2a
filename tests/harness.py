"""Real processes for tests, forked from a parent that has imported fastai but not fastai_dist.

A scenario is a function of a `World`. The same one runs as N ranks and as the oracle: one plain fastai process.
"""

import atexit
import multiprocessing
import os
import pickle
import random
import socket
import sys
import tempfile
import time
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import numpy as np
import psutil
import torch

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.preload", "tests.harness", "tests.learners"])
_ROOT = str(Path(__file__).parent.parent)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_ROOT, os.environ.get("PYTHONPATH")]))


@dataclass
class World:
    rank: int = 0
    size: int = 1
    scale: int = 1  # the oracle stands for this many ranks
    is_oracle: bool = False

    def bs(self, per_rank):
        return per_rank * self.scale

    def ctx(self, learn, **options):
        return nullcontext() if self.is_oracle else learn.distrib_ctx(**options)

    def on(self, rank):
        """True on that rank only, and in the oracle."""
        return self.is_oracle or self.rank == rank % self.size

    @property
    def fd(self):
        return sys.modules["fastai_dist"]


@dataclass
class Outcome:
    code: int | None
    value: object
    out: str
    err: str
    ended: float


def plain(value):
    if isinstance(value, torch.Tensor):
        return value.detach().as_subclass(torch.Tensor).cpu().clone()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple) or type(value).__name__ == "L":
        return [plain(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _child(payload, world, env, folder, stem, imports):
    for number, suffix in ((1, ".out"), (2, ".err")):
        os.dup2(os.open(stem + suffix, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    os.chdir(folder)
    os.environ.update(env)
    multiprocessing.set_start_method("fork", force=True)
    atexit._clear()
    random.seed(), np.random.seed(), torch.default_generator.seed()  # as in a new process
    code = 0
    try:
        if imports:
            __import__("fastai_dist")
        value = cloudpickle.loads(payload)(world)
        assert not (world.is_oracle and "fastai_dist" in sys.modules)
        Path(stem + ".pkl").write_bytes(cloudpickle.dumps(plain(value)))
    except SystemExit as stop:
        code = stop.code or 0
    except BaseException:
        code = 1
        sys.excepthook(*sys.exc_info())
    atexit._run_exitfuncs()
    sys.stdout.flush(), sys.stderr.flush()
    os._exit(code)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Processes:
    """`n` bare ranks with RANK and WORLD_SIZE set, as a cluster starts them; or one plain process."""

    def __init__(self, scenario, n=1, folder=None, env=None, imports=True, oracle_of=0):
        self._scratch = tempfile.TemporaryDirectory()
        self.folder = Path(folder or Path(self._scratch.name, "work"))
        self.folder.mkdir(exist_ok=True)
        module = sys.modules.get(getattr(scenario, "func", scenario).__module__)
        if module and module.__name__ != "__main__":
            cloudpickle.register_pickle_by_value(module)  # importing the test's module might import fastai_dist
        for name, kind in vars(sys.modules.get("fastai.callback.core", sys)).items():
            if name.startswith("Cancel"):
                kind.__module__ = "fastai.callback.core"  # or they would be pickled by value
        payload, port = cloudpickle.dumps(scenario), free_port()
        self.stems, self.members = [f"{self._scratch.name}/{rank}" for rank in range(n)], []
        for rank, stem in enumerate(self.stems):
            seat = dict(RANK=rank, WORLD_SIZE=n, MASTER_ADDR="127.0.0.1", MASTER_PORT=port) if n > 1 else {}
            own = env(rank) if callable(env) else env or {}
            variables = {k: str(v) for k, v in {"FASTAI_DIST_DEVICE": "cpu", **seat, **own}.items()}
            if variables["FASTAI_DIST_DEVICE"] != "cuda":
                variables["CUDA_VISIBLE_DEVICES"] = ""
            world = World(rank, n, oracle_of or 1, bool(oracle_of))
            arguments = payload, world, variables, self.folder, stem, imports and not oracle_of
            self.members.append(_context.Process(target=_child, args=arguments))
            self.members[-1].start()

    def text(self, rank, suffix):
        with suppress(FileNotFoundError):
            return Path(self.stems[rank] + suffix).read_text(errors="replace")
        return ""

    def wait(self, limit=120):
        deadline, ended = time.monotonic() + limit, {}
        try:
            while len(ended) < len(self.members) and time.monotonic() < deadline:
                multiprocessing.connection.wait([m.sentinel for m in self.members if m not in ended], 0.2)
                ended = {**{m: time.time() for m in self.members if m.exitcode is not None}, **ended}
        finally:
            self.kill()
        logs = "\n".join(f"--- rank {r}\n{self.text(r, '.err')}" for r in range(len(self.members)))
        assert len(ended) == len(self.members), f"still running after {limit} s\n{logs}"
        outcomes = []
        for rank, member in enumerate(self.members):
            file = Path(self.stems[rank] + ".pkl")
            value = pickle.loads(file.read_bytes()) if file.exists() else None
            outcomes.append(
                Outcome(member.exitcode, value, self.text(rank, ".out"), self.text(rank, ".err"), ended[member])
            )
        self._scratch.cleanup()
        return outcomes

    def kill(self):
        for member in self.members:
            if member.exitcode is None:
                with suppress(psutil.Error):
                    for process in (*psutil.Process(member.pid).children(recursive=True), psutil.Process(member.pid)):
                        process.kill()


def values(outcomes):
    logs = "\n".join(f"--- rank {rank}: exit {o.code}\n{o.err}" for rank, o in enumerate(outcomes))
    if any(o.code for o in outcomes):
        raise AssertionError(logs)
    return [o.value for o in outcomes]


def job(scenario, n=2, limit=120, **options):
    """How each rank ended."""
    return Processes(scenario, n, **options).wait(limit)


def ranks(scenario, n=2, **options):
    """What each rank returned."""
    return values(job(scenario, n, **options))


def oracle(scenario, n=1, **options):
    return values(Processes(scenario, oracle_of=n, **options).wait())[0]


def assert_close(got, expected, tol=1e-5, where="result"):
    if where.count("[") == 0:
        got, expected = plain(got), plain(expected)
    if isinstance(expected, dict):
        assert list(got) == list(expected), where
        for key in expected:
            assert_close(got[key], expected[key], tol, f"{where}[{key!r}]")
    elif isinstance(expected, list):
        assert len(got) == len(expected), f"{where}: {len(got)} entries for {len(expected)}"
        for index, pair in enumerate(zip(got, expected)):
            assert_close(*pair, tol, f"{where}[{index}]")
    elif isinstance(expected, torch.Tensor | np.ndarray | float) and got is not None:
        torch.testing.assert_close(got, expected, atol=tol, rtol=tol, equal_nan=True, msg=lambda m: f"{where}: {m}")
    else:
        assert got == expected, f"{where}: {got!r} for {expected!r}"


def same_as_one(scenario, n, tol=1e-5, **options):
    """Assert that each of `n` ranks returns what the oracle does, and return that.

    Three ranks pass for two machines, and so use gloo where two use shared memory.
    """
    if n == 3:
        options.setdefault("env", lambda rank: {"LOCAL_RANK": rank % 2})
    plain_process = Processes(scenario, oracle_of=n)
    try:
        results = ranks(scenario, n, **options)
        expected = values(plain_process.wait())[0]
    finally:
        plain_process.kill()
    assert expected is not None
    for rank, got in enumerate(results):
        assert_close(got, expected, tol, f"rank {rank}")
    return expected
