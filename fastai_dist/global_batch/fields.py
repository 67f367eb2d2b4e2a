"""Tracks whether `learn.xb`, `yb`, `pred` and the loss are slices or whole, and converts between the two.

While unknown code runs, the fields are hidden from their owner's `__dict__`. A read then reaches a `LazyField`, which
has the ranks gather that field. So only what is touched is gathered.
"""

import threading
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from fastai.callback.mixup import MixHandler
from fastai.callback.rnn import RNNCallback
from fastai.learner import Learner
from torch import Tensor

from ..common.digest import digest
from ..common.nested import leaves, map_leaves, tensor_leaves
from ..common.rows import (
    DUMMY_ROWS,
    MEAN,
    Partition,
    PartLayout,
    Rows,
    Sliced,
    assume_layout,
    count_rows,
    declared_layout,
    map_parts,
    parts_of,
)
from ..errors import DistributedError
from ..gathering.boundary import ADVICE, Exchange, as_slice, even_partition, gather, split
from ..process.collectives import Collectives
from .deferred import Deferred, resolved
from .summary import Summary

LOSSES = ("loss", "loss_grad")
OWNERS: dict[str, type] = {
    **dict.fromkeys(("xb", "yb", "pred", *LOSSES), Learner),
    **dict.fromkeys(("yb1", "lam"), MixHandler),
    **dict.fromkeys(("raw_out", "out"), RNNCallback),
}
_TARGETS = ("yb", "yb1", "lam")  # MixUp's loss needs these alike
# The other fields that are gathered with a field.
_TOGETHER = {"pred": _TARGETS, **dict.fromkeys(_TARGETS, _TARGETS), "raw_out": ("out",), "out": ("raw_out",)}
_hiding: list["Fields"] = []


class LazyField:
    """A non-data descriptor: Python asks it only while the instance's attribute of that name is hidden or unset."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, owner: object, kind: type) -> Any:
        for fields in _hiding:
            if fields.hides(owner, self.name):
                return fields.read(self.name)
        raise AttributeError(self.name)


class Fields:
    """The fields of the current batch. All ranks have the same ones sliced, so all must call `gather` and `split`."""

    def __init__(self, learn: Learner, collectives: Collectives, summary: Summary) -> None:
        self.exchange: Exchange = collectives.all_gather_object
        self.sliced: dict[str, Sliced] = {}  # the others are whole
        self.partition = even_partition(collectives, 0)  # of the loader's batch
        self.defers_pred = False  # the model has computed a loss, which may be all that is wanted of it
        self.was_read: set[str] = set()  # since the fields were hidden
        self._learn = learn
        self._collectives = collectives
        self._summary = summary
        self._hidden: dict[str, tuple[object, Any]] = {}
        self._request: Callable[[set[str]], None] = lambda names: None
        self._thread = 0
        self._deferred: list[weakref.ref[Deferred]] = []

    def _owner(self, name: str) -> Any:
        if OWNERS[name] is Learner:
            return self._learn
        return next((callback for callback in self._learn.cbs if isinstance(callback, OWNERS[name])), None)

    def get(self, name: str) -> Any:
        """Return a field as this rank has it, with no gather."""
        return self._hidden[name][1] if name in self._hidden else getattr(self._owner(name), "__dict__", {}).get(name)

    def _set(self, name: str, value: Any) -> None:
        if name in self._hidden:
            self._hidden[name] = self._hidden[name][0], value
        else:
            vars(self._owner(name))[name] = value

    def set_whole(self, name: str, value: Any) -> None:
        """Give a field its value for the global batch."""
        self._set(name, value)
        self.mark(name, None)

    def mark(self, name: str, sliced: Sliced | None) -> None:
        """Record how a field that has just been set is sliced. None says that it is whole."""
        if sliced is None or sliced.layout is None:
            self.sliced.pop(name, None)
        else:
            self.sliced[name] = sliced

    def mark_declared(self, name: str, partition: Partition) -> None:
        """Record that audited or `per_rank` code has made a field from a slice."""
        self.mark(name, Sliced(partition, declared_layout(self.get(name), partition.local_rows)))

    # Gathering and splitting

    def gather(self, names: Iterable[str], reader: str) -> None:
        """Make these fields whole. Every rank must call this. `reader` names the code that needs them, for errors."""
        wanted = {name for asked in names for name in (asked, *_TOGETHER.get(asked, ()))}
        while pending := sorted(wanted & self.sliced.keys()):
            partition = self.sliced[pending[0]].partition
            group = [name for name in pending if self.sliced[name].partition.counts == partition.counts]
            values = {name: self.get(name) for name in group}
            sliced = Sliced(partition, {name: self.sliced.pop(name).layout for name in group})
            self._check_joinable(reader, {name: values[name] for name in ("xb", "yb") if name in values}, sliced)
            gathered = gather(self._collectives, self.exchange, reader, values, sliced)
            for name, whole in gathered.value.items():
                self._set(name, whole)
            if not set(group) <= set(LOSSES):
                self._summary.record_gather(group, gathered.nbytes)
            if "pred" in group:
                self._fill_deferred(values["pred"], gathered.value["pred"])

    def gather_batch(self, reader: str, batch: Any, sliced: Sliced) -> Any:
        """All-gather a loader's batch for the code `reader`, before it is in the fields. Every rank must call this."""
        reader = reader[0].upper() + reader[1:]
        self._check_joinable(reader, batch, sliced)
        gathered = gather(self._collectives, self.exchange, reader, batch, sliced)
        self._summary.record_gather(["the batch"], gathered.nbytes)
        return gathered.value

    def _check_joinable(self, reader: str, batch: Any, sliced: Sliced) -> None:
        """Raise if a loader's batch has a tensor without rows that differs between ranks. Every rank must call this."""
        with_rows = {id(tensor) for part, _ in parts_of(batch, sliced.layout) for tensor in tensor_leaves(part)}
        others = [tensor for tensor in tensor_leaves(batch) if id(tensor) not in with_rows]
        if others and len(set(self.exchange("a gather", digest(others)))) > 1:
            raise DistributedError(
                f"{reader} needs the global batch, but the ranks' batches cannot be joined: a tensor of shape "
                f"{tuple(others[0].shape)} has no entry for each row. {ADVICE}"
            )

    def split(self, name: str, partition: Partition | None = None) -> bool:
        """Make a whole field this rank's slice, if it has the partition's rows. Returns whether it is a slice now."""
        if name in self.sliced:
            return partition is None or self.sliced[name].partition.counts == partition.counts
        value = self.get(name)
        if name in LOSSES and isinstance(value, Tensor) and not value.ndim:
            self._set(name, as_slice(self._collectives, value))
            self.sliced[name] = Sliced(partition or self.partition, MEAN)
            return True
        first = next((tensor for tensor in tensor_leaves(value) if tensor.ndim), None)
        if partition is None and first is not None:
            partition = self._partition_of(len(first))
        if partition is None or (layout := assume_layout(value, partition.total)) is None:
            return False
        if partition.dummy_rows:
            partition = partition._replace(dummy_rows=min(DUMMY_ROWS, partition.total))
        self.sliced[name] = Sliced(partition, layout)
        self._set(name, split(self._collectives, value, self.sliced[name]))
        for other in _TARGETS[1:] if name == "yb" else ():
            self.split(other, partition)
        return True

    def _partition_of(self, total: int) -> Partition | None:
        if total == self.partition.total:
            return self.partition
        return even_partition(self._collectives, total) if total >= self._collectives.world_size else None

    def has_plain_rows(self, name: str) -> bool:
        """Return whether a field is a slice all of whose tensors have their rows in dimension 0."""
        if name not in self.sliced:
            return False
        parts = parts_of(self.get(name), self.sliced[name].layout)
        is_plain = all(isinstance(kind, Rows) and kind.dim == 0 for _, kind in parts)
        return is_plain and len(parts) == sum(1 for _ in leaves(self.get(name)))

    def align(self, reader: str) -> Partition | None:
        """Make the predictions and targets slices of the same rows, and return their partition; or else gather both."""
        if (pred := self.sliced.get("pred")) and self.split("yb", pred.partition):
            return pred.partition
        self.gather(["pred", "yb"], reader)
        return None

    # Hiding

    def hide(self, request: Callable[[set[str]], None]) -> None:
        """Hide the fields until `reveal`. Reading a slice then calls `request`, which must have all ranks gather it."""
        self.reveal()
        self._request = request
        self._thread = threading.get_ident()
        self.was_read = set()
        for name, kind in OWNERS.items():
            owner = self._learn if kind is Learner else self._owner(name) if name in self.sliced else None
            if owner is not None and name in vars(owner):
                self._hidden[name] = owner, vars(owner).pop(name)
        _hiding.append(self)

    def hides(self, owner: object, name: str) -> bool:
        """Return whether this attribute of `owner` is hidden."""
        return name in self._hidden and self._hidden[name][0] is owner

    def read(self, name: str) -> Any:
        """Return a hidden field's whole value, gathering it if need be."""
        if threading.get_ident() != self._thread:
            return self.get(name)
        if name == "pred" and self.defers_pred and name in self.sliced:
            return self.deferred_pred()
        self._fetch(name)
        return self.get(name)

    def _fetch(self, name: str) -> None:
        self.was_read.add(name)
        if name in self.sliced:
            self._request({name})

    def written(self) -> set[str]:
        """Return the names of the hidden fields that have been set."""
        return {name for name, (owner, _) in self._hidden.items() if name in vars(owner)}

    def reveal(self) -> None:
        """Put the hidden fields back. One that unknown code has set meanwhile is whole."""
        if self in _hiding:
            _hiding.remove(self)
        for name, (owner, value) in self._hidden.items():
            if name not in vars(owner):
                vars(owner)[name] = value
            else:
                self.sliced.pop(name, None)
        self._hidden = {}

    # Deferred predictions

    def deferred_pred(self) -> Any:
        """Return the predictions, with a `Deferred` for each tensor that has rows."""
        partition, layout = self.sliced["pred"]

        def defer(part: object, kind: PartLayout) -> Deferred:
            if not (isinstance(part, Tensor) and isinstance(kind, Rows)):
                raise LookupError
            shape = list(part.shape)
            shape[kind.dim] = shape[kind.dim] // partition.local_rows * partition.total
            deferred = Deferred.of(part, shape, partial(self._fetch, "pred"))
            self._deferred.append(weakref.ref(deferred))
            return deferred

        try:
            return map_parts(defer, self.get("pred"), layout)
        except LookupError:
            self._fetch("pred")
            return self.get("pred")

    def _fill_deferred(self, own: Any, whole: Any) -> None:
        wholes = {id(part): tensor for part, tensor in zip(tensor_leaves(own), tensor_leaves(whole))}
        for deferred in filter(lambda found: found is not None, (ref() for ref in self._deferred)):
            vars(deferred).update(whole=wholes.get(id(vars(deferred)["slice"])), fetch=None)
        self._deferred = []

    def resolve_deferred(self) -> None:
        """Replace the `Deferred` tensors in `learn.pred`, after unknown code has returned.

        If that code has only picked tensors out of `pred`, those become slices again. If it has kept one for later, or
        changed `pred` otherwise, the predictions are gathered.
        """
        if not self.defers_pred:
            return
        new = vars(self._learn).get("pred")
        rows = [leaf for leaf in leaves(new) if isinstance(leaf, Tensor) and leaf.ndim]
        is_picked = bool(rows) and all(isinstance(leaf, Deferred) and leaf.whole is None for leaf in rows)
        picked = {id(leaf) for leaf in rows} if is_picked else set()
        del rows
        if any(id(found) not in picked for ref in self._deferred if (found := ref()) is not None):
            self._fetch("pred")
        if not (is_picked and "pred" in self.sliced):
            if new is not None:
                self._learn.pred = resolved(new)
        else:
            del vars(self._learn)["pred"]
            partition = self.sliced["pred"].partition
            self._set("pred", map_leaves(lambda leaf: leaf.slice if isinstance(leaf, Deferred) else leaf, new))
            self.mark("pred", Sliced(partition, assume_layout(self.get("pred"), partition.local_rows, (0, 1))))
        self._deferred = []

    def rows_of(self, name: str) -> int:
        """Return how many rows a field has on this rank."""
        value = self.get(name)
        return count_rows(value) if tensor_leaves(value) else 0
