"""The back end for XLA devices, through torch-xla."""

import os
import threading
import warnings
from contextlib import AbstractContextManager
from importlib import metadata
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..errors import DistributedError
from .base import Backend, DeviceRequest, RngState

_INSTALL = "pip install 'torch==2.9.*' 'torch-xla[tpu]==2.9.*' torchvision"


def _require_torch_xla() -> None:
    """Raise an error unless a matching torch-xla is installed.

    It declares no torch requirement, and beside the wrong one its import dies on an undefined symbol.
    """
    try:
        version = metadata.version("torch-xla")
    except metadata.PackageNotFoundError:
        raise DistributedError(
            f"The device 'xla' needs torch-xla, which is not installed. It ends at torch 2.9, and its successor "
            f"TorchTPU is not supported. Run: {_INSTALL} (or train on the CPU, with FASTAI_DIST_DEVICE=cpu)"
        ) from None
    if version.split(".")[:2] != torch.__version__.split(".")[:2]:
        raise DistributedError(f"torch-xla {version} does not work with torch {torch.__version__}. Run: {_INSTALL}")


_require_torch_xla()

import torch_xla  # noqa: E402
import torch_xla.core.xla_model as xm  # noqa: E402
import torch_xla.distributed.spmd as xs  # noqa: E402
import torch_xla.runtime as xr  # noqa: E402

from ..compat.pytorch import xla_internals  # noqa: E402


def _is_replica() -> bool:
    """Return whether the runtime has been started as one of several processes, as `torch_xla.launch` does."""
    return "PJRT_LOCAL_PROCESS_RANK" in os.environ and xla_internals.runtime_is_initialized()


def _start_replica(request: DeviceRequest) -> None:
    """Start the runtime as one of this machine's processes."""
    if xr.device_type() == "TPU":
        expected = xla_internals.tpu_processes_expected()
        if expected and request.sharers != expected:  # the runtime would wait for the missing ones
            raise DistributedError(
                f"{request.sharers} ranks were started on a machine with {expected} TPU chips. "
                "Start one rank for each chip: leave out -n."
            )
        # Kaggle presets these for a single process, and torch-xla fills in only what is not set.
        if os.environ.get("TPU_PROCESS_ADDRESSES") == "local":
            del os.environ["TPU_PROCESS_ADDRESSES"]
            os.environ.pop("CLOUD_TPU_TASK_ID", None)
    xla_internals.initialize_multiprocess(request.index, request.sharers)


def _refuse_threads() -> None:
    """Raise an error if this process has several devices, as on TPU v2 and v3."""
    if xr.addressable_device_count() > 1:
        raise DistributedError(
            f"This process has {xr.addressable_device_count()} XLA devices, so its replicas would be threads, which "
            "fastai cannot run. Start one plain process (python train.py, with no launcher): it uses every device "
            "through SPMD."
        )


class XlaBackend(Backend):
    """Training on XLA: a process for each chip, or one process that spreads batches over several devices (SPMD)."""

    name = "xla"
    device = torch.device("xla", 0)
    lazy = True
    hosts_model = True

    def __init__(self) -> None:
        self.native = False  # whether to use XLA's own all-reduce, which its CPU device lacks between processes
        self._alone = True
        self._mesh: xs.Mesh | None = None  # under SPMD
        self._started = False

    def rank_variables(self) -> dict[str, str]:
        if not _is_replica():
            return {}
        if threading.current_thread() is not threading.main_thread():
            _refuse_threads()
        numbers = {"RANK": xr.global_ordinal(), "WORLD_SIZE": xr.world_size(), "LOCAL_RANK": xr.local_ordinal()}
        return {name: str(value) for name, value in numbers.items()}

    def claim(self, request: DeviceRequest) -> None:
        self._alone = request.world_size == 1
        if self._alone:
            return  # the runtime stays unstarted, in case the script calls torch_xla.launch next
        self.native = xr.device_type() != "CPU"
        if self.native:
            if not _is_replica():
                _start_replica(request)
            _refuse_threads()
            if xr.world_size() != request.world_size:
                raise DistributedError(
                    f"{request.world_size} ranks were started, but the XLA runtime has {xr.world_size()} devices. "
                    "Start one rank for each chip: leave out -n."
                )
        self.start()

    def start(self) -> None:
        if self._started:
            return
        self._started = True
        if self._alone and not _is_replica() and xr.addressable_runtime_device_count() > 1:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that tensors made earlier are replicated: there are none of ours
                xr.use_spmd()
            count = xr.global_runtime_device_count()
            self._mesh = xs.Mesh(list(range(count)), (count,), ("data",))
        self.device = torch_xla.device()

    def check(self, world_size: int) -> None:
        self._check_sum_of_ones(world_size, "Start them with `fastai-dist launch --device xla`, one for each chip.")

    @property
    def comm_device(self) -> torch.device:
        return torch.device("cpu")

    def all_reduce(self, tensor: Tensor) -> None:
        if self.native:
            xm.all_reduce(xm.REDUCE_SUM, [tensor])
        else:  # gloo accepts an XLA tensor, and silently does nothing with it
            self.flush()
            host = tensor.cpu()
            dist.all_reduce(host)
            tensor.copy_(host)

    def flush(self) -> None:
        torch_xla.sync()

    def move(self, module: nn.Module, device: torch.device) -> None:
        # By default a move to XLA makes new Parameters, which the optimizer does not hold and which untie weights.
        # https://github.com/pytorch/xla/issues/1623 and https://github.com/pytorch/xla/issues/7042
        before = torch.__future__.get_swap_module_params_on_conversion()
        torch.__future__.set_swap_module_params_on_conversion(True)
        try:
            module.to(device)
        finally:
            torch.__future__.set_swap_module_params_on_conversion(before)

    def put(self, tensor: Tensor) -> Tensor:
        moved = tensor.as_subclass(Tensor).to(self.device)
        if self._mesh is not None and moved.ndim and len(moved) % self._mesh.size() == 0:
            xs.mark_sharding(moved, self._mesh, ("data",) + (None,) * (moved.ndim - 1))
        return moved

    def scalar(self, value: float) -> Tensor:
        return torch.tensor([value]).to(self.device)[0]  # a plain 0 or 1 would be compiled into the graph

    def autocast(self, half: bool) -> AbstractContextManager[Any]:
        if half:
            warnings.warn(
                "XLA has no float16 autocast: to_fp16() trains in bfloat16, with no loss scaling.", stacklevel=2
            )
        return torch.autocast("xla", dtype=torch.bfloat16)

    def seed(self, seed: int) -> None:
        xm.set_rng_state(seed)

    def rng_state(self) -> int | None:
        return xm.get_rng_state() if self._started else None

    def set_rng_state(self, state: RngState) -> None:
        xm.set_rng_state(state)
