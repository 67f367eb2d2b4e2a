"""The private names of torch-xla that the XLA back end uses. Importing this module imports torch-xla."""

import torch_xla
from torch_xla._internal import pjrt, tpu


def runtime_is_initialized() -> bool:
    """Return whether the XLA runtime has started. Any public question about it would start it."""
    return bool(torch_xla._XLAC._xla_runtime_is_initialized())


def initialize_multiprocess(local_rank: int, local_world_size: int) -> None:
    """Start the runtime as one of a machine's processes, as `torch_xla.launch` does in each of its own."""
    pjrt.initialize_multiprocess(local_rank, local_world_size)


def tpu_processes_expected() -> int:
    """Return how many processes the TPU runtime waits for here, one for each chip in use. Does not start it."""
    return int(tpu.num_local_processes())
