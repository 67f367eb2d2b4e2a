"""Records what one run of a probe does, and replaces the operations that we make global ourselves."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from ..common.nested import tensors_in
from ..common.rows import NotRowWise, Rows, infer_layout
from ..compat.patching import replaced_on_this_thread
from ..compat.pytorch.dispatch_internals import EagerDispatchMode, Operator, operator_name, written_arguments
from ..compat.pytorch.torch_internals import local_shard
from ..compat.pytorch.torch_patches import original_batch_norm
from ..losses.in_model import losses_intercepted
from .draws import Site, Sites, draw_globally, drawn_like, draws_inside_kernel, is_draw, is_in_compiled_code, site_of

CHANGES_WEIGHTS = "it changes its own weights"
# Given NaN, these fail an assertion in a CUDA kernel, after which the process cannot use its GPU.
_ASSERTING = ("bernoulli", "multinomial", "poisson", "normal", "binary_cross_entropy", "_assert_async", "bucketize")
_SELECTING = ("nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive")


class Observer(EagerDispatchMode):
    """Watches a run on the rows `span` of `total`.

    `whole` is the observer of the run on all the rows. With it, each random draw that turns out to have rows is made
    for all of them. Unless `nan_row` is -1, embeddings give NaN for that row.
    """

    def __init__(self, span: range, total: int, whole: "Observer | None", nan_row: int, counts_flops: bool) -> None:
        super().__init__()
        self.span = span
        self.sites: Sites = {}
        self.row_draws = 0  # how many random numbers were for the rows
        self.drawn: dict[Site, list[Tensor | None]] = defaultdict(list)  # the shape and strides of each draw
        self.drew_on_host = False  # from Python's or NumPy's generator
        self.has_fused_dropout = False
        self.draws_in_compiled_code = False
        self.modules: set[nn.Module] = set()
        self.normalised: list[int] = []  # the size of each input of batch norm
        self.loss_arguments: dict[int, dict[int, Tensor]] = {}
        self.embedded: dict[Site, tuple[int, ...]] = {}  # the length of what each embedding has looked up
        self.embeds_rows: set[Site] = set()  # those for which a run on fewer rows has looked up less
        self.reads_values = False
        self.selects_by_value = False
        self.hooks_a_tensor = False
        self.flops = 0
        self._total = total
        self._whole = whole
        self._nan_row = nan_row
        self._counts_flops = counts_flops
        self._stack = ExitStack()
        self._weights: dict[int, torch.UntypedStorage] = {}

    @property
    def branches_at_random(self) -> bool:
        """Whether other random numbers might take the code another way, as in LayerDrop."""
        return self.drew_on_host or (self.reads_values and bool(self.drawn))

    @contextmanager
    def watching(self, weights: Sequence[Tensor]) -> Iterator[None]:
        """Observe the code in this context. It is stopped before it writes to the `weights`, so they need no copy."""
        storages = (weight.untyped_storage() for weight in weights if local_shard(weight) is weight)
        self._weights = {id(storage): storage for storage in storages}
        replacements: list[tuple[object, str, Callable[..., Any]]] = [
            (F, "batch_norm", self._batch_norm),
            (F, "scaled_dot_product_attention", self._attention),
            (F, "embedding", self._embedding),
        ]
        with self._stack as stack:
            for owner, name, replacement in replacements:
                stack.enter_context(replaced_on_this_thread(owner, name, replacement))
            stack.enter_context(losses_intercepted(self._loss))
            stack.enter_context(nn.modules.module.register_module_forward_pre_hook(self._before_module))
            stack.enter_context(self._recording_tensor_hooks())
            counter = stack.enter_context(FlopCounterMode(display=False)) if self._counts_flops else None
            with self:
                yield
            self.flops = counter.get_total_flops() if counter else 0

    @contextmanager
    def _recording_tensor_hooks(self) -> Iterator[None]:
        original = Tensor.register_hook

        def register_hook(tensor: Tensor, hook: Callable[..., Any]) -> Any:
            origin = getattr(getattr(hook, "func", hook), "__module__", None) or ""
            self.hooks_a_tensor |= not origin.startswith("torch.")
            return original(tensor, hook)

        Tensor.register_hook = register_hook  # type: ignore[method-assign]
        try:
            yield
        finally:
            Tensor.register_hook = original  # type: ignore[method-assign]

    def _before_module(self, module: nn.Module, args: object) -> None:
        self.modules.add(module)
        if isinstance(module, nn.RNNBase):
            self._record_rnn(module)

    def _record_rnn(self, rnn: nn.RNNBase) -> None:
        """Record an RNN's dropout on a GPU, and switch it off for this run: cuDNN draws inside its kernel."""
        if rnn.training and rnn.dropout and rnn.num_layers > 1 and any(param.is_cuda for param in rnn.parameters()):
            self._record_fused_dropout(Site(rnn, "an RNN", ()))
            self._stack.callback(setattr, rnn, "dropout", rnn.dropout)
            rnn.dropout = 0.0

    def _record_fused_dropout(self, site: Site) -> None:
        self.has_fused_dropout = True
        self.draws_in_compiled_code |= is_in_compiled_code()
        self.sites[site] = Rows()

    # Replacements

    def _batch_norm(self, _: object, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Run batch norm with fixed statistics, since the real call will have the global batch's."""
        names = "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps"
        given = dict(zip(names, args), **kwargs)
        if given.pop("training", False):
            self.normalised.append(input.numel())
        if given.get("running_mean") is None:
            ones = input.new_ones(input.shape[1], dtype=torch.promote_types(input.dtype, torch.float32))
            given.update(running_mean=ones * 0, running_var=ones)
        return original_batch_norm(input, **given)

    def _attention(self, original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """Run attention without its dropout, which is drawn inside the kernel."""
        if (args[4] if len(args) > 4 else kwargs.get("dropout_p", 0)) > 0:
            self._record_fused_dropout(site_of("attention"))
        if len(args) > 4:
            return original(*args[:4], 0.0, *args[5:], **kwargs)
        return original(*args, **{**kwargs, "dropout_p": 0.0})

    def _embedding(self, original: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Run a lookup, and put NaN in `nan_row`, which its integer input could not hold."""
        vectors = original(input, *args, **kwargs)
        site = site_of("embedding")
        self.embedded[site] = input.shape[:1]
        if self._whole is None:
            return vectors
        if self._whole.embedded.get(site) != input.shape[:1]:
            self._whole.embeds_rows.add(site)
        elif self._nan_row >= 0 and site in self._whole.embeds_rows and len(input) == self._total:
            vectors[self._nan_row] = torch.nan
        return vectors

    def _loss(self, func: object, arguments: list[Tensor], options: object) -> Tensor:
        """Record a loss's arguments as results that must be row-wise. The real call gives the global batch's loss."""
        self.loss_arguments[len(self.loss_arguments)] = dict(enumerate(arguments))
        return arguments[0].flatten()[:0].sum() + 1

    # Operators

    def __torch_dispatch__(self, op: Operator, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = operator_name(op)
        is_masked = name == "index" and any(getattr(index, "dtype", None) is torch.bool for index in args[1])
        self.selects_by_value |= is_masked or name in _SELECTING
        self.reads_values |= name in ("_local_scalar_dense", "equal", "allclose")
        for tensor in tensors_in(written_arguments(op, args, kwargs)) if name.endswith("_") or kwargs else ():
            is_dense = local_shard(tensor) is tensor and tensor.layout is torch.strided
            if is_dense and id(tensor.untyped_storage()) in self._weights:
                raise NotRowWise(CHANGES_WEIGHTS)
        if self._nan_row >= 0 and _may_fail_on_nan(name, args, kwargs):
            raise ValueError("this operator cannot be given NaN")
        if is_draw(op) and not draws_inside_kernel(op):
            return self._draw(op, site_of(name), args, kwargs)
        return op(*args, **kwargs)

    def _draw(self, op: Operator, site: Site, args: tuple[Any, ...], kwargs: Any) -> Any:
        like = drawn_like(args)
        meta = None if like is None else torch.empty_strided(like.shape, like.stride(), device="meta")
        self.drawn[site].append(meta)
        self.draws_in_compiled_code |= is_in_compiled_code()
        if self._whole is None or len(self.span) == self._total:
            return op(*args, **kwargs)
        for_all = self._whole.drawn[site][len(self.drawn[site]) - 1 :][:1]
        rows = infer_layout(for_all[0], self._total, meta, len(self.span)) if for_all else False
        if rows is False or self.sites.setdefault(site, rows) != rows:  # type: ignore[arg-type]
            raise NotRowWise("its random numbers depend on the whole batch")
        if not isinstance(rows, Rows) or meta is None:
            return op(*args, **kwargs)
        self.row_draws += meta.numel()
        return draw_globally(op, args, kwargs, rows, self.span, self._total)


def _may_fail_on_nan(name: str, args: tuple[Any, ...], kwargs: Any) -> bool:
    """Return whether the operator checks its values, or makes integers of them that may be used as indices."""
    if name == "_to_copy":
        dtype = kwargs.get("dtype")
        return (
            args[0].is_floating_point() and dtype is not None and not (dtype.is_floating_point or dtype is torch.bool)
        )
    return name in _ASSERTING
