"""The back end for ranks that train on GPUs."""

import os
from collections.abc import Callable

import torch
import torch.distributed as dist

from ..errors import DistributedError
from .base import Backend, DeviceRequest, RngState
from .clocks import CudaClock

_VISIBILITY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


class CudaBackend(Backend):
    """Training on a GPU for each rank, with collectives over NCCL."""

    name = "nccl"
    group = "nccl"
    clock = CudaClock()

    def __init__(self) -> None:
        if not torch.cuda.device_count():
            raise DistributedError(
                "The device 'cuda' was asked for, but torch sees no GPU. "
                "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use FASTAI_DIST_DEVICE=cpu (--device cpu)."
            )
        self.device = torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)

    def is_usable(self) -> bool:
        return torch.cuda.is_available()  # `device_count` also counts GPUs whose driver is too old

    def visible(self) -> str:
        try:
            uuids = [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]
        except RuntimeError as error:
            raise DistributedError(
                f"This machine has a GPU, but torch {torch.__version__} cannot start it: {error}\n"
                f"Update the driver to one for CUDA {torch.version.cuda}, or install a build of torch for the CUDA "
                "version that nvidia-smi shows. Or train on the CPU, with FASTAI_DIST_DEVICE=cpu (--device cpu)."
            ) from None
        # Under `srun --gpus-per-task=1` every task is told "0" and has another GPU, so only the UUIDs differ.
        return repr((uuids, [os.environ.get(name, "") for name in _VISIBILITY_VARIABLES]))

    def chosen_by_script(self) -> int | None:
        if not dist.is_initialized() or dist.group.WORLD is None:
            return self.requested_gpu
        if (bound := dist.group.WORLD.bound_device_id) is not None:
            return bound.index
        return torch.cuda.current_device() if torch.cuda.is_initialized() else 0

    def claim(self, request: DeviceRequest) -> None:
        if request.world_size == 1:
            return  # alone, the user's own choice of GPU stands
        gpus = torch.cuda.device_count()
        if request.over_gloo:
            self.name = "gloo"  # unlike NCCL, it lets ranks share a GPU
            self.group = "gloo"
        elif request.sharers > gpus:
            raise DistributedError(
                f"{request.sharers} ranks were started on a machine with {gpus} GPU(s), and each needs its own. "
                f"Start at most {gpus}, or train on the CPU with FASTAI_DIST_DEVICE=cpu (--device cpu)."
            )
        chosen = request.chosen_by_script[request.index] if _script_chose_gpus(request) else None
        self.device = torch.device("cuda", request.index % gpus if chosen is None else chosen)
        torch.cuda.set_device(self.device)

    def check(self, world_size: int) -> None:
        # Reading the sum makes a broken link between GPUs hang here, where the watchdog has advice for it.
        advice = "NCCL_P2P_DISABLE=1 avoids a faulty link between cards, and NCCL_DEBUG=INFO says more."
        self._check_sum_of_ones(world_size, advice)

    def record_event(self) -> Callable[[], bool] | None:
        if torch.cuda.is_current_stream_capturing():
            return None  # an event inside a CUDA graph cannot be queried
        event = torch.cuda.Event()
        event.record()
        done = False

        def is_done() -> bool:
            nonlocal done
            if not done:  # a needless query would break another thread's capture of a CUDA graph
                torch.cuda.set_device(self.device)  # a new thread starts on GPU 0, and must make no context there
                done = bool(event.query())
            return done

        return is_done

    def peak_memory(self) -> int:
        return torch.cuda.max_memory_allocated(self.device)

    def seed(self, seed: int) -> None:
        torch.cuda.manual_seed(seed)

    def rng_state(self) -> bytes:
        return torch.cuda.get_rng_state().numpy().tobytes()

    def set_rng_state(self, state: RngState) -> None:
        torch.cuda.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def _script_chose_gpus(request: DeviceRequest) -> bool:
    """Return whether the script has spread the ranks over the GPUs itself. All on GPU 0 is only the default."""
    chosen = request.chosen_by_script
    if None in chosen or not any(chosen):
        return False
    return request.over_gloo or len(set(chosen)) == len(chosen)
