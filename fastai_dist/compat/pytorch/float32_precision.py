"""Reading and setting torch's switches for TF32. There is an old set and a new one, which must agree."""

from contextlib import suppress
from operator import attrgetter
from typing import Any

import torch

# The holders of torch's `fp32_precision` switches, under `torch`. Each comes before those that inherit from it.
_PRECISION_HOLDERS = (
    "backends",
    "backends.cudnn",
    "backends.cudnn.conv",
    "backends.cudnn.rnn",
    "backends.cuda.matmul",
    "backends.mkldnn.conv",
    "backends.mkldnn.rnn",
    "backends.mkldnn.matmul",
)


def get_float32_precision() -> dict[str, Any]:
    """Return torch's TF32 switches, old and new. An old one that a new one contradicts cannot be read."""
    switches = {name: attrgetter(name)(torch).fp32_precision for name in _PRECISION_HOLDERS}
    with suppress(RuntimeError):
        switches["matmul_precision"] = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        switches["cudnn_allow_tf32"] = torch.backends.cudnn.allow_tf32
    return switches


def set_float32_precision(switches: dict[str, Any]) -> None:
    """Set the switches that differ from `switches`, so that old and new are mixed only if they are mixed there."""
    own = get_float32_precision()
    if switches.get("matmul_precision") not in (None, own.get("matmul_precision")):
        torch.set_float32_matmul_precision(switches["matmul_precision"])
    if switches.get("cudnn_allow_tf32") not in (None, own.get("cudnn_allow_tf32")):
        torch.backends.cudnn.allow_tf32 = switches["cudnn_allow_tf32"]
    for name in _PRECISION_HOLDERS:
        holder = attrgetter(name)(torch)
        if holder.fp32_precision != switches[name]:
            holder.fp32_precision = switches[name]
