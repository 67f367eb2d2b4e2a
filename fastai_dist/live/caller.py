"""The caller's side of a call: sending it to the workers, making it as rank 0, and raising what went wrong."""

import os
import pickle
import secrets
import threading
import warnings
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from fastai.callback.core import Callback
from fastai.learner import Learner
from fastcore.foundation import L

from .. import settings
from ..common import pickling
from ..common.digest import digest_bytes
from ..compat.launch_internals import keeping_history
from ..compat.loop_hooks import subclass_as_written
from ..compat.patching import patched_attributes
from ..compat.pytorch import c10d_internals
from ..compat.supported import check_can_start_ranks
from ..errors import DistributedError
from ..launchers.transfer.caller_settings import worker_environment
from ..launchers.transfer.caller_state import PickledCall, pack
from ..launchers.transfer.unsendable import paths_to
from ..process.rank_info import LOOPBACK, RankInfo
from ..process.state import backend
from ..process.temporary import TemporaryJob
from ..watchdog.runs import is_lost_connection
from ..watchdog.stacks import shorten_traceback
from .call import LearnerCall, backend_for, device_and_threads, wait_for_device
from .callbacks import caller_only_callbacks, forbid_training_changes
from .channel import READY, CallRequest
from .output import forwarding_warnings
from .pool import Pool
from .supervisor import Supervisor

pool = Pool()
_OF_THE_LAST_BATCH = ("dl", "xb", "yb", "pred", "loss_grad")
_SMALLEST_BUFFER = 1 << 10  # bytes; smaller ones are sent in every call
_NEXT_CALL = "The Learner keeps the steps that it has taken, and the next call starts new workers."


class _NcclDidNotStart(Exception):
    """The job could not be joined, in a process that has aborted NCCL before."""


@dataclass
class _Payload:
    """A pickled call, with its large buffers apart."""

    pickled: PickledCall
    order: list[tuple[bytes, int]]  # the digest and the size of each buffer
    buffers: dict[bytes, memoryview]


def call_with_workers(ranks: int, learn: Learner, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a method of the Learner as rank 0 of `ranks`, while workers call it on copies."""
    check_can_start_ranks()
    if threading.current_thread() is not threading.main_thread():
        raise DistributedError("nprocs works on the main thread only. From another thread, call launch(function).")
    call = LearnerCall.of(learn, method, args, kwargs)
    caller_only = caller_only_callbacks(learn, list(L(kwargs.get("cbs"))))
    try:
        return _attempt(ranks, call, caller_only)
    except _NcclDidNotStart as error:
        warnings.warn(
            f"NCCL cannot start again after the call that lost its workers ({error}), so the ranks now talk over "
            "gloo, which is slower. Restart the kernel to bring the speed back.",
            stacklevel=1,
        )
    pool.over_gloo = True
    return _attempt(ranks, call, caller_only)


def _pack(call: LearnerCall, caller_only: dict[Callback, str]) -> _Payload:
    """Pickle the call, or raise an error that names what cannot be sent."""
    order = []
    buffers = {}

    def keep_out_of_band(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if len(view) >= _SMALLEST_BUFFER:
            key = digest_bytes(view)
            order.append((key, len(view)))
            buffers[key] = view
        return len(view) < _SMALLEST_BUFFER

    learn = call.learn
    placeholders = {id(cb): f"{type(cb).__name__}, which runs in the calling process alone" for cb in caller_only}
    unneeded = dict.fromkeys(name for name in _OF_THE_LAST_BATCH if name in vars(learn))
    with (
        keeping_history(),
        subclass_as_written(learn),
        patched_attributes(learn, logger=print, **unneeded),
        ExitStack() as stack,
    ):
        for callback in learn.cbs:  # fastai's progress bar remembers the logger, which may be anything
            if "old_logger" in vars(callback):
                stack.enter_context(patched_attributes(callback, old_logger=print))
        packed = pack((call,), placeholders, keep_out_of_band)
        roots = {"learn": learn, "args": call.args, **call.kwargs, "hooks": call.extras}
        paths = paths_to(packed.left_out, roots, skip=placeholders)
    unsent = {path: part.reason for path, part in zip(paths, packed.left_out)}
    unsent |= {f"your {change.owner.__name__}.{change.name}": reason for change, reason in packed.unsent_changes}
    if unsent:
        raise DistributedError(
            f"The workers need a copy of the Learner, and cannot be sent "
            f"{'; '.join(f'{path} ({reason})' for path, reason in list(unsent.items())[:5])}. Make that where it is "
            "first used and leave it out in __getstate__, or build the Learner in a function for launch(function)."
        )
    return _Payload(packed.pickled, order, buffers)


def _gpus(learn: Learner, ranks: int) -> list[int | None]:
    """Return the GPU of each rank, or None on the CPU. The caller stays on the one that its Learner uses."""
    named = getattr(learn.dls, "device", None)
    device = torch.device("cpu" if named is None else named)
    kind = backend().device.type
    if device.type not in ("cpu", kind):
        raise DistributedError(
            f"The loaders are on {device}, but the ranks train on the {kind.upper()}. Call learn.dls.cpu() first."
        )
    if kind != "cuda":
        return [None] * ranks
    own = torch.cuda.current_device() if device.index is None else device.index
    others = [gpu for gpu in range(torch.cuda.device_count()) if gpu != own]
    return [own, *others[: ranks - 1]]


def _send(payload: _Payload, info: RankInfo, gpus: list[int | None], threads: int) -> None:
    """Have the workers load the call. Those that cannot are replaced once: they may have imported an older file."""
    common = worker_environment(), os.getcwd(), payload.pickled, payload.order
    requests = [
        CallRequest(*common, replace(info, rank=rank), gpu, pool.over_gloo, threads) for rank, gpu in enumerate(gpus)
    ]
    while True:
        try:
            are_new = pool.ensure(info.world_size)
            failures = [reply.raised for reply in pool.load(requests[1:], payload.buffers) if reply != READY]
        except BaseException:
            pool.close()
            raise
        if not failures:
            return
        pool.close()
        if are_new:
            raise failures[0].unpack(_load)


def _load(data: bytes) -> Any:
    return pickling.loads(data, backend().device)


def _attempt(ranks: int, call: LearnerCall, caller_only: dict[Callback, str]) -> Any:
    """Send the call, make it on all ranks, and return rank 0's result or raise the first real error."""
    gpus = _gpus(call.learn, ranks)
    threads = max(1, torch.get_num_threads() // ranks)
    own = backend_for(gpus[0], pool.over_gloo)
    with settings.patched_environ(**{settings.SECRET: secrets.token_hex()}), device_and_threads(own, threads):
        payload = _pack(call, caller_only)
        supervisor = Supervisor(pool, own)
        info = RankInfo("nprocs", 0, ranks, LOOPBACK, supervisor.port, launcher_hosts_store=True, one_machine=True)
        _send(payload, info, gpus, threads)
        del payload
        job = TemporaryJob(info, own, supervisor.fail)
        try:
            with (
                forwarding_warnings(supervisor.outcomes, pool.warnings_seen),
                supervisor.watching(),
                forbid_training_changes(call.learn, caller_only),
            ):
                result, error = _run(call, job, supervisor)
        except BaseException:
            pool.close()
            raise
    if supervisor.has_killed:
        pool.close()
    if (cause := _cause(error, supervisor)) is None:
        return result
    if not job.has_joined and pool.has_aborted_nccl and own.group == "nccl" and not supervisor.was_interrupted:
        raise _NcclDidNotStart(str(cause).partition("\n")[0])
    if error is not None and call.learn.opt:
        call.learn.opt.zero_grad()  # they may be of one slice only, and the next fit would add to them
    if supervisor.step_is_in_doubt:
        warnings.warn(
            "NCCL was aborted while the last step was still queued on the GPU, so that step may have used incomplete "
            "gradients. Check learn.validate(), or go back to a checkpoint.",
            stacklevel=1,
        )
    raise shorten_traceback(cause)


def _run(call: LearnerCall, job: TemporaryJob, supervisor: Supervisor) -> tuple[Any, BaseException | None]:
    """Make the call as rank 0, and leave the job with the workers. Returns the result and the exception."""
    result = None
    error = None
    try:
        with supervisor.armed():
            joined = job.join()
            joined.is_announced = pool.is_announced
            result = call.run_on_this_rank()
            pool.is_announced = joined.is_announced
    except BaseException as raised:
        error = raised
    supervisor.end_call(has_failed=error is not None)
    with suppress(RuntimeError):  # the call has raised that error of the device already
        wait_for_device(supervisor.backend)
    if supervisor.has_killed and supervisor.backend.group == "nccl":
        c10d_internals.abort_process_groups()  # to destroy them would wait for the other ranks
    with supervisor.leaving():
        job.leave()
    return result, error


def _cause(own: BaseException | None, supervisor: Supervisor) -> BaseException | None:
    """Return the exception to raise, or None. An error that only follows from another rank's comes last."""
    if supervisor.was_interrupted:
        return own if isinstance(own, KeyboardInterrupt) else KeyboardInterrupt()
    if own is not None and not isinstance(own, KeyboardInterrupt) and not is_lost_connection(own):
        return own
    errors = [outcome.raised.unpack(_load) for outcome in supervisor.outcomes.values() if outcome.raised]
    if first := next((error for error in errors if not is_lost_connection(error)), None):
        return first
    if supervisor.failure and own is not None:
        return DistributedError(f"{supervisor.failure}\n{_NEXT_CALL}")
    return errors[0] if errors else own
