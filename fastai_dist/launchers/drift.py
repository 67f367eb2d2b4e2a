"""Noticing what differs between the caller's session and a worker that has imported the same modules afresh."""

import sys
import sysconfig
import types
from pathlib import PurePath
from typing import Any

Snapshot = dict[tuple[str, str], dict[str, Any]]  # by module and class; the class is "" for the module itself
_MEANT_TO_DIFFER = ("IN_IPYTHON", "IN_JUPYTER", "IN_COLAB", "IN_NOTEBOOK")  # star imports of fastai bring these
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def is_small_constant(value: Any, depth: int = 3) -> bool:
    """Whether `value` is small, and compares by value."""
    if type(value) in (tuple, list, dict):
        items = [*value, *value.values()] if type(value) is dict else value
        return depth > 0 and len(items) < 1000 and all(is_small_constant(item, depth - 1) for item in items)
    return value is None or type(value) in (bool, int, float, str) or issubclass(type(value), PurePath)


def snapshot() -> Snapshot:
    """The constants and the code of the user's own modules, and the constants of fastai's classes."""
    found: Snapshot = {}
    for name, module in list(sys.modules.items()):
        if type(module) is not types.ModuleType or name.partition(".")[0] in ("__main__", "__mp_main__", "fastai_dist"):
            continue
        path = vars(module).get("__file__") or ""
        own = path.endswith(".py") and not path.startswith(_INSTALLED) and "-packages" not in path
        if own:
            found[name, ""] = _describe(module, name)
        if own or name.startswith("fastai."):
            for value in list(vars(module).values()):
                if issubclass(type(value), type) and vars(value).get("__module__") == name:
                    found[name, value.__name__] = _describe(value, name if own else None)
    return found


def differences(theirs: Snapshot) -> list[str]:
    """The names that have another value here than in `theirs`, among the modules that both have loaded."""
    ours = snapshot()
    return [
        f"{owner[1] or owner[0]}.{name}"
        for owner in ours
        for name, value in theirs.get(owner, {}).items()
        if ours[owner].get(name) != value
    ]


def _describe(owner: Any, code_of: str | None) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in list(vars(owner).items()):
        if type(value) is types.FunctionType and value.__globals__.get("__name__") == code_of:
            found[name] = _outline(value.__code__)
        elif not name.startswith("_") and name not in _MEANT_TO_DIFFER and is_small_constant(value):
            found[name] = repr(value)
    return found


def _outline(code: types.CodeType) -> tuple[Any, ...]:
    """What identifies a function's code, without its file name and line numbers."""
    constants = [_outline(value) if isinstance(value, types.CodeType) else value for value in code.co_consts]
    return code.co_code, code.co_names, [repr(value) for value in constants if not isinstance(value, frozenset)]
