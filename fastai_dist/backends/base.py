"""The interface of a back end."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..errors import DistributedError
from .clocks import Clock

RngState = bytes | int


@dataclass(frozen=True)
class DeviceRequest:
    """A rank's request for a device: where it stands among the ranks of its machine that see the same devices."""

    index: int = 0  # among those ranks
    sharers: int = 1  # how many they are
    world_size: int = 1
    over_gloo: bool = False  # the script made a gloo group of its own
    chosen_by_script: tuple[int | None, ...] = ()  # what `Backend.chosen_by_script` gave on each of those ranks


class Backend:
    """All that is particular to a kind of device: choosing one, reducing over ranks, moving data, and seeding.

    The defaults suit any device on which torch runs eagerly.
    """

    name: str  # what `process_state().backend` reports
    device: torch.device  # this rank's
    group = "gloo"  # the c10d back end of the default process group
    lazy = False  # operations are traced and compiled, so DDP, FSDP2 and fused optimizer steps do not apply
    hosts_model = False  # fastai does not know the device, so we move the model there for each fit
    requested_gpu: int | None = None  # the GPU that this rank is to take, whatever its number
    clock = Clock()

    def is_usable(self) -> bool:
        """Return whether torch can start the device."""
        return True

    def visible(self) -> str:
        """Return a text that identifies the devices that this process sees. Ranks with one text share them out."""
        return ""

    def chosen_by_script(self) -> int | None:
        """Return the index of the device that the script is using, if it made the process group itself."""
        return None

    def rank_variables(self) -> dict[str, str]:
        """Return RANK, WORLD_SIZE and LOCAL_RANK, if the device's own launcher started us without setting them."""
        return {}

    def claim(self, request: DeviceRequest) -> None:
        """Take this rank's device."""

    def start(self) -> None:
        """Make the device ready, if `claim` has postponed that."""

    def check(self, world_size: int) -> None:
        """Raise an error unless an all-reduce over the new group gives the right sum. Every rank must call this."""

    def _check_sum_of_ones(self, world_size: int, advice: str) -> None:
        ones = torch.ones(2, device=self.device)
        self.all_reduce(ones)
        total = ones.tolist()[0]
        if total != world_size:
            raise DistributedError(
                f"An all-reduce of ones over {world_size} ranks gave {total:g}, so they would not train together. "
                f"{advice}"
            )

    @property
    def comm_device(self) -> torch.device:
        """Where a tensor must be for the default process group to carry it."""
        return self.device

    def all_reduce(self, tensor: Tensor) -> None:
        """All-reduce (sum) a tensor on `device`, in place. Every rank must call this."""
        dist.all_reduce(tensor)

    def record_event(self) -> Callable[[], bool] | None:
        """Return a function that tells any thread if the work queued so far is done; None if collectives block."""
        return None

    def peak_memory(self) -> int:
        """Return the most bytes that this process has held on the device: by default, its peak resident memory."""
        import resource  # Windows has none

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def flush(self) -> None:
        """Start the work that has been traced so far."""

    def move(self, module: nn.Module, device: torch.device) -> None:
        """Move a module, and keep its Parameter objects."""
        module.to(device)

    def put(self, tensor: Tensor) -> Tensor:
        """Move one tensor of a batch to the device."""
        return tensor.to(self.device)

    def scalar(self, value: float) -> float | Tensor:
        """Return a number that changes from step to step in a form that causes no recompiling."""
        return value

    def autocast(self, half: bool) -> AbstractContextManager[Any]:
        """Return the autocast context that replaces fastai's, if `hosts_model`. `half` asks for float16."""
        return torch.autocast(self.device.type, dtype=torch.float16 if half else torch.bfloat16)

    def seed(self, seed: int) -> None:
        """Seed the device's own generator."""

    def rng_state(self) -> RngState | None:
        """Return the state of the device's own generator, as a plain value; None if it has none."""
        return None

    def set_rng_state(self, state: RngState) -> None:
        """Restore what `rng_state` gave."""
