"""The private names of torch that concern the start of a loader's workers."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from ..patching import around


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

    @around(_MultiProcessingDataLoaderIter, "__init__")
    def start_workers(original: Callable[..., None], iterator: _MultiProcessingDataLoaderIter, loader: Any) -> None:
        with starting(loader) as values:
            original(iterator, _Overridden(loader, values) if values else loader)
