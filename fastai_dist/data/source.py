"""The interface by which one rank's slices of a loader's global batches are loaded, whatever the kind of loader."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..common.batching import Shares, batch_count, batch_span, rank_slice
from ..common.generators import Generator, generator_state, set_generator_state
from ..common.rows import DUMMY_ROWS, Layout, Rows, parts_of
from ..common.snapshot import generators_in
from ..process.rng import EpochRng
from .collating import Collated, pack, unpack

AllGather = Callable[[bytes], list[bytes]]


@dataclass
class LocalBatch:
    """One rank's part of one global batch."""

    batch: Any  # before `Source.finish`; None if nothing could be loaded
    rows: int  # 0 for a dummy batch, which keeps a rank with an empty slice in step and has no weight
    end: int  # the position in the epoch after this step
    short: bool = False  # the dataset skipped an item
    layout: Layout = None  # where the rows are, if a probe has found that out
    is_slice: bool = True  # if not, `Source.whole_batch` must make the global batch of it
    digest: int = 0  # below 2**20. If the ranks' differ, their slices are no parts of one batch.
    indices: Sequence[Any] = ()  # of its items

    def with_collated(self, collated: Collated) -> "LocalBatch":
        """Return a copy that holds what a `Collator` has made."""
        if collated.items is not None:
            return replace(self, batch=collated.items, is_slice=False)
        parts = parts_of(collated.batch, collated.layout)
        widths = [[*part.shape[: at.dim], *part.shape[at.dim + 1 :]] for part, at in parts if isinstance(at, Rows)]
        return replace(self, batch=collated.batch, layout=collated.layout, digest=short_digest(repr(widths).encode()))


def short_digest(data: bytes) -> int:
    """Return a digest that a float32 holds exactly."""
    return zlib.crc32(data) % 2**20


class Stage(NamedTuple):
    """One of a loader's batch transforms, or several of fastai's own."""

    transform: object
    call: Callable[[Any], Any]
    is_fastai: bool

    @property
    def name(self) -> str:
        return str(getattr(self.transform, "name", None) or getattr(self.transform, "__name__", self.transform))


@dataclass(frozen=True)
class Start:
    """Where in an epoch to begin, and the global batch size with which that epoch began."""

    position: int = 0
    size: int | None = None


@dataclass(frozen=True)
class Task:
    """What to load for one `LocalBatch`."""

    indices: Sequence[Any]
    real: bool  # False for a dummy batch
    span: range  # the positions of the global batch in the epoch


class Source:
    """Loads one rank's slices of a loader's batches. `source_for` in `loader.py` chooses the subclass."""

    presharded = False  # the loader gives this rank's data only
    in_learner_loop = False  # only a Learner's loop calls `whole_batch`; any other is always given slices
    divides = True  # if not, a collate function of the user's is never given a slice
    shares: Shares = None  # set for a Learner's loop
    may_read_ahead = False  # no callback can change the dataset during the pass
    has_own_collate = False  # the user's code makes the batches

    def __init__(self, dl: Any, rank: int, world_size: int, split_batches: bool, bs: int | None = None) -> None:
        self.dl = dl
        self._epoch_rng: EpochRng  # from `open` on
        self.rank = rank
        self.world_size = world_size
        self.split_batches = split_batches
        self.size = bs and bs * (1 if split_batches else world_size)  # of a global batch; None if the loader has none
        self.agree_on_order: Callable[[list[Any], int | None], list[Any]] = _own_order  # given the dataset's size
        self.agree_on_stream: Callable[[Any, Callable[[], Any]], None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Leave out whatever holds the job: loader workers that are spawned get a pickled copy."""
        return {**vars(self), "agree_on_order": _own_order, "agree_on_stream": None, "_epoch_rng": None}

    def __len__(self) -> int:
        """Return the steps in an epoch. Raises TypeError if that is not known, as `len` of the loader itself does."""
        raise NotImplementedError

    def real_steps(self) -> int:
        """Return the steps in which this rank has rows: all, unless the last has too few units to reach it."""
        steps = len(self)
        units, size = self.units()
        in_last_step = units - (steps - 1) * size
        return steps - 1 if steps and 0 < in_last_step <= self.rank else steps

    def units(self) -> tuple[int, int]:
        """Return how many items (or whole batches, if those go round-robin) are in an epoch, and in a step."""
        return 0, 0

    def open(self, epoch_rng: EpochRng, start: Start) -> Iterator[LocalBatch]:
        """Fix an epoch's order now, and return its batches from `start` on. They are loaded when they are asked for."""
        raise NotImplementedError

    def remaining(self, start: Start) -> int:
        """Return the steps from `start` to the end of the open epoch."""
        return len(self) - start.position

    def refill(self, position: int, all_gather: AllGather) -> Iterator[LocalBatch]:
        """Return the rest of the open epoch, after the dataset has skipped an item. Every rank must call this."""
        raise NotImplementedError

    def to_device(self, batch: Any) -> Any:
        """Move a batch to where the loader's batch transforms run."""
        return batch

    def stages(self) -> list[Stage]:
        """Return the loader's batch transforms, which are put off until the batch is needed."""
        return []

    def finish(self, batch: Any) -> Any:
        """Apply `to_device` and all the `stages` to a batch."""
        return batch

    def final_targets(self, batch: Any, inputs: int | None) -> Tensor | None:
        """Return the targets that the loss will get, if they can be read on the host before `finish`.

        `inputs` is the number of the batch's fields that go to the model; by default, all but the last.
        """
        if not isinstance(batch, tuple | list) or len(batch) < 2:
            return None
        targets = batch[-1:] if inputs is None else batch[inputs:]
        return targets[0] if len(targets) == 1 and isinstance(targets[0], Tensor) and targets[0].is_cpu else None

    def whole_batch(self, local: LocalBatch, all_gather: AllGather, are_alike: bool) -> Any:
        """Return the global batch, when some rank's `local` is no slice of it. Every rank must call this.

        The ranks all-gather their items, and each collates them all. `are_alike` says that their digests agree.
        """
        own = local.batch
        if not local.rows:
            own = pack([])
        elif local.is_slice:  # its shapes differ from the others', which the probe did not see coming
            with self._epoch_rng.private("items again", local.end, self.own_generators):
                own = pack(self.load_items(local.indices))
        return self.collate([item for items in all_gather(own) for item in unpack(items)])

    def load_items(self, indices: Sequence[Any]) -> list[Any]:
        """Load some items in this process. Needed only with `has_own_collate`."""
        raise NotImplementedError

    def collate(self, items: list[Any]) -> Any:
        """Make a global batch of items. Needed only with `has_own_collate`."""
        raise NotImplementedError

    def unsliced(self) -> "Source":
        """Make this source load whole global batches, with no other rank, and return it."""
        self.rank = 0
        self.world_size = 1
        return self

    @cached_property
    def own_generators(self) -> list[Generator]:
        """The random generators that the dataset and its transforms hold. Each rank needs other numbers from them."""
        if not self.in_learner_loop:
            return []
        code = [getattr(self.dl, name, None) for name in ("dataset", "after_item", "create_item")]
        return generators_in(data=code, skip=[self.dl])

    def close(self) -> None:
        """Tell the loader that the epoch has been read to its end."""

    def get_state(self) -> dict[str, Any]:
        """Return the loader's own state that decides the next epoch's order, as plain values."""
        return loader_state(self.dl)

    def set_state(self, state: dict[str, Any]) -> None:
        """Restore what `get_state` gave."""
        set_loader_state(self.dl, state)

    def cut(self, order: Sequence[Any], size: int, position: int) -> Iterator[Task]:
        """Yield this rank's task for each global batch of `size`, from `position` on in an epoch's indices."""
        for step in range(batch_count(len(order) - position, size)):
            span = batch_span(len(order), size, step, position)
            yield self.task(order[span.start : span.stop], span)

    def own_slice(self, count: int) -> range:
        """Return this rank's rows of a global batch of `count`."""
        return rank_slice(count, self.rank, self.world_size, self.shares)

    def task(self, indices: Sequence[Any], span: range) -> Task:
        """Return the task for this rank's slice of a global batch."""
        mine = self.own_slice(len(indices))
        if not mine:
            return Task(indices[:DUMMY_ROWS], False, span)
        return Task(indices[mine.start : mine.stop], True, span)


def _own_order(order: list[Any], items: int | None) -> list[Any]:
    return order


def _generators(dl: Any) -> list[torch.Generator]:
    holders = (dl, vars(dl).get("sampler"), getattr(vars(dl).get("batch_sampler"), "sampler", None))
    found = (getattr(holder, "__dict__", {}).get("generator") for holder in holders)
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def loader_state(dl: Any) -> dict[str, Any]:
    """Return the state of the loader's own random generators."""
    if not hasattr(dl, "__dict__"):
        return {}
    rng = vars(dl).get("rng")
    return {
        "rng": rng.getstate() if hasattr(rng, "getstate") else None,
        "generators": [generator_state(generator) for generator in _generators(dl)],
    }


def set_loader_state(dl: Any, state: dict[str, Any]) -> None:
    """Restore what `loader_state` gave."""
    if state.get("rng") is not None:
        dl.rng.setstate(state["rng"])
    if state.get("generators"):
        for generator, saved in zip(_generators(dl), state["generators"]):
            set_generator_state(generator, saved)
