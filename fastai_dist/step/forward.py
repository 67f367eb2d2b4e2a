"""A batch up to its loss, which is the same in training and in evaluation.

the loader      gives this rank's slice, unless a collate function or a transform needs the global batch
before_batch    `learn.xb` and `learn.yb` stay slices until unknown code reads them
the model       is run by the `Divider`, which hands back a slice if it can
after_pred      ends with the choice of what the loss function is given: see `loss`
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from ..common.rows import Sliced
from ..compat import fastai_callbacks as quirks
from ..compat.fastai_internals import has_own_batch_loop, recorded_metrics
from ..errors import DistributedError, add_note
from ..global_batch.communication import in_whole_module
from ..global_batch.transforms import Transforms
from ..model.batchnorm import BatchNormSync
from ..process.collectives import collectives_of
from ..process.job import Job
from .base import PassSetup, WithEvents
from .batches import Lockstep
from .callbacks.cancels import Call
from .callbacks.handlers import BatchHandlers
from .loss import LossCaller
from .metrics import MetricAccumulator

_OWN_LOOP = "the Learner's own loop"


class ForwardStep:
    """The base of `TrainStep` and `EvalStep`. A method with the name of one of fastai's events is called for it."""

    def __init__(self, setup: PassSetup, job: Job, training: bool) -> None:
        assert setup.state is not None
        self.setup = setup
        self.job = job
        self.training = training
        self.learn = learn = setup.learn
        self.collectives = collectives = collectives_of(job)
        self.state = state = setup.state
        self.fields = state.fields
        self.divider = state.divider
        self.has_own_loop = has_own_batch_loop(learn)  # a subclass has replaced fastai's code for a batch
        self.fields.reveal()  # a callback may have begun this pass from within another's batch

        self.handlers = BatchHandlers(learn, setup.callbacks, collectives, state, setup.prefetcher, training)
        self.transforms = Transforms(setup.prefetcher, state)
        self.loss = LossCaller(setup, collectives, self.handlers, self.transforms.are_audited, training)
        self.batch_norm = BatchNormSync(collectives) if setup.options.sync_bn else None
        # In training a signal is acted on after an optimizer step. In evaluation it ends the batches.
        self.lockstep = Lockstep(
            collectives, setup.prefetcher, self.loss.denominator_of, None if training else setup.checkpoints
        )
        self.recorder = setup.callbacks.recorder
        metrics = recorded_metrics(self.recorder, training) if self.recorder else []
        self.metrics = MetricAccumulator(learn, metrics, self.fields, self.loss.global_loss, self.handlers.run_unknown)
        self.handlers.wrappers[id(self.recorder), "after_batch"] = self.record

        # The state of the current batch:
        self.in_batch = False
        self.has_loss = False
        self._loaded: Sliced | None = None  # the rows of the loader's batch, if that is a slice
        self._model_is_hooked = False
        self._until_next_event = ExitStack()  # entered at the end of one event, and left at the start of the next

    # The pass

    @contextmanager
    def serving_batches(self) -> Iterator[None]:
        """Have `learn.dl` yield this rank's batches, and set the divider up for this pass."""
        divider = self.divider
        outer = divider.exchange, divider.batch_norm, divider.private, divider.has_reducer
        divider.exchange = self.fields.exchange = self.handlers.cancels.exchange
        divider.batch_norm = self.batch_norm
        divider.private = self.setup.prefetcher.private
        divider.divides = self.state.divides
        divider.has_reducer = self.training or not self.has_own_loop  # which may adapt the model as it evaluates
        try:
            with ExitStack() as stack:
                if self.batch_norm:
                    stack.enter_context(self.batch_norm.installed())
                stack.enter_context(self.setup.dl.serving(self.setup.prefetcher, self._transformed_batches()))
                yield
        finally:
            divider.exchange, divider.batch_norm, divider.private, divider.has_reducer = outer
            self.fields.exchange = divider.exchange

    def _transformed_batches(self) -> Iterator[Any]:
        for current in self.lockstep:
            self.divider.begin_batch()
            self.handlers.begin_batch()
            self.fields.partition = current.partition
            if not current.is_slice and self.setup.prefetcher.source.has_own_collate:
                self.state.summary.readers["the collate function"] = ""
            partition = current.partition if current.is_slice else None
            batch, sliced = self.transforms.finish(current.batch, partition, current.layout)
            if sliced and (self.has_own_loop or not self.state.divides):
                self.state.summary.readers[_OWN_LOOP] = ""
                batch = self.fields.gather_batch(_OWN_LOOP, batch, sliced)
                sliced = None
            self._loaded = sliced
            self.loss.denominators = current.denominators if sliced else None
            yield batch

    # One batch

    def batch(self, with_events: WithEvents, body: Call) -> None:
        """Run one batch, which fastai has already divided into `learn.xb` and `learn.yb`."""
        learn = self.learn
        learn.iter = self.setup.prefetcher.index
        activity = "training" if self.training else "evaluation"
        self.job.set_activity(f"{activity}, batch {learn.iter} of epoch {vars(learn).get('epoch', 0)}")
        self._mark_inputs_and_targets()
        self.loss.begin_batch()
        was_dummy = self.collectives.in_dummy_batch
        self.collectives.in_dummy_batch = not self.fields.partition.rows
        self.in_batch = True
        try:
            with_events(partial(self._run_body, body))
        finally:
            self.in_batch = False
            self.collectives.in_dummy_batch = was_dummy
            self._until_next_event.close()

    def _mark_inputs_and_targets(self) -> None:
        """Record which tensors of `learn.xb` and `learn.yb` are slices."""
        inputs = len(self.learn.xb)
        partition, layout = self._loaded or (self.fields.partition, None)
        by_field = layout.items() if isinstance(layout, dict) else ()
        self.fields.mark("xb", Sliced(partition, {at: rows for at, rows in by_field if at < inputs} or None))
        self.fields.mark("yb", Sliced(partition, {at - inputs: rows for at, rows in by_field if at >= inputs} or None))
        self._loaded = None
        if self.has_own_loop:
            self.fields.sliced.clear()

    def _run_body(self, body: Call) -> None:
        """Run what lies between `before_batch` and `after_batch`."""
        try:
            if self.state.verdicts.is_frozen:
                body()
            else:
                self.handlers.cancels.guard(body)
        except (RuntimeError, ValueError, AssertionError) as error:  # as for a tensor of the wrong size
            is_first = self.learn.iter == 0 and not isinstance(error, DistributedError)
            if is_first and self.divider.ran_whole and not self.setup.options.split_batches:
                add_note(
                    error,
                    f"fastai_dist: some of the model runs on the global batch, of {self.fields.partition.total} rows. "
                    "If it is built for a fixed number of rows, as an RNN's hidden state may be, build it and the "
                    "loaders for the global batch size, and pass split_batches=True. If it is right on a rank's slice, "
                    "set `per_rank = True` on it.",
                )
            raise

    # Events, in fastai's order

    def event(self, name: str) -> None:
        """Call this step's method for an event or, if it has none, only the callbacks."""
        self._until_next_event.close()
        if method := getattr(self, name, None):
            method()
        else:
            self.call_callbacks(name)

    def call_callbacks(self, event: str) -> None:
        """Call the callbacks of an event. Every rank must call this."""
        self.handlers.call(event)
        if self.has_own_loop:  # it may call the model anywhere, on the global batch
            self._until_next_event.enter_context(self.divider.active(everywhere=True))
            self._until_next_event.enter_context(in_whole_module())

    def before_batch(self) -> None:
        """Call the callbacks, and then have the divider run the forward pass that follows."""
        self.call_callbacks("before_batch")
        if self.has_own_loop:
            return
        self._model_is_hooked = self.learn.model in self.state.verdicts.hooked
        if self._model_is_hooked:
            self.fields.gather(["xb"], "A hook on the model")
        inputs = self.fields.sliced.get("xb")
        self._until_next_event.enter_context(self.divider.active(inputs, keeps_slices=not self._model_is_hooked))

    def after_pred(self) -> None:
        """Record what the forward pass has done, call the callbacks, and prepare the call of the loss function."""
        if self.has_own_loop:
            self.call_callbacks("after_pred")
            return
        divider = self.divider
        if divider.may_cancel and not self.state.verdicts.is_frozen:
            self.handlers.cancels.poll("the end of the forward pass")
        if divider.ran_whole or self.state.verdicts.has_unknown_hooks:
            self.handlers.has_seen_batch = True
            self.setup.callbacks.record_global_batch()
        if divider.changed_input is not None:
            self.fields.set_whole("xb", divider.changed_input)
        self.fields.mark("pred", None if self._model_is_hooked else divider.result)
        self.fields.defers_pred = divider.verdict.has_loss
        self.call_callbacks("after_pred")
        if len(self.learn.yb):
            self._until_next_event.enter_context(self.loss.prepare())

    def after_loss(self) -> None:
        """Record whether the loss is a slice's or the global batch's, and call the callbacks."""
        self.has_loss = len(self.learn.yb) > 0
        if self.has_loss:
            self.loss.mark_result()
        self.call_callbacks("after_loss")

    def record(self, call_recorder: Call) -> None:
        """Accumulate the batch's metrics, in place of the Recorder's `after_batch`, which is `call_recorder`."""
        raise NotImplementedError

    def accumulate_metrics(self, call_recorder: Call | None) -> None:
        """Accumulate the metrics that `call_recorder` would, and let it do the rest. Without it, accumulate all."""
        result = self.metrics.measure(self.lockstep.is_independent) if self.has_loss else None
        wanted = None
        if call_recorder is not None:
            with quirks.metrics_disabled(self.recorder) as wanted:
                call_recorder()
        if self.has_loss:
            self.metrics.accumulate(self.setup.prefetcher.index, result, wanted)
