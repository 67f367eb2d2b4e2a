"""One rank of `launch(fn)`."""

import importlib
import os
import pickle
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

from ..compat.launch_internals import keeping_history
from ..errors import DistributedError, Raised
from ..process import pickling
from ..process.stacks import format_error
from ..process.state import process_state
from .caller_state import get_random_state, unpack
from .cell_output import Frontend


def work(folder: Path) -> None:
    """Run the call that lies in `folder`, and leave the result or the exception there."""
    state = process_state()
    try:
        imports, data = pickle.loads((folder / "call").read_bytes())
        for name in imports:
            importlib.import_module(name)
        function, args, kwargs, frontend = unpack(data, state.device, warn=state.is_main)
        del data
        with _showing(frontend, folder, state.rank):
            result = function(*args, **kwargs)
        if state.is_main:
            (folder / "result").write_bytes(_dumps((result, get_random_state())))
    except Exception as error:
        raised = replace(Raised.pack(error, state.rank, pickling.dumps), text=format_error(error))
        draft = folder / f"draft-{os.getpid()}"
        draft.write_bytes(pickle.dumps(raised))
        draft.rename(folder / f"raised-{state.rank}")
        raise


def _showing(frontend: Frontend | None, folder: Path, rank: int) -> AbstractContextManager[None]:
    if frontend is None:
        return nullcontext()
    from .notebook.worker_shell import like_a_cell  # needs IPython, which a caller with a frontend has

    return like_a_cell(frontend, folder, rank)


def _dumps(result: object) -> bytes:
    try:
        with keeping_history():
            return pickling.dumps(result)
    except Exception as error:
        raise DistributedError(
            f"launch: the function's result cannot be sent back ({type(error).__name__}: {error}). "
            "Return something that can be pickled, or save it to a file."
        ) from None
