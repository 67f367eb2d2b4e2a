"""fastai's indexed loaders. An epoch is laid out by the loader's own `get_idxs`, at the global batch size."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import tee
from typing import Any

import torch
from fastai.data.load import DataLoader
from fastai.text.data import LMDataLoader, SortedDL
from fastai.torch_core import TensorMask, tensor, to_device
from fastcore.foundation import L
from torch import Tensor

from ..batching import batch_count, rank_slice
from ..compat.fastai_internals import is_fastai_code, worker_settings
from ..compat.patching import holding
from ..errors import DistributedError
from ..nested import count_rows, has_rows, take_rows, tensors_in
from ..process.rng import PassRng, seed_host
from .source import LocalBatch, Source, Start, Task, draw_base_seed


def is_sliceable(dl: Any) -> bool:
    """Whether `dl` turns indices into batches as fastai's DataLoader does, so that we may load a part of them."""
    stages = ("__iter__", "sample", "create_batches", "chunkify")
    return (
        isinstance(dl, DataLoader)
        and dl.indexed
        and dl.n is not None
        and all(getattr(getattr(dl, stage), "__func__", None) is getattr(DataLoader, stage) for stage in stages)
    )


@contextmanager
def resized(dl: Any, size: int | None) -> Iterator[None]:
    """Give `dl` another batch size for a while. `dl.new` would drop a subclass's state, and draw random numbers."""
    changes = {"bs": size}
    if isinstance(dl, LMDataLoader) and size:  # it lays its text out in `bs` rows when it is made
        row = (int(dl.chunks.totlen) - 1) // size
        batches = batch_count(row, dl.seq_len)
        changes.update(bl=row, n_batches=batches, last_len=row - (batches - 1) * dl.seq_len, n=batches * size)
    before = {name: vars(dl)[name] for name in changes}
    vars(dl).update(changes)
    try:
        yield
    finally:
        vars(dl).update(before)


class ResampledMask(TensorMask):
    """A mask that batch transforms are yet to resample. It keeps its rows, and gains no label but 0."""


def _has_steps(stage: Any) -> bool:
    """Whether a stage of a loader does anything: it is neither an empty pipeline nor fastai's default method."""
    if hasattr(stage, "fs"):
        return len(stage.fs) > 0
    return getattr(stage, "__func__", None) not in (DataLoader.before_batch, DataLoader.after_batch)


class FastaiSource(Source):
    """Loads a slice with the loader's own `do_item` and `do_batch`, here or in worker processes."""

    def __init__(self, dl: Any, rank: int, world_size: int, split_batches: bool) -> None:
        super().__init__(dl, rank, world_size, split_batches, dl.bs)
        if isinstance(dl, LMDataLoader) and (self.size or 0) < world_size:
            raise DistributedError(
                f"A language model's {self.size} rows cannot be split among {world_size} ranks. Raise bs."
            )
        self._order: list[Any] = []
        self._noted: dict[str, Any] = {}  # the attributes that loading has set on the loader, as they were last
        own_collate = not is_fastai_code(dl.create_batch) or _has_steps(dl.before_batch)
        self.may_pad = own_collate and self.size is not None and not isinstance(dl, SortedDL)
        self._checks_rows = self.may_pad and world_size > 1

    def __len__(self) -> int:
        with resized(self.dl, self.size):
            return len(self.dl) if self.size else batch_count(len(self.dl), self._step_size(None))

    def units(self) -> tuple[int, int]:
        if isinstance(self.dl, LMDataLoader):
            return super().units()
        with resized(self.dl, self.size and 1):
            return len(self.dl), self._step_size(None)

    def _step_size(self, laid_out: int | None) -> int:
        """Indices in one step. With bs=None an index stands for a whole batch."""
        if self.size is None:
            return self.world_size
        return laid_out if laid_out and isinstance(self.dl, LMDataLoader) else self.size  # its rows must go on

    def open(self, pass_rng: PassRng, start: Start, training: bool) -> Iterator[LocalBatch]:
        dl = self.dl
        self._pass_rng = pass_rng
        self._training = training
        self._laid_out = start.size or self.size
        with pass_rng.shared(), resized(dl, self._laid_out):
            dl.randomize()
            dl.before_iter()
            order = dl.get_idxs()
            self._order = self.agree_on_order(order if isinstance(order, list) else list(order), dl.n)
            self.base_seed = draw_base_seed()
        self._stop = len(self._order)
        if dl.drop_last and self._laid_out:
            self._stop -= self._stop % self._laid_out
        order = self._order if self._stop == len(self._order) else self._order[: self._stop]
        tasks = self.cut(order, self._step_size(self._laid_out), start.position, training)
        is_here = not worker_settings(dl).num_workers
        load = self._load_unseen if is_here and not is_fastai_code(type(dl)) else self._load
        return (LocalBatch(*fields) for fields in self._run(tasks, load))

    def remaining(self, start: Start) -> int:
        return batch_count(self._stop - start.position, self._step_size(self._laid_out))

    def _items(self, task: Task) -> list[Any]:
        """None stands for an item that the dataset skipped."""
        with resized(self.dl, self._laid_out):
            return [self.dl.do_item(index) for index in task.indices]

    def _load(self, task: Task) -> list[Any]:
        """The fields of a LocalBatch, in a list so that torch can pin them."""
        items = [item for item in self._items(task) if item is not None]
        short = task.real and len(items) < len(task.indices) and self.size is not None
        whole = self._order[task.span.start : task.span.stop]
        # A loader may read `bs` to make a batch. In a full batch, one process has as many items as that.
        with holding(self.dl, bs=len(items)) if self._checks_rows and len(whole) == self.size else nullcontext():
            batch = self._collate(items, whole, task.indices) if items else None
        if self._checks_rows and task.real and not short and not has_rows(batch, len(items)):
            batch = self._cut_from_whole(batch, whole)
        return [batch, self._rows(task, items, batch), task.span.stop, short]

    def _cut_from_whole(self, batch: Any, whole: list[Any]) -> Any:
        """For a slice with other rows than were asked for: take them from the batch that one process would make."""
        items = [item for item in self._items(Task(whole, True, range(0))) if item is not None]
        with resized(self.dl, self._laid_out):
            full = self.dl.do_batch(items)
        row_shapes = [[tensor.shape[1:] for tensor in tensors_in(made)] for made in (batch, full)]
        if has_rows(full, len(whole)) and row_shapes[0] == row_shapes[1]:
            return take_rows(full, rank_slice(len(whole), self.rank, self.world_size), len(whole))
        self._checks_rows = False  # this loader's items are not rows, in one process either
        return batch

    def _load_unseen(self, task: Task) -> list[Any]:
        """A loader may note things of its batch on itself, for callbacks. Hold those back until the batch is run."""
        attributes = vars(self.dl)
        shown = dict(attributes)
        attributes.update(self._noted)
        fields = self._load(task)
        self._noted = {
            name: value
            for name, value in attributes.items()
            if name in self._noted or name not in shown or shown[name] is not value
        }
        attributes.update({name: shown[name] for name in self._noted if name in shown})
        return [*fields, self._noted]

    def _rows(self, task: Task, items: list[Any], batch: Any) -> int:
        if not (task.real and items):
            return 0
        return len(items) if self.size else max(1, count_rows(batch))

    def _collate(self, items: list[Any], whole: list[Any], mine: Any) -> Any:
        dl = self.dl
        if self.size is None:
            return dl.do_batch(items[0])
        if isinstance(dl, SortedDL):  # pad as one process would, to the longest item of the global batch
            longest = max(whole, key=dl.res.__getitem__)
            if all(dl.res[index] != dl.res[longest] for index in mine) and (item := dl.do_item(longest)) is not None:
                return take_rows(dl.do_batch([*items, item]), range(len(items)), len(items) + 1)
        return dl.do_batch(items)

    def _run(self, tasks: Iterable[Task], load: Callable[[Task], Any]) -> Iterator[Any]:
        """`load` for each task, here or in the loader's workers."""
        workers = worker_settings(self.dl)
        if not workers.num_workers:
            for task in tasks:
                self._pass_rng.private("items", task.span.start)
                yield load(task)
            return
        yield from torch.utils.data.DataLoader(
            _Worker(self, load),  # type: ignore[arg-type]
            batch_size=None,
            sampler=tasks,
            collate_fn=_as_is,
            num_workers=workers.num_workers,
            timeout=workers.timeout,
            pin_memory=workers.pin_memory,
            worker_init_fn=_start_worker,
            generator=torch.Generator().manual_seed(self.base_seed + 1000 * self.rank),
        )

    def refill(self, position: int, all_gather: Callable[[Any], list[Any]]) -> Iterator[LocalBatch]:
        """One process fills a batch up from the next items. Ranks do so by telling each other which items they got."""
        size = self._step_size(self._laid_out)
        tasks, to_load = tee(self.cut(self._order, size, position, self._training))
        queue: deque[tuple[int, Any]] = deque()  # the surviving positions, with their item if it is ours

        def take(count: int) -> LocalBatch:
            taken = [queue.popleft() for _ in range(count)]
            mine = [(self._order[at], item) for at, item in taken if item is not None]
            whole = [self._order[at] for at, _ in taken]
            batch = self._collate([item for _, item in mine], whole, [i for i, _ in mine]) if mine else None
            return LocalBatch(batch, len(mine), taken[-1][0] + 1)

        for task, items in zip(tasks, self._run(to_load, self._items)):
            first = task.span.start + rank_slice(len(task.span), self.rank, self.world_size).start
            got = {first + i: item for i, item in enumerate(items) if item is not None and task.real}
            queue.extend((at, got.get(at)) for positions in all_gather(list(got)) for at in positions)
            if len(queue) >= size:
                yield take(size)
        if queue and not self.dl.drop_last:
            yield take(len(queue))

    def finish(self, batch: Any) -> Any:
        dl = self.dl
        if dl.pin_memory and type(batch) is list:
            batch = tuple(batch)
        return dl.after_batch(batch if dl.device is None else to_device(batch, dl.device))

    def final_targets(self, batch: Any, inputs: int | None) -> Tensor | None:
        if not _has_steps(self.dl.after_batch):
            return super().final_targets(batch, inputs)
        transforms = getattr(self.dl.after_batch, "fs", None)
        if transforms is None or not all(is_fastai_code(type(transform)) for transform in transforms):
            return None
        if any(type(transform).__name__ == "ReadTabBatch" for transform in transforms):  # the batch is still a table
            has_targets = batch.y_names and all(name in batch.items.columns for name in batch.y_names)
            return tensor(batch.targ) if has_targets else None
        targets = super().final_targets(batch, inputs)
        # Of the targets that are class indices, fastai's batch transforms change only masks, by resampling them.
        if isinstance(targets, TensorMask):
            return targets.as_subclass(ResampledMask)
        return targets

    def items_before(self, position: int) -> list[Any]:
        indices = self._order[max(0, position - (self._laid_out or 1)) : position]
        return [item for item in self._items(Task(indices, True, range(0))) if item is not None]

    def collate(self, items: list[Any]) -> Any:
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


class _Worker:
    """A dataset whose indices are tasks. Each has its own seed, so a resumed run repeats what the workers drew."""

    def __init__(self, source: FastaiSource, load: Callable[[Task], Any]) -> None:
        self.source = source
        self.load = load
        self.d = source.dl  # where fastai's own workers keep the loader

    def __getitem__(self, task: Task) -> Any:
        seed_host(self.source.base_seed, self.source.rank, task.span.start)
        return self.load(task)


def _start_worker(_: int) -> None:
    info: Any = torch.utils.data.get_worker_info()
    dl = info.dataset.d
    dl.num_workers = info.num_workers
    dl.offs = info.id
    dl.wif()


def _as_is(batch: Any) -> Any:
    return batch
