"""Runs a loader's batch transforms: on the slice if one is fastai's, `per_rank` or row-wise, and else whole."""

from typing import Any

from ..common.declarations import is_per_rank
from ..common.nested import tensor_leaves
from ..common.rows import Layout, Partition, Sliced, assume_layout, count_rows, take
from ..data.prefetcher import Prefetcher
from ..data.source import Stage
from .probe import Arguments, Verdict
from .state import GlobalBatchState


class Transforms:
    """Applies the batch transforms to the batches of one epoch."""

    def __init__(self, prefetcher: Prefetcher, state: GlobalBatchState) -> None:
        self._prefetcher = prefetcher
        self._state = state
        self._verdicts = state.verdicts
        self._divider = state.divider
        self._stages = prefetcher.source.stages()
        self.are_audited = all(stage.is_fastai for stage in self._stages)

    def finish(self, batch: Any, partition: Partition | None, layout: Layout) -> tuple[Any, Sliced | None]:
        """Transform a slice, or with no `partition` a whole batch. Every rank must call this, unless `are_audited`."""
        batch = self._prefetcher.source.to_device(batch)
        for index, stage in enumerate(self._stages):
            is_declared = not stage.is_fastai and is_per_rank(stage.transform) and self._divider.divides
            if partition is None:
                batch = stage.call(batch)
            elif stage.is_fastai or is_declared or not tensor_leaves(batch):
                is_uncut_dummy = not partition.rows and layout is None and not tensor_leaves(batch)  # such as a table
                with self._prefetcher.private(f"transform {index}", stage.is_fastai):
                    batch = stage.call(batch)
                if is_uncut_dummy and (held := count_rows(batch)) > partition.local_rows:
                    batch = take(batch, assume_layout(batch, held), range(partition.local_rows), held)
            else:
                sliced = Sliced(partition, layout or assume_layout(batch, partition.local_rows))
                batch, result = self._run_unknown(stage, batch, sliced)
                partition, layout = result or (None, None)
        batch = self._prefetcher.put(batch)
        return batch, partition and Sliced(partition, layout or assume_layout(batch, partition.local_rows))

    def _run_unknown(self, stage: Stage, batch: Any, sliced: Sliced) -> tuple[Any, Sliced | None]:
        """Run a transform of the user's: on the slice if the probe allows, and otherwise on the gathered batch."""
        value: Arguments = (batch,), {}
        place = Sliced(sliced.partition, {0: {0: sliced.layout}})
        finding = self._verdicts.recall(id(stage.transform), "a slice")
        if finding is None and sliced.partition.total > 1:
            verdict = self._verdicts.probe(self._divider.exchange, stage.transform, stage.call, value, place, False)
            if verdict.selects_by_value and not verdict.reason:
                verdict = Verdict("it selects by value, and so may drop rows")
            finding = self._verdicts.keep(id(stage.transform), "a slice", verdict, place.layout)
        verdict = finding.verdict if finding else Verdict("the batch has one row")
        is_enough = not any(0 < count < verdict.min_rows for count in sliced.partition.counts)
        if verdict.reason is None and is_enough and self._divider.divides:
            with self._divider.active():
                result = self._divider.on_slice(stage.transform, stage.call, value, sliced.partition, verdict)
            return result, Sliced(sliced.partition, verdict.layout)
        name = f"the transform {stage.name}"
        if verdict.reason:
            self._state.summary.whole[id(stage.transform)] = f"{name}, since {verdict.reason}"
        return stage.call(self._state.fields.gather_batch(name, batch, sliced)), None
