"""The private names of torch that concern the start of a loader's workers."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter


class _Overridden:
    """A view of a loader in which some attributes have other values."""

    def __init__(self, loader: Any, values: dict[str, Any]) -> None:
        vars(self).update(values, _loader=loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def wrap_worker_start(starting: Callable[[Any], AbstractContextManager[dict[str, Any]]]) -> None:
    """Start the workers of every loader, torch's or fastai's, inside `starting(loader)`, for the life of the process.

    That context gives the values to use in place of the loader's own attributes. The loader is not changed.
    """
    original = _MultiProcessingDataLoaderIter.__init__

    @wraps(original)
    def start_workers(iterator: _MultiProcessingDataLoaderIter, loader: Any) -> None:
        with starting(loader) as values:
            original(iterator, _Overridden(loader, values) if values else loader)

    _MultiProcessingDataLoaderIter.__init__ = start_workers  # type: ignore[method-assign, assignment]
