"""Giving the launcher's terminal to a rank that stops in pdb. Kernels load this file by its path, without the package.

Every rank inherits two descriptors from the launcher: its terminal, and a lock file that lets one rank at a time have
a prompt. The lock is held only at the prompt, so a rank that steps into a collective does not keep the others from it.
"""

import atexit
import inspect
import os
import pdb
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from types import FrameType
from typing import Any

_DESCRIPTORS = "_FASTAI_DIST_TERMINAL"
_STEP_SECONDS = 0.5  # a rank that stops again within this time keeps the terminal


def share_terminal() -> None:
    """In the launcher: if standard input is a terminal, let the ranks inherit it."""
    import termios  # Windows has none, and must be able to import this file

    os.environ.pop(_DESCRIPTORS, None)
    if not os.isatty(0):
        return
    with tempfile.TemporaryFile() as file:
        lock = os.dup(file.fileno())
    terminal = os.dup(0)
    for descriptor in (terminal, lock):
        os.set_inheritable(descriptor, True)
    os.environ[_DESCRIPTORS] = f"{terminal} {lock}"
    launcher = os.getpid()
    modes = termios.tcgetattr(terminal)

    @atexit.register
    def restore_modes() -> None:
        """A rank that is killed at its prompt leaves the terminal without echo."""
        with suppress(OSError, termios.error):
            if os.getpid() == launcher and os.fstat(lock).st_size:
                termios.tcsetattr(terminal, termios.TCSANOW, modes)


def shared_descriptors() -> list[int]:
    """Return the descriptors of the launcher's terminal and of the lock file. Empty if it has no terminal."""
    return [int(number) for number in os.environ.get(_DESCRIPTORS, "").split()]


def install() -> None:
    """In a rank: wrap pdb, which `breakpoint`, `set_trace`, `post_mortem` and ipdb all go through."""
    rank = os.environ["RANK"]
    if "debugpy" in getattr(sys.breakpointhook, "__module__", ""):  # a kernel's, which needs an editor to be attached
        sys.breakpointhook = sys.__breakpointhook__
    if descriptors := shared_descriptors():
        _prompt_on_terminal(rank, *descriptors)
    else:
        _refuse_breakpoints(rank)


def _refuse_breakpoints(rank: str) -> None:
    set_trace = pdb.Pdb.set_trace

    def refuse(self: pdb.Pdb, frame: FrameType | None = None, **options: Any) -> None:
        if self.use_rawinput:
            raise RuntimeError(
                f"Rank {rank} reached a breakpoint, but the job has no terminal. Start it from a terminal with "
                "`fastai-dist launch`, or set PYTHONBREAKPOINT=0 to skip calls of breakpoint()."
            )
        set_trace(self, frame or sys._getframe(1), **options)  # noqa: SLF001 - a debugger with streams of its own

    pdb.Pdb.set_trace = refuse  # type: ignore[assignment]


def _prompt_on_terminal(rank: str, terminal: int, lock: int) -> None:
    interaction = pdb.Pdb.interaction

    def interact(self: pdb.Pdb, *args: Any) -> None:
        if not self.use_rawinput:  # a debugger with streams of its own
            return interaction(self, *args)
        before = {name: getattr(self, name) for name in ("prompt", "stdin", "stdout", "use_rawinput")}
        with _prompt_lock(lock), _standard_streams_on(terminal):
            self.prompt = f"[rank {rank}] {self.prompt}"
            self.stdin = sys.stdin
            self.stdout = sys.stdout
            self.use_rawinput = inspect.isbuiltin(input)  # a kernel's `input` would ask a browser
            self.nosigint = True  # type: ignore[attr-defined]  # after `continue`, Ctrl-C ends the job as usual
            try:
                return interaction(self, *args)
            finally:
                vars(self).update(before)

    pdb.Pdb.interaction = interact  # type: ignore[assignment]


@contextmanager
def _prompt_lock(lock: int) -> Iterator[None]:
    """Hold the lock on the terminal. The file has the last holder's process id, who may take it again first."""
    import fcntl

    own = b"%10d" % os.getpid()
    while True:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        if os.pread(lock, len(own), 0) == own or abs(time.time() - os.fstat(lock).st_mtime) > _STEP_SECONDS:
            break
        fcntl.lockf(lock, fcntl.LOCK_UN)
        time.sleep(0.1)
    os.pwrite(lock, own, 0)
    try:
        yield
    finally:
        os.pwrite(lock, own, 0)
        fcntl.lockf(lock, fcntl.LOCK_UN)


@contextmanager
def _standard_streams_on(terminal: int) -> Iterator[None]:
    """Connect the descriptors 0 to 2, which readline uses, and Python's streams to the terminal."""
    sys.stdout.flush()
    sys.stderr.flush()
    time.sleep(0.1)  # for the launcher to show what was printed before the prompt
    with ExitStack() as stack:
        for descriptor in (0, 1, 2):
            saved = os.dup(descriptor)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, descriptor)
            os.dup2(terminal, descriptor)
        stack.callback(setattr, sys, "stdin", sys.stdin)
        sys.stdin = stack.enter_context(open(0, closefd=False))
        screen = stack.enter_context(open(1, "w", buffering=1, errors="backslashreplace", closefd=False))
        with redirect_stdout(screen), redirect_stderr(screen):
            yield
