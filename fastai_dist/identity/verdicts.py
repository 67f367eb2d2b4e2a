"""Which differences make a fit another experiment, and which an unchanged script can have too."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from . import start
from .facts import Difference, Facts, differences
from .sketch import SQUARES, distance

Circumstances = dict[str, Any]  # "world_size", "suggested_lrs", "device" and "libraries"

# Relative distances between sketches. Gradients amplify rounding: their norm gets ten times these, and their direction
# is only held to `_DIRECTION`.
_ROUNDING = 1e-4
_OTHER_MACHINE = 2e-2  # also for weights in half precision
_DIRECTION = 0.5
_JUMP = 10  # rounding errors grow from layer to layer by less than this factor
_PEAK_SLACK = 1.02  # the positions at which a schedule is sampled can miss its peak by this factor
AFTER_THE_LAYERS = ("outputs", "loss", "gradients")
_COUNT_MAY_DIFFER = ("loaded", "batches")  # a slow disk gives a smaller sample


class Verdict(NamedTuple):
    """The differences that make it another experiment, and those that an unchanged script can have too."""

    refused: list[Difference]
    tolerated: list[Difference]


def _is_same_machine(then: Circumstances, today: Circumstances) -> bool:
    return all(then[name] == today[name] for name in ("device", "libraries"))


def of_facts(saved: Facts, now: Facts, then: Circumstances, today: Circumstances) -> Verdict:
    """Sort the differences between the plain facts of a checkpoint and those of this run."""
    has_other_ranks = today["world_size"] != then["world_size"]
    found = {d.key: d for d in differences(saved, now) if not (has_other_ranks and d.key in ("batch_size", "n_acc"))}
    verdict = Verdict([], [])
    for key, difference in found.items():
        if difference.kind == "order":
            if key.replace("order", "items", 1) in found:  # other items are in another order too
                continue
            columns = (other for other in now if other.startswith(f"order/{key.split('/')[1]}/") and other in saved)
            is_tolerated = all(column in found for column in columns)  # another disk's order, but each keeps its label
        elif key in ("hyper/lr", "schedule/lr"):
            is_tolerated = _is_derived_lr(max(difference.saved), max(difference.now), then, today)
        elif difference.kind == "schedule":  # it may count steps
            is_tolerated = has_other_ranks and math.isclose(max(difference.saved), max(difference.now), rel_tol=0.02)
        else:
            is_tolerated = difference.kind == "measured"
        (verdict.tolerated if is_tolerated else verdict.refused).append(difference)
    return verdict


def _is_derived_lr(saved: float, now: float, then: Circumstances, today: Circumstances) -> bool:
    """Whether the rate has changed as the number of ranks has, or its root, or as the suggestions of lr_find have."""
    growth = today["world_size"] / then["world_size"]
    ratios = [new / old for old, new in zip(then["suggested_lrs"], today["suggested_lrs"]) if old]
    ranges = [(1.0, 1.0)] if growth != 1 else []
    if any(ratio != 1 for ratio in ratios):
        ranges.append((min(ratios), max(ratios)))  # a script may take any mean of them
    scaled = (saved, saved * growth, saved * math.sqrt(growth))
    return any(lr * low / _PEAK_SLACK <= now <= lr * high * _PEAK_SLACK for lr in scaled for low, high in ranges)


def add_start(
    verdict: Verdict, saved: dict[str, Any], now: dict[str, Any], then: Circumstances, today: Circumstances
) -> None:
    """Add the difference between the starting weights, if there is one."""
    is_same_machine = _is_same_machine(then, today)
    training_repeats = is_same_machine and then["world_size"] == today["world_size"] and "cpu on" in today["device"]
    for found, names in zip(verdict, start.compare(saved, now, is_same_machine, training_repeats)):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            found.append(Difference("start", detail=f" ({names[0]}{more})"))


class EvidenceComparison:
    """Compares what a sample gave in two runs. `dtypes` are those of the weights in both."""

    def __init__(self, then: Circumstances, today: Circumstances, dtypes: list[str]) -> None:
        self._growth = today["world_size"] / then["world_size"]
        self._is_same_machine = _is_same_machine(then, today)
        self._rounding = _OTHER_MACHINE if {"torch.float16", "torch.bfloat16"} & set(dtypes) else _ROUNDING

    def judge(self, saved: dict[str, Any], now: dict[str, Any], failures: dict[str, str]) -> Verdict:
        """Sort the differences. `failures` say why `now` may lack some keys."""
        verdict = Verdict([], [])
        is_loss_rescaled = self._is_loss_rescaled(saved, now)
        jump, drift = self._follow_layers(saved, now)
        for key, value in saved.items():
            difference = Difference(key, detail=" ")
            if difference.kind == "layer":
                if jump and jump[0] == key:
                    self._add(verdict, difference, jump[1])
            elif key not in now:
                if failures:
                    reason = next(iter(failures.values()))
                    is_tolerated = "out of memory" in reason.lower() or reason.startswith(("MemoryError", "it "))
                    found = verdict.tolerated if is_tolerated or self._growth != 1 else verdict.refused
                    found.append(Difference(key, detail=f", which this run cannot repeat ({reason})"))
                    break
            elif not isinstance(value, Tensor):
                if value != now[key] and not (self._growth != 1 and value.startswith("in batches")):
                    verdict.refused.append(difference)
            elif (apart := self._distance(difference.kind, value, now[key], bool(failures), drift)) > self._rounding:
                is_explained = difference.kind in AFTER_THE_LAYERS and apart <= 3 * drift
                if not is_explained:
                    self._add(verdict, difference, apart, is_loss_rescaled and difference.kind in ("loss", "gradients"))
        return verdict

    def _add(self, verdict: Verdict, difference: Difference, apart: float, is_excused: bool = False) -> None:
        is_tolerated = is_excused or (not self._is_same_machine and apart <= _OTHER_MACHINE)
        amount = f" (by {apart:.1e} of its size)" if math.isfinite(apart) else " (in shape)"
        (verdict.tolerated if is_tolerated else verdict.refused).append(difference._replace(detail=amount))

    def _follow_layers(self, saved: dict[str, Any], now: dict[str, Any]) -> tuple[tuple[str, float] | None, float]:
        """Return the layer at which the outputs jump apart most, and how far rounding has made them drift."""
        jumps = []
        drift = 0.0
        most_drift = _JUMP * (self._rounding if self._is_same_machine else _OTHER_MACHINE)
        for key in (key for key in saved if key.startswith("layer/") and key in now):
            apart = distance(saved[key], now[key])
            if apart > max(self._rounding, _JUMP * drift) or (apart > most_drift >= drift):
                jumps.append((key, apart))
            drift = max(drift, apart)
        return max(jumps, key=lambda jump: jump[1], default=None), drift

    def _distance(self, kind: str, saved: Tensor, now: Tensor, was_cut_short: bool, drift: float) -> float:
        if kind in _COUNT_MAY_DIFFER or was_cut_short:
            saved, now = saved[: len(now)], now[: len(saved)]
        if kind != "gradients":
            return distance(saved, now)
        turned = distance(saved, now)
        return (
            turned
            if turned > _DIRECTION and drift < _ROUNDING * _JUMP
            else distance(saved, now, by_norm_only=True) / 10
        )

    def _is_loss_rescaled(self, saved: dict[str, Any], now: dict[str, Any]) -> bool:
        if self._growth == 1 or not all("loss/training" in evidence for evidence in (saved, now)):
            return False
        before, after = (math.sqrt(evidence["loss/training"][0, SQUARES]) for evidence in (saved, now))
        return any(math.isclose(before * factor, after, rel_tol=1e-3) for factor in (self._growth, 1 / self._growth))
