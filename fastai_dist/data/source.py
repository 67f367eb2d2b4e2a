"""What all kinds of loader have in common."""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from ..batching import batch_count, batch_span, rank_slice
from ..process.rng import PassRng


@dataclass
class LocalBatch:
    """One rank's part of one global batch."""

    batch: Any  # before `Source.finish`; None if nothing could be loaded
    real: bool  # False for a dummy, which keeps a rank with an empty slice in step and has no weight
    end: int  # the position in the epoch after this step
    short: bool = False  # the dataset skipped an item


@dataclass(frozen=True)
class Start:
    """Where in an epoch to begin, and the global batch size with which that epoch was laid out."""

    position: int = 0
    size: int | None = None


@dataclass(frozen=True)
class Task:
    """What to load for one piece."""

    indices: Sequence[Any]
    real: bool
    span: range


class Source:
    """Slices the batches of one loader."""

    presharded = False

    def __init__(self, dl: Any, rank: int, world_size: int, split_batches: bool, bs: int | None = None) -> None:
        self.dl, self.rank, self.world_size, self.split_batches = dl, rank, world_size, split_batches
        self.size = bs and bs * (1 if split_batches else world_size)  # of a global batch; None if the loader has none
        self.agree: Callable[[list[Any]], list[Any]] = lambda order: order  # gives the order that all ranks follow

    def __len__(self) -> int:
        """Steps in an epoch. A TypeError if that is not known, as from `len` of the loader itself."""
        raise NotImplementedError

    def real_steps(self) -> int:
        """Steps in which this rank has something: all but the last, if that has fewer units than there are ranks."""
        steps = len(self)
        units, size = self.units()
        return steps - (steps > 0 and 0 < units - (steps - 1) * size <= self.rank)

    def units(self) -> tuple[int, int]:
        """How many items (or whole batches, if those are dealt out) there are in an epoch, and in a step."""
        return 0, 0

    def open(self, streams: PassRng, start: Start, training: bool) -> Iterator[LocalBatch]:
        """Lay out an epoch now, and return its pieces from `start` on. Loading waits until they are asked for."""
        raise NotImplementedError

    def remaining(self, start: Start) -> int:
        """Steps from `start` to the end of the epoch that has been opened."""
        return len(self) - start.position

    def refill(self, position: int, exchange: Callable[[Any], list[Any]]) -> Iterator[LocalBatch]:
        """The rest of the open epoch, after a piece has come up short."""
        raise NotImplementedError

    def finish(self, batch: Any) -> Any:
        """The last of the loading, put off until the batch is needed."""
        return batch

    def close(self) -> None:
        """The epoch has been read to its end."""

    def get_state(self) -> dict[str, Any]:
        """The loader's own part in deciding the next epoch's order, as plain values."""
        return loader_state(self.dl)

    def set_state(self, state: dict[str, Any]) -> None:
        set_loader_state(self.dl, state)

    def cut(self, order: Sequence[Any], size: int, position: int, training: bool) -> Iterator[Task]:
        """Tasks for global batches of `size`, from an epoch's indices."""
        for step in range(batch_count(len(order) - position, size)):
            span = batch_span(len(order), size, step, position)
            yield self.task(order[span.start : span.stop], span, training)

    def task(self, indices: Sequence[Any], span: range, training: bool) -> Task:
        mine = rank_slice(len(indices), self.rank, self.world_size)
        # A training dummy has two rows where it can, for layers that refuse a batch of one.
        return Task(indices[mine.start : mine.stop] if mine else indices[: 1 + training], bool(mine), span)


def _generators(dl: Any) -> list[torch.Generator]:
    holders = (dl, vars(dl).get("sampler"), getattr(vars(dl).get("batch_sampler"), "sampler", None))
    found = (getattr(holder, "__dict__", {}).get("generator") for holder in holders)
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def loader_state(dl: Any) -> dict[str, Any]:
    if not hasattr(dl, "__dict__"):
        return {}
    rng = vars(dl).get("rng")
    return {
        "rng": rng.getstate() if hasattr(rng, "getstate") else None,
        "generators": [generator.get_state().numpy().tobytes() for generator in _generators(dl)],
    }


def set_loader_state(dl: Any, state: dict[str, Any]) -> None:
    if state.get("rng") is not None:
        dl.rng.setstate(state["rng"])
    for generator, saved in zip(_generators(dl) if state else (), state.get("generators", ())):
        generator.set_state(torch.frombuffer(bytearray(saved), dtype=torch.uint8))


def draw_base_seed(generator: torch.Generator | None = None) -> int:
    """torch draws one number whenever a loader is iterated. Doing so too keeps later shuffles those of one process."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())


def outlast_sigterm() -> None:
    """In a loader's worker: if the rank handles SIGTERM, obey only its own, so that it lives to save a checkpoint."""
    if not callable(signal.getsignal(signal.SIGTERM)) or not hasattr(signal, "sigwaitinfo"):
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def listen() -> None:
        while True:
            with suppress(InterruptedError):
                if signal.sigwaitinfo({signal.SIGTERM}).si_pid == os.getppid():
                    os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
