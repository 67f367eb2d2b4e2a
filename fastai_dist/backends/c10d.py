"""CPU processes over gloo and GPUs over NCCL. They differ only in how the device is chosen and seeded."""

import os
from collections.abc import Callable

import torch

from ..errors import DistributedError
from .base import Backend, Claim, RngState

_VISIBILITY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


class CpuBackend(Backend):
    """Ranks that train on the CPU, and communicate over gloo."""

    name = "gloo"
    device = torch.device("cpu")


class CudaBackend(Backend):
    """Ranks that train on a GPU each, and communicate over NCCL."""

    name = group = "nccl"

    def __init__(self) -> None:
        if not torch.cuda.device_count():
            raise DistributedError(
                "The device 'cuda' was asked for, but torch sees no GPU. "
                "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use FASTAI_DIST_DEVICE=cpu (--device cpu)."
            )
        self.device = torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)

    def visible(self) -> str:
        # Under `srun --gpus-per-task=1` every task is told "0" and has another card, so only the UUIDs differ.
        uuids = [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]
        return repr((uuids, [os.environ.get(name, "") for name in _VISIBILITY_VARIABLES]))

    def claim(self, claim: Claim) -> None:
        if claim.world_size == 1:
            return  # alone, the user's own choice of card stands
        cards = torch.cuda.device_count()
        if claim.over_gloo:
            self.name = self.group = "gloo"  # unlike NCCL, it lets ranks share a card
        elif claim.sharers > cards:
            raise DistributedError(
                f"{claim.sharers} ranks were started on a machine with {cards} GPU(s), and each needs its own. "
                f"Start at most {cards}, or train on the CPU with FASTAI_DIST_DEVICE=cpu (--device cpu)."
            )
        self.device = torch.device("cuda", claim.index % cards)
        torch.cuda.set_device(self.device)

    def check(self, world_size: int) -> None:
        # Reading the sum makes a broken link between cards hang here, where the watchdog has advice for it.
        ones = torch.ones(2, device=self.device)
        self.all_reduce(ones)
        total = ones.tolist()[0]
        if total != world_size:
            raise DistributedError(
                f"An all-reduce of ones over {world_size} ranks gave {total:g}, so they would not train together. "
                "NCCL_P2P_DISABLE=1 avoids a faulty link between cards, and NCCL_DEBUG=INFO says more."
            )

    def record_event(self) -> Callable[[], bool] | None:
        if torch.cuda.is_current_stream_capturing():
            return None  # an event inside a CUDA graph cannot be queried
        event = torch.cuda.Event()
        event.record()

        def is_done() -> bool:
            torch.cuda.set_device(self.device)  # a new thread starts on card 0, and must make no context there
            return bool(event.query())

        return is_done

    def seed(self, seed: int) -> None:
        torch.cuda.manual_seed(seed)

    def rng_state(self) -> bytes:
        return torch.cuda.get_rng_state().numpy().tobytes()

    def set_rng_state(self, state: RngState) -> None:
        torch.cuda.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
