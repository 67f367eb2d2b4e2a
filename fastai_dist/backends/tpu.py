"""Counts a machine's TPU chips, with no need for torch-xla."""

from pathlib import Path

_GOOGLE_VENDOR_ID = "0x1ae0"
_TPU_DEVICE_IDS = {"0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}


def tpu_chips() -> int:
    """Return how many TPU chips are on the PCI bus. Claims none of them."""
    return sum(_is_tpu(device) for device in Path("/sys/bus/pci/devices").glob("*"))


def _is_tpu(pci_device: Path) -> bool:
    if (pci_device / "vendor").read_text().strip() != _GOOGLE_VENDOR_ID:
        return False
    return (pci_device / "device").read_text().strip() in _TPU_DEVICE_IDS
