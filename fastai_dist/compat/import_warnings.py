"""Hides a warning that importing fastai causes, and that its users can do nothing about."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def without_jit_deprecation() -> Iterator[None]:
    """Hide torch's deprecation of `torch.jit.script`, which `fastai.layers` calls as it is imported.

    The user's own filters come first. `catch_warnings` is not used: it would drop the filters that the imports add.
    """
    before = list(warnings.filters)
    warnings.filterwarnings("ignore", "`torch.jit.script` is (deprecated|not supported)", FutureWarning, append=True)
    added = [entry for entry in warnings.filters if entry not in before]
    try:
        yield
    finally:
        for entry in added:
            with suppress(ValueError):
                warnings.filters.remove(entry)  # type: ignore[attr-defined]
