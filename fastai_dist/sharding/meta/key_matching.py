"""Matching the keys of stored weights to a model's tensors."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor, nn

from ...common.wording import abbreviate
from ...compat.pytorch.meta_internals import keys_to_ignore, lora_parameters, name_before_peft, names_on_the_hub
from ...compat.pytorch.torch_internals import uncompiled_name
from ...errors import DistributedError
from . import recording

_MOST_NAMED = 8
_DEEPEST_STORED_PREFIX = 2
_OLD_SUFFIXES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}  # BERT's files have them
_FOR_ADAPTERS = (
    " Call get_peft_model inside `with torch.device('meta'):`. An adapter that starts from the stored weights, as "
    "DoRA and PiSSA do, needs an ordinary model."
)


class KeyMatch(NamedTuple):
    """Which stored tensors belong to which of the model's."""

    keys: dict[Tensor, list[str]]  # a tied weight may be stored under several
    new_adapters: set[Tensor]  # not stored, and not expected to be
    notices: list[str]


def list_names(names: Iterable[str]) -> str:
    """Return the first few names, and a count of the rest, for a message."""
    return abbreviate(names, _MOST_NAMED)


def match(model: nn.Module, stored: dict[str, Tensor], source: str) -> KeyMatch:
    """Find each of the model's tensors in `stored`. Raises if a meta tensor is missing, or has another shape."""
    state = model.state_dict(keep_vars=True)
    own = {uncompiled_name(name): value for name, value in state.items() if isinstance(value, Tensor)}
    renamed = {uncompiled_name(name): uncompiled_name(key) for name, key in names_on_the_hub(model).items()}
    pairs = _pair_names(own, renamed, list(stored), source)
    if any(own[name].is_meta for name in pairs):  # a layer that was built outside meta may replace a stored one
        pairs = {name: key for name, key in pairs.items() if own[name].is_meta or own[name].shape == stored[key].shape}
    keys = defaultdict(list)
    for name, key in pairs.items():
        keys[own[name]].append(key)
    adapters = lora_parameters(model)
    new_adapters = set(filter(recording.is_self_contained, adapters)) if adapters.isdisjoint(keys) else set()
    found = {*keys, *new_adapters}
    absent = [name for name, tensor in own.items() if tensor not in found and not name.endswith("num_batches_tracked")]
    ignored = [pattern for module in model.modules() for pattern in keys_to_ignore(module)]
    used = set(pairs.values())
    unused = [key for key in stored if key not in used and not any(re.search(pattern, key) for pattern in ignored)]

    problems = []
    if missing := [name for name in absent if own[name].is_meta or not pairs]:
        problems.append(f"Missing: {list_names(missing)}.")
    if misshapen := [
        f"{key} is {tuple(stored[key].shape)} and the model's is {tuple(own[name].shape)}"
        for name, key in pairs.items()
        if stored[key].shape != own[name].shape
    ]:
        problems.append(f"Of another shape: {list_names(misshapen)}.")
    if problems:
        not_used = f" Not used: {list_names(unused)}." if unused else ""
        advice = ""
        if any(own[name] in adapters for name in missing):
            advice = _FOR_ADAPTERS
        elif missing and pairs:
            advice = " Build a new layer, such as a head, outside the meta device."
        raise DistributedError(f"{source} does not fit the model. {' '.join(problems)}{not_used}{advice}")

    notices = []
    if absent:
        notices.append(f"{source} does not have {list_names(absent)}, which the model keeps as they are.")
    if unused:
        notices.append(f"The model has no use for {list_names(unused)} of {source}.")
    return KeyMatch(dict(keys), new_adapters, notices)


def _splits(name: str, deepest: int | None = None) -> Iterator[tuple[str, str]]:
    """Yield each way to cut a dotted name into a prefix and the rest."""
    words = name.split(".")
    for depth in range(len(words))[: None if deepest is None else deepest + 1]:
        yield ".".join(words[:depth]), ".".join(words[depth:])


def _with_new_suffix(key: str) -> str:
    return next((key.removesuffix(old) + new for old, new in _OLD_SUFFIXES.items() if key.endswith(old)), key)


def _pair_names(own: dict[str, Tensor], renamed: dict[str, str], keys: list[str], source: str) -> dict[str, str]:
    """Return the stored key for each of the model's names that has one.

    The model may wrap the one that was stored, or the other way round. So a prefix is taken off each side: the two with
    which most tensors are found, those on the meta device first.
    """
    by_rest = defaultdict(list)
    for key in keys:
        for prefix, rest in _splits(key if key in own else _with_new_suffix(key), _DEEPEST_STORED_PREFIX):
            by_rest[rest].append((prefix, key))
    candidates: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for name in own:
        bare = name_before_peft(name)
        for prefix, rest in (*_splits(renamed.get(bare, bare)), *_splits(bare), *_splits(name)):
            for stored_prefix, key in by_rest.get(rest, ()):
                candidates[prefix, stored_prefix][name] = key

    def score(pairs: dict[str, str]) -> tuple[int, int]:
        return sum(own[name].is_meta for name in pairs), len(pairs)

    as_named = candidates["", ""]
    top = max(map(score, candidates.values()))
    if score(as_named) == top:
        return as_named
    best = [pairs for pairs in candidates.values() if score(pairs) == top]
    rival = next((pairs for pairs in best if pairs != best[0]), None)
    if rival is None:
        return best[0]
    if top[1] < min(len(own), len(keys)):  # neither side is found whole in the other, so the likeness is chance
        return as_named
    one, other = (" to ".join(reversed(min(a.items() - b.items()))) for a, b in ((best[0], rival), (rival, best[0])))
    raise DistributedError(
        f"{source} fits the model in more than one way: {one}, or {other}. Give a state dict with the model's own keys."
    )
