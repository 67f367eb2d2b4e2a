"""Noticing what differs between the caller's session and a worker that has imported the same modules afresh."""

import sys
import sysconfig
import types
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

Snapshot = dict[tuple[str, str], dict[str, Any]]  # by module, and by the name in it, which is "" for itself
_MEANT_TO_DIFFER = ("IN_IPYTHON", "IN_JUPYTER", "IN_COLAB", "IN_NOTEBOOK")  # star imports of fastai bring these
_NAMESPACES = (types.SimpleNamespace, Namespace)
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


@dataclass
class _Constant:
    """A value that is compared by its text, so that NaN equals itself."""

    text: str
    value: Any = field(compare=False)


def is_small_constant(value: Any, depth: int = 3) -> bool:
    """Whether `value` is small, and compares by value."""
    if type(value) in (tuple, list, dict):
        items = [*value, *value.values()] if type(value) is dict else value
        return depth > 0 and len(items) < 1000 and all(is_small_constant(item, depth - 1) for item in items)
    return value is None or type(value) in (bool, int, float, str) or issubclass(type(value), PurePath)


def _owners() -> Iterator[tuple[tuple[str, str], Any, bool]]:
    """The user's own modules with their classes and config objects, and fastai's classes: key, object, is own."""
    for name, module in list(sys.modules.items()):
        if type(module) is not types.ModuleType or name.partition(".")[0] in ("__main__", "__mp_main__", "fastai_dist"):
            continue
        path = vars(module).get("__file__") or ""
        own = path.endswith(".py") and not path.startswith(_INSTALLED) and "-packages" not in path
        if own:
            yield (name, ""), module, True
        if own or name.startswith("fastai."):
            for variable, value in list(vars(module).items()):
                kind = type(value)
                if issubclass(kind, type):
                    if vars(value).get("__module__") == name:
                        yield (name, variable), value, own
                elif own and _is_config(value, name):
                    yield (name, variable), value, False


def _is_config(value: Any, module: str) -> bool:
    """Whether it is a namespace, or an instance of one of the module's classes that holds only constants."""
    kind = type(value)
    if kind in _NAMESPACES:
        return True
    return kind.__module__ == module and kind.__dictoffset__ != 0 and is_small_constant(getattr(value, "__dict__", ...))


def snapshot() -> Snapshot:
    """The constants and the code of the user's own modules, and the constants of fastai's classes."""
    return {key: _describe(owner, key[0] if own else None) for key, owner, own in _owners()}


def differences(theirs: Snapshot, adopt_constants: bool = False) -> list[str]:
    """The names that have another value here than in `theirs`, among the modules that both have loaded.

    With `adopt_constants`, constants are given their value in `theirs` instead, so only functions are left to name.
    """
    names = []
    for key, owner, own in _owners():
        ours = _describe(owner, key[0] if own else None)
        for name, value in theirs.get(key, {}).items():
            if ours.get(name) == value:
                continue
            if adopt_constants and isinstance(value, _Constant):
                set_attribute = setattr if isinstance(owner, type) else object.__setattr__  # it may be frozen
                set_attribute(owner, name, value.value)
            else:
                names.append(f"{key[1] or key[0]}.{name}")
    return names


def _describe(owner: Any, code_of: str | None) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in list(vars(owner).items()):
        if type(value) is types.FunctionType and value.__globals__.get("__name__") == code_of:
            found[name] = _outline(value.__code__)
        elif not name.startswith("_") and name not in _MEANT_TO_DIFFER and is_small_constant(value):
            found[name] = _Constant(repr(value), value)
    return found


def _outline(code: types.CodeType) -> tuple[Any, ...]:
    """What identifies a function's code, without its file name and line numbers."""
    constants = [_outline(value) if isinstance(value, types.CodeType) else value for value in code.co_consts]
    return code.co_code, code.co_names, [repr(value) for value in constants if not isinstance(value, frozenset)]
