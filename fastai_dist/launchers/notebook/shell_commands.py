"""Running a notebook's shell commands once on each machine, while its other ranks wait.

Kernels load this file by its path, and it talks through files: `!pip install` may come before this package's import.
"""

import importlib
import os
import pickle
import re
import sys
import time
import zlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

_CELL_MAGICS = ("bash", "sh", "script", "writefile", "file")
_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK")


class ShellCommands:
    """Wraps a kernel's shell commands. The machine's first rank runs each, and another only if the first did not."""

    def __init__(self, ipython: InteractiveShell, folder: str) -> None:
        self._ipython = ipython
        self._folder = Path(folder)
        self._rank = int(os.environ["LOCAL_RANK"])
        self._ranks = int(os.environ["LOCAL_WORLD_SIZE"])
        self._visits: Counter[tuple[int, int]] = Counter()

    def install(self) -> None:
        """Wrap IPython's functions for `!command` and for cell magics."""
        # These two get the command after {variables} have been filled in. %pip and %conda come through the first.
        for name, function in (("ipykernel.zmqshell", "system"), ("IPython.core.interactiveshell", "getoutput")):
            module = importlib.import_module(name)
            setattr(module, function, self._run_once(getattr(module, function)))
        self._run_cell_magic = self._ipython.run_cell_magic
        self._ipython.run_cell_magic = self._cell_magic  # type: ignore[method-assign]

    def _run_once(self, run: Callable[[str], Any]) -> Callable[[str], Any]:
        return lambda command: self._once(command, lambda: run(command))

    def _cell_magic(self, name: str, line: str, cell: str) -> Any:
        __tracebackhide__ = True
        if name not in _CELL_MAGICS:
            return self._run_cell_magic(name, line, cell)
        variables = self._ipython.user_ns

        def run() -> dict[str, Any]:
            self._run_cell_magic(name, line, cell)
            kept = [] if "--bg" in line else re.findall(r"--(?:out|err)[ =](\w+)", line)
            return {variable: variables[variable] for variable in kept}

        variables.update(self._once(f"{name} {self._ipython.var_expand(line)}\n{cell}", run))
        return None

    def _cell_of(self, rank: int) -> int:
        """Return how many cells `rank` has begun, which its runner stores as the size of a file."""
        try:
            return (self._folder / f"cell-{rank}").stat().st_size
        except FileNotFoundError:
            return 0

    def _own_cell(self) -> int:
        """Return the number of this rank's cell. If the file was deleted, wait for the runner to make it again."""
        while not (cell := self._cell_of(self._rank)):
            time.sleep(0.02)
        return cell

    def _call_id(self) -> str:
        """Return a name for this command that all ranks agree on, even if only some took an earlier branch."""
        frame = sys._getframe()  # noqa: SLF001
        while frame.f_back and frame.f_globals is not self._ipython.user_global_ns:
            frame = frame.f_back
        site = self._own_cell(), zlib.crc32(f"{frame.f_code.co_name}:{frame.f_lineno}".encode())
        self._visits[site] += 1
        return f"{site[0]}-{site[1]}-{self._visits[site]}"

    def _once(self, command: str, run: Callable[[], Any]) -> Any:
        """Run `command` on the machine's first rank, and return that result on each rank that has the same one."""
        cell = self._own_cell()
        path = self._folder / f"command-{self._call_id()}"
        if self._rank == 0:
            _wait(lambda: all(self._cell_of(rank) >= cell for rank in range(self._ranks)))
            result, error = _attempt(run)
            path.with_suffix(".draft").write_bytes(pickle.dumps((command, result, error)))
            path.with_suffix(".draft").rename(path)
        else:
            _wait(lambda: path.exists() or self._cell_of(0) > cell)
            theirs, result, error = pickle.loads(path.read_bytes()) if path.exists() else (None, None, None)
            if theirs != command:
                result, error = _attempt(run)
        importlib.invalidate_caches()  # the command may have installed something
        if error:
            raise error
        return result


def _attempt(run: Callable[[], Any]) -> tuple[Any, Exception | None]:
    """Run a command, and return its result or its error. It sees no RANK, so its scripts do not join the job."""
    hidden = {name: os.environ.pop(name) for name in _RANK_VARIABLES if name in os.environ}
    try:
        return run(), None
    except Exception as error:
        return None, error
    finally:
        os.environ.update(hidden)


def _wait(done: Callable[[], bool]) -> None:
    while not done():
        time.sleep(0.02)
