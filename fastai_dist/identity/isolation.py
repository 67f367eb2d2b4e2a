"""Running the user's code on trial, so that it has no effect outside the process and computes alike on any device.

This guards against accidents, such as a callback that logs. It is no sandbox for hostile code.
"""

import builtins
import io
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stderr, redirect_stdout
from functools import cache
from types import FrameType
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..common.nested import map_tensors, tensors_in
from ..compat.patching import replaced_on_this_thread
from ..compat.pytorch.dispatch_internals import EagerDispatchMode, written_arguments
from ..compat.pytorch.torch_internals import hidden_from_function_modes
from ..compat.pytorch.torch_patches import exact_float32

aten = torch.ops.aten

# Packages that are entered only to reach a file, a server, a screen or another thread.
_OUTWARD_PACKAGES = frozenset(
    "socket ssl subprocess multiprocessing concurrent asyncio queue sqlite3 shutil h5py matplotlib IPython tqdm "  # noqa: SIM905
    "fastprogress wandb mlflow neptune comet_ml clearml aim tensorboard tensorboardX optuna ray".split()
)
_OUTWARD_MODULES = ("torch.utils.tensorboard", "torch.distributed.distributed_c10d")
_OUTWARD_FUNCTIONS = {
    "threading": {"start", "join", "wait", "set", "notify", "acquire"},
    "torch.serialization": {"save"},
}
_HARMLESS_FUNCTIONS = {"is_initialized", "is_available", "get_rank", "get_world_size", "WORLD", "default_pg"}
_OUR_COLLECTIVES = tuple(
    f"fastai_dist.{name}" for name in ("training.", "step.", "consistency.", "gathering.", "process.collectives")
)
_SYSTEM_MODULES = ("posix", "nt", "_socket", "_sqlite3", "_csv", "_queue", "pyarrow")
_READING_CALLS = ("get", "stat", "lstat", "fstat", "fspath", "list", "scandir", "read", "access", "urandom", "_path")
_OTHER_OUTWARD_CALLS = ("sleep", "raise_signal", "pthread_kill", "tofile", "imwrite", "serialize_file", "input")


class ReachesOutside(BaseException):
    """Stops code just before it would affect something outside the process. `except Exception` lets it through."""


class Guard:
    """Calls functions under a profiler hook, which stops them where they would write, send or wait."""

    def __init__(self) -> None:
        self.is_interrupted = False  # by the user's Ctrl-C, as opposed to code that raises KeyboardInterrupt
        self._unguarded: FrameType | None = None

    def call(self, func: Callable[..., Any], *args: Any) -> Any:
        """Return `func(*args)`, or raise `ReachesOutside`."""
        with _profiling(self._on_call):
            return func(*args)

    def paused(self) -> AbstractContextManager[None]:
        """Take the hook off for our own code, which need not be slowed down."""
        return _profiling(None)

    def _on_call(self, frame: FrameType, event: str, called: Any) -> None:
        if self._unguarded is not None:
            if event == "return" and frame is self._unguarded:
                self._unguarded = None
        elif event == "call":
            module, name = str(frame.f_globals.get("__name__")), frame.f_code.co_name
            if name == "_find_and_load" or module.startswith(_OUR_COLLECTIVES):  # a half-imported module would stay so
                self._unguarded = frame
            elif _leads_outside(module, name):
                raise ReachesOutside(f"it calls {module}.{name}")
        elif event == "c_call" and _acts_outside(called):
            raise ReachesOutside(f"it calls {called.__qualname__}")


@contextmanager
def _profiling(on_call: Callable[[FrameType, str, Any], None] | None) -> Iterator[None]:
    outer = sys.getprofile()
    sys.setprofile(on_call)  # Python takes it off again if it raises
    try:
        yield
    finally:
        sys.setprofile(outer if callable(outer) else None)


def _leads_outside(module: str, name: str) -> bool:
    if module.partition(".")[0] in _OUTWARD_PACKAGES or module.startswith(_OUTWARD_MODULES):
        return name not in _HARMLESS_FUNCTIONS
    return name in _OUTWARD_FUNCTIONS.get(module, ())


def _acts_outside(builtin: Any) -> bool:
    name, owner = builtin.__name__, getattr(builtin, "__self__", None)
    if name in ("write", "writelines", "truncate", "close") and issubclass(type(owner), io.IOBase):
        is_writable_file = not isinstance(owner, io.StringIO | io.BytesIO) and not owner.closed and owner.writable()  # type: ignore[union-attr]
        return is_writable_file and getattr(owner, "name", None) != os.devnull
    if (getattr(builtin, "__module__", None) or type(owner).__module__) in _SYSTEM_MODULES:
        return not name.startswith(_READING_CALLS)
    return name in _OTHER_OUTWARD_CALLS


def _open_nowhere(original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if set(mode) & set("wax+"):
        return original(os.devnull, mode.replace("x", "w"), *args, **kwargs)
    return original(file, mode, *args, **kwargs)


class _MutedOnThisThread:
    """A stream that drops what this thread writes. The watchdog's thread may have to say why the job ends."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._nowhere = io.StringIO()
        self._thread = threading.get_ident()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._nowhere if threading.get_ident() == self._thread else self._stream, name)


@contextmanager
def silenced() -> Iterator[None]:
    """Drop prints, warnings and log records."""
    with ExitStack() as stack:
        stack.enter_context(replaced_on_this_thread(builtins, "print", lambda *args, **kwargs: None))
        stack.enter_context(redirect_stdout(cast(Any, _MutedOnThisThread(sys.stdout))))
        stack.enter_context(redirect_stderr(cast(Any, _MutedOnThisThread(sys.stderr))))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        yield


@contextmanager
def guarding() -> Iterator[Guard]:
    """Yield a `Guard`. Meanwhile, a file that this thread opens for writing is the null device."""
    guard = Guard()

    def on_interrupt(number: int, frame: FrameType | None) -> None:
        guard.is_interrupted = True
        raise KeyboardInterrupt

    with ExitStack() as stack:
        for module in (builtins, io):
            stack.enter_context(replaced_on_this_thread(module, "open", _open_nowhere))
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, on_interrupt))
        yield guard


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turn off autocast, TF32, fused attention, cuDNN and compiled code, whose results depend on the GPU."""
    with ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(replaced_on_this_thread(torch, "set_autocast_enabled", lambda *args: None))
        stack.enter_context(exact_float32())
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
        torch.backends.cudnn.enabled = False
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


class ReversibleMode(EagerDispatchMode):
    """Draws random numbers on the CPU. With `undoes`, it saves any older tensor before the first write to it."""

    def __init__(self, undoes: bool = True) -> None:
        super().__init__()
        self._undoes = undoes
        self._new: set[int] = set()  # the addresses of storages
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}

    def has_changed(self, tensors: list[Tensor]) -> bool:
        """Return whether an operator has written to the memory of one of these older tensors."""
        return any(_address(tensor) in self._copies for tensor in tensors)

    def undo(self) -> None:
        """Give the older tensors their values back."""
        for memory, saved in self._copies.values():
            memory.copy_(saved)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        profiler = sys.getprofile()
        sys.setprofile(None)  # a `Guard` would take longer than the operation
        try:
            if types and any(kind.__name__ == "DTensor" for kind in types):
                raise ReachesOutside("it computes with a sharded tensor")
            return op(*args, **(kwargs or {})) if op.is_view else self._run(op, args, kwargs or {})
        finally:
            sys.setprofile(profiler if callable(profiler) else None)

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        may_write, draws = _writes_and_draws(op)
        written = tensors_in(written_arguments(op, args, kwargs)) if may_write else []
        for tensor in written if self._undoes else ():
            if (address := _address(tensor)) and address not in self._new and address not in self._copies:
                memory = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
                self._copies[address] = memory, memory.to("cpu", copy=True)
        result = _draw(op, args, kwargs, written) if draws else op(*args, **kwargs)
        if self._undoes and not written and isinstance(result, Tensor):
            is_alias = bool(args) and isinstance(args[0], Tensor) and _address(args[0]) == _address(result)
            if not is_alias:
                self._new.add(_address(result))
        return result


def _address(tensor: Tensor) -> int:
    with hidden_from_function_modes():
        return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else 0


@cache
def _writes_and_draws(op: Any) -> tuple[bool, bool]:
    """Return whether an operator writes to an argument, and whether it draws random numbers."""
    draws = torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name()
    return bool(written_arguments(op, (), {})), draws


def _draw(op: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
    """Run a random operator on the CPU. Masks are made of uniform numbers: each kind of CPU has its own Bernoulli."""
    if op is aten.bernoulli_.float:
        return args[0].copy_(torch.rand(args[0].shape) < (args[1] if len(args) > 1 else kwargs.get("p", 0.5)))
    if op is aten.native_dropout.default and args[2] is not False and args[1] < 1:
        mask = (torch.rand(args[0].shape) < 1 - args[1]).to(args[0].device)
        return args[0] * mask / (1 - args[1]), mask
    inputs = tensors_in([args, kwargs])
    device = kwargs.get("device") or (inputs[0].device if inputs else torch.device("cpu"))
    if device.type == "cpu":
        return op(*args, **kwargs)
    copies = {id(tensor): tensor.cpu() for tensor in inputs}
    host_args, host_kwargs = map_tensors(lambda tensor: copies[id(tensor)], (args, kwargs))
    host_kwargs.pop("generator", None)
    result = op(*host_args, **{**host_kwargs, **({"device": torch.device("cpu")} if "device" in kwargs else {})})
    originals = {id(copies[id(tensor)]): tensor.copy_(copies[id(tensor)]) for tensor in written}
    return map_tensors(lambda tensor: originals[id(tensor)] if id(tensor) in originals else tensor.to(device), result)
