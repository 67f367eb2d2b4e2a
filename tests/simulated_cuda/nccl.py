"""Process groups that behave like NCCL's. gloo does the work."""

import inspect
import os
import threading
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from . import cards
from .cards import HOST, location_of, machine
from .counting import counted_gloo_methods, name_of, record_collective, tensors_in
from .stream import host_wait, snapshot, work_queue

_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_DTYPES |= {torch.int8, torch.uint8, torch.int32, torch.int64, torch.bool}


@dataclass
class Group:
    """What a process group was asked to be."""

    backend: str = "gloo"
    card: int | None = None  # the one that NCCL is tied to, by `device_id` or by its first use
    # With this setting torch leaves a collective whose peer has died to spin, and does not end the process.
    spins: bool = field(default_factory=lambda: os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") == "0")
    aborted: threading.Event = field(default_factory=threading.Event)

    @property
    def has_nccl(self):
        return "nccl" in self.backend

    @property
    def has_gloo(self):
        return "gloo" in self.backend


_groups: dict[str, Group] = {}  # by torch's name for each
_queued_works: dict[dist.Work, int] = {}  # and the position in the queue at which each is complete


def _group(process_group):
    return _groups.get(process_group.group_name, Group())


def run_collective(op, args, kwargs):
    """Check, count and run one operation of the c10d namespace."""
    boxed = next(arg for arg in args if isinstance(arg, torch.ScriptObject))
    group = _group(dist.ProcessGroup.unbox(boxed))
    if name_of(op) == "barrier":
        record_collective("barrier", [], on_card=not group.has_gloo)
        if not group.has_gloo:
            host_wait("barrier")
        return op(*args, **kwargs)
    tensors = tensors_in(args, kwargs)
    on_card = any(location_of(tensor) >= 0 for tensor in tensors)
    for tensor in tensors:
        _check(group, tensor, on_card)
    record_collective(name_of(op), tensors, on_card)
    if group.has_nccl and on_card and name_of(op) in ("_allgather_base_", "_reduce_scatter_base_"):
        args = (args[0].view(-1), args[1].reshape(-1), *args[2:])  # NCCL looks at sizes only, and gloo at shapes
    if not machine.lazy_nccl or not group.has_nccl:
        if on_card:
            work_queue.wait()
        return op(*args, **kwargs)
    if on_card:
        return _queue(group, op, args, kwargs)
    work_queue.wait()  # one gloo group carries both kinds here, so they must keep their order
    return op(*args, **kwargs)


def _check(group, tensor, on_card):
    location = location_of(tensor)
    if location == HOST and (on_card or not group.has_gloo):
        raise RuntimeError("No backend type associated with device type cpu")
    if location < 0 or not group.has_nccl:
        return
    if group.card is None:
        group.card = location
    if location != group.card:
        raise RuntimeError(f"Tensor found on device cuda:{location} but backend constrained to cuda:{group.card}")
    if tensor.dtype not in _DTYPES:
        raise TypeError(f"Input tensor data type is not supported for NCCL process group: {tensor.dtype}")


def _queue(group, op, args, kwargs):
    """Queue a collective, and return a Work whose `wait` returns at once: NCCL's makes only the stream wait."""
    later_args, later_kwargs = snapshot((args, kwargs))

    def communicate():
        if group.aborted.is_set():
            return
        try:
            result = op(*later_args, **later_kwargs)
            dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
        except RuntimeError:
            if not group.spins:
                raise
            group.aborted.wait()

    work_queue.put(communicate)
    future = torch.futures.Future()
    future.set_result(tensors_in(args[0]))
    work = torch._C._distributed_c10d._create_work_from_future(future)
    for old in [old for old, position in _queued_works.items() if position <= work_queue.finished]:
        del _queued_works[old]
    _queued_works[work] = work_queue.queued
    return (args[0], work.boxed()) if len(op._schema.returns) == 2 else work.boxed()


def _over_gloo(original):
    """Wrap `init_process_group` or `new_group` to make a gloo group, and note what was asked for."""

    def make_group(*args, **kwargs):
        call = inspect.signature(original).bind(*args, **kwargs)
        default = _group(dist.group.WORLD).backend if dist.is_initialized() else "cpu:gloo,cuda:nccl"
        asked = Group(str(call.arguments.get("backend") or default))
        if (device := call.arguments.pop("device_id", None)) is not None:
            asked.card = cards.resolve(device)
        call.arguments["backend"] = "gloo"
        made = original(*call.args, **call.kwargs) or dist.group.WORLD
        if isinstance(made, dist.ProcessGroup):
            _groups[made.group_name] = asked
            _, store = c10d._world.pg_map[made]
            c10d._world.pg_map[made] = dist.Backend(asked.backend), store
            c10d._world.pg_backend_config[made] = str(dist.BackendConfig(dist.Backend(asked.backend)))
            if asked.has_nccl and asked.card is not None:
                _refuse_shared_cards(made, store, asked.card)
        return None if original.__name__ == "init_process_group" else made

    return make_group


def _refuse_shared_cards(process_group, store, card):
    store.set(f"simulated card {process_group.rank()}", str(cards.visible()[card]))
    taken = [store.get(f"simulated card {rank}") for rank in range(process_group.size())]
    if len(set(taken)) < len(taken):
        raise dist.DistBackendError("NCCL error: invalid usage. Duplicate GPU detected")


def install():
    destroy = dist.destroy_process_group
    is_completed = dist.Work.is_completed

    def destroy_process_group(group=None):
        work_queue.wait()  # NCCL finishes what is queued first
        destroy(group)

    def work_is_completed(work):
        return work_queue.finished >= _queued_works.get(work, 0) and is_completed(work)

    def device_for_objects(group=None):
        return "cpu" if _group(group or dist.group.WORLD).has_gloo else "cuda"

    replacements = {
        "init_process_group": _over_gloo(dist.init_process_group),
        "new_group": _over_gloo(dist.new_group),
        "destroy_process_group": destroy_process_group,
        "is_nccl_available": lambda: True,
    }
    for name, function in replacements.items():
        function.__name__ = name
        setattr(dist, name, function)
    c10d._get_object_coll_device = device_for_objects
    dist.ProcessGroup.abort = lambda group: _group(group).aborted.set()
    dist.Work.is_completed = work_is_completed
    dist.ProcessGroup._get_backend_name = lambda group: "nccl" if _group(group).has_nccl else "gloo"
    for name, method in counted_gloo_methods().items():
        setattr(dist.ProcessGroupGloo, name, method)
