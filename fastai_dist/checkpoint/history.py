"""The fits that a script or a notebook has run in one folder, which tell which stored fit the next one may be.

A "run" is one execution of a script, or one notebook kernel with all its cells.
"""

import linecache
import sys
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..common.user_code import is_user_module
from .files.best_models import BestModelCopies
from .files.frozen import FrozenWeightsTracker


class CallSite(NamedTuple):
    """Where the user's code called `fit`."""

    statement: tuple[int, str]  # the number and the text of the user's line
    cell: int  # which execution of a notebook's cell; 0 in a script

    @classmethod
    def here(cls) -> "CallSite":
        """Return the call site of the fit that is running."""
        frame = sys._getframe()  # noqa: SLF001
        while frame.f_back and not is_user_module(frame.f_globals.get("__name__")):
            frame = frame.f_back
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        text = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        return cls((frame.f_lineno, text), getattr(shell, "execution_count", 0))


@dataclass
class UnfinishedFit:
    """A fit that began in this run, and is still running or was interrupted."""

    number: int
    place: CallSite
    record: dict[str, Any]  # identifies the fit until it has a checkpoint
    weights_at_exit: bytes = b""  # a digest, to recognise the same Learner when the cell is run again
    record_at_exit: dict[str, Any] = field(default_factory=dict)  # to detect edits to that Learner since then
    changed: frozenset[str] = frozenset()  # the keys of the record in which training has changed that Learner


@dataclass
class FitHistory:
    """What this run knows about a checkpoint folder. Rank 0 keeps it from one fit to the next."""

    finished: dict[int, CallSite] = field(default_factory=dict)  # the fits that it has trained or loaded, in that order
    unfinished: UnfinishedFit | None = None
    may_repeat: bool = False  # its last fit was interrupted or refused, so the cell may be run again from its top
    unrestored: frozenset[str] = frozenset()  # keys that the last fit would have changed, had it not been skipped
    frozen: FrozenWeightsTracker = field(default_factory=FrozenWeightsTracker)
    best: BestModelCopies = field(default_factory=BestModelCopies)

    def upcoming(self, stored: list[int]) -> list[int]:
        """Return the stored fits that this run has yet to reach. While there are any, no new fit may begin."""
        return [number for number in stored if number > max(self.finished, default=0)]

    def candidates(self, stored: list[int]) -> list[int]:
        """Return the numbers that the next fit may have, likeliest first. Finished fits count only if `may_repeat`."""
        unfinished = [self.unfinished.number] if self.unfinished else []
        repeated = [number for number in reversed(self.finished) if self.may_repeat and number in stored]
        passed_over = [number for number in stored if number not in self.finished]
        return list(dict.fromkeys([*unfinished, *repeated, *self.upcoming(stored), *passed_over]))

    def tolerated_keys(self, number: int, weights: bytes, place: CallSite) -> frozenset[str]:
        """Return the keys of the record in which the Learner may differ from the stored fit `number`.

        There are some only if a notebook cell was interrupted and is now run again with the same, partly trained
        Learner.
        """
        unfinished = self.unfinished
        if unfinished is None or unfinished.weights_at_exit != weights:
            return frozenset()
        is_earlier_in_cell = self.finished.get(number) == (place.statement, unfinished.place.cell)
        return unfinished.changed | {"start"} if number == unfinished.number or is_earlier_in_cell else frozenset()

    def begin(self, fit: UnfinishedFit) -> None:
        """Record that a fit begins. If it had already finished in this run, forget it and the later ones."""
        numbers = list(self.finished)
        for number in numbers[numbers.index(fit.number) :] if fit.number in numbers else ():
            del self.finished[number]
        self.unfinished = fit

    def finish(self) -> None:
        """Record that the current fit has finished."""
        assert self.unfinished is not None
        self.finished[self.unfinished.number] = self.unfinished.place
        self.unfinished = None
        self.may_repeat = False
