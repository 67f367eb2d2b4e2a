"""One rank of `launch(fn)`."""

import importlib
import io
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from fastai.callback.schedule import LRFinder
from fastai.learner import Learner

from ...common import ledger, pickling
from ...compat.launch_internals import keeping_history
from ...compat.loop_hooks import hook
from ...errors import PackedError
from ...process.state import process_state
from ...watchdog.stacks import format_error
from ..transfer import unsendable
from ..transfer.caller_settings import get_random_state
from ..transfer.caller_state import unpack
from .cell_output import Frontend

RESULT = "result"  # a named pipe in the call's folder, so that a full disk cannot lose a finished run


class Result(NamedTuple):
    """What rank 0 sends back."""

    data: bytes  # the function's result, pickled
    random_state: tuple[Any, ...]
    warnings: list[str]


def work(folder: Path) -> None:
    """Run the call that lies in `folder`, and leave the result or the exception there."""
    state = process_state()
    try:
        sys.path[:], imports, data = pickle.loads((folder / "call").read_bytes())
        for name in imports:
            importlib.import_module(name)
        caller = unpack(data, state.device, warn=state.is_main)
        del data
        function, args, kwargs, frontend = caller.call
        ledger.attach(folder, state.rank)
        trained = _note_fits()
        with _showing(frontend, folder, state.rank):
            result = function(*args, **kwargs)
        if state.is_main:
            changed = [(name, learn) for name, learn in caller.learners if id(learn.model) in trained]
            (folder / RESULT).write_bytes(pickle.dumps(pack_result(result, changed)))
    except Exception as error:
        raised = replace(PackedError.pack(error, state.rank, pickling.dumps), text=format_error(error))
        draft = folder / f"draft-{os.getpid()}"
        with suppress(OSError):  # on a full disk, the launcher's report has to do
            draft.write_bytes(pickle.dumps(raised))
            draft.rename(folder / f"raised-{state.rank}")
        raise


def _showing(frontend: Frontend | None, folder: Path, rank: int) -> AbstractContextManager[None]:
    if frontend is None:
        return nullcontext()
    from .worker_shell import like_a_cell  # needs IPython, which a caller with a frontend has

    return like_a_cell(frontend, folder, rank)


def _note_fits() -> set[int]:
    """Return a set to which the id of each model is added that is trained from now on."""
    trained: set[int] = set()

    @hook("_with_events")
    def note(original: Callable[..., Any], learn: Learner, body: Any, stage: str, *args: Any, **kwargs: Any) -> Any:
        if stage == "fit" and not any(isinstance(callback, LRFinder) for callback in learn.cbs):
            trained.add(id(learn.model))
        return original(learn, body, stage, *args, **kwargs)

    return trained


def pack_result(result: object, trained: list[tuple[str, Learner]]) -> Result:
    """Pickle all of `result` that can be. The warnings name the rest, and the `trained` Learners that it lacks."""
    file = io.BytesIO()
    sent: dict[int, Any] = {}
    pickler = unsendable.ForgivingPickler(file, on_object=lambda obj: sent.setdefault(id(obj), obj))
    with keeping_history():
        pickler.dump(result)
    paths = unsendable.paths_to(pickler.left_out, {"result": result})
    warnings = [
        f"launch: {path} cannot be sent back ({part.reason}), and is left out. The rest of the result is whole."
        for path, part in dict(zip(paths, pickler.left_out)).items()
    ]
    for name, learn in trained:
        if id(learn.model) not in sent and not pickler.has_any_of(learn.model.parameters()):
            warnings.append(
                f"launch: the function trained a copy of {name} and did not return it, so yours is as it was. Return "
                "the Learner, or train it in place: `with learn.distrib_ctx(nprocs=2):`, without launch."
            )
    return Result(file.getvalue(), get_random_state(), warnings)
