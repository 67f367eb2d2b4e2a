"""`Source`: what it takes to load one rank's slices of a loader's global batches, whatever kind of loader it is."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..batching import batch_count, batch_span, rank_slice
from ..process.rng import PassRng


@dataclass
class LocalBatch:
    """One rank's part of one global batch."""

    batch: Any  # before `Source.finish`; None if nothing could be loaded
    rows: int  # 0 for a dummy batch, which keeps a rank with an empty slice in step and has no weight
    end: int  # the position in the epoch after this step
    short: bool = False  # the dataset skipped an item
    loader_attributes: dict[str, Any] = field(default_factory=dict)  # what loading it has noted on the loader


@dataclass(frozen=True)
class Start:
    """Where in an epoch to begin, and the global batch size with which that epoch was laid out."""

    position: int = 0
    size: int | None = None


@dataclass(frozen=True)
class Task:
    """What to load for one `LocalBatch`."""

    indices: Sequence[Any]
    real: bool
    span: range  # the positions of the global batch in the epoch


class Source:
    """Slices the batches of one loader."""

    presharded = False  # the loader gives this rank's data only
    may_pad = False  # the user's collate function may pad a slice to another length than the global batch

    def __init__(self, dl: Any, rank: int, world_size: int, split_batches: bool, bs: int | None = None) -> None:
        self.dl = dl
        self.rank = rank
        self.world_size = world_size
        self.split_batches = split_batches
        self.size = bs and bs * (1 if split_batches else world_size)  # of a global batch; None if the loader has none
        self.agree_on_order: Callable[[list[Any], int | None], list[Any]] = _own_order  # given the dataset's size
        self.agree_on_stream: Callable[[Any, Callable[[], Any]], None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Loader workers that are spawned get a pickled copy, which must not hold the job."""
        return {**vars(self), "agree_on_order": _own_order, "agree_on_stream": None, "_pass_rng": None}

    def __len__(self) -> int:
        """Steps in an epoch. A TypeError if that is not known, as from `len` of the loader itself."""
        raise NotImplementedError

    def real_steps(self) -> int:
        """Steps in which this rank has something: all but the last, if that has fewer units than there are ranks."""
        steps = len(self)
        units, size = self.units()
        in_last_step = units - (steps - 1) * size
        return steps - 1 if steps and 0 < in_last_step <= self.rank else steps

    def units(self) -> tuple[int, int]:
        """How many items (or whole batches, if those are dealt out) there are in an epoch, and in a step."""
        return 0, 0

    def open(self, pass_rng: PassRng, start: Start, training: bool) -> Iterator[LocalBatch]:
        """Lay out an epoch now, and return its batches from `start` on. Loading waits until they are asked for."""
        raise NotImplementedError

    def remaining(self, start: Start) -> int:
        """Steps from `start` to the end of the epoch that has been opened."""
        return len(self) - start.position

    def refill(self, position: int, all_gather: Callable[[Any], list[Any]]) -> Iterator[LocalBatch]:
        """The rest of the open epoch, after a slice has come up short."""
        raise NotImplementedError

    def finish(self, batch: Any) -> Any:
        """The last of the loading, put off until the batch is needed."""
        return batch

    def final_targets(self, batch: Any, inputs: int | None) -> Tensor | None:
        """The targets that the loss will get, if they can be read on the host before `finish`.

        `inputs` is the number of the batch's fields that go to the model; by default, all but the last.
        """
        if not isinstance(batch, tuple | list) or len(batch) < 2:
            return None
        targets = batch[-1:] if inputs is None else batch[inputs:]
        return targets[0] if len(targets) == 1 and isinstance(targets[0], Tensor) and targets[0].is_cpu else None

    def items_before(self, position: int) -> list[Any]:
        """With `may_pad`: load the items of the global batch that ends at `position`."""
        raise NotImplementedError

    def collate(self, items: list[Any]) -> Any:
        """With `may_pad`: make a batch of items."""
        raise NotImplementedError

    def close(self) -> None:
        """The epoch has been read to its end."""

    def get_state(self) -> dict[str, Any]:
        """The loader's own part in deciding the next epoch's order, as plain values."""
        return loader_state(self.dl)

    def set_state(self, state: dict[str, Any]) -> None:
        """Restore what `get_state` gave."""
        set_loader_state(self.dl, state)

    def cut(self, order: Sequence[Any], size: int, position: int, training: bool) -> Iterator[Task]:
        """Tasks for global batches of `size`, from an epoch's indices."""
        for step in range(batch_count(len(order) - position, size)):
            span = batch_span(len(order), size, step, position)
            yield self.task(order[span.start : span.stop], span, training)

    def task(self, indices: Sequence[Any], span: range, training: bool) -> Task:
        """The task for this rank's slice of a global batch."""
        mine = rank_slice(len(indices), self.rank, self.world_size)
        if not mine:
            return Task(indices[: dummy_rows(training)], False, span)
        return Task(indices[mine.start : mine.stop], True, span)


def dummy_rows(training: bool) -> int:
    """A dummy batch for training has two rows where it can, for layers that refuse a batch of one."""
    return 2 if training else 1


def _own_order(order: list[Any], items: int | None) -> list[Any]:
    return order


def _generators(dl: Any) -> list[torch.Generator]:
    holders = (dl, vars(dl).get("sampler"), getattr(vars(dl).get("batch_sampler"), "sampler", None))
    found = (getattr(holder, "__dict__", {}).get("generator") for holder in holders)
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def loader_state(dl: Any) -> dict[str, Any]:
    """The state of the loader's own random generators."""
    if not hasattr(dl, "__dict__"):
        return {}
    rng = vars(dl).get("rng")
    return {
        "rng": rng.getstate() if hasattr(rng, "getstate") else None,
        "generators": [generator.get_state().numpy().tobytes() for generator in _generators(dl)],
    }


def set_loader_state(dl: Any, state: dict[str, Any]) -> None:
    """Restore what `loader_state` gave."""
    if state.get("rng") is not None:
        dl.rng.setstate(state["rng"])
    if state.get("generators"):
        for generator, saved in zip(_generators(dl), state["generators"]):
            generator.set_state(torch.frombuffer(bytearray(saved), dtype=torch.uint8))


def draw_base_seed(generator: torch.Generator | None = None) -> int:
    """torch draws one number whenever a loader is iterated. Doing so too keeps later shuffles those of one process."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())
