"""What Python sees of a tensor on a simulated card: its device, moves, the factory functions and serialization."""

import sys

import torch
from torch import Tensor, UntypedStorage
from torch._C import TensorBase
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import _disable_current_modes

from . import cards
from .cards import CPU, HOST, UNDECIDED, location_of, place, resolve, storage_location, unobserved
from .stream import host_wait, work_queue

_FACTORIES = "zeros ones empty full tensor as_tensor arange linspace rand randn randint randperm eye".split()  # noqa: SIM905
_FACTORIES += ["empty_strided", "scalar_tensor"]
_LIKE_FACTORIES = ["zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like"]
_NEW_FACTORIES = ["new_zeros", "new_ones", "new_empty", "new_full", "new_tensor"]
_FROM_HOST_DATA = ("tensor", "as_tensor", "new_tensor")


class _Move(torch.autograd.Function):
    """A copy to another location, whose gradient comes back."""

    @staticmethod
    def forward(ctx, tensor, target):
        ctx.source = location_of(tensor)
        with unobserved():
            return place(tensor.clone(), target)

    @staticmethod
    def backward(ctx, grad):
        if ctx.source == HOST:
            host_wait("copy to host")
        with unobserved():
            return place(grad.clone(), ctx.source), None


def _to(self, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    target = None if device is None else resolve(device)
    if target is None or self.is_meta:
        return TensorBase.to(self, *args, copy=copy, **kwargs)
    conversion = {"dtype": dtype or self.dtype, "memory_format": memory_format or torch.preserve_format}
    if location_of(self) == UNDECIDED:
        place(self, target)
    source = location_of(self)
    if source == target:
        return TensorBase.to(self, copy=copy, **conversion)
    if not non_blocking and HOST in (source, target):
        host_wait("copy to host" if target == HOST else "copy to card")
    if self.requires_grad and torch.is_grad_enabled():
        return TensorBase.to(_Move.apply(self, target), **conversion)
    with unobserved():
        return place(TensorBase.to(self, copy=True, **conversion), target)


def _cuda(self, device=None, non_blocking=False, **kwargs):
    return _to(self, "cuda" if device is None else device, non_blocking=non_blocking, **kwargs)


def _device(self):
    location = location_of(self)
    if location < 0 or cards.is_tracing():
        return TensorBase.device.__get__(self)
    return torch.device("cuda", location)


def _numpy(self, force=False):
    if location_of(self) >= 0:
        if not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy")
        host_wait("numpy")
    with _disable_current_modes():
        return TensorBase.numpy(self, force=force)


def _tolist(self):
    if location_of(self) >= 0:
        host_wait("tolist")
    with _disable_current_modes():
        return TensorBase.tolist(self)


def _new(self, *args, **kwargs):
    made = TensorBase.new(self, *args, **kwargs)
    return place(made, location_of(self)) if location_of(self) >= 0 else made


def _make_wrapper_subclass(*args, **kwargs):
    if "device" in kwargs and kwargs["device"].type == "cuda":
        kwargs["device"] = CPU
    return TensorBase._make_wrapper_subclass(*args, **kwargs)


def _factory(original):
    """Wrap a function that makes a tensor, to make it on the CPU and place it where it was asked for."""
    name = original.__name__

    def make(*args, **kwargs):
        device = kwargs.get("device")
        if device is not None and resolve(device) is None:
            return original(*args, **kwargs)
        source = args[0] if args and isinstance(args[0], Tensor) else None
        if device is not None:
            target = resolve(device)
            kwargs["device"] = CPU
        elif source is not None and name in (*_LIKE_FACTORIES, *_NEW_FACTORIES, "tensor"):
            target = location_of(source)
        else:
            target = HOST
        kwargs.pop("pin_memory", None)
        made = original(*args, **kwargs)
        if name == "as_tensor" and source is not None:
            return made if device is None else _to(made, device)
        if name in _FROM_HOST_DATA and target >= 0:
            host_wait("copy to card")
        return made if "out" in kwargs else place(made, target)

    make.__name__ = make.__qualname__ = name
    make.__module__ = "torch"
    return make


def _install_factories():
    _device_constructors()  # cached now, so that `with torch.device(...)` knows the original functions
    for name in _FACTORIES + _LIKE_FACTORIES:
        original = getattr(torch, name)
        replacement = _factory(original)
        setattr(torch, name, replacement)
        for module_name, module in list(sys.modules.items()):  # fastai imports some by name
            if module_name.startswith("fastai.") and vars(module).get(name) is original:
                setattr(module, name, replacement)
    for name in _NEW_FACTORIES:
        setattr(Tensor, name, _factory(getattr(TensorBase, name)))


def _install_storages():
    clone = UntypedStorage.clone
    resize = UntypedStorage.resize_

    def copied(storage, location):
        work_queue.wait()
        with _disable_current_modes():
            return cards.place_storage(clone(storage), location)

    def resized(storage, size):
        work_queue.wait()  # FSDP2 frees memory this way, which queued work may need yet
        return resize(storage, size)

    def saved_location(storage):
        if storage_location(storage) < 0:
            return None
        host_wait("save")
        return f"cuda:{storage_location(storage)}"

    def restored(storage, location):
        return copied(storage, resolve(location)) if location.startswith(("cuda", "cpu")) else None

    UntypedStorage.clone = lambda storage: copied(storage, storage_location(storage))
    UntypedStorage.to = lambda storage, *, device, non_blocking=False: copied(storage, resolve(device))
    UntypedStorage.resize_ = resized
    torch.serialization.register_package(1, saved_location, restored)


def install():
    Tensor.device = property(_device)
    Tensor.is_cuda = property(lambda self: _device(self).type == "cuda")
    Tensor.is_cpu = property(lambda self: _device(self).type == "cpu")
    Tensor.to = _to
    Tensor.cuda = _cuda
    Tensor.cpu = lambda self, **kwargs: _to(self, CPU, **kwargs)
    Tensor.pin_memory = lambda self, device=None: self
    Tensor.record_stream = lambda self, stream: None
    Tensor.numpy = _numpy
    Tensor.tolist = _tolist
    Tensor.new = _new
    Tensor._make_wrapper_subclass = staticmethod(_make_wrapper_subclass)
    _install_factories()
    _install_storages()
