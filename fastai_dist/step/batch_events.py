"""`BatchEvents`: a batch up to its loss, in training and in evaluation alike.

the loader         gives this rank's slice, unless a collate function or a transform needs the global batch
before_batch       `learn.xb` and `learn.yb` stay slices until unknown code reads them
forward            the divider runs the model, which may hand back a slice
loss               a known or declared one is given the slices; any other, the global batch
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from fastai.metrics import LossMetric

from ..common.rows import Partition, Sliced
from ..common.snapshot import Snapshot
from ..compat.fastai_internals import has_own_batch_loop
from ..data.source import LocalBatch
from ..errors import DistributedError, add_note
from ..global_batch.communication import Communicates, UnevenGathers, in_whole_module, refusing_collectives
from ..global_batch.fields import LOSSES
from ..global_batch.transforms import Transforms
from ..losses.global_loss import GlobalLoss
from ..losses.known import DECLARATION, Kind, is_declared, name_of, pairs_rows, reduction_of
from ..losses.stand_in import standing_in
from ..model.batchnorm import BatchNormSync
from ..process.collectives import Collectives
from ..process.notices import warn_once
from .base import PassSetup
from .cancels import Call
from .handlers import BatchHandlers, Wrap
from .lockstep import Lockstep


class BatchEvents:
    """Serves one pass. The step calls `begin`, a method for each of fastai's events, and `end`."""

    def __init__(self, setup: PassSetup, collectives: Collectives, training: bool) -> None:
        assert setup.state is not None
        self._learn = learn = setup.learn
        self._setup = setup
        self._collectives = collectives
        self._training = training
        self.state = state = setup.state
        self.fields = state.fields
        self.divider = state.divider
        self.has_own_loop = has_own_batch_loop(learn)
        self.fields.reveal()  # a callback may have begun this pass from within another's batch
        self.handlers = BatchHandlers(learn, setup.callbacks, collectives, state, setup.feed, training)
        self.loss = GlobalLoss(learn, collectives)
        self.transforms = Transforms(setup.feed, collectives, state.verdicts, self.divider, self.fields, state.summary)
        self.batch_norm = BatchNormSync(collectives) if setup.options.sync_bn else None
        # To find that out, fastai may run the batch transforms. Those of the user's must not draw out of turn.
        self._inputs: int | None = getattr(learn.dls, "n_inp", None) if self.transforms.are_audited else None
        self._open_contexts = ExitStack()  # entered at the end of one event, and left at the start of the next
        self._batch: Sliced | None = None  # how the loader's batch is
        self._denominators: list[float] | None = None
        self._model_is_hooked = False
        self._loss_partition: Partition | None = None

    def measure(self, local: LocalBatch) -> tuple[int, float | None]:
        """A slice's rows and the denominator of its loss."""
        return self.loss.measure(self._setup.feed.source.final_targets(local.batch, self._inputs), local.rows)

    @contextmanager
    def running(self, lockstep: Lockstep) -> Iterator[None]:
        """The context of the pass, in which the Learner's loader gives `lockstep`'s batches."""
        divider = self.divider
        outer = divider.exchange, divider.batch_norm, divider.private, divider.has_reducer
        divider.exchange = self.fields.exchange = self.handlers.cancels.exchange
        divider.batch_norm, divider.private = self.batch_norm, self._setup.feed.private
        divider.divides = self.state.divides
        divider.has_reducer = self._training or not self.has_own_loop  # which may adapt the model as it evaluates
        try:
            with ExitStack() as stack:
                if self.batch_norm:
                    stack.enter_context(self.batch_norm.installed())
                stack.enter_context(self._setup.dl.serving(self._setup.feed, self._batches(lockstep)))
                yield
        finally:
            divider.exchange, divider.batch_norm, divider.private, divider.has_reducer = outer
            self.fields.exchange = divider.exchange

    def _batches(self, lockstep: Lockstep) -> Iterator[Any]:
        for current in lockstep.batches():
            self.divider.begin_batch()
            self.handlers.begin_batch()
            self.fields.partition = current.partition
            if not current.is_slice and self._setup.feed.source.has_own_collate:
                self.state.summary.readers["the collate function"] = ""
            batch, sliced = self.transforms.finish(
                current.batch, current.partition if current.is_slice else None, current.layout
            )
            if sliced and (self.has_own_loop or not self.state.divides):
                self.state.summary.readers["the Learner's own loop"] = ""
                batch, sliced = self.transforms.gather("the Learner's own loop", batch, sliced), None
            self._batch = sliced
            self._denominators = current.denominators if sliced else None
            yield batch

    def begin(self) -> None:
        """fastai has divided the batch into inputs and targets."""
        inputs = len(self._learn.xb)
        partition, layout = self._batch or (self.fields.partition, None)
        by_field = layout.items() if isinstance(layout, dict) else ()
        self.fields.mark("xb", Sliced(partition, {at: rows for at, rows in by_field if at < inputs} or None))
        self.fields.mark("yb", Sliced(partition, {at - inputs: rows for at, rows in by_field if at >= inputs} or None))
        self._loss_partition = None
        self._batch = None
        if self.has_own_loop:
            self.fields.sliced.clear()

    def end(self) -> None:
        """End a batch, however far it has come."""
        self._open_contexts.close()

    def call(self, event: str, recorder_wrap: Wrap | None = None) -> None:
        """Call the callbacks of an event."""
        self._open_contexts.close()
        self.handlers.call(event, recorder_wrap)
        if self.has_own_loop:  # it may call the model anywhere, on the global batch
            self._open_contexts.enter_context(self.divider.active(everywhere=True))
            self._open_contexts.enter_context(in_whole_module())

    # The forward pass

    def before_batch(self) -> None:
        """The event before the forward pass."""
        self.call("before_batch")
        if self.has_own_loop:
            return
        model = self._learn.model
        self._model_is_hooked = is_hooked = model in self.state.verdicts.hooked
        if is_hooked:
            self.fields.gather(["xb"], "A hook on the model")
        self._open_contexts.enter_context(self.divider.active(self.fields.sliced.get("xb"), keeps_slices=not is_hooked))

    def after_pred(self) -> None:
        """The event between the forward pass and the loss function."""
        self._open_contexts.close()
        if self.has_own_loop:
            self.call("after_pred")
            return
        divider = self.divider
        if divider.may_cancel and not self.state.verdicts.is_frozen:
            self.handlers.cancels.poll("the end of the forward pass")
        if divider.ran_whole or self.state.verdicts.has_unknown_hooks:
            self.handlers.has_seen_batch = True
            self._setup.callbacks.note_global_batch()
        if divider.changed_input is not None:
            self.fields.set_whole("xb", divider.changed_input)
        self.fields.mark("pred", None if self._model_is_hooked else divider.result)
        self.fields.defers_pred = divider.verdict.has_loss
        self.call("after_pred")
        if len(self._learn.yb):
            self._prepare_loss()

    # The loss

    def _prepare_loss(self) -> None:
        """Bring the predictions and the targets into the form that the loss function needs."""
        learn, fields = self._learn, self.fields
        func = learn.loss_func
        reduction = reduction_of(func)
        is_known = reduction is not None and reduction.kind is not Kind.GATHER
        name = f"the loss {name_of(func)}" if not is_known or is_declared(func) else "the loss"
        call: Callable[..., Any] | None = None
        if is_known and not is_declared(func):
            if not (fields.has_plain_rows("pred") and pairs_rows(func, learn.pred, learn.yb)):
                fields.gather(["pred", "yb"], "The loss")
            elif self._align(name) and not fields.has_plain_rows("yb"):
                fields.gather(["pred", "yb"], "The loss")
                self._loss_partition = None
            if self._loss_partition and self.loss.needs_correction():
                call = self.loss.corrected
        elif is_known and self._declaration_holds() and self._align(name):
            call = partial(self._call_declared, name)
        else:
            if not fields.defers_pred:
                self.state.summary.readers[name] = "" if is_known else DECLARATION
            if not self.state.communicating_losses.get(id(func)):
                fields.gather(["yb"] if fields.defers_pred else ["pred", "yb"], name.capitalize())
            call = partial(self._call_unknown, name)
        if call is not None:
            self._open_contexts.enter_context(standing_in(learn, call))

    def _declaration_holds(self) -> bool:
        """A declared loss may read what other code has made of the global batch, and a LossMetric what it has kept."""
        return not (self.handlers.has_seen_batch or any(isinstance(m, LossMetric) for m in self._learn.metrics))

    def _align(self, name: str) -> bool:
        whole_targets = None if "yb" in self.fields.sliced else self._learn.yb
        self._loss_partition = partition = self.fields.align(name.capitalize())
        if partition is not None:
            is_as_loaded = partition.counts == self.fields.partition.counts and not self.handlers.has_touched_targets
            denominators = self._denominators if is_as_loaded else None
            self.loss.begin(partition, denominators, whole_targets, self.state.verdicts.is_frozen)
        return partition is not None

    def _call_declared(self, name: str, func: Any, *args: Any, **kwargs: Any) -> Any:
        with self._setup.feed.private("the loss"):
            loss = self.loss.corrected(func, *args, **kwargs) if self.loss.needs_correction() else func(*args, **kwargs)
        if not self.state.verdicts.is_frozen and self._training:
            self.handlers.cancels.poll(name)
        return loss

    def _call_unknown(self, name: str, func: Any, pred: Any, *targets: Any, **kwargs: Any) -> Any:
        """Call the loss function on the global batch; or on the slice, if it turns out to gather by itself."""
        fields = self.fields
        known = self.state.communicating_losses
        if not known.get(id(func)):
            skip = [self._learn, self._learn.dls, self._learn.model]
            before = None if id(func) in known else Snapshot(data=[func], skip=skip, copy_parameters=False)
            known[id(func)] = False

            def on_global_batch() -> Any:
                with (
                    self.divider.active(everywhere=True),
                    refusing_collectives() if self.state.divides else in_whole_module(),
                ):
                    return func(
                        fields.deferred_pred() if "pred" in fields.sliced else fields.get("pred"), *targets, **kwargs
                    )

            try:
                return self.handlers.run_unknown(name, DECLARATION, on_global_batch)
            except Communicates:
                known[id(func)] = True
                if before:
                    before.restore()
        return self._call_communicating(name, func, kwargs)

    def _call_communicating(self, name: str, func: Any, kwargs: dict[str, Any]) -> Any:
        """Such a loss is written to be averaged over the ranks."""
        fields = self.fields
        self.state.summary.readers.pop(name, None)
        fields.split("pred")
        partition = self._loss_partition = fields.align(name.capitalize())
        if partition is None:
            with in_whole_module():
                return func(fields.get("pred"), *fields.get("yb"), **kwargs)
        self.loss.begin(partition, None, None, False)
        with self._setup.feed.private("the loss"):
            loss = UnevenGathers(self._collectives, partition).call(
                func, (fields.get("pred"), *fields.get("yb")), kwargs
            )
        value = loss.item() if len(set(partition.counts)) > 1 and partition.rows and not loss.ndim else None
        values = [found for found in self.handlers.cancels.exchange(name, value) if found is not None]
        if any(abs(found - values[0]) > 1e-5 * abs(values[0]) for found in values):
            warn_once(
                self._collectives.job,
                f"{name.capitalize()} gathers from the other ranks by itself, and a batch did not divide evenly among "
                "them. If it finds its own rows at rank * len(x), that batch's loss is wrong. Write it for one "
                "process, with no gather: it is then given the global batch.",
            )
        return loss

    def after_loss(self) -> None:
        """The event after the loss function."""
        self._open_contexts.close()
        for name in LOSSES if len(self._learn.yb) else ():
            if self._loss_partition is None:
                self.fields.mark(name, None)
            else:
                self.fields.mark_declared(name, self._loss_partition)
        self.call("after_loss")

    def guard(self, body: Call) -> None:
        """Run the batch between `before_batch` and `after_batch`."""
        try:
            body() if self.state.verdicts.is_frozen else self.handlers.cancels.guard(body)
        except (RuntimeError, ValueError, AssertionError) as error:  # as for a tensor of the wrong size
            is_first = self._learn.iter == 0 and not isinstance(error, DistributedError)
            if is_first and self.divider.ran_whole and not self._setup.options.split_batches:
                add_note(
                    error,
                    f"fastai_dist: some of the model runs on the global batch, of {self.fields.partition.total} rows. "
                    "If it is built for a fixed number of rows, as an RNN's hidden state may be, build it and the "
                    "loaders for the global batch size, and pass split_batches=True. If it is right on a rank's slice, "
                    "set `per_rank = True` on it.",
                )
            raise
