"""The doctor's checks. They run on every rank, and each returns what is wrong, if anything."""

import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders, TfmdDL
from fastai.data.transforms import RandomSplitter
from fastai.learner import Learner
from fastai.optimizer import SGD
from fastai.torch_core import default_device, set_seed

from ..errors import DistributedError
from ..process.once import gather_objects, rank0_first
from ..process.state import backend, process_state

_BS = 4


def collectives() -> str | None:
    state = process_state()
    if gather_objects(state.rank) != list(range(state.world_size)):
        return "gather_objects did not return every rank"
    total = torch.full((1 << 16,), state.rank + 1.0, device=state.device)
    if state.world_size > 1:
        backend().all_reduce(total)
    expected, sums = state.world_size * (state.world_size + 1) / 2, total.cpu().unique().tolist()
    return None if sums == [expected] else f"an all-reduce gave {sums[:3]} in place of {expected}"


def run_once() -> str | None:
    calls = []

    def token() -> bytes:
        calls.append(os.urandom(8))
        return calls[-1]

    results, counts = zip(*gather_objects((rank0_first(token), len(calls))))
    return None if sum(counts) == len(set(results)) == 1 else f"{sum(counts)} calls gave {len(set(results))} results"


def _learner(items: int, bs: int, seen: list[int]) -> Any:
    """A tiny regression that adds the items on which it trains to `seen`."""
    xs = torch.arange(items * 3.0).reshape(-1, 3).sin()
    data = [(x, torch.tensor([float(index)])) for index, x in enumerate(xs)]
    train = TfmdDL(data, bs=bs, shuffle=True, num_workers=0)
    dls = DataLoaders(train, TfmdDL(data, bs=bs, num_workers=0), device=default_device())

    def note(callback: Any) -> None:
        if callback.training:
            seen.extend(int(index) for index in callback.y.flatten().tolist())

    def loss(prediction: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        return (prediction - index / items).square().mean()

    return Learner(dls, torch.nn.Linear(3, 1), loss_func=loss, opt_func=SGD, cbs=Callback(after_pred=note))


def _fit(learn: Any, epochs: int, distributed: bool) -> None:
    with learn.no_bar(), learn.no_logging(), learn.distrib_ctx() if distributed else nullcontext():
        learn.fit(epochs, 0.1)


def shuffles() -> str | None:
    splits = gather_objects(list(RandomSplitter()(range(100))[1]))
    if any(split != splits[0] for split in splits):
        return "an unseeded split differs between the ranks"
    items, seen = 4 * _BS * process_state().world_size, list[int]()
    _fit(_learner(items, _BS, seen), 1, distributed=True)
    together = sorted(item for share in gather_objects(seen) for item in share)
    return None if together == list(range(items)) else f"an epoch saw {len(set(together))} of {items} items"


def tiny_fit() -> str | None:
    ranks = process_state().world_size
    items = 4 * _BS * ranks + 1  # the last batch leaves some ranks without an item

    def weights(bs: int, distributed: bool) -> torch.Tensor:
        set_seed(0)
        learn = _learner(items, bs, [])
        _fit(learn, 2, distributed)
        return torch.cat([parameter.detach().cpu().flatten() for parameter in learn.model.parameters()])

    gap = (rank0_first(weights, _BS * ranks, False) - weights(_BS, True)).abs().max().item()
    limit = 1e-2 if process_state().device.type == "xla" else 1e-4  # TPUs multiply in bfloat16
    return None if gap < limit else f"the weights differ from one process's by {gap:.2g}"


_CHECKS: dict[str, tuple[Callable[[], str | None], str]] = {
    "collectives": (
        collectives,
        "Name the network interface in NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME. On GPUs, NCCL_DEBUG=INFO says more, "
        "and NCCL_P2P_DISABLE=1 avoids a faulty link between cards.",
    ),
    "run once": (run_once, "Give each job a port of its own, and install the same fastai_dist on every machine."),
    "shuffles agree": (shuffles, "Install the same Python, NumPy and torch on every machine."),
    "fit equals one process": (
        tiny_fit,
        "Try --device cpu. If that passes, suspect the device or its driver; if not, install the versions of "
        "fastai and torch that fastai_dist requires.",
    ),
}


def main() -> None:
    state = process_state()
    name = f" ({torch.cuda.get_device_name(state.device)})" if state.device.type == "cuda" else ""
    devices = gather_objects(f"rank {state.rank}: {state.device}{name}")
    state.print(f"devices   {', '.join(devices)}; {torch.cuda.device_count()} GPUs visible")
    state.print(f"back end  {state.backend}, {torch.get_num_threads()} thread(s) a rank")
    for title, (check, cure) in _CHECKS.items():
        try:
            faults = [fault for fault in gather_objects(check()) if fault]
        except Exception as error:
            raise DistributedError(f"The check '{title}' raised {type(error).__name__}: {error}\n{cure}") from error
        state.print(f"FAILED    {title}: {faults[0]}. {cure}" if faults else f"ok        {title}")
        if faults:  # each check relies on those before it
            state.barrier()
            sys.exit(1)
