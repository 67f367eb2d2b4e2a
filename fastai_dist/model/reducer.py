"""Averaging gradients over the ranks, bucket by bucket, during the backward pass.

DistributedDataParallel has to know before each backward pass which parameters it will reach, which takes a walk of
the autograd graph and a round of communication. This reducer finds out afterwards. A bucket starts early when the
parameters that had gradients in the last step have them again, and in any case at the end. A gradient that comes after
its bucket has started is averaged in a second round. So unused parameters, unfreezing, reentrant checkpointing and
sparse gradients need no flag.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..process.collectives import Collectives
from ..process.timing import profiled
from . import embeddings
from .buckets import Bucket, TracedBucket, group_by_size

StateAndHook = tuple[Any, Callable[..., Any]]  # the arguments of DDP's `register_comm_hook`
_WHAT = "the gradients"
_MESSAGE_ROOM = 4096  # elements after the last bucket's gradients, for what travels with them


class GradientReducer:
    """Averages the gradients of a fixed list of parameters.

    They are averaged, not summed, so that averaging those that have been averaged already does no harm. Of the
    parameters that are among `tables`, only the rows that were looked up are exchanged, if that is enough.
    """

    def __init__(
        self,
        collectives: Collectives,
        params: list[Tensor],
        bucket_bytes: int,
        comm_hook: StateAndHook | None,
        tables: Sequence[Tensor],
        owners: Mapping[Tensor, int],  # parameters that one rank steps are given buckets by that rank
    ) -> None:
        self.params = params
        self.has_unreduced = False  # some rank has added gradients of its own since the last `finish`
        self._collectives = collectives
        self._job = collectives.job
        self._comm_hook = comm_hook
        table_ids = set() if comm_hook or self._job.backend.lazy else set(map(id, tables))
        self.tables = [embeddings.EmbeddingBucket(param) for param in params if id(param) in table_ids]
        groups = list(group_by_size([param for param in params if id(param) not in table_ids], bucket_bytes, owners))
        on_host = all(param.is_cpu for param in params)
        if on_host:
            _keep_freed_gradients()
        through_memory = on_host and self._job.memory is not None and comm_hook is None
        # Over gloo each all-reduce costs as much as a small model's backward pass, so the last one carries the rest.
        self._last_carries_message = (
            bool(groups) and on_host and not (through_memory or comm_hook) and groups[-1][0].dtype == torch.float32
        )
        self._buckets: list[Bucket | TracedBucket] = []
        for index, group in enumerate(groups):
            is_last = index == len(groups) - 1
            extra = (
                _MESSAGE_ROOM + len(params) + len(self.tables) * self._job.world_size
                if is_last and self._last_carries_message
                else 0
            )
            self._buckets.append(
                TracedBucket(group) if self._job.backend.lazy else Bucket(group, index, is_last, extra)
            )
        self._pending: list[Callable[[], object]] = []  # waits for each bucket that has started

        self.overlaps = len(groups) > 1 and not (through_memory or self._job.backend.lazy)
        self._is_reducing = False
        self._only_for: Mapping[Tensor, int] = {}
        self._expected = [math.inf] * len(groups)  # for each bucket, how many gradients the last step brought
        self._arrived = [0] * len(groups)
        # NCCL needs all ranks to queue collectives in one order, and batch norm queues some during backward. So the
        # ranks agree after how many of those each bucket is due, from where it was complete in the last step.
        self._other_collectives = 0
        self._complete_after = [0] * len(groups)
        self._due_after = [math.inf] * len(groups)
        self._hooks = [
            param.register_post_accumulate_grad_hook(partial(self._on_gradient, index))
            for index, group in enumerate(groups[:-1] if self.overlaps else ())
            for param in group
        ]

    def close(self) -> None:
        """Take the hooks off the parameters."""
        for hook in self._hooks:
            hook.remove()

    @contextmanager
    def backward(self, overlap: bool, only_for: Mapping[Tensor, int]) -> Iterator[None]:
        """Enclose a backward pass. With `overlap`, buckets are all-reduced during it, and `finish` must follow.

        Otherwise the gradients accumulate on each rank, as under DDP's `no_sync()`. `only_for` maps a parameter to the
        one rank that needs its gradient. On the others that is undefined from the next `finish` until `zero_grad`.
        """
        self._only_for = only_for
        self.has_unreduced = True
        if not (overlap and self.overlaps):
            yield
            return
        self._arrived = [0] * len(self._buckets)
        self._other_collectives = 0
        self._is_reducing = True
        self._collectives.before_device_collective = self._before_other_collective
        try:
            yield
        except BaseException:
            for bucket in self._buckets[: len(self._pending)]:
                bucket.assign_gradients(bucket.had_gradient)
            self._pending = []
            self._only_for = {}
            raise
        finally:
            self._is_reducing = False
            self._collectives.before_device_collective = None
        self._expected = list(self._arrived)

    def _on_gradient(self, index: int, _: Tensor) -> None:
        if not self._is_reducing:
            return
        self._arrived[index] += 1
        self._complete_after[index] = self._other_collectives
        while self._next_is_due() and self._arrived[len(self._pending)] >= self._expected[len(self._pending)]:
            self._start_next()

    def _before_other_collective(self) -> None:
        while self._next_is_due():
            self._start_next()
        self._other_collectives += 1

    def _next_is_due(self) -> bool:
        """Return whether the next bucket's all-reduce may start now. The last bucket always waits for `finish`."""
        index = len(self._pending)
        return index < len(self._buckets) - 1 and self._due_after[index] <= self._other_collectives

    @profiled("starting a bucket of gradients")
    def _start_next(self) -> None:
        bucket = self._buckets[len(self._pending)]
        bucket.collect()
        self._pending.append(self._start(bucket))

    def _start(self, bucket: Bucket | TracedBucket) -> Callable[[], object]:
        """Start the all-reduce of a bucket, and return a function that waits for it."""
        factor = 1 / self._job.world_size
        if isinstance(bucket, TracedBucket):
            bucket.flat = bucket.flat * factor
            return partial(self._job.backend.all_reduce, bucket.flat)
        if self._comm_hook is None:
            return self._collectives.start_all_reduce(bucket.buffer(), factor, self._reader_of(bucket))
        state, hook = self._comm_hook
        future = hook(state, bucket)
        return lambda: bucket.set_buffer(future.wait())

    def _reader_of(self, bucket: Bucket) -> int | None:
        """Return the one rank that needs the bucket's gradients, or None if all do."""
        readers = {self._only_for.get(param) for param in bucket.params} if self._only_for else {None}
        return readers.pop() if len(readers) == 1 else None

    def _prepare_second_round(self) -> None:
        """Scale the buckets whose average only one rank has, so that averaging them again reproduces it."""
        for bucket in self._buckets:
            if isinstance(bucket, Bucket) and (reader := self._reader_of(bucket)) is not None:
                if reader == self._job.rank:
                    bucket.buffer().mul_(self._job.world_size)
                else:
                    bucket.buffer().zero_()

    @profiled("averaging the gradients")
    def finish(self, values: np.ndarray) -> np.ndarray:
        """Complete the averaging, and return the sum of `values` over the ranks. Every rank must call this.

        `values` may travel with the gradients, so their sum has float32's precision.
        """
        if not self.tables:
            return self._finish_buckets(values)
        total = self._finish_buckets(np.concatenate([values, embeddings.count_lookups(self.tables, self._collectives)]))
        on_device = not all(table.flat.is_cpu for table in self.tables)
        with self._job.waiting(_WHAT, computing=on_device):
            embeddings.average(self.tables, total[len(values) :], self._collectives)
        if on_device:
            self._job.watch_device(_WHAT)
        return total[: len(values)]

    def _finish_buckets(self, values: np.ndarray) -> np.ndarray:
        """All-reduce the remaining buckets, with flags for which gradients were used and whether any came late."""
        while len(self._pending) < len(self._buckets) - 1:
            self._start_next()
        if self._buckets:
            self._buckets[-1].collect()
        late = [[param.grad is not None for param in bucket.params] for bucket in self._buckets[:-1]]
        used = [np.array(bucket.had_gradient) for bucket in self._buckets]
        for marks, late_marks in zip(used, late):
            marks |= late_marks
        any_late = any(map(any, late))
        message = np.concatenate([values, *used, self._complete_after, [any_late]], dtype=np.float64)

        total = self._complete(message)

        if total[-1]:
            self._prepare_second_round()
        self._only_for = {}
        position = len(values)
        for bucket in self._buckets:
            bucket.assign_gradients(total[position : position + len(bucket.params)].tolist())
            position += len(bucket.params)
        self._due_after = np.ceil(total[position:-1] / self._job.world_size).tolist()
        self.has_unreduced = False
        if total[-1]:
            self._finish_buckets(np.empty(0))
        return total[: len(values)]

    def _complete(self, message: np.ndarray) -> np.ndarray:
        """Start the last bucket, wait for all of them, and return the sum of `message` over the ranks."""
        last = self._buckets[-1] if self._buckets else None
        carrier = None
        if isinstance(last, Bucket) and self._last_carries_message and last.size + len(message) <= len(last.flat):
            carrier = last.flat[: last.size + len(message)]
            last.buffer().mul_(1 / self._job.world_size)
            carrier.numpy()[last.size :] = message
            self._pending.append(self._collectives.start_all_reduce(carrier, 1))
        pending = self._pending
        self._pending = []
        on_device = last is not None and not last.flat.is_cpu
        with self._job.waiting(_WHAT, computing=on_device):
            if last is not None and carrier is None:
                pending.append(self._start(last))
            for complete in pending:
                complete()
        if on_device:
            self._job.watch_device(_WHAT)
        if carrier is not None:
            return carrier.numpy()[-len(message) :].astype(np.float64)
        return self._collectives.all_reduce("the end of the step", torch.from_numpy(message)).numpy()


class ReducerCache:
    """Keeps the reducer for the parameters that are trainable now, and the one before, since a GAN alternates."""

    def __init__(self, make: Callable[[list[Tensor]], GradientReducer]) -> None:
        self._make = make
        self._reducers: dict[tuple[int, ...], GradientReducer] = {}
        self._watching = ExitStack()
        self.current: GradientReducer | None = None

    def select(self, params: Sequence[Tensor]) -> GradientReducer:
        """Return the reducer for those of `params` that require a gradient. Every rank must call this."""
        trainable = [param for param in params if param.requires_grad]
        key = tuple(map(id, trainable))
        reducer = self._reducers.get(key)
        if reducer is not None and reducer is self.current:
            return reducer
        if self.current is not None and self.current.has_unreduced:
            self.current.finish(np.empty(0))
        if reducer is None:
            for old in [old for old, kept in self._reducers.items() if kept is not self.current]:
                self._reducers.pop(old).close()
            reducer = self._reducers[key] = self._make(trainable)
        self.current = reducer
        self._watching.close()
        if reducer.tables:
            self._watching.enter_context(embeddings.watching(reducer.tables))
        return reducer

    def close(self) -> None:
        """Close all the reducers."""
        self._watching.close()
        for reducer in self._reducers.values():
            reducer.close()
        self._reducers = {}
        self.current = None


def _keep_freed_gradients() -> None:
    """Stop glibc from returning each backward pass's temporary gradients to the system, to fault them in again.

    Its thresholds rise to the largest block that has been freed, up to 32 MiB: see M_MMAP_THRESHOLD in mallopt(3).
    """
    torch.empty(30 << 20, dtype=torch.uint8)
