"""One rank of `launch(fn)`."""

import importlib
import os
import pickle
from pathlib import Path

from ..compat.launch_internals import keeping_history
from ..errors import DistributedError, Raised
from ..process import pickling
from ..process.state import process_state
from .caller_state import unpack


def work(folder: Path) -> None:
    """Run the call that lies in `folder`, and leave the result or the exception there."""
    state = process_state()
    try:
        imports, data = pickle.loads((folder / "call").read_bytes())
        for name in imports:
            importlib.import_module(name)
        function, args = unpack(data, state.device, warn=state.is_main)
        del data
        result = function(*args)
        if state.is_main:
            (folder / "result").write_bytes(_dumps(result))
    except Exception as error:
        draft = folder / f"draft-{os.getpid()}"
        draft.write_bytes(pickle.dumps(Raised.pack(error, state.rank, pickling.dumps)))
        draft.rename(folder / f"raised-{state.rank}")
        raise


def _dumps(result: object) -> bytes:
    try:
        with keeping_history():
            return pickling.dumps(result)
    except Exception as error:
        raise DistributedError(
            f"launch: the function's result cannot be sent back ({type(error).__name__}: {error}). "
            "Return something that can be pickled, or save it to a file."
        ) from None
