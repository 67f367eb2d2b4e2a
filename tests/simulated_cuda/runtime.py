"""Stand-ins for `torch.cuda`: devices, streams, events, the random generator and autocast."""

import gc
import os
import time
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch

from . import cards
from .cards import machine
from .stream import host_wait, work_queue

NAME = "Simulated GPU"
_seeds: dict[int, int] = {}  # by card. The numbers themselves come from the host's generator.


class Event:
    """A point in the card's queue."""

    def __init__(self, enable_timing=False, **kwargs):
        self._is_timed = enable_timing
        self._position = 0
        self._time = 0.0

    def record(self, stream=None):
        self._stamp()
        if self._is_timed and work_queue.is_busy():
            work_queue.put(self._stamp)
        self._position = work_queue.queued

    def _stamp(self):
        self._time = time.perf_counter()

    def query(self):
        return work_queue.finished >= self._position

    def synchronize(self):
        host_wait("synchronize", self._position)

    def wait(self, stream=None):
        """There is one queue, so it is in order already."""

    def elapsed_time(self, end):
        if not (self._is_timed and end._is_timed and self.query() and end.query()):
            raise RuntimeError("Both events must be timed and completed before calculating elapsed time.")
        return 1000 * (end._time - self._time)


class Stream(nullcontext):
    """Every stream is the card's one queue."""

    stream_id, device_index, device_type = 0, 0, 0

    def __init__(self, *args, **kwargs):
        super().__init__(self)

    def record_event(self, event=None):
        event = event or Event()
        event.record()
        return event

    def query(self):
        return not work_queue.is_busy()

    def is_capturing(self):
        return False

    def synchronize(self):
        host_wait("synchronize")

    def wait_stream(self, other):
        """There is one queue, so it is in order already."""

    wait_event = wait_stream


def _index(device):
    return machine.current if device is None else cards.resolve(device)


def _is_available():
    return bool(cards.visible()) and not cards.is_tracing()


def _current_device():
    cards.initialize()
    return machine.current


def _set_device(device):
    cards.use(_index(device))
    machine.current = _index(device)


@contextmanager
def _device(device):
    before = machine.current
    if _index(device) >= 0:
        _set_device(device)
    try:
        yield
    finally:
        machine.current = before


def _properties(device=None):
    cards.initialize()
    uuid = f"simulated-{cards.visible()[_index(device)]}"
    return SimpleNamespace(name=NAME, uuid=uuid, total_memory=16 << 30, major=7, minor=5, multi_processor_count=40)


def _memory_allocated(device=None):
    """The bytes of the card's tensors that Python can reach, garbage that has not been collected included."""
    storages = (cards.storage_of(found) for found in gc.get_objects() if issubclass(type(found), torch.Tensor))
    distinct = {id(storage): storage for storage in storages if cards.storage_location(storage) == _index(device)}
    return sum(storage.nbytes() for storage in distinct.values())


def _manual_seed(seed):
    _seeds[machine.current] = seed % 2**62


def _manual_seed_all(seed):
    _seeds.update(dict.fromkeys(range(len(cards.visible())), seed % 2**62))


def _get_rng_state(device=None):
    return torch.tensor([_seeds.get(_index(device), 0)]).view(torch.uint8)


def _set_rng_state(state, device=None):
    _seeds[_index(device)] = int(state.view(torch.int64))


def _autocast_on_the_cpu():
    """CUDA's autocast becomes the CPU's, with CUDA's default type. Their lists of operations differ a little."""
    initialize = torch.amp.autocast.__init__
    is_enabled = torch.is_autocast_enabled
    get_dtype = torch.get_autocast_dtype

    def as_cpu(device_type):
        return "cpu" if device_type == "cuda" and not cards.is_tracing() else device_type

    def initialize_for_cpu(self, device_type, dtype=None, *args, **kwargs):
        if device_type == "cuda" and dtype is None:
            dtype = torch.float16
        initialize(self, as_cpu(device_type), dtype, *args, **kwargs)

    torch.amp.autocast.__init__ = initialize_for_cpu
    torch.is_autocast_enabled = lambda device_type="cuda": is_enabled(as_cpu(device_type))
    torch.get_autocast_dtype = lambda device_type: get_dtype(as_cpu(device_type))


def install():
    torch.backends.cudnn.is_acceptable = lambda tensor: False  # an RNN then keeps its weights as they are
    vars(torch.cuda).update(
        is_available=_is_available,
        device_count=lambda: len(cards.visible()),
        init=cards.initialize,
        is_initialized=lambda: machine.initialized_in == os.getpid(),
        current_device=_current_device,
        set_device=_set_device,
        device=_device,
        get_device_properties=_properties,
        get_device_name=lambda device=None: NAME,
        get_device_capability=lambda device=None: (7, 5),
        is_bf16_supported=lambda including_emulation=True: True,
        manual_seed=_manual_seed,
        manual_seed_all=_manual_seed_all,
        get_rng_state=_get_rng_state,
        set_rng_state=_set_rng_state,
        get_rng_state_all=lambda: [],
        set_rng_state_all=lambda states: None,
        Event=Event,
        Stream=Stream,
        stream=lambda stream: Stream(),
        current_stream=lambda device=None: Stream(),
        default_stream=lambda device=None: Stream(),
        synchronize=lambda device=None: host_wait("synchronize"),
        is_current_stream_capturing=lambda: False,
        empty_cache=lambda: None,
        memory_allocated=_memory_allocated,
        max_memory_allocated=_memory_allocated,  # no peak is kept
        memory_reserved=_memory_allocated,
    )
    vars(torch.accelerator).update(
        current_device_index=_current_device,
        set_device_index=lambda index: None,
        current_stream=lambda device=None: Stream(),
    )
    _autocast_on_the_cpu()
