"""Working out the value that a tensor on the meta device would have had.

A constructor that runs inside `with torch.device("meta")` computes nothing, so its masks, tables and initial weights
are lost. Its torch calls are recorded, by the storage that they write. `replay` runs, on the host, just those that
lead to one tensor.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn

from ...common.nested import map_leaves, map_tensors, tensors_in
from ...compat.patching import Function, around
from ...compat.pytorch.meta_internals import observe_meta_calls
from ...compat.pytorch.torch_internals import version_of

_UNINITIALIZED = ("empty", "empty_like", "empty_strided", "new_empty")
_SKIP_META = ("trunc_normal_", "orthogonal_", "dirac_", "sparse_")  # these initialisers return at once
_DATA: Any = Tensor.data  # the descriptor
_NAN_BYTE = 0xFF  # in every floating-point type


@dataclass(eq=False)
class _StorageHistory:
    """The calls that have written one storage."""

    calls: list["_RecordedCall"] = field(default_factory=list)
    nbytes: int = 0
    version: int = 0  # the highest that one of its tensors has been seen with


@dataclass(frozen=True)
class _MetaView:
    """A meta tensor among a recorded call's arguments, as a view of a storage."""

    history: _StorageHistory
    dtype: torch.dtype
    layout: tuple[int, tuple[int, ...], tuple[int, ...]]  # offset, size and stride


class _RecordedCall(NamedTuple):
    number: int
    func: Callable[..., Any]
    arguments: Any  # args and kwargs
    default_dtype: torch.dtype
    inputs: list[_StorageHistory]
    outputs: dict[int, _MetaView]  # the new tensors, by their place in the result


class Replayed(NamedTuple):
    """A tensor's value, and whether random numbers went into it."""

    value: Tensor
    is_random: bool


_histories: WeakKeyDictionary[UntypedStorage, _StorageHistory] = WeakKeyDictionary()
_numbers = itertools.count()


def start() -> None:
    """Record what is built on the meta device from now on."""
    observe_meta_calls(_record)
    for name in _SKIP_META:
        around(nn.init, name)(_count_as_write)


# A write after the block is found by the tensor's version counter. Two kinds of write would not move that.


def _count_as_write(initializer: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if isinstance(tensor, Tensor) and tensor.device.type == "meta":
        torch.autograd.graph.increment_version(tensor)
    return initializer(tensor, *args, **kwargs)


def _counted_data(param: nn.Parameter) -> Tensor:
    """Return `param.data`, which shares the version counter of a meta parameter. It is in place while there are any."""
    if not _histories:
        del nn.Parameter.data
    elif _is_tracked(param):
        return param.detach()
    return cast(Tensor, _DATA.__get__(param))


def _is_tracked(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_meta and tensor.layout is torch.strided


def _history(tensor: Tensor) -> _StorageHistory:
    return _histories.setdefault(tensor.untyped_storage(), _StorageHistory())


def _view(tensor: Tensor) -> _MetaView:
    history = _history(tensor)
    history.nbytes = tensor.untyped_storage().nbytes()
    return _MetaView(history, tensor.dtype, (int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()))


def _record(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
    if torch.is_inference_mode_enabled():  # which hides writes
        return run()
    if func is Tensor.__deepcopy__:  # its second argument is the memo
        func = Tensor.clone
        args = args[:1]
    inputs = [tensor for tensor in tensors_in((args, kwargs)) if _is_tracked(tensor)]
    views = {id(tensor): _view(tensor) for tensor in inputs}
    versions = [version_of(tensor) for tensor in inputs]
    result = run()
    read = [view.history for view in views.values()]
    is_initializer = getattr(func, "__module__", None) == "torch.nn.init"
    written = {views[id(t)].history for t, old in zip(inputs, versions) if is_initializer or version_of(t) != old}
    results = {place: tensor for place, tensor in enumerate(tensors_in(result)) if _is_tracked(tensor)}
    outputs = {place: _view(t) for place, t in results.items() if t.untyped_storage() not in _histories}
    written.update(view.history for view in outputs.values())
    if written and "data" not in vars(nn.Parameter):
        nn.Parameter.data = property(_counted_data, _DATA.__set__)  # type: ignore[assignment]
    if written:
        arguments = map_tensors(lambda tensor: views.get(id(tensor), tensor), (args, kwargs))
        call = _RecordedCall(next(_numbers), func, arguments, torch.get_default_dtype(), read, outputs)
        for history in written:
            history.calls.append(call)
    for tensor in filter(_is_tracked, (*inputs, *results.values())):
        _history(tensor).version = max(_history(tensor).version, version_of(tensor))
    return result


def was_changed_unrecorded(tensor: Tensor) -> bool:
    """Return whether the tensor was built inside `torch.device("meta")`, and then written to outside it."""
    return _is_tracked(tensor) and bool(_history(tensor).calls) and version_of(tensor) > _history(tensor).version


def is_self_contained(tensor: Tensor) -> bool:
    """Return whether the tensor was built inside `torch.device("meta")`, and from no other meta tensor."""
    if not _is_tracked(tensor):
        return False
    history = _history(tensor)
    return bool(history.calls) and all(source is history for call in history.calls for source in call.inputs)


def first_call(tensors: list[Tensor]) -> int:
    """Return the number of the first call that wrote one of the tensors."""
    return min((call.number for t in tensors if _is_tracked(t) for call in _history(t).calls[:1]), default=0)


def _dependencies(history: _StorageHistory) -> list[_RecordedCall] | None:
    """Return the calls that the storage's contents depend on, in order. None if one reads an unwritten storage."""
    found = {call.number: call for call in history.calls}
    pending = list(history.calls)
    while pending:
        call = pending.pop()
        for source in call.inputs:
            if not source.calls or source.calls[0].number > call.number:
                return None
            earlier = [other for other in source.calls if other.number < call.number and other.number not in found]
            found.update((other.number, other) for other in earlier)
            pending.extend(earlier)
    return [found[number] for number in sorted(found)] or None


def replay(tensor: Tensor, seed: int) -> Replayed | None:
    """Return the value of a meta tensor, or None if some of it was never set inside `torch.device("meta")`.

    Each call is seeded with `seed` plus its number. So a tensor's value does not depend on which others are replayed.
    """
    calls = _dependencies(_history(tensor)) if _is_tracked(tensor) else None
    if calls is None:
        return None
    memory = _HostStorages()
    is_random = False
    default_dtype = torch.get_default_dtype()
    try:
        with torch.no_grad(), torch.device("cpu"), torch.random.fork_rng(devices=[]):
            for call in calls:
                before = torch.default_generator.manual_seed(seed + call.number).get_state()
                torch.set_default_dtype(call.default_dtype)
                memory.run(call)
                is_random |= not torch.equal(before, torch.default_generator.get_state())
            value = memory.tensor(_view(tensor))
    finally:
        torch.set_default_dtype(default_dtype)
    return None if value.isnan().any() else Replayed(value, is_random)


class _HostStorages:
    """Host storages in place of the meta ones. They start as NaN, which shows what no call has set."""

    def __init__(self) -> None:
        self._storages: dict[_StorageHistory, UntypedStorage] = {}

    def tensor(self, view: _MetaView) -> Tensor:
        if view.history not in self._storages:
            filled = torch.full((view.history.nbytes,), _NAN_BYTE, dtype=torch.uint8)
            self._storages[view.history] = filled.untyped_storage()
        return torch.empty(0, dtype=view.dtype).set_(self._storages[view.history], *view.layout)

    def run(self, call: _RecordedCall) -> None:
        if getattr(call.func, "__name__", "") in _UNINITIALIZED:
            return
        args, kwargs = map_leaves(self._on_host, call.arguments, lambda value: type(value) not in (list, tuple, dict))
        results = tensors_in(call.func(*args, **kwargs))
        for place, view in call.outputs.items():
            self.tensor(view).copy_(results[place])

    def _on_host(self, argument: Any) -> Any:
        if isinstance(argument, _MetaView):
            return self.tensor(argument)
        if isinstance(argument, str | torch.device) and str(argument) == "meta":
            return torch.device("cpu")
        return None if isinstance(argument, torch.Generator) else argument  # the seeded one serves instead
