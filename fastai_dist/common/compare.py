"""Comparing two descriptions of an object: those of two ranks, of two runs, or of a caller and its worker."""

import math
from itertools import zip_longest
from typing import Any, NamedTuple

Description = dict[str, Any]  # the values are numbers, text, None, or lists of those


class Difference(NamedTuple):
    """A key that has different values in two descriptions."""

    key: str
    expected: Any = None
    found: Any = None
    detail: str = ""  # for a message to show in place of the two values

    @property
    def kind(self) -> str:
        """The key up to its first slash: "size" for "size/training"."""
        return self.key.partition("/")[0]

    def first_mismatch(self, rtol: float = 1e-5, atol: float = 1e-30) -> tuple[Any, Any]:
        """Return the two values or, if they are lists, their first entries that differ."""
        if not (isinstance(self.expected, list) and isinstance(self.found, list)):
            return self.expected, self.found
        pairs = zip_longest(self.expected, self.found, fillvalue="nothing more")
        return next(pair for pair in pairs if not _is_close(*pair, rtol, atol))


def differences(expected: Description, found: Description, rtol: float = 1e-5, atol: float = 1e-30) -> list[Difference]:
    """Compare the keys that both descriptions have. Floats need only be close, and NaN equals NaN.

    So a part that may be absent, such as a callback, must also be listed under a key that is always there.
    """
    common = (key for key in found if key in expected)
    unequal = (key for key in common if not _is_close(expected[key], found[key], rtol, atol))
    return [Difference(key, expected[key], found[key]) for key in unequal]


def _is_close(one: Any, other: Any, rtol: float, atol: float) -> bool:
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(_is_close(a, b, rtol, atol) for a, b in zip(one, other))
    if isinstance(one, int | float) and isinstance(other, int | float) and float in (type(one), type(other)):
        return math.isclose(one, other, rel_tol=rtol, abs_tol=atol) or (math.isnan(one) and math.isnan(other))
    return bool(one == other)
