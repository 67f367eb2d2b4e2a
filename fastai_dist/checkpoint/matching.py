"""Deciding whether a stored fit is the one that is about to begin, and explaining the difference if it is not."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
from fastai.learner import Learner

from ..common.compare import Difference
from ..common.wording import abbreviate
from ..compat.patching import patched_attributes
from ..errors import DistributedError
from ..identity import old_formats
from ..identity.comparison import FitDifferences
from ..identity.initial_weights import LearnerTensors, watch_new_layers
from ..identity.labels import explain
from ..identity.record import FitInspector, Record, suggested_lrs
from ..training.session import Session
from .files.reading import Checkpoint
from .history import CallSite, FitHistory, UnfinishedFit

watch_new_layers()  # from the import on, since models are built before there is a callback


def lr_find(original: Callable[..., Any], learn: Learner, *args: Any, **kwargs: Any) -> Any:
    """Call `lr_find` and record its suggestions, so that a rerun which trains at a new suggestion can resume."""
    suggestions = original(learn, *args, **kwargs)
    suggested_lrs[:] = map(float, suggestions or ())
    return suggestions


class FitMatcher:
    """Compares the fit that is about to begin with stored ones. Only rank 0 has one.

    `sketches` are those of the starting weights.
    """

    def __init__(self, session: Session, history: FitHistory, sketches: dict[str, np.ndarray]) -> None:
        self.record: Record = {}  # what the fit's checkpoints hold of it, once it has begun
        self._session = session
        self._history = history
        self._place = CallSite.here()
        self._loss_func = session.learn.loss_func
        self._weights = LearnerTensors(session.learn).local_digest() if history.unfinished else b""
        self._refusals: dict[int, str] = {}
        with self._examining(sketches) as examination:
            self._now = examination

    @contextmanager
    def _examining(self, sketches: dict[str, np.ndarray] | None = None) -> Iterator[FitInspector]:
        session = self._session
        with self._on_host():
            yield FitInspector(
                session.learn, session.job.world_size if session.job else 1, session.options.split_batches, sketches
            )

    def _on_host(self) -> AbstractContextManager[None]:
        """Return a context in which an XLA model is on the host: XLA would compile each operation of the probe."""
        return self._session.placement.whole() if self._session.backend.lazy else nullcontext()

    def matches(self, number: int, checkpoint: Checkpoint | None, is_expected: bool) -> bool:
        """Return whether this is the stored fit `number`, or, without a checkpoint, this run's interrupted fit."""
        history = self._history
        saved = checkpoint.state.get("fit") if checkpoint else history.unfinished and history.unfinished.record
        if saved:
            with self._on_host():
                tolerated = history.tolerated_keys(number, self._weights, self._place)
                if (
                    tolerated
                    and history.unfinished
                    and number == history.unfinished.number
                    and history.unfinished.record_at_exit
                ):
                    tolerated -= self._now.changes_since(history.unfinished.record_at_exit)
                comparison = self._now.compare(saved, tolerated)
        elif checkpoint and (is_expected or number in history.finished):  # it holds too little to be searched for
            comparison = old_formats.compare(checkpoint.state, self._now)
        else:
            return False
        unrestored = history.unrestored if is_expected else ()
        refused = [difference for difference in comparison.refused if difference.key not in unrestored]
        if checkpoint and refused:
            self._refusals[number] = _refusal(checkpoint, refused)
        elif checkpoint:
            self.record = saved or {}
            _warn_of(comparison, checkpoint)
        return not refused

    def refuse(self, number: int) -> None:
        """Raise the error that says how this fit differs from the stored fit `number`."""
        raise DistributedError(self._refusals[number])

    def begin(self, number: int) -> None:
        """Enter the fit in the history under `number`, and warn of any part of it that could not be examined."""
        if not self.record:
            with self._on_host():
                self.record = self._now.record()
        for part, reason in self._now.failures.items():
            warnings.warn(
                f"CheckpointCallback cannot check {part} ({reason}), so it will not notice a change there. If you "
                "make one, give it another folder.",
                stacklevel=1,
            )
        self._history.begin(UnfinishedFit(number, self._place, self.record))

    def record_of_end(self) -> Record:
        """Return a record of the Learner after the fit, for `record_skipped` in a later run."""
        self._history.unrestored = frozenset()
        with self._examining() as now:
            return now.record()

    def record_skipped(self, record_of_end: Record | None) -> None:
        """Record what the skipped fit changed that its checkpoint does not hold, such as a transform's size."""
        self._history.unrestored = frozenset()
        if record_of_end:
            with self._examining() as now:
                self._history.unrestored = now.changes_since(record_of_end)

    def record_interrupted(self) -> None:
        """Record the state in which an exception has left the Learner, since a notebook may fit it again."""
        learn, unfinished = self._session.learn, self._history.unfinished
        assert unfinished is not None
        with patched_attributes(learn, loss_func=self._loss_func):
            unfinished.weights_at_exit = LearnerTensors(learn).local_digest()
            with self._examining() as now:
                unfinished.record_at_exit = now.record()
                unfinished.changed = now.changes_since(self.record)


def _refusal(checkpoint: Checkpoint, refused: list[Difference]) -> str:
    is_data = any(difference.kind in ("items", "order", "size", "loaded") for difference in refused)
    return (
        f"The checkpoint {checkpoint} is from another experiment, and is left as it is. It differs in "
        f"{_listed(refused)}.\nTo resume it, undo the change"
        f"{' (a random split or random data needs set_seed)' if is_data else ''}. To start afresh, give "
        "CheckpointCallback another folder, or delete this one. To train on from its weights, call "
        f"learn.load_checkpoint({str(checkpoint)!r}) first, and use another folder."
    )


def _warn_of(comparison: FitDifferences, checkpoint: Checkpoint) -> None:
    causes = (
        "The fit before it, which this run has skipped, changed that in a way that a checkpoint does not hold",
        "That can come from another machine, another number of ranks or a missing seed",
    )
    for found, cause in zip(comparison, causes):
        if found:
            warnings.warn(
                f"The checkpoint {checkpoint} differs in {_listed(found)}. {cause}, so it is used, but the result is "
                "not that of an unbroken run. If you have changed the experiment, give CheckpointCallback another "
                "folder.",
                stacklevel=1,
            )


def _listed(found: list[Difference]) -> str:
    return abbreviate(map(explain, found), separator="; in ", before_count="; and in ")
