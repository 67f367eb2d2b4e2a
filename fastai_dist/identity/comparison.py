"""Deciding which differences make a fit another experiment, and which an unchanged script can have too.

An unchanged script may run on another machine, on another number of ranks, or without a seed.
"""

import math
from typing import Any, NamedTuple

from torch import Tensor

from ..common.compare import Description, Difference, differences
from ..common.wording import abbreviate
from ..description.sketch import SQUARES, distance
from . import initial_weights

Circumstances = dict[str, Any]  # of a run: "world_size", "suggested_lrs", "device" and "libraries"
Evidence = dict[str, Any]  # the sketches and digests that the sample and the dry run gave, by key

# Relative distances between sketches. Gradients amplify rounding: their norm gets ten times these, and their direction
# is only held to `_DIRECTION`.
_ROUNDING = 1e-4
_OTHER_MACHINE = 2e-2  # also for weights in half precision
_DIRECTION = 0.5
_JUMP = 10  # rounding errors grow from layer to layer by less than this factor
_PEAK_SLACK = 1.02  # the positions at which a schedule is sampled can miss its peak by this factor
AFTER_THE_LAYERS = ("outputs", "loss", "gradients")  # the kinds of evidence that a changed layer changes too
_COUNT_MAY_DIFFER = ("loaded", "batches")  # a slow disk gives a smaller sample


class FitDifferences(NamedTuple):
    """The differences between a checkpoint's fit and this one."""

    refused: list[Difference]  # these make it another experiment
    tolerated: list[Difference]  # an unchanged script can have these too

    def add(self, difference: Difference, is_tolerated: bool) -> None:
        """Append the difference to one of the two lists."""
        (self.tolerated if is_tolerated else self.refused).append(difference)

    def extend(self, other: "FitDifferences") -> None:
        """Append the differences of another comparison."""
        self.refused.extend(other.refused)
        self.tolerated.extend(other.tolerated)


def _is_same_machine(then: Circumstances, today: Circumstances) -> bool:
    return all(then[name] == today[name] for name in ("device", "libraries"))


def compare_facts(saved: Description, now: Description, then: Circumstances, today: Circumstances) -> FitDifferences:
    """Compare the description that a checkpoint has of its fit with this run's."""
    has_other_ranks = today["world_size"] != then["world_size"]
    found = {d.key: d for d in differences(saved, now) if not (has_other_ranks and d.key in ("batch_size", "n_acc"))}
    result = FitDifferences([], [])
    for key, difference in found.items():
        if difference.kind == "order":
            if key.replace("order", "items", 1) in found:  # other items are in another order too
                continue
            # Another disk may list the files in another order. If all columns have moved, each item keeps its label.
            columns = (other for other in now if other.startswith(f"order/{key.split('/')[1]}/") and other in saved)
            is_tolerated = all(column in found for column in columns)
        elif key in ("hyper/lr", "schedule/lr"):
            is_tolerated = _is_derived_lr(max(difference.expected), max(difference.found), then, today)
        elif difference.kind == "schedule":  # it may count steps
            has_same_peak = math.isclose(max(difference.expected), max(difference.found), rel_tol=0.02)
            is_tolerated = has_other_ranks and has_same_peak
        else:
            is_tolerated = difference.kind == "measured"
        result.add(difference, is_tolerated)
    return result


def _is_derived_lr(saved: float, now: float, then: Circumstances, today: Circumstances) -> bool:
    """Return whether the rate has changed as the number of ranks has, or its square root, or lr_find's suggestions."""
    growth = today["world_size"] / then["world_size"]
    ratios = [new / old for old, new in zip(then["suggested_lrs"], today["suggested_lrs"]) if old]
    ranges = [(1.0, 1.0)] if growth != 1 else []
    if any(ratio != 1 for ratio in ratios):
        ranges.append((min(ratios), max(ratios)))  # a script may take any mean of them
    scaled = (saved, saved * growth, saved * math.sqrt(growth))
    return any(lr * low / _PEAK_SLACK <= now <= lr * high * _PEAK_SLACK for lr in scaled for low, high in ranges)


def compare_initial_weights(
    saved: Description, now: Description, then: Circumstances, today: Circumstances
) -> FitDifferences:
    """Compare two results of `initial_weights.describe`."""
    is_same_machine = _is_same_machine(then, today)
    training_repeats = is_same_machine and then["world_size"] == today["world_size"] and "cpu on" in today["device"]
    changed, doubtful = initial_weights.compare(saved, now, is_same_machine, training_repeats)
    result = FitDifferences([], [])
    for names, is_tolerated in ((changed, False), (doubtful, True)):
        if names:
            result.add(Difference("start", detail=f" ({abbreviate(names, 1)})"), is_tolerated)
    return result


class EvidenceComparer:
    """Compares what the sample and the dry run gave in two runs. `dtypes` are those of the weights in both."""

    def __init__(self, then: Circumstances, today: Circumstances, dtypes: list[str]) -> None:
        self._growth = today["world_size"] / then["world_size"]
        self._is_same_machine = _is_same_machine(then, today)
        self._rounding = _OTHER_MACHINE if {"torch.float16", "torch.bfloat16"} & set(dtypes) else _ROUNDING

    def compare(self, saved: Evidence, now: Evidence, failures: dict[str, str]) -> FitDifferences:
        """Return the differences. `failures` say why `now` may lack some keys."""
        result = FitDifferences([], [])
        is_loss_rescaled = self._is_loss_rescaled(saved, now)
        jump, drift = self._follow_layers(saved, now)
        for key, value in saved.items():
            difference = Difference(key, detail=" ")
            if difference.kind == "layer":
                if jump and jump[0] == key:
                    self._add(result, difference, jump[1])
            elif key not in now:
                if failures:
                    reason = next(iter(failures.values()))
                    # The guard's reasons for stopping the dry run begin with "it".
                    is_no_edit = "out of memory" in reason.lower() or reason.startswith(("MemoryError", "it "))
                    difference = Difference(key, detail=f", which this run cannot repeat ({reason})")
                    result.add(difference, is_tolerated=is_no_edit or self._growth != 1)
                    break
            elif not isinstance(value, Tensor):  # the digest of a sampler's order
                if value != now[key] and not (self._growth != 1 and value.startswith("in batches")):
                    result.refused.append(difference)
            elif (apart := self._distance(difference.kind, value, now[key], bool(failures), drift)) > self._rounding:
                follows_from_drift = difference.kind in AFTER_THE_LAYERS and apart <= 3 * drift
                if not follows_from_drift:
                    self._add(result, difference, apart, is_loss_rescaled and difference.kind in ("loss", "gradients"))
        return result

    def _add(self, result: FitDifferences, difference: Difference, apart: float, is_excused: bool = False) -> None:
        is_tolerated = is_excused or (not self._is_same_machine and apart <= _OTHER_MACHINE)
        amount = f" (by {apart:.1e} of its size)" if math.isfinite(apart) else " (in shape)"
        result.add(difference._replace(detail=amount), is_tolerated)

    def _follow_layers(self, saved: Evidence, now: Evidence) -> tuple[tuple[str, float] | None, float]:
        """Return the layer at which the outputs jump apart most, with its distance, and the largest distance."""
        jumps = []
        drift = 0.0
        max_drift = _JUMP * (self._rounding if self._is_same_machine else _OTHER_MACHINE)
        for key in (key for key in saved if key.startswith("layer/") and key in now):
            apart = distance(saved[key], now[key])
            if apart > max(self._rounding, _JUMP * drift) or (apart > max_drift >= drift):
                jumps.append((key, apart))
            drift = max(drift, apart)
        return max(jumps, key=lambda jump: jump[1], default=None), drift

    def _distance(self, kind: str, saved: Tensor, now: Tensor, was_cut_short: bool, drift: float) -> float:
        if kind in _COUNT_MAY_DIFFER or was_cut_short:
            saved, now = saved[: len(now)], now[: len(saved)]
        apart = distance(saved, now)
        has_turned = apart > _DIRECTION and drift < _ROUNDING * _JUMP
        if kind == "gradients" and not has_turned:
            return distance(saved, now, by_norm_only=True) / 10
        return apart

    def _is_loss_rescaled(self, saved: Evidence, now: Evidence) -> bool:
        """Return whether the loss has been multiplied or divided by the growth in the number of ranks."""
        if self._growth == 1 or not all("loss/training" in evidence for evidence in (saved, now)):
            return False
        before, after = (math.sqrt(evidence["loss/training"][0, SQUARES]) for evidence in (saved, now))
        return any(math.isclose(before * factor, after, rel_tol=1e-3) for factor in (self._growth, 1 / self._growth))
