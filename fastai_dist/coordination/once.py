"""`rank0_first`, `once_per_node` and `main_process_first`: running code once, or on one rank first."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, TypeVar

from ..common import pickling
from ..errors import PackedError
from ..process import rng
from ..process.job import Job
from ..process.state import as_one_process, current_job
from ..watchdog.stalls import name_ranks
from .shared_writes import matching_across_collectives

T = TypeVar("T")


@dataclass
class _CallResult:
    """What the rank that called the function sends to the others."""

    result: bytes | None = None
    raised: PackedError | None = None
    pickle_error: str = ""  # why there is no result
    random: rng.State | None = None
    path_exists: bool = False


def rank0_first(func: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call `func(*args, **kwargs)` once in the job, on rank 0. Every rank must call this.

    The function runs as in a single process, so it may fit, save and load, and it may take any time.

    Args:
        func: The function to call.
        *args: Its positional arguments.
        **kwargs: Its keywords. All go to `func`.

    Returns:
        Its result, on every rank. If it raises, every rank raises that exception.

    Example:
        path = rank0_first(untar_data, URLs.PETS)
    """
    return _once("rank0_first", lambda: func(*args, **kwargs), func, local=False)


def once_per_node(func: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Like `rank0_first`, but call `func` once on each machine: for what writes to a machine's own disk.

    Args:
        func: The function to call, on the first rank of each machine.
        *args: Its positional arguments.
        **kwargs: Its keywords. All go to `func`.

    Returns:
        The result of this machine's call. If any call raises, every rank raises.

    Example:
        path = once_per_node(untar_data, URLs.PETS)
    """
    return _once("once_per_node", lambda: func(*args, **kwargs), func, local=True)


@contextmanager
def main_process_first(local: bool = False) -> Iterator[None]:
    """Run the body on rank 0 first, and then on the other ranks. Every rank must enter this context.

    If rank 0 raises, the others raise the same exception in place of running the body.

    Args:
        local: Whether the first rank of each machine goes first, and not only rank 0.

    Example:
        with main_process_first():
            if not Path("vocab.txt").exists():  # rank 0 fills the cache, and the others only read it
                Path("vocab.txt").write_text("cat dog")
            vocab = Path("vocab.txt").read_text().split()
    """
    job = current_job()
    if job is None:
        yield
        return
    what = "main_process_first"
    raised = None
    is_leader = job.rank == _leader(job, local)
    with matching_across_collectives(job):
        job.all_gather_object(what, no_timeout=not is_leader)
        try:
            if is_leader:
                yield
        except BaseException as error:
            raised = PackedError.pack(error, job.rank, pickling.dumps)
            raise
        finally:
            failures = job.all_gather_object(f"the end of {what}", raised, no_timeout=True)
        _raise_first(job, failures)
        if not is_leader:
            yield


def _leader(job: Job, local: bool) -> int:
    return job.nodes.index(job.node_rank) if local else 0


def _raise_first(job: Job, failures: list[PackedError | None]) -> None:
    for raised in filter(None, failures):
        raise raised.unpack(lambda data: pickling.loads(data, job.backend.device))


def _once(caller: str, call: Callable[[], T], func: Callable[..., T], local: bool) -> T:
    """Run `call` on the leader, and share its result, its exception and what it drew from the random generators."""
    job = current_job()
    if job is None:
        return call()
    leader = _leader(job, local)
    is_leader = job.rank == leader
    before = rng.get_state(job.backend)
    leader_before = job.all_gather_object(caller, before if is_leader else None, no_timeout=not is_leader)[leader]
    result: Any = None
    outcome = _CallResult()
    try:
        if is_leader:
            with as_one_process():
                result = call()
            _pack(outcome, result)
    except BaseException as error:
        outcome.raised = PackedError.pack(error, job.rank, pickling.dumps)
        raise
    finally:
        outcome.random = rng.get_state(job.backend) if is_leader else None
        outcomes = job.all_gather_object(f"the result of {caller}", outcome, no_timeout=True)
    outcome = outcomes[leader]
    after = rng.follow(before, leader_before, outcome.random or {})
    rng.set_state(after, job.backend)
    _raise_first(job, [o.raised for o in outcomes])

    pickle_error = outcome.pickle_error
    missing = False  # the result is a path that exists for the leader only
    if not is_leader and outcome.result is not None:
        try:
            result = pickling.loads(outcome.result, job.backend.device)
        except Exception as error:
            pickle_error = f"{type(error).__name__}: {error}"
        missing = outcome.path_exists and not pickle_error and not os.path.exists(result)
    pickle_errors, lacking = zip(
        *job.all_gather_object(f"the end of {caller}", (pickle_error, missing), no_timeout=True)
    )
    if job.rank == 0:
        _warn(caller, getattr(func, "__name__", repr(func)), pickle_errors, lacking, result)
    if pickle_error and not is_leader:
        rng.set_state(before, job.backend)  # so that the second call draws what the first did
        with as_one_process():
            result = call()
    rng.set_state(after, job.backend)
    return result


def _pack(outcome: _CallResult, result: Any) -> None:
    try:
        outcome.result = pickling.dumps(result)
    except Exception as error:
        outcome.pickle_error = f"{type(error).__name__}: {error}"
    is_path = isinstance(result, PurePath) or (isinstance(result, str) and os.sep in result)
    outcome.path_exists = is_path and os.path.exists(result)


def _warn(caller: str, name: str, pickle_errors: tuple[str, ...], lacking: tuple[bool, ...], result: object) -> None:
    if any(pickle_errors):
        warnings.warn(
            f"{caller}: the result of {name} cannot be sent to the other ranks ({next(filter(None, pickle_errors))}), "
            "so they call it themselves now. Return something that can be pickled, and it runs only once.",
            stacklevel=4,
        )
    if any(lacking):
        warnings.warn(
            f"{caller}: {name} returned the path {result}, which does not exist for "
            f"{name_ranks(rank for rank, lacks in enumerate(lacking) if lacks)}. "
            "If the machines do not share a disk, use once_per_node.",
            stacklevel=4,
        )
