"""The internals of fastai and fastcore that `launch(fn)` uses: how `@patch` stores methods, and Recorder's pickling."""

from collections.abc import Iterator
from contextlib import contextmanager

from fastai.learner import Recorder

_ORIGINAL_PREFIX = "_orig_"


@contextmanager
def keeping_history() -> Iterator[None]:
    """Have a pickled Recorder keep its losses. fastai leaves them out, which suits an export but not a plot."""
    left_out = Recorder._stateattrs
    Recorder._stateattrs = ()
    try:
        yield
    finally:
        Recorder._stateattrs = left_out


def keep_original(cls: type, name: str) -> None:
    """Keep a method that is about to be replaced under the name where `@patch` keeps it."""
    if hasattr(cls, name) and not hasattr(cls, _ORIGINAL_PREFIX + name):
        setattr(cls, _ORIGINAL_PREFIX + name, getattr(cls, name))


def is_kept_original(name: str) -> bool:
    """Whether `name` is one under which `@patch` keeps a method that it has replaced."""
    return name.startswith(_ORIGINAL_PREFIX)


def class_method_parts(value: object) -> list[object]:
    """What a descriptor made by `@patch(cls_method=True)` holds, its function included. Empty for other values."""
    return list(vars(value).values()) if type(value).__name__ == "_clsmethod" else []
