"""The dispatch mode that sees every operation: it enforces CUDA's rules, and says where the results are."""

import os

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from . import cards, nccl
from .cards import CPU, HOST, UNDECIDED, WRAPPERS, location_of, place, storage_of
from .counting import call_site, name_of, record_kernel, tensors_in
from .stream import host_wait, run_later, work_queue

# The host needs a value from the card: the result itself, or its shape.
_READS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "allclose", "bincount"}
_READS |= {"_unique2", "unique_dim", "unique_consecutive"}
_METADATA_ONLY = {"set_", "_has_compatible_shallow_copy_type", "is_same_size", "_unsafe_view", "record_stream"}
_MAY_MIX_DEVICES = {"copy_", "_foreach_copy_", "index", "index_put", "index_put_", "_index_put_impl_"}
_MAY_MIX_DEVICES |= {"_pack_padded_sequence", *_METADATA_ONLY}
_SUM_IN_ANY_ORDER = {"mm", "addmm", "bmm", "convolution", "convolution_backward", "mkldnn_rnn_layer"}
_noise = torch.Generator()


class CudaRules(TorchDispatchMode):
    """Runs each operation on the CPU as if its tensors were where they claim to be."""

    @classmethod
    def ignore_compile_internals(cls):
        """torch.compile traces without this mode, and runs the compiled graph under it."""
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind.__name__ in WRAPPERS for kind in types):
            return NotImplemented  # the wrapper calls again, with plain tensors
        kwargs = dict(kwargs or {})
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type == "cuda":
            kwargs["device"] = CPU
        if op.namespace == "c10d":
            return nccl.run_collective(op, args, kwargs)
        inputs = tensors_in(args, kwargs)
        locations = [location_of(tensor) for tensor in inputs]
        on_card = any(location >= 0 for location in locations)
        if on_card and op.namespace not in ("aten", "prims"):
            with self:  # a custom operation is made of others, which are to be seen too
                result = op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        elif on_card:
            result = _run_on_card(op, args, kwargs, inputs, locations)
        else:
            result = op(*args, **kwargs)
        if name_of(op) != "set_":
            _place_results(tensors_in(result), inputs, locations)
        return result


def _run_on_card(op, args, kwargs, inputs, locations):
    name = name_of(op)
    if cards.is_observed() and name not in _MAY_MIX_DEVICES:
        _require_one_device(op, inputs, locations)
    if _makes_host_wait(name, args, inputs, locations):
        host_wait(name)
    touches_data = not (op.is_view or torch.Tag.inplace_view in op.tags or name in _METADATA_ONLY)
    if name == "batch_norm_update_stats":  # CUDA's gives float32 statistics for half input, and the CPU's does not
        result = _run(op, (_run(torch.ops.aten._to_copy.default, args[:1], _wide(args[0])), *args[1:]), kwargs)
    elif touches_data:
        result = _run(op, args, kwargs)
    else:
        result = op(*args, **kwargs)
    if cards.machine.noise and name in _SUM_IN_ANY_ORDER and not work_queue.is_busy():
        _add_noise(result)
    if cards.is_observed():
        record_kernel(op, inputs + tensors_in(result))
    return result


def _add_noise(result):
    """A real kernel adds its terms in another order each time. The noise differs between calls and between ranks."""
    for tensor in tensors_in(result):
        if tensor.dtype is torch.float32:
            tensor.mul_(torch.empty(tensor.shape).normal_(1, cards.machine.noise, generator=_noise))


def _wide(tensor):
    return {"dtype": torch.promote_types(tensor.dtype, torch.float32)}


def _run(op, args, kwargs):
    return run_later(op, args, kwargs) if work_queue.is_busy() else op(*args, **kwargs)


def _require_one_device(op, inputs, locations):
    """A 0-d host tensor may join in as a number, unless it is written to or the kernel is a fused optimizer's."""
    name = name_of(op)
    several_cards = len({location for location in locations if location >= 0}) > 1
    host_data = any(location == HOST and tensor.ndim for tensor, location in zip(inputs, locations))
    host_written = name.endswith("_") and locations[0] == HOST
    host_in_fused = name.startswith("_fused_") and HOST in locations
    if several_cards or host_data or host_written or host_in_fused:
        found = sorted({"cpu" if at == HOST else f"cuda:{at}" for at in locations if at != UNDECIDED})
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {found} in {op} at {call_site()}")


def _makes_host_wait(name, args, inputs, locations):
    if name == "index":
        return any(index.dtype is torch.bool or at == HOST for index, at in zip(inputs[1:], locations[1:]))
    if name == "copy_":
        non_blocking = len(args) > 2 and args[2]
        return HOST in locations and not non_blocking
    return name in _READS


def _place_results(outputs, inputs, locations):
    """New tensors are where the inputs are. Undecided inputs that met a card are on it from now on."""
    on_cards = [location for location in locations if location >= 0]
    if on_cards:
        home = on_cards[0]
    elif any(location == HOST and tensor.ndim for tensor, location in zip(inputs, locations)):
        home = HOST
    else:
        home = HOST if locations and UNDECIDED not in locations else UNDECIDED
    input_storages = [storage_of(tensor) for tensor in inputs]
    for output in outputs:
        storage = storage_of(output)
        if not any(storage is known for known in input_storages):
            place(output, home)
    for tensor, location in zip(inputs, locations):
        if on_cards and location == UNDECIDED and tensor.ndim:
            place(tensor, home)


rules = CudaRules()  # kept here: torch 2.9 crashes when it pops a mode that nothing else refers to


def install():
    _noise.manual_seed(int(os.environ.get("RANK", 99)))
    rules.__enter__()
