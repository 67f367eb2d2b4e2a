"""`Divider`: runs a model with its largest row-wise parts on slices, and all the rest on the global batch.

For each call of a module, outermost first:

    if the probe finds the module row-wise:    gather(module(split(input)))
    otherwise:                                 module(input), in which its children decide for themselves

The rest avoids needless gathers. The model may be handed a slice and hand one back, and so may the layers of a
Sequential. So a model that is row-wise throughout runs on its slice, and nothing is gathered.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from fastai.learner import Learner
from fastai.text.models.awdlstm import AWD_LSTM
from fastai.text.models.core import SentenceEncoder
from torch import Tensor, nn

from ..common.declarations import is_per_rank
from ..common.nested import children, tensor_leaves
from ..common.rows import Partition, Sliced, assume_layout, declared_layout, fits
from ..compat.patching import patched_attributes
from ..compat.pytorch.torch_internals import entry_point, in_backward_pass, is_compile_wrapper, uncompiled_name
from ..gathering.boundary import Exchange, even_partition, gather, split
from ..losses.in_model import global_loss, losses_intercepted
from ..model.batchnorm import BatchNormSync
from ..process import rng
from ..process.collectives import Collectives
from . import adapters, context
from .communication import in_whole_module
from .draws import Draws, SliceDraws, call_on_slice
from .probe import ADDS_TO_INPUT, Arguments, Verdict
from .summary import Summary
from .verdicts import Finding, Verdicts

_MAX_SIGNATURES = 8  # the kinds of input for which one module is probed
_DECLARED = Verdict(has_batch_norm=True, reads_values=True, is_declared=True)
_Handed = tuple[nn.Module, Sliced | None]  # the module that is called next, and how its input is sliced


class Divider:
    """Divides the calls of modules that are made inside `active`. Every rank must make the same calls.

    `exchange` is an all-gather of small objects at which a rank may also report a cancel. With `divides` off, the model
    runs whole.
    """

    def __init__(self, learn: Learner, collectives: Collectives, verdicts: Verdicts, summary: Summary) -> None:
        self.exchange: Exchange = collectives.all_gather_object
        # Gives a context in which this rank draws its own random numbers: `Prefetcher.private`, during a pass.
        self.private: Callable[[str], AbstractContextManager[None]] = lambda purpose: nullcontext()
        self.batch_norm: BatchNormSync | None = None
        self.divides = True
        self.has_reducer = True  # if not, slices' gradients are never averaged, so calls with gradients run whole
        self.ran_whole = False  # some of the model has been given the global batch, in this batch
        self.may_cancel = False  # some of it may have raised on one rank only
        self.verdict = Verdict()  # of the last call on a slice
        self.changed_input: Any = None  # the model's gathered arguments, if it has added to them
        self._learn = learn
        self._collectives = collectives
        self._verdicts = verdicts
        self._summary = summary
        self._wrappers: ExitStack | None = None
        self._decided: set[nn.Module] = set()  # the modules that `_decide` has been asked about, in this batch
        self._draws: dict[nn.Module | None, Draws] = {}  # for the modules that draw for each row
        self._mode: SliceDraws | None = None
        self._last_call: context.OnSlice | None = None
        self._names: dict[nn.Module, str] = {}
        self._rnns: dict[nn.Module, list[AWD_LSTM]] = {}  # those in each divided module that keep a hidden state
        self._row_states: dict[AWD_LSTM, Partition] = {}
        self._handed: _Handed | None = None
        self.result: Sliced | None = None  # how the last result that was not gathered is sliced

    @property
    def has_row_states(self) -> bool:
        """Whether the hidden state of some RNN is a slice."""
        return bool(self._row_states)

    def begin_batch(self) -> None:
        """Forget the last batch's calls."""
        self.ran_whole = False
        self.may_cancel = False
        self._decided = set()
        self._draws = {}
        self._last_call = None
        self.changed_input = None
        self.verdict = Verdict()

    @contextmanager
    def active(
        self, handed: Sliced | None = None, keeps_slices: bool = False, everywhere: bool = False
    ) -> Iterator[None]:
        """Divide the calls of the model or, with `everywhere`, of any part of it.

        With `keeps_slices`, the model's next input is the slice that `handed` describes (whole if that is None), its
        output is not gathered, and `result` describes that. The modules are ordinary again afterwards, so callbacks may
        copy them.
        """
        outer = self._wrappers
        with ExitStack() as self._wrappers:
            model = self._learn.model
            for module in (model, *(self._parts_of(model) if everywhere else self._decided), *self._draws):
                self._wrap(module)
            self._handed = (self._learn.model, handed) if keeps_slices else None
            try:
                yield
            finally:
                self._wrappers = outer

    @contextmanager
    def in_backward(self) -> Iterator[None]:
        """Divide the calls that activation checkpointing repeats during a backward pass."""
        call = self._last_call
        with self.active(), context.on_slice(call), self._syncing_batch_norm(call.partition if call else None):
            yield

    def replay_context(self) -> Callable[[], AbstractContextManager[None]]:
        """Return a factory of contexts in which the next call of a module can be repeated, divided in the same way."""
        return partial(self._repeating, context.current, self._handed, set(self._decided))

    @contextmanager
    def _repeating(
        self, call: context.OnSlice | None, handed: _Handed | None, decided: set[nn.Module]
    ) -> Iterator[None]:
        kept = {name: vars(self)[name] for name in ("result", "verdict", "_last_call")}
        with self.active(), patched_attributes(self, _handed=handed, _decided=set(decided), **kept):
            with context.on_slice(call), self._syncing_batch_norm(call.partition if call else None):
                yield

    def _parts_of(self, module: nn.Module) -> list[nn.Module]:
        """Return the modules inside this one that may be divided by themselves. Those of compiled code may not."""
        is_compiled = is_compile_wrapper(module) or entry_point(module) != "forward"
        if (
            is_compiled
            or isinstance(module, torch.jit.ScriptModule)
            or self._collectives.job.backend.lazy
            or not self.divides
        ):
            return []
        return [part for child in module.children() for part in (child, *self._parts_of(child))]

    def _wrap(self, module: nn.Module | None) -> None:
        """Route the module's forward pass through `_call`, until `active` ends."""
        if module is None or self._wrappers is None:
            return
        name = entry_point(module)
        if getattr(vars(module).get(name), "func", None) != self._call:
            self._wrappers.enter_context(
                patched_attributes(module, **{name: partial(self._call, module, getattr(module, name))})
            )

    def _call(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return forward(*args, **kwargs)
        if context.current is not None and not (module in self._decided and in_backward_pass()):
            with self._drawing(module):
                return forward(*args, **kwargs)
        keeps_slices = self._handed is not None and self._handed[0] is module
        handed = self._handed[1] if keeps_slices and self._handed else None
        self._handed = None
        self._decided.add(module)
        result, sliced = self._run(
            module, forward, (args, kwargs), handed and Sliced(handed.partition, {0: handed.layout})
        )
        if keeps_slices:
            self.result = sliced
            return result
        return self.gather(module, result, sliced)

    def gather(self, module: nn.Module, value: Any, sliced: Sliced | None) -> Any:
        """All-gather a module's input or output, unless it is whole already. Every rank must call this."""
        if sliced is None:
            return value
        name = self._name(module)
        gathered = gather(self._collectives, self.exchange, f"The code around {name}", value, sliced)
        self._summary.record_gather(["activations"], gathered.nbytes)
        return gathered.value

    def _name(self, module: nn.Module) -> str:
        if module not in self._names:
            self._names.update({found: uncompiled_name(at) for at, found in self._learn.model.named_modules()})
        path = self._names.get(module)
        return f"{path} ({type(module).__name__})" if path else f"the model ({type(module).__name__})"

    # Deciding

    def _run(
        self, module: nn.Module, forward: Callable[..., Any], value: Arguments, sliced: Sliced | None
    ) -> tuple[Any, Sliced | None]:
        """Call a module on slices or whole. Return its result, and how that is sliced."""
        verdict, place = self._decide(module, forward, value, sliced)
        if verdict.reason is None and place is not None:
            if sliced is None:
                if self.ran_whole:
                    self.exchange("a divided module", None)  # the code before it may have cancelled on one rank
                value = split(self._collectives, value, place)
            self._summary.divided.add(module)
            result = self.on_slice(module, forward, value, place.partition, verdict)
            layout = declared_layout(result, place.partition.local_rows) if verdict.is_declared else verdict.layout
            return result, Sliced(place.partition, layout)

        parts = self._parts_of(module)
        for part in parts:
            self._wrap(part)
        is_sequential = getattr(forward, "__func__", None) is nn.Sequential.forward and len(value[0]) == 1
        if is_sequential and parts and (sliced is None or all(sliced.partition.counts)):
            return self._run_in_sequence(module, value[0][0], sliced)
        args, kwargs = self.gather(module, value, sliced)
        if verdict.reason == ADDS_TO_INPUT and sliced and module is self._learn.model:
            self.changed_input = args
        if verdict.reason:
            self._summary.whole.setdefault(module, f"{self._name(module)}, since {verdict.reason}")
        self.ran_whole = self.may_cancel = True
        if isinstance(module, AWD_LSTM) and module in self._row_states:
            adapters.follow_rows(self._collectives, module, self._row_states.pop(module), None)
        with context.on_slice(None), self._syncing_batch_norm(None), in_whole_module():
            return forward(*args, **kwargs), None

    def _run_in_sequence(self, layers: nn.Module, value: Any, sliced: Sliced | None) -> tuple[Any, Sliced | None]:
        """Run the layers of a Sequential, passing slices from one to the next without a gather."""
        if sliced is not None:
            assert isinstance(sliced.layout, dict)
            sliced = Sliced(sliced.partition, (sliced.layout[0] or {}).get(0))  # type: ignore[union-attr]
        for layer in layers:  # type: ignore[attr-defined]
            if layer in self._verdicts.hooked:
                self.ran_whole = self.may_cancel = True
                value = layer(self.gather(layer, value, sliced))
                sliced = None
            else:
                self._handed = layer, sliced and Sliced(sliced.partition, {0: sliced.layout})
                value = layer(value)
                sliced = self.result
        return value, sliced

    def _decide(
        self, module: nn.Module, forward: Callable[..., Any], value: Arguments, sliced: Sliced | None
    ) -> tuple[Verdict, Sliced | None]:
        """Return the verdict on this call and, if it is to run on slices, how its input is cut."""
        if not self.divides or (torch.is_grad_enabled() and not self.has_reducer):
            return Verdict(), None
        if is_per_rank(module):
            return _DECLARED, sliced or self._guess_cut(value, 0, least=1)
        if reason := self._verdicts.obstacles.get(module):
            return Verdict(reason), None
        if sliced is None and next(module.parameters(), None) is None:
            return Verdict(), None  # its gather would cost more than it saves
        finding = self._find(module, forward, value, sliced)
        if finding is None:
            return Verdict(), None
        verdict = _DECLARED if finding.verdict.is_declared else finding.verdict
        if sliced is None and verdict.reason is None:
            sliced = self._cut(value, finding, verdict)
            if verdict.changes_input:
                return Verdict("it changes its input in place"), None
        if sliced is None or any(0 < count < verdict.min_rows for count in sliced.partition.counts):
            return verdict, None
        return verdict, sliced

    def _guess_cut(self, value: Arguments, dim: int, least: int) -> Sliced | None:
        """Guess how to cut an input: the first tensor's rows are in `dim`, and the others' where they have as many."""
        first = next((tensor for tensor in tensor_leaves(value) if tensor.ndim), None)
        if first is None or isinstance(first, nn.Parameter) or first.ndim <= dim or first.shape[dim] < least:
            return None
        rows = first.shape[dim]
        layout = assume_layout(value[0], rows, (dim, *range(4))), assume_layout(value[1], rows, (dim, *range(4)))
        return Sliced(even_partition(self._collectives, rows), dict(enumerate(layout)))

    def _cut(self, value: Arguments, finding: Finding, verdict: Verdict) -> Sliced | None:
        """Return how to cut a whole input that has the finding's layout, or None if it does not fit."""
        least = 1 if verdict.is_declared else self._collectives.world_size
        for dim in (0, 1):
            place = self._guess_cut(value, dim, least)
            if place and fits(value, finding.layout, place.partition.total):
                return Sliced(place.partition, finding.layout)
        return None

    def _find(
        self, module: nn.Module, forward: Callable[..., Any], value: Arguments, sliced: Sliced | None
    ) -> Finding | None:
        """Return the cached finding for this kind of input, or probe the module. None if it cannot be probed."""
        kind = "a slice" if sliced else _signature(value)
        if finding := self._verdicts.recall(module, kind):
            return finding
        if self._verdicts.kinds_of_input(module) > _MAX_SIGNATURES or any(
            map(nn.parameter.is_lazy, module.parameters())
        ):
            return None
        if sliced and sliced.partition.total == 1:  # a resumed fit must round as an unbroken one, which divides it
            verdict = self._verdicts.probe(self.exchange, module, forward, value, sliced, is_whole=False)
            return Finding(verdict, sliced.layout)  # one row proves too little for it to be kept
        hypotheses = (
            [sliced] if sliced else [self._guess_cut(value, dim, self._collectives.world_size) for dim in (0, 1)]
        )
        found = []
        for place in hypotheses:
            if place is not None and place.layout is not None:
                verdict = self._verdicts.probe(self.exchange, module, forward, value, place, is_whole=sliced is None)
                found.append((verdict, place.layout))
                if verdict.reason is None:
                    return self._verdicts.keep(module, kind, *found[-1])
        return self._verdicts.keep(module, kind, *found[0]) if found else None

    # Running on a slice

    def on_slice(
        self, owner: object, func: Callable[..., Any], value: Arguments, partition: Partition, verdict: Verdict
    ) -> Any:
        """Call `func` on this rank's slice, with the global batch's statistics, random numbers and losses."""
        collectives = self._collectives
        call = self._last_call = context.OnSlice(partition, collectives)
        self.verdict = verdict
        self.may_cancel |= verdict.reads_values
        if isinstance(owner, nn.Module):
            self._follow_rows(owner, partition)
        with ExitStack() as stack:
            stack.enter_context(context.on_slice(call))
            stack.enter_context(patched_attributes(collectives, in_dummy_batch=not partition.rows))
            if verdict.has_batch_norm:
                stack.enter_context(self._syncing_batch_norm(partition, polls=verdict.reads_values))
            if verdict.has_loss:
                stack.enter_context(losses_intercepted(partial(global_loss, collectives, partition.rows > 0)))
            if verdict.is_declared:
                stack.enter_context(self.private(f"call {len(self._decided)}"))
            elif verdict.draws.are_all_private:
                stack.enter_context(self._own_draws())
            elif modules := verdict.draws.modules:
                self._draws.update(dict.fromkeys(modules, verdict.draws))
                for module in modules:
                    self._wrap(module)
                stack.enter_context(self._drawing(None) if None in modules else nullcontext())
            self._summary.record_draws(verdict.draws)
            result = call_on_slice(func, *value)
        if call.activation_stats:
            adapters.merge_activation_stats(call, collectives)
        return result

    def _follow_rows(self, module: nn.Module, partition: Partition) -> None:
        """Move the hidden states of the RNNs in `module` to the ranks that now have their rows."""
        if module not in self._rnns:
            restarted = {found.module for found in module.modules() if isinstance(found, SentenceEncoder)}
            self._rnns[module] = [m for m in module.modules() if isinstance(m, AWD_LSTM) and m not in restarted]
        for rnn in self._rnns[module]:
            if self._row_states.get(rnn) != partition and not self._verdicts.is_frozen:
                adapters.follow_rows(self._collectives, rnn, self._row_states.get(rnn), partition)
                self._row_states[rnn] = partition

    def _own_draws(self) -> AbstractContextManager[None]:
        return rng.rank_draws(self._collectives.job.backend, self._collectives.rank)

    @contextmanager
    def _drawing(self, module: nn.Module | None) -> Iterator[None]:
        """Make the random draws of `module` those of one process, if it draws for each row."""
        call = context.current
        if module not in self._draws or self._mode is not None or call is None or call.collectives is None:
            yield
            return
        span = call.partition.span() or range(call.partition.local_rows)
        self._mode = SliceDraws(self._draws[module], span, call.partition.total, self._own_draws)
        try:
            with self._mode:
                yield
        finally:
            self._mode = None

    def _syncing_batch_norm(self, partition: Partition | None, polls: bool = False) -> AbstractContextManager[None]:
        if self.batch_norm is None:
            return nullcontext()
        poll = partial(self.exchange, "batch norm", None) if polls else None
        return self.batch_norm.syncing(partition and partition.counts, poll)


def _signature(value: Any, depth: int = 4) -> Hashable:
    """Return what two inputs must share for one verdict to serve both: all but their tensors' sizes and values."""
    if isinstance(value, Tensor):
        return value.ndim, value.dtype, value.requires_grad
    if depth and (inner := children(value)) is not None:
        return tuple((key, _signature(child, depth - 1)) for key, child in inner.items())
    return value if isinstance(value, bool | int | str | None) else type(value).__name__
