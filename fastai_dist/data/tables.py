"""Loading fastai's tabular batches, many at a time.

pandas takes as long to turn one batch into tensors as a small model takes to train on it, and hardly longer for fifty.
"""

import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from fastai.torch_core import to_device
from torch import Tensor

from ..compat.fastai_internals import is_fastai_code, worker_settings
from .fastai_loaders import FastaiSource, is_fastai_transform, steps_of
from .source import LocalBatch, Stage, Task

_CELLS_AHEAD = 1 << 18  # of the table, that are read at a time


def is_plain_table(dl: Any) -> bool:
    """Return whether `dl` is fastai's tabular loader, with nothing of the user's between the table and the tensors."""
    tabular = sys.modules.get("fastai.tabular.core")  # importing it would change pandas' options
    if tabular is None or not isinstance(dl, tabular.TabDataLoader) or dl.bs is None:
        return False
    if not isinstance(dl.dataset, tabular.Tabular):
        return False
    transforms = steps_of(dl.after_batch)
    code = dl.do_item, dl.create_batch, dl.do_batch, dl.retain, type(dl.dataset), dl.dataset.new
    return (
        [type(transform) for transform in transforms] == [tabular.ReadTabBatch]
        and is_fastai_transform(transforms[0])
        and all(map(is_fastai_code, code))
        and not steps_of(dl.before_batch)
        and not worker_settings(dl).num_workers
    )


class TableSource(FastaiSource):
    """Reads the rows of several slices with one call of the loader's own code, and splits the tensors."""

    def batches(self, tasks: Iterable[Task]) -> Iterator[LocalBatch]:
        cells = (self.size or 1) * len(self.dl.dataset.items.columns)
        count = max(1, _CELLS_AHEAD // cells) if self.may_read_ahead else 1
        remaining = iter(tasks)
        while group := list(islice(remaining, count)):
            sizes = [len(task.indices) for task in group]
            fields = self._read([index for task in group for index in task.indices])
            for task, size, parts in zip(group, sizes, zip(*(field.split(sizes) for field in fields))):
                yield LocalBatch(tuple(part.clone() for part in parts), size if task.real else 0, task.span.stop)

    def _read(self, indices: list[Any]) -> tuple[Tensor, ...]:
        table = self.dl.do_batch([self.dl.do_item(index) for index in indices])
        return tuple(self.dl.after_batch(table.to_device(None)))

    def to_device(self, batch: Any) -> Any:
        device = self.dl.dataset.device
        return batch if device is None else to_device(batch, device)

    def stages(self) -> list[Stage]:
        return []

    def finish(self, batch: Any) -> Any:
        return self.to_device(batch)

    def final_targets(self, batch: Any, inputs: int | None) -> Tensor | None:
        table = self.dl.dataset
        has_targets = len(batch) > 1 + table.with_cont and len(table.y_names) > 0
        return batch[-1] if has_targets else None
