"""A worker's main loop: it takes one call after another from the process that started it, and sleeps in between."""

import gc
import os
import signal
import socket
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, suppress

import matplotlib.pyplot as plt
import numpy as np
import torch

from ..backends.base import Backend
from ..common.digest import digest_bytes
from ..errors import DistributedError
from ..launchers.local.fork_server import die_with_parent
from ..launchers.transfer import drift
from ..launchers.transfer.caller_state import pack_error
from ..process.temporary import TemporaryJob
from .call import LearnerCall, backend_for, device_and_threads, wait_for_device
from .channel import LEAVE, READY, CallOutcome, CallRequest, Channel
from .stopping import Stopper


class _BufferCache:
    """The tensors, arrays and long strings of the last call, by digest. The next call's copy is built on them."""

    def __init__(self) -> None:
        self._cached: dict[bytes, np.ndarray] = {}

    def fetch(self, channel: Channel, wanted: list[tuple[bytes, int]]) -> Iterator[np.ndarray]:
        """Return the `wanted` buffers in order, receiving the missing ones from the caller. Drop all others."""
        sizes = dict(wanted)
        self._cached = {key: buffer for key, buffer in self._cached.items() if key in sizes}
        missing = [key for key in sizes if key not in self._cached]
        channel.send(missing)
        self._cached.update((key, channel.receive_buffer(sizes[key])) for key in missing)
        # Two tensors that are equal now may not share their memory.
        last = {key: index for index, (key, _) in enumerate(wanted)}
        return (self._cached[key] if last[key] == i else self._cached[key].copy() for i, (key, _) in enumerate(wanted))

    def refresh(self) -> None:
        """Compute the digests again, since the call may have written to the buffers."""
        self._cached = {digest_bytes(buffer): buffer for buffer in self._cached.values()}


class _WorkerStopper(Stopper):
    def __init__(self, backend: Backend, channel: Channel) -> None:
        super().__init__(backend)
        self._channel = channel

    def after_batch(self) -> None:
        if self._channel.has_message():
            self.stop_at = self._channel.receive()


def serve(descriptor: int) -> None:
    """Serve the caller at the other end of this socket, for as long as it lives."""
    die_with_parent()
    signal.signal(signal.SIGINT, lambda *_: None)  # one that was meant to end a call may come after it
    os.set_inheritable(descriptor, False)
    channel = Channel(socket.socket(fileno=descriptor))
    buffers = _BufferCache()
    gc.collect()
    gc.freeze()  # which makes the collection after each call quick
    with suppress(EOFError, ConnectionError):
        channel.send(READY)
        while True:
            _serve_call(channel, channel.receive(), buffers)
            _free_memory()
            buffers.refresh()


def _serve_call(channel: Channel, request: CallRequest, buffers: _BufferCache) -> None:
    os.environ.clear()
    os.environ.update(request.environment)
    os.chdir(request.folder)
    fetched = buffers.fetch(channel, request.buffers)
    with ExitStack() as stack:
        shown = stack.enter_context(warnings.catch_warnings(record=True))
        try:
            backend = backend_for(request.gpu, request.over_gloo)
            stack.enter_context(device_and_threads(backend, request.threads))
            call = _load(request, fetched, backend.device, stack)
        except Exception as error:
            channel.send(CallOutcome(pack_error(error, request.info.rank)))
            return
        shown.clear()  # the caller has had those of the imports
        stopper = _WorkerStopper(backend, channel)
        stack.enter_context(stopper.installed())
        job = TemporaryJob(request.info, backend, on_failure=lambda _: None)  # the caller decides what is done
        channel.send(READY)
        outcome = _run(call, job, stopper)
        sys.stdout.flush()
        sys.stderr.flush()
        channel.send(outcome._replace(warnings=tuple(dict.fromkeys(str(warning.message) for warning in shown))))
        while channel.receive() != LEAVE:
            pass  # a position to stop at, which came too late
        job.leave()
        channel.send(LEAVE)


def _load(request: CallRequest, buffers: Iterator[np.ndarray], device: torch.device, undo: ExitStack) -> LearnerCall:
    """Unpickle the call, and make this process like the caller until `undo` closes."""
    state = request.pickled.load(device, undo, buffers)
    if names := drift.differences(state.modules, adopt_constants=True):
        raise DistributedError(
            f"{', '.join(names)} in the calling process is not what its file now holds, so the workers would run "
            "other code. Reload the module (importlib.reload, or %autoreload), or restart the kernel."
        )
    warnings.filterwarnings("ignore", "FigureCanvasAgg is non-interactive")
    # torch gives these once in a process, and the caller has had its turn, perhaps before the call.
    warnings.filterwarnings("ignore", ".*will be suppressed for the rest of this program")
    call: LearnerCall = state.call[0]
    undo.enter_context(call.worker_context())
    return call


def _run(call: LearnerCall, job: TemporaryJob, stopper: Stopper) -> CallOutcome:
    try:
        with stopper.armed():
            job.join()
            call.run_on_this_rank()
    except KeyboardInterrupt:
        pass  # the caller has stopped it
    except BaseException as error:
        # It cannot wait for its GPU first: that may be waiting for the ranks that this message is to stop.
        return CallOutcome(pack_error(error, job.info.rank))
    wait_for_device(stopper.backend)
    return CallOutcome()


def _free_memory() -> None:
    plt.close("all")
    if "torch._dynamo" in sys.modules:  # each copy of a model would count towards the limit on recompiling
        torch.compiler.reset()
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
