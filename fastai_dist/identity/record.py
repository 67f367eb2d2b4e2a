"""Making the record by which a checkpoint knows its fit, and comparing a fit with a stored record."""

import math
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from importlib import metadata
from typing import Any, NamedTuple

import numpy as np
import torch
from fastai.learner import Learner

from ..common.compare import Description, Difference
from ..common.snapshot import Snapshot
from ..common.user_code import is_user_module
from ..data.loader import unwrap
from ..description import facts, items, loaders
from ..model.owned import OwnedState
from ..process import rng
from ..process.state import as_one_process, backend
from . import dry_run, initial_weights, sample
from .comparison import (
    AFTER_THE_LAYERS,
    Circumstances,
    Evidence,
    EvidenceComparer,
    FitDifferences,
    compare_facts,
    compare_initial_weights,
)
from .dry_run import Recipe
from .isolation import silenced

Record = dict[str, Any]  # plain data; docs/architecture.md has its keys
_SETS = ("training", "validation")
_MODEL = "the model and the loss"
_MAX_ROWS = 8
_STEPS_OF_A_STREAM = 100  # the length that the dry run gives a loader that has none
_LIBRARIES = ("torch", "torchvision", "fastai", "numpy", "pillow")
suggested_lrs: list[float] = []  # by the last lr_find


class _Trial(NamedTuple):
    evidence: Evidence
    failures: dict[str, str]


class FitInspector:
    """Inspects, in one process, a Learner that is about to fit. The Learner must not change while this is in use.

    `sketches` are those of the whole weights, which sharded ranks work out together. Without them, neither the initial
    weights nor the data's files are looked at.

    Attributes:
        facts: The description of the fit and its data.
        circumstances: What may differ between two runs of one script, such as the device.
        failures: Why a part could not be inspected, by the phrase that names the part.
    """

    def __init__(
        self, learn: Learner, world_size: int, split_batches: bool, sketches: dict[str, np.ndarray] | None = None
    ) -> None:
        wrapped_loaders = dict(zip(_SETS, getattr(learn.dls, "loaders", ())))
        self.learn = learn
        self.loaders = {name: unwrap(dl) for name, dl in wrapped_loaders.items()}
        self.facts: Description = {"seed": initial_weights.seed()}
        self.circumstances: Circumstances = {
            "world_size": world_size,
            "suggested_lrs": list(suggested_lrs),
            "device": _device_name(),
            "libraries": _libraries(),
        }
        self.failures: dict[str, str] = {}
        self._row_keys: dict[str, np.ndarray | None] = {}
        self._lengths = [_STEPS_OF_A_STREAM if n is None else n for n in map(items.length, wrapped_loaders.values())]
        self._trials: dict[str, _Trial] = {}
        with _undisturbed():
            with _recording_failure(self.failures, "the settings of the fit"):
                self.facts.update(facts.of_fit(learn, world_size, split_batches))
            for name in self.loaders:
                with _recording_failure(self.failures, f"the {name} set"):
                    self.facts.update(self._describe_data(name, with_files=sketches is not None))
            if self.loaders:
                with _recording_failure(self.failures, "the batch size"):
                    self.facts.update(loaders.of_batching(self.loaders["training"], world_size, split_batches))
            self._numbers = _scalable_numbers(learn)
            self._start = initial_weights.describe(learn, sketches or {})

    def record(self) -> Record:
        """Make a dry run of a new fit, and return all that a checkpoint keeps to recognise it."""
        attributes = getattr(self.loaders.get("training"), "__dict__", {})
        batch_size = attributes.get("bs") or attributes.get("batch_size") or 2
        positions = {name: self._positions(name) for name in self.loaders}
        recipe: Recipe = {
            # At most half a batch, since float32 takes twice the memory of half precision.
            "rows": max(min(batch_size, 2), min(batch_size // 2, _MAX_ROWS)),
            "lengths": self._lengths,
            "unseeded": self._start["unseeded"],
            "row_keys": {
                name: torch.from_numpy(keys[positions[name]])
                for name, keys in self._row_keys.items()
                if keys is not None and all(position < len(keys) for position in positions[name])
            },
        }
        trial = self._run_trial(recipe, positions, {})
        if _MODEL in trial.failures and recipe["rows"] != batch_size:  # the model may be built for its batch size
            with_all_rows: Recipe = {**recipe, "rows": batch_size}
            second_trial = self._run_trial(with_all_rows, positions, {})
            if not second_trial.failures:
                recipe = with_all_rows
                trial = second_trial
        self.failures.update(trial.failures)
        return {
            "facts": self.facts,
            "circumstances": self.circumstances,
            "numbers": self._numbers,
            "start": self._start,
            "recipe": recipe,
            "evidence": trial.evidence,
        }

    def compare(self, saved: Record, excused: frozenset[str] = frozenset(), exhaustive: bool = False) -> FitDifferences:
        """Return the differences from a stored record, but for the `excused` keys.

        Unless `exhaustive`, the dry run is skipped once a difference has been refused.
        """
        then, today = saved["circumstances"], self.circumstances
        saved_facts = {key: value for key, value in saved["facts"].items() if key not in excused}
        result = compare_facts(saved_facts, self.facts, then, today)
        if "start" not in excused:
            result.extend(compare_initial_weights(saved["start"], self._start, then, today))
        if exhaustive or not result.refused:
            reordered = {difference.key.split("/")[1] for difference in result.tolerated if difference.kind == "order"}
            result.extend(self._compare_evidence(saved, excused, reordered))
        return result

    def changes_since(self, saved: Record) -> frozenset[str]:
        """Return the keys in which the Learner differs from a record, but for those that each fit sets anew."""
        refused = self.compare(saved, frozenset({"start", "seed"}), exhaustive=True).refused
        keys = {d.key for d in refused if d.kind not in ("hyper", "schedule", "epochs")}
        if any(d.kind == "layer" for d in refused):  # one layer is named for all that follows from it
            keys.update(key for key in saved["evidence"] if key.startswith(("layer", *AFTER_THE_LAYERS)))
        return frozenset(keys)

    def _compare_evidence(self, saved: Record, excused: frozenset[str], reordered: set[str]) -> FitDifferences:
        """Repeat the stored record's dry run. `reordered` names the datasets whose items are in another order now."""
        then, today = saved["circumstances"], self.circumstances
        growth = today["world_size"] / then["world_size"]
        rescaled = _rescaled(saved["numbers"], self._numbers, growth)
        row_keys = {name: keys for name, keys in saved["recipe"]["row_keys"].items() if name in reordered}
        positions = {name: self._positions(name, row_keys.get(name)) for name in self.loaders}
        run_trial = partial(self._run_trial, saved["recipe"], positions, rescaled)
        now = run_trial()
        skipped = excused | {f"sampler/{name}" for name in reordered}
        expected = {key: value for key, value in saved["evidence"].items() if key not in skipped}
        comparer = EvidenceComparer(then, today, self._start["dtypes"] + saved["start"]["dtypes"])
        found = comparer.compare(expected, now.evidence, now.failures)
        # The space keeps a path such as "loss/scale" from being read as a key with a label.
        result = FitDifferences(
            [], [Difference(f" {path}", old, self._numbers[path]) for path, old in rescaled.items()]
        )
        result.tolerated.extend(found.tolerated)
        if not found.refused:
            return result
        depends_on_ranks = growth != 1 and any(map(sample.depends_on_ranks, self.loaders.values()))
        unrepeatable = {d.key for d in comparer.compare(now.evidence, run_trial(again=True).evidence, {}).refused}
        for difference in found.refused:
            if difference.key in unrepeatable or depends_on_ranks:
                reason = "the number of ranks" if depends_on_ranks else "chance, whatever the seed"
                result.tolerated.append(difference._replace(detail=f", as that depends on {reason}"))
            else:
                result.refused.append(difference)
        return result

    def _describe_data(self, name: str, with_files: bool) -> Description:
        dl = self.loaders[name]
        found: Description = {f"vocab/{name}": loaders.vocab(dl), **loaders.of_normalize(dl, name)}
        if loaders.is_presharded(dl):
            return found
        dataset = getattr(dl, "dataset", dl)
        size = items.length(dataset)
        columns = items.columns_of(dataset)
        if columns and size and sample.is_indexed(dl) and is_user_module(type(dataset).__module__):
            columns = _without_caches(dataset, columns)
        self._row_keys[name] = items.row_keys(columns, size) if size else None
        summary = {**items.summarise(columns), **(items.summarise_files(columns) if with_files else {})}
        summary = {key.replace("/", f"/{name}/", 1): value for key, value in summary.items()}
        return {f"size/{name}": "no length" if size is None else size, **summary, **found}

    def _positions(self, name: str, saved_keys: torch.Tensor | None = None) -> list[int]:
        """Return the indices of the items to sample: those with `saved_keys`, if the dataset has been reordered."""
        dl = self.loaders[name]
        keys = self._row_keys.get(name)
        if saved_keys is not None and keys is not None:
            return [int(abs(keys - key).argmin()) for key in saved_keys.tolist()]
        return sample.spread(items.length(dl.dataset) or 0) if sample.is_indexed(dl) else []

    def _run_trial(
        self, recipe: Recipe, positions: dict[str, list[int]], rescaled: dict[str, float], again: bool = False
    ) -> _Trial:
        """Sample the loaders and make a dry run. Results are cached; `again` asks for a second, independent one."""
        cache_key = repr((recipe["rows"], recipe["lengths"], recipe["unseeded"], positions, rescaled, again))
        if cache_key in self._trials:
            return self._trials[cache_key]
        evidence, failures = self._trials[cache_key] = _Trial({}, {})
        batches: list[list[Any]] = []
        with _undisturbed():
            for name, count in zip(self.loaders, (dry_run.TRAINING_BATCHES, 1)):
                batches.append([])
                with _recording_failure(failures, f"the {name} batches"):
                    taken = sample.take(self.loaders[name], positions[name], recipe["rows"], count)
                    evidence.update({f"{kind}/{name}": value for kind, value in taken.evidence.items()})
                    batches[-1] = taken.batches
            with _recording_failure(failures, "the optimizer's step"):
                evidence.update(dry_run.sketch_optimizer_step(self.learn.opt))
            with _recording_failure(failures, _MODEL):
                if batches and batches[0]:
                    of_model, failure = dry_run.run(self.learn, batches, recipe, rescaled)
                    evidence.update(of_model)
                    if failure:
                        failures[_MODEL] = failure
        return self._trials[cache_key]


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


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Let the user's code see one process, silence it, and restore the global generators afterwards."""
    with rng.forked(backend()), as_one_process(), silenced():
        yield


@contextmanager
def _recording_failure(failures: dict[str, str], name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the user's objects may be of any kind, and that must not cost the checkpoints
        failures[name] = f"{type(error).__name__}: {error}"


def _without_caches(dataset: Any, columns: list[items.Column]) -> list[items.Column]:
    """Return the columns that do not change when items are loaded."""
    with Snapshot(data=[dataset]):
        with suppress(Exception):  # the sample will raise that error
            for position in sample.spread(len(dataset))[:16]:
                dataset[position]
        after = {column.name: column.rows for column in items.columns_of(dataset)}
    return [column for column in columns if np.array_equal(column.rows, after.get(column.name, ()))]


def _scalable_numbers(learn: Learner) -> dict[str, float]:
    """Return the attributes that a script may scale by the number of ranks, by path. Of the model, only integers."""
    return {
        path: value
        for path, (value, owner) in OwnedState(learn).collect().slots.items()
        if isinstance(value, int if path.startswith("model") else int | float)
        and not (owner is None or type(owner).__module__.startswith("torch.") or isinstance(owner, dict))
    }


def _rescaled(saved: dict[str, float], now: dict[str, float], growth: float) -> dict[str, float]:
    """Return those of the saved numbers that have since been multiplied or divided by `growth`."""
    factors = (growth, 1 / growth) if growth != 1 else ()
    return {
        path: value
        for path, value in saved.items()
        if value and any(math.isclose(value * factor, now.get(path, 0), rel_tol=1e-5) for factor in factors)
    }
