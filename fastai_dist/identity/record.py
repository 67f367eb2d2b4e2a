"""`Examination`: all that can be known of a fit before it trains, and how that differs from a checkpoint's record."""

import math
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from importlib import metadata
from typing import Any, NamedTuple

import numpy as np
import torch
from fastai.learner import Learner

from ..common.snapshot import Snapshot
from ..common.user_code import is_user_module
from ..data.loader import unwrap
from ..model.owned import Owned
from ..process import rng
from ..process.state import as_one_process, backend
from . import facts, items, probe, sample, start, verdicts
from .facts import Difference
from .isolation import silenced
from .verdicts import Verdict

Record = dict[str, Any]  # plain data; docs/checkpoints.md has its keys
_SETS = ("training", "validation")
_MOST_ROWS = 8
_LIBRARIES = ("torch", "torchvision", "fastai", "numpy", "pillow")
suggested_lrs: list[float] = []  # by the last lr_find


@cache
def _libraries() -> str:
    versions = []
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    return ", ".join(versions)


def _device_name() -> str:
    device = backend().device
    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return f"{torch.cuda.get_device_name(device) if device.type == 'cuda' else device.type} on {cpu}"


class _Evidence(NamedTuple):
    values: dict[str, Any]
    failures: dict[str, str]  # why a part could not be sampled, by its name in a sentence


class Examination:
    """A Learner that is about to fit, examined by one process. The Learner must not change while this is in use.

    `sketches` are those of the whole weights, which sharded ranks work out together. Without them neither the starting
    weights nor the data's files are looked at.
    """

    def __init__(
        self, learn: Learner, world_size: int, split_batches: bool, sketches: dict[str, np.ndarray] | None = None
    ) -> None:
        self.learn = learn
        self.failures: dict[str, str] = {}
        self.loaders = dict(zip(_SETS, map(unwrap, getattr(learn.dls, "loaders", ()))))
        self.facts: facts.Facts = {"seed": start.seed()}
        self.circumstances = {
            "world_size": world_size,
            "suggested_lrs": list(suggested_lrs),
            "device": _device_name(),
            "libraries": _libraries(),
        }
        self._row_keys: dict[str, np.ndarray | None] = {}
        self._lengths = [_length(dl) for dl in getattr(learn.dls, "loaders", ())][: len(_SETS)]
        self._evidence: dict[str, _Evidence] = {}  # by recipe
        parts: dict[str, Callable[[], facts.Facts]] = {
            "the settings of the fit": partial(facts.of_fit, learn, world_size, split_batches)
        }
        for name in self.loaders:
            parts[f"the {name} set"] = partial(self._of_data, name, with_files=sketches is not None)
        if self.loaders:
            parts["the batch size"] = partial(facts.of_batches, self.loaders["training"], world_size, split_batches)
        with _undisturbed():
            for name, part in parts.items():
                with _noting_failure(self.failures, name):
                    self.facts.update(part())
            self._numbers = _numbers(learn)
            self._start = start.describe(learn.model, start.Weights(learn), sketches or {})

    def _of_data(self, name: str, with_files: bool) -> facts.Facts:
        dl = self.loaders[name]
        found: facts.Facts = {f"vocab/{name}": facts.vocab(dl), **facts.of_normalize(dl, name)}
        if sample.is_presharded(dl):
            return found
        dataset = getattr(dl, "dataset", dl)
        size = _length(dataset, None)
        columns = items.columns_of(dataset)
        if columns and size and sample.is_indexed(dl) and is_user_module(type(dataset).__module__):
            columns = _without_caches(dataset, columns)
        self._row_keys[name] = items.row_keys(columns, size) if size else None
        summary = {**items.summarise(columns), **(items.summarise_files(columns) if with_files else {})}
        summary = {key.replace("/", f"/{name}/", 1): value for key, value in summary.items()}
        return {f"size/{name}": "no length" if size is None else size, **summary, **found}

    def record(self) -> Record:
        """Take the evidence of a new fit, and return all that a checkpoint keeps of it."""
        size = getattr(self.loaders.get("training"), "__dict__", {})
        size = size.get("bs") or size.get("batch_size") or 2
        positions = {name: self._positions(name) for name in self.loaders}
        recipe = {
            "rows": max(min(size, 2), min(size // 2, _MOST_ROWS)),  # float32 takes twice the memory of half precision
            "lengths": self._lengths,
            "unseeded": self._start["unseeded"],
            "row_keys": {
                name: torch.from_numpy(keys[positions[name]])
                for name, keys in self._row_keys.items()
                if keys is not None and all(position < len(keys) for position in positions[name])
            },
        }
        evidence = self._take(recipe, positions, {})
        if "the model and the loss" in evidence.failures and recipe["rows"] != size:  # it may count on its batch size
            with_all_rows = self._take({**recipe, "rows": size}, positions, {})
            if not with_all_rows.failures:
                recipe, evidence = {**recipe, "rows": size}, with_all_rows
        self.failures.update(evidence.failures)
        return {
            "facts": self.facts,
            "circumstances": self.circumstances,
            "numbers": self._numbers,
            "start": self._start,
            "recipe": recipe,
            "evidence": evidence.values,
        }

    def _positions(self, name: str, saved_keys: Any = None) -> list[int]:
        """The items of the sample: those with `saved_keys`, if the dataset is in another order now."""
        dl = self.loaders[name]
        keys = self._row_keys.get(name)
        if saved_keys is not None and keys is not None:
            return [int(abs(keys - key).argmin()) for key in saved_keys.tolist()]
        return sample.spread(_length(dl.dataset, None) or 0) if sample.is_indexed(dl) else []

    def _take(
        self, recipe: dict[str, Any], positions: dict[str, list[int]], rescaled: dict[str, Any], again: bool = False
    ) -> _Evidence:
        known_as = repr((recipe["rows"], recipe["lengths"], recipe["unseeded"], positions, rescaled, again))
        if known_as in self._evidence:
            return self._evidence[known_as]
        found = self._evidence[known_as] = _Evidence({}, {})
        batches: list[list[Any]] = []
        with _undisturbed():
            for name, count in zip(self.loaders, (probe.TRAINING_BATCHES, 1)):
                batches.append([])
                with _noting_failure(found.failures, f"the {name} batches"):
                    taken = sample.take(self.loaders[name], positions[name], recipe["rows"], count)
                    found.values.update({f"{kind}/{name}": value for kind, value in taken.evidence.items()})
                    batches[-1] = taken.batches
            with _noting_failure(found.failures, "the optimizer's step"):
                found.values.update(probe.optimizer_step(self.learn.opt))
            with _noting_failure(found.failures, "the model and the loss"):
                if batches and batches[0]:
                    values, failure = probe.run(self.learn, batches, {**recipe, "rescaled": rescaled})
                    found.values.update(values)
                    found.failures.update({"the model and the loss": failure} if failure else {})
        return found

    def compare(self, saved: Record, excused: frozenset[str] = frozenset(), whole: bool = False) -> Verdict:
        """Sort the differences from `saved`, but for `excused` keys. Unless `whole`, a refused fact ends the search."""
        then, today = saved["circumstances"], self.circumstances
        verdict = verdicts.of_facts(
            {k: v for k, v in saved["facts"].items() if k not in excused}, self.facts, then, today
        )
        if "start" not in excused:
            verdicts.add_start(verdict, saved["start"], self._start, then, today)
        if verdict.refused and not whole:
            return verdict
        growth = today["world_size"] / then["world_size"]
        rescaled = _rescaled(saved["numbers"], self._numbers, growth)
        verdict.tolerated.extend(Difference(f" {path}", value, self._numbers[path]) for path, value in rescaled.items())
        reordered = {d.key.split("/")[1] for d in verdict.tolerated if d.kind == "order"}
        row_keys = {name: keys for name, keys in saved["recipe"]["row_keys"].items() if name in reordered}
        positions = {name: self._positions(name, row_keys.get(name)) for name in self.loaders}
        take = partial(self._take, saved["recipe"], positions, rescaled)
        now = take()
        expected = {
            key: value
            for key, value in saved["evidence"].items()
            if key not in excused and not (key.startswith("sampler") and key.split("/")[1] in reordered)
        }
        comparison = verdicts.EvidenceComparison(then, today, self._start["dtypes"] + saved["start"]["dtypes"])
        found = comparison.judge(expected, now.values, now.failures)
        if found.refused:
            depends_on_ranks = growth != 1 and any(map(sample.depends_on_ranks, self.loaders.values()))
            unrepeatable = {d.key for d in comparison.judge(now.values, take(again=True).values, {}).refused}
            for difference in list(found.refused):
                if difference.key in unrepeatable or depends_on_ranks:
                    found.refused.remove(difference)
                    reason = "the number of ranks" if depends_on_ranks else "chance, whatever the seed"
                    found.tolerated.append(difference._replace(detail=f", as that depends on {reason}"))
        return Verdict(verdict.refused + found.refused, verdict.tolerated + found.tolerated)

    def changes_since(self, saved: Record) -> frozenset[str]:
        """The keys in which the Learner differs from `saved`, but for those that each fit sets anew."""
        refused = self.compare(saved, frozenset({"start", "seed"}), whole=True).refused
        keys = {d.key for d in refused if d.kind not in ("hyper", "schedule", "epochs")}
        if any(d.kind == "layer" for d in refused):  # one layer is named for all that follows from it
            keys.update(key for key in saved["evidence"] if key.startswith(("layer", *verdicts.AFTER_THE_LAYERS)))
        return frozenset(keys)


@contextmanager
def _undisturbed() -> Iterator[None]:
    """A context in which the user's code sees one process, prints nothing, and leaves the global generators alone."""
    state = rng.get_state(backend())
    try:
        with as_one_process(), silenced():
            yield
    finally:
        rng.set_state(state, backend())


@contextmanager
def _noting_failure(failures: dict[str, str], name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the user's objects may be of any kind, and that must not cost the checkpoints
        failures[name] = f"{type(error).__name__}: {error}"


def _length(sized: Any, default: Any = 100) -> Any:
    try:
        return len(sized)
    except TypeError:
        return default


def _without_caches(dataset: Any, columns: list[items.Column]) -> list[items.Column]:
    """Leave out the columns that change when items are loaded."""
    snapshot = Snapshot(data=[dataset])
    try:
        with suppress(Exception):  # the sample will meet that error
            for position in sample.spread(len(dataset))[:16]:
                dataset[position]
        after = {column.name: column.rows for column in items.columns_of(dataset)}
    finally:
        snapshot.restore()
    return [column for column in columns if np.array_equal(column.rows, after.get(column.name, ()))]


def _numbers(learn: Learner) -> dict[str, int | float]:
    """The numbers that a script may scale by the number of ranks: the loss's, the callbacks', the model's counts."""
    return {
        path: value
        for path, (value, holder) in Owned(learn).survey().slots.items()
        if isinstance(value, int if path.startswith("model") else int | float)
        and not (holder is None or type(holder).__module__.startswith("torch.") or isinstance(holder, dict))
    }


def _rescaled(saved: dict[str, Any], now: dict[str, Any], growth: float) -> dict[str, Any]:
    factors = (growth, 1 / growth) if growth != 1 else ()
    return {
        path: value
        for path, value in saved.items()
        if value and any(math.isclose(value * factor, now.get(path, 0), rel_tol=1e-5) for factor in factors)
    }
