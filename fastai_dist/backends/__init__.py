"""Back ends hold all that is particular to a kind of device. Each is imported only when it is chosen."""

from pathlib import Path
from typing import TYPE_CHECKING

from .. import settings

if TYPE_CHECKING:
    from .base import Backend

_GOOGLE = "0x1ae0"
_TPU_CHIPS = {"0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}


def tpu_chips() -> int:
    """How many TPU chips are on the PCI bus. Needs no torch-xla, and claims no chip."""
    return sum(
        (card / "vendor").read_text().strip() == _GOOGLE and (card / "device").read_text().strip() in _TPU_CHIPS
        for card in Path("/sys/bus/pci/devices").glob("*")
    )


def device_kind() -> str:
    """The user's choice, else the best that this machine has. Leaves CUDA uninitialised."""
    import torch

    return settings.device() or ("cuda" if torch.cuda.device_count() else "xla" if tpu_chips() else "cpu")


def choose() -> "Backend":
    """The back end for this process. It takes no device until `claim` is called."""
    kind = device_kind()
    if kind == "xla":
        from .xla import XlaBackend

        return XlaBackend()
    from .c10d import CpuBackend, CudaBackend

    return CudaBackend() if kind == "cuda" else CpuBackend()
