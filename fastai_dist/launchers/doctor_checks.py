"""The doctor's checks. They run on every rank, and each returns what is wrong, if anything."""

import os
import shutil
import sys
from collections.abc import Callable
from contextlib import nullcontext

import torch
from fastai.callback.core import Callback
from fastai.callback.fp16 import MixedPrecision
from fastai.data.core import DataLoaders, TfmdDL
from fastai.data.transforms import RandomSplitter
from fastai.learner import Learner
from fastai.optimizer import SGD
from fastai.torch_core import default_device, set_seed
from torch import nn

from ..coordination.gathers import gather_objects
from ..coordination.once import rank0_first
from ..errors import DistributedError
from ..process.exit_hooks import SHM_ADVICE
from ..process.job import NETWORK_ADVICE
from ..process.state import backend, current_job, process_state

_BS = 4
_SHM = "/dev/shm"
_SHM_PER_RANK = 4 * 64 * 3 * 224 * 224 * 4  # bytes: two workers, each with two batches of 64 float images ready


def collectives() -> str | None:
    """Check that an all-gather of objects and an all-reduce on the device reach every rank."""
    state = process_state()
    if gather_objects(state.rank) != list(range(state.world_size)):
        return "gather_objects did not return every rank"
    total = torch.full((1 << 16,), state.rank + 1.0, device=state.device)
    if job := current_job():
        with job.waiting("an all-reduce"):
            backend().all_reduce(total)
        job.watch_device("an all-reduce")
    expected = state.world_size * (state.world_size + 1) / 2
    sums = total.cpu().unique().tolist()
    return None if sums == [expected] else f"an all-reduce gave {sums[:3]} in place of {expected}"


def run_once() -> str | None:
    """Check that `rank0_first` calls its function once, and shares the result."""
    calls = []

    def token() -> bytes:
        calls.append(os.urandom(8))
        return calls[-1]

    results, counts = zip(*gather_objects((rank0_first(token), len(calls))))
    return None if sum(counts) == len(set(results)) == 1 else f"{sum(counts)} calls gave {len(set(results))} results"


def shared_memory() -> str | None:
    """Check that /dev/shm has room for an ordinary vision job's batches, and that a loader worker can hand one over."""
    needed = _SHM_PER_RANK * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if os.path.isdir(_SHM) and (free := shutil.disk_usage(_SHM).free) < needed:
        return f"{_SHM} has {free >> 20} MiB free, and these ranks' batches of 64 images would take {needed >> 20}"
    (batch,) = torch.utils.data.DataLoader(range(_BS), _BS, num_workers=1, timeout=60)  # type: ignore[arg-type]
    return None if batch.tolist() == list(range(_BS)) else "a loader worker's batch did not arrive intact"


def _learner(items: int, bs: int, seen: list[int], model: nn.Module) -> Learner:
    """Return a tiny regression, which appends the index of each item that it trains on to `seen`."""
    xs = torch.arange(items * 3.0).reshape(-1, 3).sin()
    data = [(x, torch.tensor([float(index)])) for index, x in enumerate(xs)]
    train = TfmdDL(data, bs=bs, shuffle=True, num_workers=0)
    dls = DataLoaders(train, TfmdDL(data, bs=bs, num_workers=0), device=default_device())

    def record(callback: Callback) -> None:
        if callback.training:
            seen.extend(int(index) for index in callback.y.flatten().tolist())

    def loss(prediction: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        return (prediction - index / items).square().mean()

    recorder = Callback(after_pred=record)
    recorder.per_rank = True
    return Learner(dls, model, loss_func=loss, opt_func=SGD, cbs=recorder)


def _fit(learn: Learner, epochs: int, distributed: bool) -> None:
    with learn.no_bar(), learn.no_logging(), learn.distrib_ctx() if distributed else nullcontext():
        learn.fit(epochs, 0.1)


def shuffles() -> str | None:
    """Check that random splits agree between the ranks, and that an epoch sees each item once."""
    splits = gather_objects(list(RandomSplitter()(range(100))[1]))
    if any(split != splits[0] for split in splits):
        return "an unseeded split differs between the ranks"
    items = 4 * _BS * process_state().world_size
    seen: list[int] = []
    _fit(_learner(items, _BS, seen, nn.Linear(3, 1)), 1, distributed=True)
    together = sorted(item for share in gather_objects(seen) for item in share)
    return None if together == list(range(items)) else f"an epoch saw {len(set(together))} of {items} items"


def _compare_with_one_process(make_model: Callable[[], nn.Module], limit: float, half: bool = False) -> str | None:
    """Fit a model on all ranks and in one process, and compare the weights and buffers."""
    ranks = process_state().world_size
    items = 4 * _BS * ranks + 1  # the last batch leaves some ranks without an item

    def weights(bs: int, distributed: bool) -> torch.Tensor:
        set_seed(0)
        learn = _learner(items, bs, [], make_model())
        if half:
            learn.add_cb(MixedPrecision(init_scale=128.0))  # low enough that no step overflows and is skipped
        _fit(learn, 2, distributed)
        return torch.cat([tensor.cpu().float().flatten() for tensor in learn.model.state_dict().values()])

    gap = (rank0_first(weights, _BS * ranks, False) - weights(_BS, True)).abs().max().item()
    return None if gap < limit else f"the weights differ from one process's by {gap:.2g}"


def tiny_fit() -> str | None:
    """Check that a fit on all ranks gives the weights of a fit in one process."""
    limit = 1e-2 if process_state().device.type == "xla" else 1e-4  # TPUs multiply in bfloat16
    return _compare_with_one_process(lambda: nn.Linear(3, 1), limit)


def half_precision_fit() -> str | None:
    """Check a fit against one process for what most GPU jobs train: convolutions and batch norm, in float16."""

    def make_model() -> nn.Module:
        image = nn.Unflatten(1, (1, 1, 3))
        return nn.Sequential(image, nn.Conv2d(1, 2, 1, bias=False), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(6, 1))

    return _compare_with_one_process(make_model, 5e-3, half=True)


_DoctorCheck = tuple[Callable[[], str | None], str]  # and what to try if it fails
_CHECKS: dict[str, _DoctorCheck] = {
    "collectives": (collectives, NETWORK_ADVICE),
    "run once": (run_once, "Give each job a port of its own, and install the same fastai_dist on every machine."),
    "shared memory": (shared_memory, SHM_ADVICE),
    "shuffles agree": (shuffles, "Install the same Python, NumPy and torch on every machine."),
    "fit equals one process": (
        tiny_fit,
        "Try --device cpu. If that passes, suspect the device or its driver; if not, install the versions of "
        "fastai and torch that fastai_dist requires.",
    ),
}
_GPU_CHECKS: dict[str, _DoctorCheck] = {
    "batch norm in half precision": (
        half_precision_fit,
        "Suspect the driver or cuDNN. Until that is fixed, train without to_fp16(), or with sync_bn=False.",
    ),
}


def main() -> None:
    """Run the checks in order, and exit with 1 at the first that fails."""
    state = process_state()
    name = f" ({torch.cuda.get_device_name(state.device)})" if state.device.type == "cuda" else ""
    devices = gather_objects(f"rank {state.rank}: {state.device}{name}")
    state.print(f"devices   {', '.join(devices)}; {torch.cuda.device_count()} GPUs visible")
    state.print(f"back end  {state.backend}, {torch.get_num_threads()} thread(s) a rank")
    checks = {**_CHECKS, **_GPU_CHECKS} if state.device.type == "cuda" else _CHECKS
    for title, (check, fix) in checks.items():
        try:
            faults = [fault for fault in gather_objects(check()) if fault]
        except Exception as error:
            raise DistributedError(f"The check '{title}' raised {type(error).__name__}: {error}\n{fix}") from error
        state.print(f"FAILED    {title}: {faults[0]}. {fix}" if faults else f"ok        {title}")
        if faults:  # each check relies on those before it
            state.barrier()
            sys.exit(1)
