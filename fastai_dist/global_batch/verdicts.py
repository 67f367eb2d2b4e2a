"""Caches what the probes have found, and decides when to probe again. All ranks keep the same verdicts."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from fastai.learner import Learner
from fastai.text.models.awdlstm import AWD_LSTM
from torch import Tensor, nn

from ..common.declarations import is_per_rank
from ..common.nested import map_leaves, plain, tensor_leaves
from ..common.rows import Layout, Partition, PartLayout, Sliced, join_parts, map_parts, take
from ..compat.pytorch.torch_internals import gradient_hooks, hook_tables, in_backward_pass, own_members
from ..errors import DistributedError
from ..gathering.boundary import Exchange, gather
from ..model.placement import Placement
from ..process.collectives import Collectives
from ..process.notices import warn_once
from ..process.timing import profiled
from . import audited
from .probe import Arguments, Probe, Verdict
from .stock import stock_signature

_FEW_ROWS = 3
_CHEAP = 1e9  # parameters times input elements, up to which a probe takes more rows, for limits such as a capacity
_FIRST_REPEAT = 64  # a probe is made again after this many calls, and then after 8 times as many, ...
_LONGEST_GAP = 4096  # ... up to this many
_MOST_CHANGES = 3  # of a module's settings in one pass, after which it is not probed again
_SETTINGS = (bool, int, float, str, type(None))
_ROUNDING = 1e-3  # between the ranks' results on the same rows
_DIFFERENT_MODELS = (
    "The ranks' models give different results for the same rows and weights, so a setting of one of your layers "
    "differs. Give every rank the same value. If a search such as Optuna's chooses it, seed that, or use rank0_first."
)
_stock_verdicts: dict[Hashable, Verdict] = {}  # these last from one fit or evaluation to the next


class ModelStatus(NamedTuple):
    """What a rank sees of its model. Modules are given by their position in `model.modules()`."""

    mode: int  # a digest of which modules are in training mode
    changed: tuple[int, ...]  # whose settings or members have changed since the last status
    hooked: tuple[int, ...]  # that have an unknown hook
    hooked_weights: tuple[int, ...]  # whose parameters have one


@dataclass
class Finding:
    """A verdict on one kind of input, whose rows are where `layout` says."""

    verdict: Verdict
    layout: Layout
    calls: int = 0
    repeat_at: int = _FIRST_REPEAT


class Verdicts:
    """Probes code when it is first called in a mode, when its settings have changed, and now and then."""

    def __init__(self, learn: Learner, collectives: Collectives, placement: Placement) -> None:
        self.hooked: set[nn.Module] = set()  # their hooks must be given whole tensors
        self.obstacles: dict[nn.Module, str] = {}  # why a module cannot be divided as one piece, whatever it does
        self.has_unknown_hooks = False
        self.is_frozen = False  # the ranks are not in lockstep, so nothing can be probed
        self.compares_results = False  # in the model's first probe. After that the ranks' weights may have drifted.
        self._learn = learn
        self._collectives = collectives
        self._placement = placement
        self._findings: dict[Any, dict[Hashable, Finding]] = defaultdict(dict)
        self._modules: list[nn.Module] = []
        self._settings: list[tuple[Any, ...]] = []
        self._changes: Counter[int] = Counter()
        self._mode: tuple[int, ...] = ()
        self._last: tuple[Any, ...] | None = None

    def begin_pass(self, forget: bool) -> None:
        """Start an epoch. With `forget`, probe all again: a callback may have flipped a switch that no module holds."""
        self._changes.clear()
        self._last = None
        self.is_frozen = False
        if forget:
            self._findings.clear()

    # Watching the model

    def model_status(self) -> ModelStatus:
        """Return what the other ranks must know of this rank's model. Give all the ranks' results to `update`."""
        modules = list(self._learn.model.modules())
        settings = [_settings_of(module) for module in modules]
        if len(modules) != len(self._modules):
            changed = tuple(range(len(modules)))
        else:
            changed = tuple(index for index, (new, old) in enumerate(zip(settings, self._settings)) if new != old)
        self._modules = modules
        self._settings = settings
        skips = [hook.hook_fn for hook in audited.skip_connections(modules)]
        hooks_all = _any_unknown(hook for table in hook_tables(None) for hook in table.values())
        hooked, hooked_weights = [], []
        for index, module in enumerate(modules):
            hooks = [hook for table in hook_tables(module) if table for hook in table.values() if hook not in skips]
            if hooks_all or _any_unknown(hooks):
                hooked.append(index)
            params = (param for param in own_members(module)[0] if param is not None)
            if _any_unknown(hook for param in params for hook in gradient_hooks(param)):
                hooked_weights.append(index)
        mode = hash(tuple(module.training for module in modules))
        return ModelStatus(mode, changed, tuple(hooked), tuple(hooked_weights))

    def update(self, statuses: list[ModelStatus]) -> None:
        """Update the verdicts from every rank's view of the model. A hook or a change on one rank counts for all."""
        self._mode = tuple(rank.mode for rank in statuses)
        changed = {index for rank in statuses for index in rank.changed}
        hooked = {index for rank in statuses for index in rank.hooked}
        hooked_weights = {index for rank in statuses for index in rank.hooked_weights}
        self._changes.update(changed)
        unstable = {index for index, count in self._changes.items() if count > _MOST_CHANGES}
        if (hooked, hooked_weights, unstable) == self._last and changed <= unstable:
            return
        self._last = hooked, hooked_weights, unstable
        modules = self._modules
        parents: dict[nn.Module, list[nn.Module]] = defaultdict(list)
        for module in modules:
            for child in module.children():
                parents[child].append(module)

        def above(module: nn.Module, within_unet: bool = False) -> list[nn.Module]:
            nearest = [parent for parent in parents[module] if not (within_unet and audited.is_unet(parent))]
            return [found for parent in nearest for found in (parent, *above(parent, within_unet))]

        for index in changed:
            for module in (modules[index], *above(modules[index])):
                self._findings.pop(module, None)
        skips = [hook.hook_fn for hook in audited.skip_connections(modules)]
        feeds_unet = {m for m in modules if any(hook in skips for table in hook_tables(m) for hook in table.values())}
        self.has_unknown_hooks = bool(hooked)
        self.hooked = {modules[index] for index in hooked} | feeds_unet
        self.obstacles = {
            found: "it feeds a U-Net" for module in feeds_unet for found in above(module, within_unet=True)
        }
        for module in filter(is_per_rank, modules):
            self.obstacles.update(dict.fromkeys(above(module), "a part of it is declared, and the rest is not"))
        for index in hooked:
            self.obstacles.update(dict.fromkeys(above(modules[index]), "a layer in it has a hook"))
        for indices, reason in ((hooked_weights, "a weight has a hook"), (unstable, "a setting keeps changing")):
            for index in indices:
                self.obstacles.update(dict.fromkeys([modules[index], *above(modules[index])], reason))

    # Probing

    def kinds_of_input(self, owner: object) -> int:
        """Return how many findings there are for `owner`."""
        return len(self._findings[owner])

    def recall(self, owner: object, kind: Hashable) -> Finding | None:
        """Return the finding for this kind of input in the present mode, unless it is time to probe again."""
        finding = self._findings[owner].get((self._mode, torch.is_grad_enabled(), kind))
        if finding is None or self.is_frozen or in_backward_pass() or finding.verdict.reason:
            return finding
        finding.calls += 1
        return finding if finding.calls < finding.repeat_at else None

    def keep(self, owner: object, kind: Hashable, verdict: Verdict, layout: Layout) -> Finding:
        """Store what a probe has found."""
        key = self._mode, torch.is_grad_enabled(), kind
        old = self._findings[owner].get(key)
        gap = _FIRST_REPEAT if old is None else min(8 * old.repeat_at, _LONGEST_GAP)
        self._findings[owner][key] = finding = Finding(verdict, layout, repeat_at=gap)
        return finding

    @profiled("probing")
    def probe(
        self,
        exchange: Exchange,
        owner: object,
        func: Callable[..., Any],
        value: Arguments,
        sliced: Sliced,
        is_whole: bool,
    ) -> Verdict:
        """Probe `func` on some rows of `value`, which is `(args, kwargs)`. Every rank must call this."""
        job = self._collectives.job
        partition, layout = sliced
        compares = self.compares_results and owner is self._learn.model
        if compares:
            self.compares_results = False
        weights = sum(param.numel() for param in owner.parameters()) if isinstance(owner, nn.Module) else 0
        row_size = sum(tensor.numel() for tensor in tensor_leaves(value)) / (
            partition.total if is_whole else partition.local_rows or 1
        )
        affordable = int(_CHEAP / (max(weights, 1000) * max(row_size, 1)))
        signature = stock_signature(owner, value)
        key = signature, repr(layout), partition.counts, is_whole
        limits, are_known = zip(*exchange("a probe", (affordable, key in _stock_verdicts)))
        if all(are_known):
            return _stock_verdicts[key]
        rows = max(2, min(max(partition.counts), _FEW_ROWS), min(partition.total, *limits))
        if is_whole:
            sample = take(value, layout, range(rows), partition.total)
        else:
            sample, rows = self._shared_sample(exchange, value, sliced, rows)

        def on_any_rank(holds: bool) -> bool:
            return any(exchange("a probe", holds)) if self._placement.owns_gradients else holds

        on_host = job.backend.lazy and isinstance(owner, nn.Module)  # each new shape would be compiled
        if on_host:
            sample = map_leaves(lambda leaf: leaf.cpu() if isinstance(leaf, Tensor) else leaf, sample)
        with self._placement.whole() if on_host else nullcontext(), job.waiting("a probe", computing=True):
            probe = Probe(func, owner, sample, layout, rows, job.backend, job.world_size, on_any_rank)
            verdict = probe.verdict(skip=[self._learn, self._learn.dls])
        everyone = exchange("a probe", (verdict.reason, verdict.min_rows, verdict.reads_values, probe.magnitude))
        reasons, least, reads, magnitudes = zip(*everyone)
        reason = next(filter(None, reasons), None)
        if compares and reason is None and max(magnitudes) > min(magnitudes) * (1 + _ROUNDING):
            warn_once(job, _DIFFERENT_MODELS)
        verdict = verdict._replace(reason=reason, min_rows=max(least), reads_values=any(reads))
        if signature is not None and reason is None and not verdict.draws.sites:  # a site refers to its module
            _stock_verdicts[key] = verdict
        return verdict

    def _shared_sample(self, exchange: Exchange, value: Arguments, sliced: Sliced, rows: int) -> tuple[Any, int]:
        """All-gather `rows` rows, and return them with their number: fewer, if the ranks' rows differ in shape."""
        partition, layout = sliced
        most = max(partition.counts)

        def first_rows(counts: tuple[int, ...]) -> Any:
            sampled = Partition(counts, partition.rank)
            own = take(value, layout, range(sampled.rows or 1), partition.local_rows or 1)
            with torch.no_grad():
                sample = gather(self._collectives, exchange, "A probe", own, Sliced(sampled, layout)).value
            for copy, original in zip(tensor_leaves(sample), tensor_leaves(value)):
                if original.requires_grad and not copy.requires_grad and copy.is_floating_point():
                    copy.requires_grad_()
            return sample

        if most < rows <= partition.total:
            with suppress(DistributedError):
                return first_rows(partition.first(rows).counts), rows
        source_rank = partition.counts.index(most)
        rows = min(rows, most)
        sample = first_rows(tuple(rows * (rank == source_rank) for rank in range(len(partition.counts))))
        return (sample, rows) if rows > 1 else (map_parts(_doubled, sample, layout), 2)


def _doubled(part: Any, kind: PartLayout) -> Any:
    return join_parts([plain(part) if isinstance(part, Tensor) else part] * 2, kind, [1, 1])


def _any_unknown(hooks: Iterable[Callable[..., Any]]) -> bool:
    return any(not (audited.is_part_of_layer(hook) or audited.wants_slices(hook)) for hook in hooks)


def _settings_of(module: nn.Module) -> tuple[Any, ...]:
    """Return what may decide how a module treats its rows. Of a rate in torch's layers, only whether it is zero."""
    is_torchs = type(module).__module__.startswith("torch.")
    ignored = ("training", "bs") if isinstance(module, AWD_LSTM) else ("training",)
    values = [
        bool(value) if is_torchs and type(value) is float else repr(value) if value != value else value
        for name, value in vars(module).items()
        if type(value) in _SETTINGS and name not in ignored
    ]
    params, children = own_members(module)
    return id(module), *values, *map(id, children), any(map(nn.parameter.is_lazy, params))
