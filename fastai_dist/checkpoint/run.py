"""`Run`: what a script or a notebook has done in one folder so far, and so which stored fit its next one may be."""

import linecache
import sys
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..common.user_code import is_user_module
from .files.best_models import BestModels
from .files.frozen import FrozenWeights


class Place(NamedTuple):
    """Where a fit was called."""

    statement: tuple[int, str]  # the number and the text of the user's line
    cell: int  # which execution of a notebook's cell; 0 in a script

    @classmethod
    def here(cls) -> "Place":
        """The place of the fit that is running."""
        frame: Any = sys._getframe()  # noqa: SLF001
        while frame.f_back and not is_user_module(frame.f_globals.get("__name__")):
            frame = frame.f_back
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        text = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        return cls((frame.f_lineno, text), getattr(shell, "execution_count", 0))


@dataclass
class Unfinished:
    """A fit that has begun in this run, and has not come to its end."""

    number: int
    place: Place
    record: dict[str, Any]  # for as long as it has no checkpoint
    left_weights: bytes = b""  # a digest, by which its Learner is known when the cell is run again
    left_record: dict[str, Any] = field(default_factory=dict)  # and by which edits since then are known
    changed: frozenset[str] = frozenset()  # the keys of the record in which training has changed that Learner


@dataclass
class Run:
    """Kept in rank 0's ledger."""

    finished: dict[int, Place] = field(default_factory=dict)  # the fits that it has trained or loaded, in that order
    unfinished: Unfinished | None = None
    may_repeat: bool = False  # its last fit was interrupted or refused, so the cell may be run again from its top
    unrestored: frozenset[str] = frozenset()  # the keys in which skipping the last fit is not like running it
    frozen: FrozenWeights = field(default_factory=FrozenWeights)
    best: BestModels = field(default_factory=BestModels)

    def ahead(self, stored: list[int]) -> list[int]:
        """The stored fits that are yet to come. If there are any, the next fit must be one of the stored ones."""
        return [number for number in stored if number > max(self.finished, default=0)]

    def candidates(self, stored: list[int]) -> list[int]:
        """The fits that the next one may be, the likeliest first. It is never one that this run has just finished."""
        unfinished = [self.unfinished.number] if self.unfinished else []
        repeated = [number for number in reversed(self.finished) if self.may_repeat and number in stored]
        passed_over = [number for number in stored if number not in self.finished]
        return list(dict.fromkeys([*unfinished, *repeated, *self.ahead(stored), *passed_over]))

    def excuses(self, number: int, weights: bytes, place: Place) -> frozenset[str]:
        """The keys in which a Learner may differ from that fit's, because an interrupted cell has trained it."""
        unfinished = self.unfinished
        if unfinished is None or unfinished.left_weights != weights:
            return frozenset()
        is_earlier_in_cell = self.finished.get(number) == (place.statement, unfinished.place.cell)
        return unfinished.changed | {"start"} if number == unfinished.number or is_earlier_in_cell else frozenset()

    def begin(self, fit: Unfinished) -> None:
        """Note that a fit begins. If it is one that had finished, those after it are to come again."""
        numbers = list(self.finished)
        for number in numbers[numbers.index(fit.number) :] if fit.number in numbers else ():
            del self.finished[number]
        self.unfinished = fit

    def finish(self) -> None:
        """Note that the fit has come to its end."""
        assert self.unfinished is not None
        self.finished[self.unfinished.number] = self.unfinished.place
        self.unfinished = None
        self.may_repeat = False
