"""The exceptions that this package raises, and the carrying of other exceptions between processes."""

import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import cloudpickle


class DistributedError(RuntimeError):
    """The job cannot go on. The message names the cause and the fix."""


class PeerError(DistributedError):
    """This rank is healthy, but one that it waited for has gone."""


class OutOfStepError(DistributedError):
    """The ranks have reached different collective calls. `calls` holds the name and the value of each rank's."""

    def __init__(self, message: str, calls: tuple[tuple[str, Any], ...] = ()) -> None:
        super().__init__(message)
        self.calls = calls


class RemoteTraceback(Exception):
    """The `__cause__` of an exception that was first raised in another process. It holds that traceback."""


@dataclass
class PackedError:
    """An exception, packed so that it reaches another process even if it cannot be pickled."""

    rank: int
    text: str  # the formatted traceback
    message: str
    whole: bytes | None  # the pickled exception
    kind: bytes | None  # its pickled type

    @classmethod
    def pack(cls, error: BaseException, rank: int, dumps: Callable[[Any], bytes] = cloudpickle.dumps) -> "PackedError":
        """Pack `error`, which was raised on `rank`."""

        def attempt(obj: object) -> bytes | None:
            try:
                return dumps(obj)
            except Exception:
                return None

        text = "".join(traceback.format_exception(error)).rstrip()
        return cls(rank, text, str(error), attempt(error), attempt(type(error)))

    def unpack(self, loads: Callable[[bytes], Any] = cloudpickle.loads) -> BaseException:
        """Rebuild the exception itself if possible, else one of its type with its message."""
        error: BaseException = DistributedError(self.text.splitlines()[-1])
        with suppress(Exception):
            kind = loads(self.kind or b"")
            error = _without_init(kind, self.message)
            whole = loads(self.whole or b"")
            if str(whole) == self.message:
                error = whole
        error.__cause__ = RemoteTraceback(f"raised on rank {self.rank}:\n{self.text}")
        return error


def _without_init(kind: type[BaseException], message: str) -> BaseException:
    """Make an instance of `kind` without calling its `__init__`, which may want arguments that were not kept.

    If that cannot be printed, as with urllib's HTTPError, make one of a subclass that can.
    """
    error = kind.__new__(kind, message)
    with suppress(Exception):
        if str(error) == message and traceback.format_exception_only(error):
            return error
    methods = {"__str__": lambda _: message, "__getattr__": object.__getattribute__, "__module__": kind.__module__}
    return kind.__new__(type(kind.__name__, (kind,), methods), message)


def add_note(error: BaseException, note: str) -> None:
    """Add a line to an exception's message. Python 3.10 has no `add_note`."""
    if len(error.args) == 1 and isinstance(error.args[0], str) and note not in error.args[0]:
        error.args = (f"{error.args[0]}\n{note}",)
