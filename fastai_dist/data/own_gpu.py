"""Keeps a rank's batches on its own GPU, whichever GPU its loaders name."""

import torch
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader


def move_to_own_gpu(dls: DataLoaders, device: torch.device) -> None:
    """Move loaders that name another GPU to `device`, with their batch transforms. Those on the host stay there.

    Loaders name another GPU when they come from an exported file, or when a script says `device="cuda:0"`.
    """
    if device.type != "cuda":
        return
    if _is_another_gpu(getattr(dls, "device", None), device):
        dls.to(device)
    for dl in getattr(dls, "loaders", ()):
        if isinstance(dl, DataLoader) and _is_another_gpu(dl.device, device):
            dl.to(device)


def _is_another_gpu(named: torch.device | str | int | None, own: torch.device) -> bool:
    if named is None:
        return False
    named = torch.device("cuda", named) if isinstance(named, int) else torch.device(named)
    return named.type == "cuda" and named.index not in (None, own.index)
