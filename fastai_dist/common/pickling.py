"""Pickling users' objects, with their lambdas and GPU tensors, for another process of the same job."""

import ctypes
import functools
import importlib
import io
import marshal
import mmap
import pickle
import sys
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import IO, Any

import cloudpickle
import numpy as np
import torch
from plum import Function
from torch.serialization import default_restore_location, location_tag
from torch.storage import TypedStorage, UntypedStorage

from ..compat.pickling_internals import address_of, reduce_dispatcher, typed, untyped

_LONG = 1 << 10  # strings from this length go out of band, as arrays do
_LARGE = 1 << 20  # tensors from this size use a buffer that came out of band, and not a copy of it
_CACHED_FUNCTION = type(functools.cache(id))
_device = torch.device("cpu")  # of the process that is loading


def _from_main(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), sys.modules["__main__"])


def _own_device(index: int) -> torch.device:
    return _device if _device.type == "cuda" else torch.device("cuda", index)


def _is_in_main(obj: Any) -> bool:
    try:
        return _from_main(obj.__qualname__) is obj
    except AttributeError:
        return False


def _is_module_wrapper(obj: object) -> bool:
    """Return whether `obj` is an imported module with a class of its own, as `torch.backends` is.

    cloudpickle refuses those: https://github.com/cloudpipe/cloudpickle/issues/405
    """
    kind = type(obj)
    if kind is types.ModuleType or not issubclass(kind, types.ModuleType):
        return False
    return sys.modules.get(getattr(obj, "__name__", "")) is obj


@dataclass
class _StorageBuffer:
    """Pickles a storage once, however many tensors view it, as a buffer that may travel out of band."""

    storage: UntypedStorage

    def __reduce__(self) -> tuple[Any, ...]:
        on_host = self.storage if location_tag(self.storage) == "cpu" else self.storage.to(device=torch.device("cpu"))
        # `Tensor.numpy` would make the storage refuse to be resized from then on.
        view: Any = (ctypes.c_char * on_host.nbytes()).from_address(on_host.data_ptr())
        view.owner = on_host
        return _load_storage, (pickle.PickleBuffer(view), location_tag(self.storage))


def _load_storage(buffer: Any, location: str) -> UntypedStorage:
    storage = torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage() if len(buffer) else UntypedStorage()
    if location.startswith("cuda") and _device.type == "cuda":
        return storage.to(device=_device)
    if location != "cpu":
        return default_restore_location(storage, location)
    return storage.clone() if isinstance(buffer, bytearray) or len(buffer) < _LARGE else storage


def _reduce_memmap(array: "np.memmap[Any, Any]") -> Any:
    """Pickle a memory-mapped array by the name of its file, which may be larger than memory."""
    whole = array
    while isinstance(whole.base, np.memmap):
        whole = whole.base
    if not isinstance(whole.base, mmap.mmap) or whole.filename is None or whole.mode == "c":
        return NotImplemented
    start = array.ctypes.data - whole.ctypes.data
    mode = "r" if whole.mode == "r" else "r+"
    return _load_memmap, (whole.filename, mode, whole.offset, array.shape, array.dtype, start, array.strides)


def _load_memmap(file: str, mode: Any, offset: int, shape: Any, dtype: Any, start: int, strides: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(file, np.uint8, mode, offset), start, strides)


def _cached(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)


class Pickler(cloudpickle.Pickler):
    """cloudpickle's pickler, with rules for `__main__`, tensors, CUDA devices, modules and code objects.

    A class or function of `__main__` for which `receiver_has` is true is pickled by name, so that `isinstance` holds in
    the receiver. Pass a `buffer_callback` only for a receiver on this machine: as in `pickle`, it is offered the memory
    of tensors, arrays and long strings.
    """

    def __init__(
        self,
        file: IO[bytes],
        receiver_has: Callable[[Any], bool] = _is_in_main,
        buffer_callback: Callable[[pickle.PickleBuffer], Any] | None = None,
    ) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL, buffer_callback)
        self._receiver_has = receiver_has
        self._is_local = buffer_callback is not None
        self._storages: dict[int, _StorageBuffer] = {}

    def has_any_of(self, tensors: Iterable[torch.Tensor]) -> bool:
        """Return whether the values of any of these tensors have been pickled."""
        return any(address_of(tensor.untyped_storage()) in self._storages for tensor in tensors)

    def persistent_id(self, obj: Any) -> Any:
        kind = type(obj)
        if (kind is str or kind is bytes) and len(obj) >= _LONG and self._is_local:
            return kind is str, pickle.PickleBuffer(obj.encode(errors="surrogatepass") if kind is str else obj)
        return None

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, TypedStorage | UntypedStorage):
            storage = self._storages.setdefault(address_of(untyped(obj)), _StorageBuffer(untyped(obj)))
            return typed, (storage, getattr(obj, "dtype", torch.uint8))
        if isinstance(obj, type | types.FunctionType) and obj.__module__ == "__main__" and self._receiver_has(obj):
            return _from_main, (obj.__qualname__,)
        if isinstance(obj, torch.device) and obj.type == "cuda":
            return _own_device, (obj.index,)
        if _is_module_wrapper(obj):
            return importlib.import_module, (obj.__name__,)
        if isinstance(obj, types.CodeType):  # cloudpickle drops the file name, and with it a traceback's lines
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, _CACHED_FUNCTION) and obj.__module__ == "__main__":
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        if isinstance(obj, np.memmap) and self._is_local:
            return _reduce_memmap(obj)
        if type(obj) is Function:
            return reduce_dispatcher(obj)
        return super().reducer_override(obj)


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, saved: Any) -> str | bytes:
        is_text, buffer = saved
        return str(buffer, errors="surrogatepass") if is_text else bytes(buffer)


def dumps(obj: object) -> bytes:
    """Pickle `obj` for a process that has the same `__main__`."""
    file = io.BytesIO()
    Pickler(file).dump(obj)
    return file.getvalue()


def loads(data: bytes, device: torch.device, buffers: Iterable[Any] = ()) -> Any:
    """Unpickle what `Pickler` made. What was on the sender's GPU arrives on `device`; the rest stays on the host."""
    global _device
    _device = device
    return _Unpickler(io.BytesIO(data), buffers=buffers).load()
