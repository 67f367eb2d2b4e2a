"""The probe: whether a function treats the rows of its input independently, so that it may be given a slice.

It runs the function on a few rows, and on parts of them. Every part must give the rows that the whole gave, draw the
same random numbers for them, and leave the same state. A row of NaN must spoil no other row, which shows a gate that
is still closed, or mixing above a threshold. The probe leaves no trace. All ranks run it, on the same rows.
"""

import builtins
import sys
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..backends.base import Backend
from ..common.nested import map_leaves, plain, tensor_leaves, typed_like
from ..common.rows import Layout, NotRowWise, Partition, PartLayout, distance, infer_layout, map_parts, take
from ..common.snapshot import Changes, Snapshot
from ..compat.patching import replaced_on_this_thread
from ..compat.pytorch.torch_internals import function_of, graph_nodes, saving_tensors_plainly
from ..compat.pytorch.torch_patches import exact_float32
from ..model import embeddings
from ..process import rng
from . import audited
from .communication import Communicates, refusing_collectives
from .context import OnSlice, on_slice
from .draws import Draws, call_on_slice
from .observer import CHANGES_WEIGHTS, Observer

Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # of a call: `(args, kwargs)`
ADDS_TO_INPUT = "it adds to its input"
_TOLERANCE = 1e-4  # of a tensor's largest value. Kernels round otherwise at another batch size.
_NOISE_FACTOR = 8  # times the difference between two equal runs is allowed as well
_GRADIENT_SCALE = 4096.0  # a backward pass must be linear, and a clamp shows only on large gradients
_MAX_ROUNDS = 16  # for code that chooses its layers at random
_ALWAYS_EXACT_RANKS = 4
_FLOPS_PER_DRAW = 200  # about what a random number costs, on a CPU and on a GPU
_MAX_DRAW_COST = 0.05  # of a step, which is three times the forward pass


class Verdict(NamedTuple):
    """What the probe has found. With a `reason`, the function is not row-wise, and the rest means nothing."""

    reason: str | None = None
    layout: Layout = None  # of the result
    draws: Draws = Draws({})
    min_rows: int = 1  # code that squeezes its result fails on one row
    changes_input: bool = False
    has_batch_norm: bool = False
    has_loss: bool = False  # it calls one of torch's loss functions, whose value is made the global batch's
    reads_values: bool = False  # so it may do something on one rank only, such as cancel
    selects_by_value: bool = False
    is_declared: bool = False  # it was not probed, but is `per_rank` or makes collectives of its own


class _Run(NamedTuple):
    result: Any
    seen: Observer
    state: Changes
    random_state: rng.State
    inputs: Arguments
    changed_input: bool


class Probe:
    """Probes `func(*args, **kwargs)`. `sample` is `(args, kwargs)`, with `rows` rows where `layout` says.

    `owner` holds the function's state. `on_any_rank` tells whether a condition holds on some rank, so that all make the
    same calls: those of a sharded model are collective.
    """

    def __init__(
        self,
        func: Callable[..., Any],
        owner: object,
        sample: Arguments,
        layout: Layout,
        rows: int,
        backend: Backend,
        world_size: int,
        on_any_rank: Callable[[bool], bool],
    ) -> None:
        self.magnitude = 0.0  # of the result on the sample, once `verdict` has run
        self._func = func
        self._owner = owner
        self._sample = sample
        self._layout = layout
        self._rows = rows
        self._backend = backend
        self._world_size = world_size
        self._on_any_rank = on_any_rank
        self._modules = list(owner.modules()) if isinstance(owner, nn.Module) else []
        self._parameters = list(owner.parameters()) if isinstance(owner, nn.Module) else []
        self._wants_gradients = torch.is_grad_enabled()
        self._expected_changes = audited.expected_changes(self._modules)
        self._device_type = "cpu" if backend.lazy else backend.device.type
        self._in_float32 = True
        self._seed = 0
        self._noise: float | None = None

    def verdict(self, skip: Iterable[object]) -> Verdict:
        """Run the probe, and return what it finds. The objects in `skip` are no part of the function's state."""
        with ExitStack() as stack:
            stack.enter_context(rng.forked(self._backend))
            stack.enter_context(exact_float32())
            stack.enter_context(saving_tensors_plainly())
            stack.enter_context(embeddings.unwatched())
            if "torch._dynamo" in sys.modules:  # which takes seconds to import
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            # catch_warnings would make old warnings repeat: https://github.com/python/cpython/issues/73858
            for owner, name in ((warnings, "warn"), (builtins, "print")):
                stack.enter_context(replaced_on_this_thread(owner, name, lambda *args, **kwargs: None))
            stack.enter_context(refusing_collectives())
            stack.enter_context(audited.without_recording_hooks(self._modules))
            self._state = Snapshot(
                self._owner,
                data=[self._sample],  # it may write to an argument, such as a cache of keys and values
                skip=[*skip, *(param.grad for param in self._parameters)],
                copy_parameters=False,
            )
            try:
                verdict = self._judge()
            except NotRowWise as error:
                verdict = Verdict(str(error))
            except Communicates as error:
                is_own = error.module is None
                verdict = Verdict(is_declared=True) if is_own else Verdict("a part of it makes collectives")
            except Exception as error:  # if that is a fault, the real call will raise it
                verdict = Verdict(f"on some of the rows it raises {type(error).__name__}")
        return verdict

    def _judge(self) -> Verdict:
        whole = self._first_run()
        floats = [plain(tensor).detach() for tensor in tensor_leaves(whole.result) if tensor.is_floating_point()]
        self.magnitude = sum(tensor.float().abs().sum().item() for tensor in floats)
        first = self._compare_part(whole, range(1, self._rows), with_gradients=self._wants_gradients)
        layout = self._layout_of(whole, first)
        min_rows = self._try_one_row(whole, layout)
        if self._rows > 3:
            self._compare_part(whole, range(self._rows // 2, self._rows))
        self._check_with_nan(whole, layout)
        sites = dict(first.seen.sites)
        visited = set(whole.seen.modules)
        while whole.seen.branches_at_random and self._seed < _MAX_ROUNDS and not visited.issuperset(self._called()):
            self._seed += 1
            other = self._run(range(self._rows))
            sites.update(self._compare_part(other, range(1, self._rows)).seen.sites)
            visited.update(other.seen.modules)
        draws = Draws(sites, self._affords_exact_draws(whole.seen, first.seen))
        return Verdict(
            layout=layout[0] if isinstance(layout, dict) and 0 in layout else None,
            draws=draws.all_private() if whole.seen.draws_in_compiled_code or self._backend.lazy else draws,
            min_rows=min_rows,
            changes_input=whole.changed_input,
            has_batch_norm=bool(whole.seen.normalised),
            has_loss=bool(whole.seen.loss_arguments),
            reads_values=whole.seen.reads_values,
            selects_by_value=whole.seen.selects_by_value,
        )

    def _called(self) -> list[nn.Module]:
        """Return the submodules that have a forward pass."""
        return [module for module in self._modules[1:] if type(module).forward is not nn.Module.forward]

    def _first_run(self) -> _Run:
        """Run the function on all the rows, and check that it leaves its weights and its counters alone."""
        try:
            whole = self._run(range(self._rows))
        except RuntimeError:  # some kernels exist in half precision only
            if not torch.is_autocast_enabled(self._device_type):
                raise
            self._in_float32 = False
            whole = self._run(range(self._rows))
        if any((id(param), None) in whole.state for param in self._parameters):
            raise NotRowWise(CHANGES_WEIGHTS)
        if any(isinstance(value, int | float) or getattr(value, "ndim", 1) == 0 for value in whole.state.values()):
            raise NotRowWise("it keeps a number that changes with each call")
        return whole

    def _run(self, span: range, whole: _Run | None = None, with_gradients: bool = False, nan_row: int = -1) -> _Run:
        """Call the function on the rows `span`. With `whole`, it draws the random numbers that those rows had there."""
        inputs = map_leaves(lambda leaf: self._fresh(leaf, with_gradients), self._take(span))
        if nan_row >= 0:
            map_parts(lambda part, kind: self._fill_with_nan(part, kind, nan_row), inputs, self._layout)
        before = map_leaves(lambda leaf: leaf.detach().clone() if isinstance(leaf, Tensor) else leaf, inputs)
        seen = Observer(span, self._rows, whole.seen if whole else None, nan_row, self._needs_flops and not whole)
        self._backend.seed(rng.seed_host("a probe", self._seed))
        seeded = rng.get_state(self._backend)
        precision = torch.autocast(self._device_type, enabled=False) if self._in_float32 else nullcontext()
        try:
            with on_slice(OnSlice(Partition((len(span),), 0))), torch.set_grad_enabled(with_gradients), precision:
                audited.reset_row_states(self._modules)
                with seen.watching(self._parameters):
                    result = call_on_slice(self._func, *inputs)
        finally:
            state = self._state.restore()
        if distance(map_leaves(_shape, inputs), map_leaves(_shape, before)):
            raise NotRowWise(ADDS_TO_INPUT)
        random_state = rng.get_state(self._backend)
        seen.drew_on_host = any(random_state[name] != seeded[name] for name in ("python", "numpy"))
        state = {key: value for key, value in state.items() if key not in self._expected_changes}
        return _Run((result, seen.loss_arguments), seen, state, random_state, inputs, distance(inputs, before) > 0)

    def _take(self, span: range) -> Arguments:
        return take(self._sample, self._layout, span, self._rows)

    def _fresh(self, leaf: Any, with_gradients: bool) -> Any:
        """Return a copy of a tensor of the sample. With gradients it is no leaf, so that it may be changed in place."""
        if not isinstance(leaf, Tensor):
            return leaf
        copy = plain(leaf).detach()
        if copy.is_floating_point():
            is_narrow = copy.dtype.itemsize < 4 and torch.is_autocast_enabled(copy.device.type)
            copy = copy.float() if is_narrow and self._in_float32 else copy
            copy = copy.requires_grad_(with_gradients and leaf.requires_grad)
        with torch.enable_grad():
            fresh = typed_like(copy.clone(), leaf)
        vars(fresh).update(vars(leaf))
        return fresh

    def _fill_with_nan(self, part: Any, kind: PartLayout, row: int) -> Any:
        for tensor in tensor_leaves(take(part, kind, range(row, row + 1), self._rows)):
            if tensor.is_floating_point():
                tensor.fill_(torch.nan)
        return part

    # The tests

    def _layout_of(self, whole: _Run, part: _Run) -> Layout:
        rows = len(part.seen.span)
        return {index: infer_layout(whole.result[index], self._rows, part.result[index], rows) for index in (0, 1)}

    def _compare_part(self, whole: _Run, span: range, with_gradients: bool = False, layout: Layout = None) -> _Run:
        """Run the function on the rows `span`, and raise NotRowWise unless that agrees with the `whole` run."""
        part = self._run(span, whole, with_gradients)
        found = self._layout_of(whole, part)
        expected = take(whole.result, layout or found, span, self._rows)
        if layout is not None and distance(map_leaves(_shape, part.result), map_leaves(_shape, expected)):
            raise ValueError("another shape")
        if self._differs(part.result, expected, whole):
            raise NotRowWise("a row's result depends on the other rows")
        if self._differs(part.state, whole.state, whole):
            raise NotRowWise("it keeps something of the batch")
        if part.random_state != whole.random_state:
            raise NotRowWise("its random numbers depend on the whole batch")
        if [size * len(span) for size in whole.seen.normalised] != [size * self._rows for size in part.seen.normalised]:
            raise NotRowWise("it applies batch norm to something other than the rows")
        if with_gradients:
            self._check_backward(whole, part, found)
        return part

    def _differs(self, got: Any, expected: Any, whole: _Run) -> bool:
        """Return whether two values differ by more than rounding, and by more than two equal runs do on this device."""
        precisions = [torch.finfo(tensor.dtype).eps for tensor in tensor_leaves(expected) if tensor.is_floating_point()]
        narrow = [torch.finfo(param.dtype).eps for param in self._parameters[:1] if param.is_floating_point()]
        excess = distance(got, expected) - max([_TOLERANCE, *(_NOISE_FACTOR * eps for eps in precisions + narrow)])
        if not self._on_any_rank(excess > 0):
            return False
        if self._noise is None:
            self._noise = distance(self._run(range(self._rows)).result, whole.result)
            if self._on_any_rank(self._noise > 0.01):
                raise NotRowWise("it gives another result each time")
        return self._on_any_rank(excess > _NOISE_FACTOR * self._noise)

    def _try_one_row(self, whole: _Run, layout: Layout) -> int:
        """Return the fewest rows that the function can be given: 1, or 2 if it fails on one."""
        try:
            self._compare_part(whole, range(1), layout=layout)
        except Exception as error:
            if isinstance(error, NotRowWise) and "shape" not in str(error):
                raise
            return 2
        return 1

    def _check_with_nan(self, whole: _Run, layout: Layout) -> None:
        """Raise NotRowWise if a row of NaN changes any other row's result."""
        row = self._rows // 2
        try:
            spoilt = self._run(range(self._rows), whole, nan_row=row)
            others = [span for span in (range(row), range(row + 1, self._rows)) if span]
            pairs = [[take(run.result, layout, span, self._rows) for span in others] for run in (spoilt, whole)]
        except Communicates:
            raise
        except Exception:  # it checks its input, or would index by NaN
            whole.seen.reads_values = True
            return
        is_alike = not distance(map_leaves(_shape, pairs[0]), map_leaves(_shape, pairs[1]))
        if is_alike and self._differs(pairs[0], pairs[1], whole) or not is_alike and not whole.seen.reads_values:
            raise NotRowWise("a row's result depends on the other rows")

    def _check_backward(self, whole: _Run, part: _Run, layout: Layout) -> None:
        """Raise NotRowWise if the backward pass mixes rows. It is run only if it has other functions than torch's."""
        if part.seen.hooks_a_tensor:
            raise NotRowWise("it hooks a gradient")
        nodes = list(graph_nodes(tensor_leaves(part.result)))
        known = {*map(id, self._parameters), *(id(node.variable) for node in self._input_nodes(part))}
        variables = [node.variable for node in nodes if hasattr(node, "variable")]
        if any(id(variable) not in known and not isinstance(variable, nn.Parameter) for variable in variables):
            raise NotRowWise("it trains a tensor that is neither its input nor a parameter")
        functions = {function for node in nodes if (function := function_of(node)) is not None}
        if any(function.__module__.startswith("fastai_dist.") for function in functions):
            raise NotRowWise("it reads a tensor of the batch that is not among its inputs")
        if all(function.__module__.startswith("torch.") for function in functions):
            return
        runs = self._run(range(self._rows), whole, with_gradients=True), part, self._run(range(1), whole, True)
        expected, *parts = [self._gradients(run, layout) for run in runs]
        got = [sum(grads) for grads in zip(*parts)]
        if self._differs(got, expected, whole):
            raise NotRowWise("a row's gradient depends on the other rows")

    def _input_nodes(self, run: _Run) -> list[Any]:
        return [node for node in graph_nodes(tensor_leaves(run.inputs)) if hasattr(node, "variable")]

    def _gradients(self, run: _Run, layout: Layout) -> list[Tensor]:
        """Return the gradients of a fixed function of the run's rows: the parameters', and the inputs' squared norm."""
        span = run.seen.span
        scale = _GRADIENT_SCALE if len(span) < self._rows else 1.0
        terms = []

        def add_term(part: Any, kind: PartLayout) -> Any:
            for index, row in enumerate(span):
                for tensor in tensor_leaves(take(part, kind, range(index, index + 1), len(span))):
                    if tensor.requires_grad:
                        waves = torch.arange(tensor.numel(), device=tensor.device).add(row).sin().view(tensor.shape)
                        terms.append((plain(tensor) * waves).sum() * (row + 1) * scale)
            return part

        map_parts(add_term, run.result, layout)
        weights = [param for param in self._parameters if param.requires_grad]
        inputs = [node.variable for node in self._input_nodes(run)]
        if not terms:
            return []
        grads = torch.autograd.grad(terms, [*weights, *inputs], allow_unused=True, materialize_grads=True)
        grads = tuple(grad / scale for grad in grads)
        of_inputs = sum((grad.square().sum() for grad in grads[len(weights) :]), torch.zeros(()))
        return [torch.cat([grad.flatten() for grad in grads[: len(weights)]]) if weights else of_inputs, of_inputs]

    # Random numbers

    @property
    def _needs_flops(self) -> bool:
        return self._world_size > _ALWAYS_EXACT_RANKS

    def _affords_exact_draws(self, whole: Observer, part: Observer) -> bool:
        """Return whether drawing for the global batch is cheap enough. Only shapes count, so all runs decide alike."""
        if whole.has_fused_dropout:
            return False
        extra_cost = part.row_draws / len(part.span) * (self._world_size - 1) * _FLOPS_PER_DRAW
        return not self._needs_flops or extra_cost <= _MAX_DRAW_COST * 3 * whole.flops / self._rows


def _shape(leaf: object) -> str | None:
    return str(leaf.shape) if hasattr(leaf, "shape") else None
