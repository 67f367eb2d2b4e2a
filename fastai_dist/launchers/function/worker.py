"""One rank of `launch(fn)`: it loads the call, runs the function, and sends back the result or the exception."""

import io
import pickle
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from fastai.callback.schedule import LRFinder
from fastai.learner import Learner

from ...common import ledger
from ...common.replacing import replacing
from ...compat.launch_internals import keeping_history
from ...compat.loop_hooks import hook
from ...process import rng
from ...process.state import process_state
from ..transfer import drift, unsendable
from ..transfer.caller_state import CallerState, PickledCall, pack_error
from .cell_output import Frontend

CALL = "call"  # the file in the call's folder that holds the `PickledCall`
RESULT = "result"  # a named pipe in the call's folder, so that a full disk cannot lose a finished run


class LaunchResult(NamedTuple):
    """What rank 0 sends back."""

    data: bytes  # the function's result, pickled
    random_state: rng.State
    warnings: list[str]


def work(folder: Path) -> None:
    """Run the call that is stored in `folder`, and leave the result or the exception there."""
    state = process_state()
    try:
        caller = _load_call(folder, state.device)
        if state.is_main:
            _warn_of_drift(caller)
        function, args, kwargs, frontend = caller.call
        ledger.attach(folder, state.rank)
        trained = _record_trained_models()
        with _output_context(frontend, folder, state.rank):
            result = function(*args, **kwargs)
        if state.is_main:
            changed = [(name, learn) for name, learn in caller.learners if id(learn.model) in trained]
            (folder / RESULT).write_bytes(pickle.dumps(pack_result(result, changed)))
    except Exception as error:
        # On a full disk, the launcher's report has to do.
        with suppress(OSError), replacing(folder / f"raised-{state.rank}") as temporary:
            temporary.write_bytes(pickle.dumps(pack_error(error, state.rank)))
        raise


def _load_call(folder: Path, device: torch.device) -> CallerState:
    pickled: PickledCall = pickle.loads((folder / CALL).read_bytes())
    return pickled.load(device, ExitStack())  # nothing is undone: the process ends with the call


def _warn_of_drift(caller: CallerState) -> None:
    if names := drift.differences(caller.modules):
        text = (
            f"launch: {', '.join(names)} changed in the calling session (or on disk) after the import, so the "
            "workers have another value. Make the change inside the function, or restart the kernel."
        )
        warnings.warn_explicit(text, UserWarning, "fastai_dist", 0)


def _output_context(frontend: Frontend | None, folder: Path, rank: int) -> AbstractContextManager[None]:
    if frontend is None:
        return nullcontext()
    from .worker_shell import cell_context  # needs IPython, which a caller with a frontend has

    return cell_context(frontend, folder, rank)


def _record_trained_models() -> set[int]:
    """Return a set to which the id of each model is added that is trained from now on."""
    trained: set[int] = set()

    @hook("_with_events")
    def record(
        original: Callable[..., Any], learn: Learner, body: object, stage: str, *args: Any, **kwargs: Any
    ) -> Any:
        if stage == "fit" and not any(isinstance(callback, LRFinder) for callback in learn.cbs):
            trained.add(id(learn.model))
        return original(learn, body, stage, *args, **kwargs)

    return trained


def pack_result(result: object, trained: list[tuple[str, Learner]]) -> LaunchResult:
    """Pickle all of `result` that can be, with a warning for each part that is left out.

    `trained` has the caller's Learners that the function has fitted. Each one missing from `result` gets a warning too.
    """
    file = io.BytesIO()
    sent: dict[int, object] = {}
    pickler = unsendable.ForgivingPickler(file, on_object=lambda obj: sent.setdefault(id(obj), obj))
    with keeping_history():
        pickler.dump(result)
    paths = unsendable.paths_to(pickler.left_out, {"result": result})
    messages = [
        f"launch: {path} cannot be sent back ({part.reason}), and is left out. The rest of the result is whole."
        for path, part in dict(zip(paths, pickler.left_out)).items()
    ]
    for name, learn in trained:
        if id(learn.model) not in sent and not pickler.has_any_of(learn.model.parameters()):
            messages.append(
                f"launch: the function trained a copy of {name} and did not return it, so yours is as it was. Return "
                "the Learner, or train it in place: `with learn.distrib_ctx(nprocs=2):`, without launch."
            )
    return LaunchResult(file.getvalue(), rng.get_state(), messages)
