"""The caller's handles on its workers: starting them, sending them a call, and ending them."""

import atexit
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

from .. import settings
from ..errors import DistributedError
from ..launchers.ranks.exits import signal_name
from ..launchers.transfer.caller_settings import import_path, worker_environment
from .channel import CallRequest, Channel
from .output import WorkerOutput

_START_UP_SECONDS = 120.0  # on top of the timeout, for a worker to import fastai
# The thread ends a worker whose caller dies during the import: nothing is ever written to that pipe.
_MAIN = """
import os, sys, threading
lifeline, channel, *sys.path = sys.argv[1:]
threading.Thread(target=lambda: (os.read(int(lifeline), 1), os._exit(1)), daemon=True).start()
from fastai_dist.live.worker import serve
serve(int(channel))
"""


class WorkerLost(DistributedError):
    """A worker has died, or does not answer."""


class Worker:
    """One worker process. It has a session of its own, so an interrupt from Jupyter or a terminal does not reach it."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        ours, theirs = socket.socketpair()
        lifeline, self._lifeline = os.pipe()
        with theirs, open(lifeline, "rb"):
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", _MAIN, str(lifeline), str(theirs.fileno()), *import_path()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=(lifeline, theirs.fileno()),
                env={**worker_environment(), "MPLBACKEND": "agg"},
                start_new_session=True,
            )
        self.channel = Channel(ours)
        assert self.process.stdout and self.process.stderr
        self.output = WorkerOutput(rank, self.process.stdout.fileno(), self.process.stderr.fileno())

    @property
    def sources(self) -> list[socket.socket | int]:
        """What to wait on for a message or for output."""
        return [self.channel.socket, *self.output.pipes]

    def send(self, message: object) -> None:
        """Send a message. If that fails, `receive` says why."""
        with suppress(OSError):
            self.channel.send(message)

    def receive(self, seconds: float) -> Any:
        """Wait for a message, showing output meanwhile. Raises `WorkerLost` after `seconds`, or if the worker dies."""
        deadline = time.monotonic() + seconds
        while not self.channel.has_message() and self.process.poll() is None:
            if time.monotonic() > deadline:
                raise WorkerLost(
                    f"The worker of rank {self.rank} has not answered for {seconds:.0f} s. If that wait is normal, "
                    f"raise {settings.TIMEOUT}."
                )
            wait(self.sources, 0.2)
            self.output.read()
        with suppress(EOFError, OSError):
            if self.channel.has_message():
                message = self.channel.receive()
                self.output.read()
                self.output.hidden_lines.clear()
                return message
        raise WorkerLost(self.describe_death())

    def describe_death(self) -> str:
        """Return a message that says how the process has ended, with its last lines that were not shown."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(2)
        self.output.read()
        code = self.process.returncode
        how = "has closed its connection" if code is None else f"exited with code {code}"
        if code is not None and code < 0:
            hint = " (is the machine out of memory?)" if code == -signal.SIGKILL else ""
            how = f"was killed by {signal_name(-code)}{hint}"
        return "\n".join([f"The worker of rank {self.rank} {how}.", *self.output.hidden_lines])

    def kill(self) -> None:
        """Kill the process and its loaders' workers, which hold its sockets open."""
        with suppress(OSError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def close(self) -> None:
        """Kill the process, and close its socket and pipes."""
        self.kill()
        with suppress(subprocess.TimeoutExpired):  # one that is stuck in a driver cannot be killed
            self.process.wait(5)
        for file in (self.channel.socket, self.process.stdout, self.process.stderr):
            assert file is not None
            file.close()
        os.close(self._lifeline)


class Pool:
    """The workers of this process, and what they have in common from one call to the next."""

    def __init__(self) -> None:
        self.workers: list[Worker] = []
        self.bytes_sent = 0
        self.warnings_seen: set[str] = set()
        self.is_announced = False
        self.has_aborted_nccl = False
        self.over_gloo = False  # NCCL could not start again after that
        self._started_with: object = None
        self._pid = os.getpid()
        atexit.register(self.close)

    def ensure(self, ranks: int) -> bool:
        """Start a worker for each rank above 0, unless the present ones will do. Return whether they are new."""
        gpus = {name: value for name, value in os.environ.items() if name.endswith("_VISIBLE_DEVICES")}
        wanted = ranks, gpus, os.getpid()
        if wanted == self._started_with and all(worker.process.poll() is None for worker in self.workers):
            return False
        self.close()
        self._pid = os.getpid()
        self.workers = [Worker(rank) for rank in range(1, ranks)]
        for worker in self.workers:
            worker.receive(settings.timeout() + _START_UP_SECONDS)
        self._started_with = wanted
        self.is_announced = False
        return True

    def load(self, requests: list[CallRequest], buffers: dict[bytes, memoryview]) -> list[Any]:
        """Send each worker its request, and the buffers that it lacks. Returns their replies."""
        seconds = settings.timeout()
        for worker, request in zip(self.workers, requests):
            worker.channel.socket.settimeout(seconds)
            worker.send(request)
            missing = worker.receive(seconds)
            with suppress(OSError):
                for key in missing:
                    worker.channel.socket.sendall(buffers[key])
            self.bytes_sent += len(request.pickled.data) + sum(len(buffers[key]) for key in missing)
        return [worker.receive(seconds + _START_UP_SECONDS) for worker in self.workers]

    def close(self) -> None:
        """End the workers. A forked child only forgets its parent's."""
        workers = self.workers
        self.workers = []
        self._started_with = None
        for worker in workers if os.getpid() == self._pid else ():
            worker.close()
