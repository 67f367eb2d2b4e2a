"""Comparing a fit with a checkpoint of format 1 or 2. Those hold no evidence, and have sentences for their keys."""

from typing import Any

from fastai.callback.core import Callback
from fastai.learner import Learner

from ..compat.pytorch.torch_internals import uncompiled, uncompiled_name
from ..consistency import fingerprint
from ..model.owned import is_stock
from . import facts, verdicts
from .record import Examination
from .verdicts import Verdict


def by_key(saved: dict[str, Any], keys: Any) -> facts.Facts:
    """What an old checkpoint has for these keys."""
    return {key: saved[facts.label(key)] for key in keys if facts.label(key) in saved}


def compare(state: dict[str, Any], now: Examination) -> Verdict:
    """Sort the differences between the fit and the checkpoint whose `state` this is."""
    return _compare_format_1(state["fingerprint"], now) if state["format"] == 1 else _compare_format_2(state, now)


def _compare_format_1(saved: dict[str, Any], now: Examination) -> Verdict:
    known = {facts.label(key): value for key, value in now.facts.items()}
    for name, dl in now.loaders.items():
        known.update(fingerprint.of_loader(dl, f"{name} set", for_format_1=True))
    verdict = Verdict([], [])
    for difference in facts.differences(saved, known):
        may_be_measured = difference.key.startswith("the Normalize statistics")
        (verdict.tolerated if may_be_measured else verdict.refused).append(difference)
    return verdict


def _compare_format_2(state: dict[str, Any], now: Examination) -> Verdict:
    saved = {name: value for name, value in state["experiment"].items() if name not in state["volatile"]}
    plain = by_key(saved, now.facts)
    if any(not is_stock(cb) and Callback not in type(cb).__bases__ for cb in now.learn.cbs):
        plain.pop("callbacks", None)  # it has the names of the user's subclasses
    verdict = verdicts.of_facts(plain, now.facts, state["circumstances"], now.circumstances)
    has_other_ranks = state["circumstances"]["world_size"] != now.circumstances["world_size"]
    for difference in facts.differences(saved, _settings(now.learn)):
        may_be_scaled = has_other_ranks and not isinstance(difference.now, str)
        (verdict.tolerated if may_be_scaled else verdict.refused).append(difference)
    return verdict


def _settings(learn: Learner) -> dict[str, Any]:
    """The classes and the numbers of the layers and the loss."""
    modules = {uncompiled_name(name): m for name, m in learn.model.named_modules() if uncompiled(m) is m}
    named = {f"the model's layer {name}" if name else "the model": module for name, module in modules.items()}
    found: dict[str, Any] = {}
    for name, obj in {**named, "the loss function": learn.loss_func}.items():
        if name in named:
            found[name] = type(obj).__name__.removeprefix("FSDP")
        held = getattr(obj, "__dict__", {})
        found.update({f"{key} of {name}": value for key, value in held.items() if type(value) in (int, float)})
    return found
