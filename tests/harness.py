"""Real processes for tests, forked from a parent that has imported fastai but not fastai_dist.

A scenario is a function of a `World`. The same one runs as N ranks and as the oracle: one plain fastai process.

    same_as_one(scenario, 2)                  on the CPU, through shared memory
    ranks(scenario, 2, machines=2)            as if on two machines, so over gloo
    same_as_one(scenario, 2, gpus=True)       a card for each rank: real if the machine has enough, else simulated
    ranks(scenario, 2, gpus=Gpus(cards=1))    see `Gpus` for this and other arrangements
"""

import atexit
import multiprocessing
import os
import pickle
import random
import signal
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache, wraps
from pathlib import Path
from unittest.mock import patch

import cloudpickle
import numpy as np
import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F  # noqa: F401 - TorchScript looks for it here when it compiles a counted layer
from torch import nn

from tests import simulated_cuda
from tests.ports import free_port

_context = multiprocessing.get_context("forkserver")
PRELOAD = ["tests.preload", "tests.harness", "tests.learners"]
_context.set_forkserver_preload(PRELOAD)
_ROOT = str(Path(__file__).parent.parent)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_ROOT, os.environ.get("PYTHONPATH")]))


@cache
def real_cards():
    """What to put in CUDA_VISIBLE_DEVICES for each of this machine's cards."""
    count = torch.cuda.device_count()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(index) for index in range(count)]


@dataclass(frozen=True)
class Gpus:
    """The GPUs that a test wants: real ones if the machine has enough, and simulated ones otherwise.

    TEST_GPUS=simulated never takes real ones. TEST_GPUS=real makes do with the real ones, which the ranks then share.
    """

    cards: int | None = None  # by default one for each rank. Ranks that have to share cards do so over gloo.
    simulated: bool = False  # even if there are real ones
    lazy_nccl: bool = False  # simulated, and no collective blocks the host
    noise: float = 0.0  # simulated kernels are off by about this share, and do not repeat
    own_card_only: bool = True  # a rank fails if it has used a card other than its own

    def are_real(self, n):
        choice = os.environ.get("TEST_GPUS")
        if self.simulated or self.lazy_nccl or choice == "simulated":
            return False
        return choice == "real" or len(real_cards()) >= (self.cards or n)

    def names(self, n):
        """What to put in CUDA_VISIBLE_DEVICES for each card of a job of `n` ranks."""
        count = self.cards or n
        return real_cards()[:count] if self.are_real(n) else [str(index) for index in range(count)]

    def env(self, n):
        """The variables that give these GPUs to any Python program, such as `fastai-dist launch -n N`."""
        variables = {"FASTAI_DIST_DEVICE": "cuda", "NVIDIA_TF32_OVERRIDE": "0"}
        if self.are_real(n):
            return {**variables, "CUDA_VISIBLE_DEVICES": ",".join(self.names(n))}
        startup = str(Path(simulated_cuda.__file__).parent / "startup")
        return {
            **variables,
            "CUDA_VISIBLE_DEVICES": "",
            "PYTHONPATH": os.pathsep.join([startup, os.environ["PYTHONPATH"]]),
            "SIMULATED_GPUS": str(self.cards or n),
            "SIMULATED_LAZY_NCCL": "1" if self.lazy_nccl else "",
            "SIMULATED_NOISE": str(self.noise),
        }


@dataclass
class World:
    """What a scenario knows of the process that it runs in."""

    rank: int = 0
    size: int = 1
    scale: int = 1  # the oracle stands for this many ranks
    is_oracle: bool = False
    device: str = "cpu"  # the one that this process should train on, such as "cuda:1"
    shares_card: bool = False  # there are fewer cards than ranks, so the process group is gloo's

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


def _child(payload, world, env, folder, stem, imports, gpus):
    for number, suffix in ((1, ".out"), (2, ".err")):
        os.dup2(os.open(stem + suffix, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    os.chdir(folder)
    os.environ.update(env)
    multiprocessing.set_start_method("fork", force=True)
    atexit._clear()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    sys.dont_write_bytecode = False  # or, under PYTHONDONTWRITEBYTECODE, each rank would compile the package anew
    random.seed(), np.random.seed(), torch.default_generator.seed()  # as in a new process
    code = 0
    try:
        simulated_cuda.install_if_asked()
        if world.shares_card:
            dist.init_process_group("gloo")
        if imports:
            __import__("fastai_dist")
        value = cloudpickle.loads(payload)(world)
        assert not (world.is_oracle and "fastai_dist" in sys.modules)
        if gpus and gpus.own_card_only:
            used = {f"cuda:{index}" for index in simulated_cuda.cards_used()}
            assert used <= {world.device}, f"rank {world.rank} has {world.device}, and used {sorted(used)}"
        Path(stem + ".pkl").write_bytes(cloudpickle.dumps(plain(value)))
    except SystemExit as stop:
        code = stop.code or 0
    except BaseException:
        code = 1
        sys.excepthook(*sys.exc_info())
    atexit._run_exitfuncs()
    sys.stdout.flush(), sys.stderr.flush()
    os._exit(code)


def _hardware(world, machines, gpus):
    """The variables that put a process on its machine and give it its cards. Notes in `world` what to expect."""
    n = world.scale if world.is_oracle else world.size
    per_machine = -(-world.size // machines)
    local_rank = world.rank % per_machine
    variables = {"LOCAL_RANK": local_rank} if machines > 1 else {}
    if not gpus:
        return variables
    variables.update(gpus.env(n))
    cards = gpus.names(n)
    world.shares_card = len(cards) < world.size
    if machines > 1 and not world.shares_card:
        cards = cards[world.rank - local_rank :][:per_machine]
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(cards)
    world.device = f"cuda:{local_rank % len(cards)}"
    return variables


class Processes:
    """`n` bare ranks with RANK and WORLD_SIZE set, as a cluster starts them; or one plain process.

    `machines=2` has the ranks pass for two machines. `gpus` is True or a `Gpus`. `env` may be a function of the rank.
    """

    def __init__(self, scenario, n=1, folder=None, env=None, imports=True, oracle_of=0, machines=1, gpus=None):
        gpus = Gpus() if gpus is True else gpus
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
            place = dict(RANK=rank, WORLD_SIZE=n, MASTER_ADDR="127.0.0.1", MASTER_PORT=port) if n > 1 else {}
            own = env(rank) if callable(env) else env or {}
            world = World(rank, n, oracle_of or 1, bool(oracle_of))
            hardware = _hardware(world, machines, gpus)
            variables = {k: str(v) for k, v in {"FASTAI_DIST_DEVICE": "cpu", **place, **hardware, **own}.items()}
            if variables["FASTAI_DIST_DEVICE"] != "cuda":
                variables["CUDA_VISIBLE_DEVICES"] = ""
            arguments = payload, world, variables, self.folder, stem, imports and not oracle_of, gpus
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


def assert_close(got, expected, tol=1e-5, where="result", equal_nan=False):
    """NaN differs from all, itself included, unless a test that expects it says `equal_nan`."""
    if where.count("[") == 0:
        got, expected = plain(got), plain(expected)
    if isinstance(expected, dict):
        assert list(got) == list(expected), where
        failures = []  # so that the first case that fails does not hide the rest
        for key in expected:
            try:
                assert_close(got[key], expected[key], tol, f"{where}[{key!r}]", equal_nan)
            except AssertionError as failure:
                failures.append(str(failure))
        if failures:
            raise AssertionError("\n".join(failures))
    elif isinstance(expected, list):
        assert len(got) == len(expected), f"{where}: {len(got)} entries for {len(expected)}"
        for index, pair in enumerate(zip(got, expected)):
            assert_close(*pair, tol, f"{where}[{index}]", equal_nan)
    elif isinstance(expected, torch.Tensor | np.ndarray | float) and got is not None:
        torch.testing.assert_close(
            got, expected, atol=tol, rtol=tol, equal_nan=equal_nan, msg=lambda m: f"{where}: {m}"
        )
    else:
        assert got == expected, f"{where}: {got!r} for {expected!r}"


def same_as_one(scenario, n, tol=1e-5, machines=None, equal_nan=False, divides=True, **options):
    """Assert that each of `n` ranks returns what the oracle does, and return that.

    Ranks that divide nothing give that answer too. So each must also have run its layers on its share of the rows that
    the oracle ran them on, and hardly more. With `divides=False` the scenario is one in which little can be divided.

    Unless `machines` is given, two ranks are on one machine, where CPU ranks talk through shared memory. Three pass for
    two machines, and talk over gloo. So a test with the fixture `n` covers both.
    """
    scenario = _counting_rows(scenario, divides)
    plain_process = Processes(scenario, oracle_of=n, gpus=options.get("gpus"))
    try:
        returned = ranks(scenario, n, machines=machines or (2 if n == 3 else 1), **options)
        expected, all_rows = values(plain_process.wait())[0]
    finally:
        plain_process.kill()
    assert expected is not None
    for rank, (got, rows) in enumerate(returned):
        assert_close(got, expected, tol, f"rank {rank}", equal_nan)
        assert not divides or rows <= all_rows * (1 / n + 0.25), f"rank {rank} ran {rows} rows of {all_rows}"
    return expected


def _counting_rows(scenario, counts):
    def counted(w):
        with rows_seen() if counts else nullcontext({}) as seen:
            return scenario(w), sum(rows for calls in seen.values() for rows in calls)

    counted.func = getattr(scenario, "func", scenario)
    return counted


_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Embedding, nn.LSTM, nn.GRU)


@contextmanager
def rows_seen():
    """Gives, for each of torch's layers that is called, the length of its input in each call but a probe's.

    A hook would not do: the package gives a hook the global batch.
    """
    seen = defaultdict(list)

    def counting(forward):
        @wraps(forward)
        def counted(layer, x, *args, **kwargs):
            if not torch.compiler.is_compiling() and isinstance(x, torch.Tensor) and x.ndim and not _is_probing():
                _seen_stack[-1][layer].append(x.shape[0])
            return forward(layer, x, *args, **kwargs)

        return forward if _seen_stack else counted

    with ExitStack() as stack:
        for kind in _LAYERS:
            stack.enter_context(patch.object(kind, "forward", counting(kind.forward)))
        _seen_stack.append(seen)
        try:
            yield seen
        finally:
            _seen_stack.pop()
            for layer, calls in seen.items() if _seen_stack else ():
                _seen_stack[-1][layer] += calls


_seen_stack = []


def _is_probing():
    """Whether a layer is being probed for its rows, or a checkpoint is taking its evidence on one rank."""
    if getattr(sys.modules.get("fastai_dist.process.state"), "_alone", 0):
        return True
    call = getattr(sys.modules.get("fastai_dist.global_batch.context"), "current", None)
    return call is not None and call.collectives is None
