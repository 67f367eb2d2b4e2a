"""The fork server: a process that starts the ranks, and kills them and their children when the launcher exits.

It is forked before the launcher has any thread or socket, so a rank forked from it is clean, after a restart too.
"""

import ctypes
import io
import multiprocessing
import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import Any, NoReturn

import psutil

from ...errors import DistributedError
from ..ranks.program import Program
from .preload import Preloaded

FORWARDED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
_KILL_SECONDS = 10.0  # a process that is stuck in a driver cannot be killed
_CLEAN_UP_SECONDS = 5.0
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


class ForkServer:
    """The launcher's handle on the fork server. In a rank, the constructor runs the program and raises SystemExit."""

    def __init__(self, program: Program, preloaded: Preloaded, scratch: Path) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        sys.stdout.flush()
        sys.stderr.flush()
        self._pid = os.fork()
        if self._pid == 0:
            self._connection.close()
            _serve(theirs, [scratch, *(Path(folder.name) for folder in preloaded.folders)])
            _become_rank(program, preloaded, scratch)
        theirs.close()

    def start(self, rank: int, env: dict[str, str], stdout: int, stderr: int) -> int:
        """Start a rank with these variables added and these descriptors, and return its process id."""
        with suppress(OSError):
            self._connection.send(("start", (rank, env)))
            for descriptor in (stdout, stderr):
                send_handle(self._connection, descriptor, self._pid)
        return int(self._reply())

    def send_signal(self, number: int) -> None:
        """Send a signal to every rank."""
        self._request("signal", number)

    def exits(self) -> dict[int, int]:
        """Return the exit codes by rank, earliest first. A rank that a signal killed has minus its number."""
        return dict(self._request("exits"))

    def clear(self) -> None:
        """Kill whatever still runs, and forget the ranks."""
        self._request("clear")

    def close(self) -> None:
        """End the fork server, which first kills whatever still runs."""
        self._connection.close()
        os.waitpid(self._pid, 0)

    def _request(self, command: str, argument: Any = None) -> Any:
        with suppress(OSError):
            self._connection.send((command, argument))
        return self._reply()

    def _reply(self) -> Any:
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            raise DistributedError("The process that starts the ranks was killed, and they with it.") from None


def _serve(connection: Connection, folders: list[Path]) -> None:
    """Run the launcher's commands, and delete `folders` at the end. Returns only in a new rank."""
    os.setsid()
    signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED_SIGNALS)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # so that what a dead rank leaves behind can still be found
    running: dict[int, int] = {}  # process id: rank
    exits: dict[int, int] = {}
    argument: Any
    with suppress(EOFError, OSError):
        while True:
            command, argument = connection.recv() if connection.poll(0.01) else (None, None)
            _reap(running, exits)
            if command == "start":
                rank, env = argument
                outputs = recv_handle(connection), recv_handle(connection)
                if (pid := os.fork()) == 0:
                    connection.close()
                    _set_up_rank(env, outputs)
                    return
                running[pid] = rank
                for descriptor in outputs:
                    os.close(descriptor)
                connection.send(pid)
            elif command:
                if command == "signal":
                    _signal(running, argument)
                elif command == "clear":
                    _kill_all(running)
                    exits.clear()
                connection.send(exits)
    _kill_all(running)
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _signal(running: dict[int, int], number: int) -> None:
    # An interrupt goes to a rank's children too, as from a terminal. Other signals ask the rank to save, and for
    # that it needs its loader's workers.
    for pid in running:
        with suppress(OSError):
            (os.killpg if number == signal.SIGINT else os.kill)(pid, number)


def _reap(running: dict[int, int], exits: dict[int, int]) -> None:
    """Move the ranks that have ended from `running` to `exits`."""
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] in running:
                exits[running.pop(ended[0])] = os.waitstatus_to_exitcode(ended[1])


def _kill_all(running: dict[int, int]) -> None:
    """Kill and reap every descendant. The cleanup helpers first get `_CLEAN_UP_SECONDS` to finish."""
    start = time.monotonic()
    while (left := psutil.Process().children(recursive=True)) and time.monotonic() - start < _KILL_SECONDS:
        for process in left:
            with suppress(psutil.Error):
                if not _is_cleanup_helper(process) or time.monotonic() - start > _CLEAN_UP_SECONDS:
                    process.kill()
        time.sleep(0.01)
        _reap(running, {})
    running.clear()


def _is_cleanup_helper(process: psutil.Process) -> bool:
    """Return whether this is a helper that deletes the files of dead processes from /dev/shm, and then exits."""
    return any(word in " ".join(process.cmdline()) for word in ("torch_shm_manager", "resource_tracker"))


def _set_up_rank(env: dict[str, str], outputs: tuple[int, int]) -> None:
    """Give a new rank its own session, its variables, its standard streams and the usual signal handling."""
    os.setsid()
    die_with_parent()
    os.environ.update(env)
    redirections = {1: outputs[0], 2: outputs[1]}
    if env["RANK"] != "0":
        redirections[0] = os.open(os.devnull, os.O_RDONLY)
    for standard, descriptor in redirections.items():
        os.dup2(descriptor, standard)
        os.close(descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, FORWARDED_SIGNALS)


def _become_rank(program: Program, preloaded: Preloaded, scratch: Path) -> NoReturn:
    if not preloaded.forkable:
        program.run_in_new_interpreter()
    preloaded.after_fork(scratch)
    _reopen("stdout")
    _reopen("stderr")
    program.run()


def _reopen(name: str) -> None:
    """Reopen a standard stream. If the launcher's was a file, its object would try to seek in the rank's pipe."""
    old = getattr(sys, name)
    old.reconfigure(line_buffering=True)  # a preloaded library may hold it
    binary = open(old.fileno(), "wb", buffering=0 if old.write_through else -1, closefd=False)  # noqa: SIM115
    new = io.TextIOWrapper(binary, old.encoding, old.errors, line_buffering=True, write_through=old.write_through)
    setattr(sys, name, new)
    setattr(sys, f"__{name}__", new)


def die_with_parent() -> None:
    """Have Linux kill this process when the thread that started it ends."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)
