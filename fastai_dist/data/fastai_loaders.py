"""Slices fastai's indexed loaders. An epoch's order is the loader's own `get_idxs`, at the global batch size."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property, partial
from itertools import tee
from typing import Any

from fastai.data.load import DataLoader
from fastai.text.data import LMDataLoader, SortedDL
from fastai.torch_core import TensorMask, to_device
from fastcore.foundation import L
from fasttransform import Pipeline, Transform
from torch import Tensor

from ..common.batching import batch_count
from ..common.declarations import is_per_rank
from ..common.rows import assume_layout, count_rows, take
from ..compat.fastai_internals import is_fastai_code, worker_settings
from ..compat.patching import patched_attributes
from ..errors import DistributedError
from ..process.rng import EpochRng, draw_seed
from .collating import Collated, Collator, pack, unpack
from .source import AllGather, LocalBatch, Source, Stage, Start, Task
from .workers import load_in_workers


def is_sliceable(dl: object) -> bool:
    """Return whether `dl` turns indices into batches as fastai's DataLoader does, so that we may load a slice."""
    stages = ("__iter__", "sample", "create_batches", "chunkify")
    return (
        isinstance(dl, DataLoader)
        and dl.indexed
        and dl.n is not None
        and all(getattr(getattr(dl, stage), "__func__", None) is getattr(DataLoader, stage) for stage in stages)
    )


def resized(dl: DataLoader, size: int | None) -> AbstractContextManager[None]:
    """Give `dl` another batch size for a while. `dl.new` would drop a subclass's state, and draw random numbers."""
    changes = {"bs": size}
    if isinstance(dl, LMDataLoader) and size:  # it lays its text out in `bs` rows when it is made
        row = (int(dl.chunks.totlen) - 1) // size
        batches = batch_count(row, dl.seq_len)
        changes.update(bl=row, n_batches=batches, last_len=row - (batches - 1) * dl.seq_len, n=batches * size)
    return patched_attributes(dl, **changes)


class ResampledMask(TensorMask):
    """A mask that batch transforms are yet to resample. It keeps its rows, and gains no label but 0."""


def steps_of(stage: Any) -> list[Any]:
    """Return the transforms in a stage of a loader, which is a pipeline, a function, or fastai's empty method."""
    if isinstance(stage, Pipeline):
        return list(stage.fs)
    return [] if getattr(stage, "__func__", None) in (DataLoader.before_batch, DataLoader.after_batch) else [stage]


def is_fastai_transform(transform: Any) -> bool:
    """Return whether a transform is fastai's, with no function of the user's for a type or for a matrix."""
    if isinstance(transform, Transform):
        functions = [method.implementation for method in getattr(getattr(transform, "encodes", None), "methods", ())]
        held = [step for name in ("aff_fs", "coord_fs", "fs") for step in vars(transform).get(name) or ()]
        functions += [getattr(step, "func", step) for step in held]
        is_wrapper = type(transform) is Transform and bool(functions)
        return (is_wrapper or is_fastai_code(type(transform))) and all(map(is_fastai_code, functions))
    return is_fastai_code(getattr(transform, "func", transform))


class FastaiSource(Source):
    """Loads a slice with the loader's own `do_item` and `do_batch`, here or in worker processes."""

    def __init__(self, dl: DataLoader, rank: int, world_size: int, split_batches: bool) -> None:
        super().__init__(dl, rank, world_size, split_batches, dl.bs)
        if isinstance(dl, LMDataLoader) and (self.size or 0) < world_size:
            raise DistributedError(
                f"A language model's {self.size} rows cannot be split among {world_size} ranks. Raise bs."
            )
        self._order: list[Any] = []
        own_collate = not all(map(is_fastai_code, (dl.create_batch, dl.do_batch, dl.retain)))
        pads_sorted_texts = isinstance(dl, SortedDL) and all(map(is_fastai_transform, steps_of(dl.before_batch)))
        own_collate |= bool(steps_of(dl.before_batch)) and not pads_sorted_texts
        self.has_own_collate = own_collate and self.size is not None

    def __len__(self) -> int:
        with resized(self.dl, self.size):
            return len(self.dl) if self.size else batch_count(len(self.dl), self._step_size(None))

    def units(self) -> tuple[int, int]:
        if isinstance(self.dl, LMDataLoader):
            return super().units()
        with resized(self.dl, self.size and 1):
            return len(self.dl), self._step_size(None)

    def _step_size(self, epoch_bs: int | None) -> int:
        """Return the number of indices in one step. With bs=None an index stands for a whole batch."""
        if self.size is None:
            return self.world_size
        # A language model's rows continue from batch to batch, so it keeps its size for the rest of the epoch.
        return epoch_bs if epoch_bs and isinstance(self.dl, LMDataLoader) else self.size

    def open(self, epoch_rng: EpochRng, start: Start) -> Iterator[LocalBatch]:
        dl = self.dl
        self._epoch_rng = epoch_rng
        self._collator = Collator(dl.do_batch, is_per_rank(dl.create_batch) or is_per_rank(dl), self.divides)
        self._epoch_bs = start.size or self.size
        with epoch_rng.shared(), resized(dl, self._epoch_bs):
            dl.randomize()
            dl.before_iter()
            order = dl.get_idxs()
            self._order = self.agree_on_order(order if isinstance(order, list) else list(order), dl.n)
            self._base_seed = draw_seed()
        self._stop = len(self._order)
        if dl.drop_last and self._epoch_bs:
            self._stop -= self._stop % self._epoch_bs
        order = self._order if self._stop == len(self._order) else self._order[: self._stop]
        return self.batches(self.cut(order, self._step_size(self._epoch_bs), start.position))

    def batches(self, tasks: Iterable[Task]) -> Iterator[LocalBatch]:
        """Load a slice for each task."""
        return (LocalBatch(*fields) for fields in self._run(tasks, self._load))

    def remaining(self, start: Start) -> int:
        return batch_count(self._stop - start.position, self._step_size(self._epoch_bs))

    def _items(self, task: Task) -> list[Any]:
        """Load a task's items, with None for each that the dataset skips."""
        with resized(self.dl, self._epoch_bs):
            return [self.dl.do_item(index) for index in task.indices]

    def load_items(self, indices: Sequence[Any]) -> list[Any]:
        return [item for item in self._items(Task(indices, True, range(0))) if item is not None]

    def _load(self, task: Task) -> list[Any]:
        """Load a task's slice, and return the fields of a LocalBatch: in a list, so that torch can pin them."""
        items = self.load_items(task.indices)
        short = task.real and len(items) < len(task.indices) and self.size is not None
        local = LocalBatch(None, 0, task.span.stop, short)
        if self.has_own_collate and self.in_learner_loop:
            collated = self._collator(items) if items else Collated(items=pack([]))
            local = replace(local.with_collated(collated), indices=task.indices)
        elif items:
            local.batch = self._collate(items, self._order[task.span.start : task.span.stop], task.indices)
        local.rows = self._rows(task, items, local.batch)
        return list(vars(local).values())

    def _rows(self, task: Task, items: list[Any], batch: Any) -> int:
        if not (task.real and items):
            return 0
        return len(items) if self.size else max(1, count_rows(batch))

    def _collate(self, items: list[Any], whole: list[Any], mine: Sequence[Any]) -> Any:
        """Collate this rank's `items`, whose indices are `mine`, as a slice of the batch of the indices `whole`."""
        dl = self.dl
        if self.size is None:
            return dl.do_batch(items[0])
        if isinstance(dl, SortedDL):  # pad as one process would, to the longest item of the global batch
            longest = max(whole, key=dl.res.__getitem__)
            if all(dl.res[index] != dl.res[longest] for index in mine) and (item := dl.do_item(longest)) is not None:
                batch = dl.do_batch([*items, item])
                return take(batch, assume_layout(batch, len(items) + 1), range(len(items)), len(items) + 1)
        return dl.do_batch(items)

    def _run(self, tasks: Iterable[Task], load: Callable[[Task], Any]) -> Iterator[Any]:
        """Yield `load(task)` for each task, called here or in the loader's workers."""
        if not worker_settings(self.dl).num_workers:
            for task in tasks:
                with self._epoch_rng.private("items", task.span.start, self.own_generators):
                    loaded = load(task)
                yield loaded
            return
        yield from load_in_workers(self, self._base_seed, tasks, load)

    def refill(self, position: int, all_gather: AllGather) -> Iterator[LocalBatch]:
        """Yield the rest of the epoch, filling each batch up from the next items, as one process does.

        The ranks tell each other which items they have loaded, and send on those that now fall into another rank's
        slice. So every rank must call this.
        """
        size = self._step_size(self._epoch_bs)
        tasks, to_load = tee(self.cut(self._order, size, position))
        queue: deque[int] = deque()  # the positions of the items that were not skipped
        loaded: dict[int, Any] = {}  # this rank's, by position

        def next_batch(count: int) -> LocalBatch:
            taken = [queue.popleft() for _ in range(count)]
            own = self.own_slice(count)
            mine = taken[own.start : own.stop]
            leaving = {at: loaded.pop(at) for at in {*taken} - {*mine} if at in loaded}
            arriving = {at: item for sent in all_gather(pack(leaving)) for at, item in unpack(sent).items()}
            items = [loaded.pop(at) if at in loaded else arriving[at] for at in mine]
            if self.has_own_collate:
                return LocalBatch(pack(items), len(items), taken[-1] + 1, is_slice=False)
            indices = [self._order[at] for at in taken]
            batch = self._collate(items, indices, indices[own.start : own.stop]) if items else None
            return LocalBatch(batch, len(items), taken[-1] + 1)

        for task, items in zip(tasks, self._run(to_load, self._items)):
            first = task.span.start + self.own_slice(len(task.span)).start
            got = {first + i: item for i, item in enumerate(items) if item is not None and task.real}
            loaded.update(got)
            queue.extend(at for positions in all_gather(pack(list(got))) for at in unpack(positions))
            if len(queue) >= size:
                yield next_batch(size)
        if queue and not self.dl.drop_last:
            yield next_batch(len(queue))

    def to_device(self, batch: Any) -> Any:
        dl = self.dl
        if dl.pin_memory and type(batch) is list:
            batch = tuple(batch)
        return batch if dl.device is None else to_device(batch, dl.device)

    def stages(self) -> list[Stage]:
        after_batch = self.dl.after_batch
        steps = steps_of(after_batch)
        if all(map(is_fastai_transform, steps)):
            return [Stage(after_batch, after_batch, True)] if steps else []
        if not isinstance(after_batch, Pipeline):
            return [Stage(after_batch, after_batch, False)]
        return [
            Stage(step, partial(step, split_idx=after_batch.split_idx), is_fastai_transform(step)) for step in steps
        ]

    def finish(self, batch: Any) -> Any:
        return self.dl.after_batch(self.to_device(batch))

    def final_targets(self, batch: Any, inputs: int | None) -> Tensor | None:
        transforms = steps_of(self.dl.after_batch)
        if not transforms:
            return super().final_targets(batch, inputs)
        if not self._has_audited_transforms:
            return None
        targets = super().final_targets(batch, inputs)
        # Of the targets that are class indices, fastai's batch transforms change only masks, by resampling them.
        if isinstance(targets, TensorMask):
            return targets.as_subclass(ResampledMask)
        return targets

    @cached_property
    def _has_audited_transforms(self) -> bool:
        return all(stage.is_fastai for stage in self.stages())

    def collate(self, items: list[Any]) -> Any:
        with resized(self.dl, self._epoch_bs):
            return self.dl.do_batch(items)

    def close(self) -> None:
        self.dl.after_iter()

    def get_state(self) -> dict[str, Any]:
        shuffled = isinstance(self.dl, LMDataLoader) and self.dl.shuffle
        return {**super().get_state(), "documents": list(self.dl.items.idxs) if shuffled else None}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        if state.get("documents") is not None:  # in place: the lengths are indexed by the same list
            idxs = self.dl.items.idxs
            (idxs.items if isinstance(idxs, L) else idxs)[:] = state["documents"]
