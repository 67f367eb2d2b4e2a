"""Comparing a rank's run with that of one process, up to what rounding explains.

A fixed tolerance would be too wide for a small model and too narrow for a deep one, whose gradients magnify rounding
a thousandfold. So where a narrow one is exceeded, it is widened by what runs with imitated rounding show.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .probe import BatchNotes, Notes
from .sketches import Sketch, distance, norm, relative_distance

PREDICTIONS = "predictions"
LOSS = "training loss"
GRADIENTS = "gradients"
BUFFERS = "buffers"
WEIGHTS = "weights after a step"
METRICS = "metrics"

_NARROWEST = 1e-4  # relative
_NOISE_MARGIN = 4
_SMALL_GRADIENT = 1e-2  # of the largest. A gradient that should be zero is all rounding, and has no scale of its own.
_LAYER_JUMP = 5  # by how much a layer must widen a difference to be named as its cause

Place = tuple[bool, int]  # of a batch: whether it is one of training, and its index
LayerGaps = dict[tuple[str, int], tuple[float, float]]  # of input and output, by a module's name and its nth call


class Measurement(NamedTuple):
    """How far one value is from that of one process."""

    order: tuple[int, ...]  # in which the values are computed; so the least measurement is the first
    rank: int
    kind: str
    name: str
    place: Place | None
    distance: float
    size: float  # of the value in one process
    values: tuple[float, float] | None = None  # of a single number: in one process, and on the ranks
    allowed: float = 0.0  # the largest distance that rounding explains

    @property
    def differs(self) -> bool:
        """Whether rounding does not explain the distance."""
        return self.distance > self.allowed


class Comparison:
    """Compares runs with the `reference` run of one process.

    With `partial_gradients` a rank's optimizer sees only some of them. With `may_skip_steps` it is not always stepped.
    """

    def __init__(self, reference: Notes, rank: int, partial_gradients: bool, may_skip_steps: bool) -> None:
        self._reference = reference
        self._rank = rank
        self._partial_gradients = partial_gradients
        self._may_skip_steps = may_skip_steps
        self._tolerance = max(_NARROWEST, reference.precision / 2)
        self._noise: dict[tuple[str, str], float] = defaultdict(float)

    def allow_for(self, disturbed: Notes) -> None:
        """Widen the tolerances by the differences of a run with imitated rounding."""
        for found in self._measure(disturbed):
            if math.isfinite(found.distance):
                key = found.kind, found.name
                self._noise[key] = max(self._noise[key], found.distance)

    def measure(self, notes: Notes) -> list[Measurement]:
        """All that a run has in common with the reference."""
        return [
            found._replace(allowed=self._tolerance * found.size + _NOISE_MARGIN * self._noise[found.kind, found.name])
            for found in self._measure(notes)
        ]

    def _measure(self, notes: Notes) -> Iterator[Measurement]:
        for position, (place, expected) in enumerate(self._reference.batches.items()):
            if (got := notes.batches.get(place)) is None:
                continue
            smallest = _SMALL_GRADIENT * max(map(norm, (expected.gradients or {}).values()), default=0.0)
            for kind, index, name, one, other in self._pairs(expected, got):
                size = max(norm(one), smallest) if kind == GRADIENTS else norm(one)
                yield self._measurement((position, *index), kind, name, place, one, other)._replace(size=size)
        for column, (name, one) in enumerate(self._reference.metrics.items()):
            other = notes.metrics.get(name, Sketch((), np.zeros(0)))
            yield self._measurement((len(self._reference.batches), column), METRICS, name, None, one, other)

    def _measurement(
        self, order: tuple[int, ...], kind: str, name: str, place: Place | None, one: Sketch, other: Sketch
    ) -> Measurement:
        values = (one.values.item(), other.values.item()) if one.values.size == other.values.size == 1 else None
        return Measurement(order, self._rank, kind, name, place, distance(one, other), norm(one), values)

    def _pairs(
        self, expected: BatchNotes, got: BatchNotes
    ) -> Iterator[tuple[str, tuple[int, int], str, Sketch, Sketch]]:
        for index, (key, whole) in enumerate(expected.predictions.items()):
            # A model may pad its output to the longest row that it sees. The loss shows whether that matters.
            if key in got.predictions and got.predictions[key].row_shape == whole.row_shape:
                yield PREDICTIONS, (0, index), str(key), whole.take(got.rows), got.predictions[key]
        if expected.loss is not None and got.loss is not None and math.isfinite(expected.loss):
            yield LOSS, (1, 0), "", _number(expected.loss), _number(got.loss)
        both_stepped = expected.gradients is not None and got.gradients is not None
        if both_stepped or not self._may_skip_steps:
            theirs, own = expected.gradients or {}, got.gradients or {}
            for index, name in enumerate(reversed({**theirs, **own})):  # in the order of the backward pass
                if name in own or not (self._partial_gradients and both_stepped):
                    like = theirs.get(name) or own[name]
                    zeros = Sketch(like.row_shape, np.zeros_like(like.values))
                    yield GRADIENTS, (2, index), name, theirs.get(name, zeros), own.get(name, zeros)
        for index, (name, whole) in enumerate(expected.buffers.items()):
            # A buffer of another shape has a state for each row.
            if name in got.buffers and got.buffers[name].row_shape == whole.row_shape:
                yield BUFFERS, (3, index), name, whole, got.buffers[name]

    def mixing_layer(self, gaps_by_rank: list[LayerGaps]) -> str | None:
        """The first module whose output differs on some rank, though its input does on none."""
        for call in gaps_by_rank[0]:
            before, after = map(max, zip(*(gaps[call] for gaps in gaps_by_rank if call in gaps)))
            if after > _LAYER_JUMP * max(before, self._tolerance):
                return call[0]
        return None


def layer_gaps(expected: BatchNotes, got: BatchNotes) -> LayerGaps:
    """How far a rank's inputs and outputs of each module are from its rows in one process."""
    gaps = {}
    for call, whole in expected.layers.items():
        if call in got.layers:
            before = relative_distance(whole.inputs, got.layers[call].inputs, got.rows)
            after = relative_distance(whole.outputs, got.layers[call].outputs, got.rows)
            if before is not None and after is not None:
                gaps[call] = before, after
    return gaps


def _number(value: float) -> Sketch:
    return Sketch((), np.array([[value]]))


def compare_weights(checksums_by_rank: list[dict[Place, dict[str, int]]]) -> Iterator[Measurement]:
    """Whether the ranks' copies of each parameter are still the same, bit for bit."""
    for position, (place, names) in enumerate(checksums_by_rank[0].items()):
        for index, name in enumerate(names):
            differs = len({checksums.get(place, {}).get(name) for checksums in checksums_by_rank}) > 1
            yield Measurement((position, 4, index), 0, WEIGHTS, name, place, math.inf if differs else 0.0, 1.0)
