"""Making `%%capture` and `%run` raise the errors of the code that they run. It is loaded by its path, as shell.py is.

IPython only prints such an error and goes on, so a job would succeed without having trained.
"""

import runpy
from typing import Any


def install(ipython: Any) -> None:
    """Wrap the shell's functions that run code for these magics."""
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
