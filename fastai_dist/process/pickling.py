"""Pickling users' objects, with their lambdas and GPU tensors, for another process of the same job."""

import importlib
import io
import marshal
import pickle
import sys
import types
from collections.abc import Callable
from functools import reduce
from typing import Any

import cloudpickle
import torch

_device = torch.device("cpu")  # of the process that is loading


def _from_main(name: str) -> Any:
    return reduce(getattr, name.split("."), sys.modules["__main__"])


def _own_device(index: Any) -> torch.device:
    return _device if _device.type == "cuda" else torch.device("cuda", index)


def _is_in_main(obj: Any) -> bool:
    try:
        return _from_main(obj.__qualname__) is obj
    except AttributeError:
        return False


def _is_module_wrapper(obj: object) -> bool:
    """Whether it is an imported module with a class of its own, as `torch.backends` is. cloudpickle refuses those."""
    kind = type(obj)
    if kind is types.ModuleType or not issubclass(kind, types.ModuleType):
        return False
    return sys.modules.get(getattr(obj, "__name__", "")) is obj


def dumps(obj: Any, receiver_has: Callable[[Any], bool] = _is_in_main) -> bytes:
    """Like cloudpickle, but what the receiver's `__main__` has too goes by name, so that `isinstance` holds there."""

    class Pickler(cloudpickle.Pickler):
        """cloudpickle's pickler, with rules for `__main__`, CUDA devices, modules and code objects."""

        def reducer_override(self, obj: Any) -> Any:
            if isinstance(obj, type | types.FunctionType) and obj.__module__ == "__main__" and receiver_has(obj):
                return _from_main, (obj.__qualname__,)
            if isinstance(obj, torch.device) and obj.type == "cuda":
                return _own_device, (obj.index,)
            if _is_module_wrapper(obj):
                return importlib.import_module, (obj.__name__,)
            if isinstance(obj, types.CodeType):  # cloudpickle drops the file name, and with it a traceback's lines
                return marshal.loads, (marshal.dumps(obj),)
            return super().reducer_override(obj)

    module = types.SimpleNamespace(Pickler=Pickler, __name__=__name__)
    buffer = io.BytesIO()
    torch.save(obj, buffer, pickle_module=module, pickle_protocol=pickle.HIGHEST_PROTOCOL)
    return buffer.getvalue()


def loads(data: bytes, device: torch.device) -> Any:
    """Unpickle what `dumps` made. What was on the sender's GPU arrives on `device`; the rest stays on the host."""
    global _device
    _device = device

    def place(storage: Any, location: str) -> Any:
        return storage.to(device=device) if location.startswith("cuda") and device.type == "cuda" else None

    return torch.load(io.BytesIO(data), map_location=place, weights_only=False)
