"""Back ends hold all that is particular to a kind of device. Each is imported only when it is chosen.

To add a device, subclass `base.Backend` in a file of its own, and name it in `choose` and in `settings.DEVICES`.

May import `compat`, `settings` and `errors`.
"""

from functools import cache
from typing import TYPE_CHECKING

from .. import settings
from .tpu import tpu_chips

if TYPE_CHECKING:  # the CLI imports this package, and must not wait for torch
    from .base import Backend

__all__ = ["choose", "device_kind", "tpu_chips", "usable"]


def device_kind() -> str:
    """Return "cpu", "cuda" or "xla": the user's choice, else the best here. Leaves CUDA uninitialised."""
    import torch

    if asked := settings.device():
        return asked
    if torch.cuda.device_count():
        return "cuda"
    return "xla" if tpu_chips() else "cpu"


def choose() -> "Backend":
    """Make the back end for this process. It takes no device until `claim` is called."""
    kind = device_kind()
    if kind == "xla":
        from .xla import XlaBackend

        return XlaBackend()
    if kind == "cuda":
        from .cuda import CudaBackend

        return CudaBackend()
    from .cpu import CpuBackend

    return CpuBackend()


@cache
def usable(chosen: "Backend") -> "Backend":
    """For a single process: return `chosen` or, like fastai, the CPU if torch cannot use the GPU that it sees.

    This opens the driver, after which a fork cannot use CUDA. So it must not be called on import.
    """
    from .cpu import CpuBackend

    return chosen if settings.device() or chosen.is_usable() else CpuBackend()
