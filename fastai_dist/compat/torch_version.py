"""The newest torch on which this package, with the private names that it uses, has been tested."""

import warnings

import torch

NEWEST_TESTED = (2, 14)


def warn_if_untested() -> None:
    """Warn if the installed torch has a later minor version than `NEWEST_TESTED`."""
    major, minor = (int(part) for part in torch.__version__.split(".")[:2])
    if (major, minor) <= NEWEST_TESTED:
        return
    newest = ".".join(map(str, NEWEST_TESTED))
    warnings.warn(
        f"fastai_dist has been tested up to torch {newest}, and this is torch {torch.__version__}. It uses some of "
        f"torch's private names. Run `fastai-dist doctor` to check it, or install 'torch=={newest}.*'.",
        stacklevel=2,
    )
