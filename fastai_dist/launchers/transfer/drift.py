"""Finding what differs between the caller's modules and a worker's, which has imported them afresh.

A notebook may have changed a constant of a module since it imported that, or the module's file may have been edited.
"""

import sys
import types
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from ...common import compare
from ...common.user_code import is_user_file

# By the name of a module and of a class or a config object in it. The second is "" for the module itself.
ModuleDescriptions = dict[tuple[str, str], compare.Description]
_MEANT_TO_DIFFER = ("IN_IPYTHON", "IN_JUPYTER", "IN_COLAB", "IN_NOTEBOOK")  # star imports of fastai bring these
_NAMESPACES = (types.SimpleNamespace, Namespace)


@dataclass
class _Constant:
    """A value that is compared by its text, so that NaN equals itself."""

    text: str
    value: object = field(compare=False)


def is_small_constant(value: Any, depth: int = 3) -> bool:
    """Return whether `value` is a number, text or a path, or a short container of those."""
    if type(value) in (tuple, list, dict):
        items = [*value, *value.values()] if type(value) is dict else value
        return depth > 0 and len(items) < 1000 and all(is_small_constant(item, depth - 1) for item in items)
    return value is None or type(value) in (bool, int, float, str) or issubclass(type(value), PurePath)


def snapshot() -> ModuleDescriptions:
    """Describe the constants and the functions of the user's modules, and the constants of fastai's classes."""
    return {key: description for key, _, description in _namespaces()}


def differences(of_caller: ModuleDescriptions, adopt_constants: bool = False) -> list[str]:
    """Return the names that have another value here than in the caller, among the modules that both have loaded.

    With `adopt_constants`, constants are set to the caller's value instead, so only functions are returned.
    """
    names = []
    for key, namespace, description in _namespaces():
        expected = of_caller.get(key, {})
        for difference in compare.differences(expected, {name: description.get(name) for name in expected}):
            if adopt_constants and isinstance(difference.expected, _Constant):
                set_attribute = setattr if isinstance(namespace, type) else object.__setattr__  # it may be frozen
                set_attribute(namespace, difference.key, difference.expected.value)
            else:
                names.append(f"{key[1] or key[0]}.{difference.key}")
    return names


def _namespaces() -> Iterator[tuple[tuple[str, str], object, compare.Description]]:
    """Yield (key, object, description) for the user's modules, classes and config objects, and fastai's classes."""
    for name, module in list(sys.modules.items()):
        if type(module) is not types.ModuleType or name.partition(".")[0] in ("__main__", "__mp_main__"):
            continue
        path = vars(module).get("__file__") or ""
        is_users = path.endswith(".py") and is_user_file(path)
        if is_users:
            yield (name, ""), module, _describe(module, functions_of=name)
        elif not name.startswith("fastai."):
            continue
        for variable, value in list(vars(module).items()):
            if issubclass(type(value), type):
                if vars(value).get("__module__") == name:
                    yield (name, variable), value, _describe(value, functions_of=name if is_users else None)
            elif is_users and _is_config(value, name):
                yield (name, variable), value, _describe(value, functions_of=None)


def _is_config(value: object, module: str) -> bool:
    """Return whether `value` is a namespace, or an instance of one of the module's classes that has only constants."""
    kind = type(value)
    if kind in _NAMESPACES:
        return True
    return kind.__module__ == module and kind.__dictoffset__ != 0 and is_small_constant(getattr(value, "__dict__", ...))


def _describe(namespace: object, functions_of: str | None) -> compare.Description:
    """Describe the public constants, and the functions that were defined in the module `functions_of`."""
    found: compare.Description = {}
    for name, value in list(vars(namespace).items()):
        if type(value) is types.FunctionType and value.__globals__.get("__name__") == functions_of:
            found[name] = _describe_code(value.__code__)
        elif not name.startswith("_") and name not in _MEANT_TO_DIFFER and is_small_constant(value):
            found[name] = _Constant(repr(value), value)
    return found


def _describe_code(code: types.CodeType) -> tuple[object, ...]:
    """Return a function's bytecode, names and constants, without its file name and line numbers."""
    constants = [_describe_code(value) if isinstance(value, types.CodeType) else value for value in code.co_consts]
    return code.co_code, code.co_names, [repr(value) for value in constants if not isinstance(value, frozenset)]
