"""Patches that make a kernel fail and exit as a script does. Kernels load this file by its path."""

import atexit
import gc
import logging
import multiprocessing.util
import runpy
import warnings
import weakref
from typing import Any

from IPython.core.interactiveshell import InteractiveShell


def install(ipython: InteractiveShell) -> None:
    """Patch this kernel's shell."""
    _raise_errors_under_magics(ipython)
    _add_exit_handlers(ipython)


def _raise_errors_under_magics(ipython: Any) -> None:
    """Make `%%capture` and `%run` raise the errors of the code that they run.

    IPython only prints such an error and goes on, so a job would succeed without having trained.
    """
    capture = ipython.find_cell_magic("capture")
    run_file = ipython.safe_execfile

    def capture_and_raise(line: str, cell: str) -> None:
        __tracebackhide__ = True
        capture(line, cell)
        ipython.last_execution_result.raise_error()

    def run_file_and_raise(*args: Any, exit_ignore: bool = False, **options: Any) -> None:
        __tracebackhide__ = True
        try:
            run_file(*args, **{**options, "raise_exceptions": True})
        except SystemExit:
            if not exit_ignore:  # %run -e
                raise

    def run_module_and_raise(name: str, variables: dict[str, Any]) -> None:
        try:
            variables.update(runpy.run_module(name, run_name="__main__", alter_sys=True))
        except SystemExit as ending:
            if ending.code:
                raise

    ipython.register_magic_function(capture_and_raise, "cell", "capture")
    ipython.safe_execfile = run_file_and_raise
    ipython.safe_run_module = run_module_and_raise


def _add_exit_handlers(ipython: InteractiveShell) -> None:
    """Add `run_exit_handlers` to the shell, and keep only the exit handlers that a script would have.

    ipykernel's own shutdown sometimes hangs between its threads (https://github.com/posit-dev/positron/issues/7142
    reports such a hang). So the runner calls this as one more cell, and then kills the kernel.
    """
    # The kernel's own handlers would close the sockets on which it has yet to answer.
    atexit._clear()  # noqa: SLF001
    atexit.register(logging.shutdown)
    atexit.register(weakref.finalize._exitfunc)  # type: ignore[attr-defined]  # noqa: SLF001
    atexit.register(multiprocessing.util._exit_function)  # type: ignore[attr-defined]  # noqa: SLF001
    warnings.filterwarnings("ignore", "To exit: use")  # IPython's answer to sys.exit

    def run_exit_handlers() -> None:
        atexit._run_exitfuncs()  # noqa: SLF001
        ipython.reset(new_session=False)  # which closes, and so flushes, the files that cells left open
        gc.collect()

    ipython.run_exit_handlers = run_exit_handlers  # type: ignore[attr-defined]
