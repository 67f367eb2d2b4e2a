"""Exit handling inside each kernel, so that it ends as a script does. It is loaded by its path, as shell.py is.

ipykernel's own shutdown sometimes hangs between its threads. So the runner has the notebook's exit handlers run as
one more cell, and then kills the kernel.
"""

import atexit
import gc
import logging
import multiprocessing.util
import warnings
import weakref

from IPython.core.interactiveshell import InteractiveShell


def install(ipython: InteractiveShell) -> None:
    """Add `run_exit_handlers` to the shell, and leave it only the handlers that a script would have."""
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
