"""Which simulated card a tensor is on, and which cards this process has used.

A location is a card's index, `HOST` or `UNDECIDED`. It belongs to the storage, so that views share it.
"""

import itertools
import os
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch.multiprocessing.reductions import StorageWeakRef

HOST = -1
UNDECIDED = -2  # made inside C++, which was told "cpu": it takes the location of the first tensor that it meets
CPU = torch.device("cpu")
WRAPPERS = {"DTensor": "_local_tensor", "AsyncCollectiveTensor": "elem"}  # and where each keeps its data


@dataclass
class Machine:
    """The simulated hardware, and this process's use of it."""

    present: list[int] | None = None  # the machine's own numbers for the cards that this process may open
    lazy_nccl: bool = False
    noise: float = 0.0
    current: int = 0
    initialized_in: int | None = None  # a process id
    used: set[int] = field(default_factory=set)


machine = Machine()
_thread = threading.local()
# By the storage's address, which the weak reference keeps from being reused. An attribute on the storage would not do:
# in torch 2.9, Python's garbage collector may clear those.
_locations: dict[int, tuple[int, StorageWeakRef]] = {}
_placements = itertools.count(1)


def is_simulated():
    """Whether this process has simulated GPUs."""
    return machine.present is not None


def is_tracing():
    """Whether torch.compile is at work. It sees the tensors as C++ does, on the CPU, and is told of no GPU."""
    return torch._guards.CompileContext.try_get() is not None


def cards_used():
    """The indices of the cards, simulated or real, that this process has put something on."""
    if is_simulated():
        return set(machine.used)
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return {index for index in range(count) if torch.cuda.max_memory_allocated(index)}


def visible():
    """The machine's numbers for cuda:0, cuda:1 and so on. An empty CUDA_VISIBLE_DEVICES hides only real cards."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not chosen:
        return machine.present
    return [machine.present[int(index)] for index in chosen.split(",") if 0 <= int(index) < len(machine.present)]


def initialize():
    """Start CUDA in this process, which a forked child of one that has done so cannot."""
    if machine.initialized_in not in (None, os.getpid()):
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
    machine.initialized_in = os.getpid()


def use(index):
    """Note that this process has a context on a card."""
    initialize()
    if index not in machine.used and index >= len(visible()):
        raise RuntimeError("CUDA error: invalid device ordinal")
    machine.used.add(index)


def storage_of(tensor):
    """The storage that holds a tensor's data; None if it has none, as a sparse tensor does."""
    while type(tensor).__name__ in WRAPPERS:
        tensor = getattr(tensor, WRAPPERS[type(tensor).__name__])
    with torch._C.DisableTorchFunction():
        try:
            return torch._C.TensorBase.untyped_storage(tensor)
        except (RuntimeError, NotImplementedError):
            return None


def storage_location(storage):
    entry = None if storage is None else _locations.get(storage._cdata)
    return HOST if entry is None else entry[0]


def location_of(tensor):
    return storage_location(storage_of(tensor))


def place_storage(storage, location):
    if location >= 0:
        use(location)
    if storage._cdata not in _locations and next(_placements) % 4096 == 0:
        for address, (_, reference) in list(_locations.items()):
            if reference.expired():
                _locations.pop(address, None)
    _locations[storage._cdata] = location, StorageWeakRef(storage)
    return storage


def place(tensor, location):
    """Declare that a tensor's data is at `location`, and return the tensor."""
    storage = storage_of(tensor)
    if storage is not None and storage.device.type != "meta":
        place_storage(storage, location)
    return tensor


def resolve(device):
    """The location that a `device` argument means; None for one that is not simulated, such as meta."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda":
        return machine.current if device.index is None else device.index
    return HOST if device.type == "cpu" else None


@contextmanager
def unobserved():
    """Run the simulator's own operations, which are neither checked nor counted."""
    before = is_observed()
    _thread.observed = False
    try:
        yield
    finally:
        _thread.observed = before


def is_observed():
    return getattr(_thread, "observed", True)
