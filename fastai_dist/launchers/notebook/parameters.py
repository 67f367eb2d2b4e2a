"""Turning `-p NAME VALUE` into code, by the defaults that a notebook's 'parameters' cell sets."""

import ast
import json
import math
from contextlib import suppress
from pathlib import Path

from ...errors import DistributedError

_CONSTANTS = {"True": True, "False": False, "None": None}
_COLLECTIONS = (list, tuple, dict, set)
_BOOLS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def assignments(path: Path, cells: list[str], parameters: list[list[str]]) -> str:
    """Return the code that sets `parameters`. `cells` are the sources of the cells that hold the defaults."""
    types = _default_types(path, cells)
    lines = []
    for name, text in parameters:
        if name not in types:
            raise DistributedError(
                f"-p {name!r}: the 'parameters' cell of {path} sets no such variable. "
                f"It sets: {', '.join(types) or 'nothing'}."
            )
        default = types[name]
        lines.append(f"{name} = {_value(name, text, default)!r}" if default else _decided_in_kernel(name, text))
    return "\n".join(lines)


def _default_types(path: Path, cells: list[str]) -> dict[str, type | None]:
    """Return the type of each variable that the cells set, or None where only running them can tell."""
    from IPython.core.inputtransformer2 import TransformerManager

    try:
        trees = [ast.parse(TransformerManager().transform_cell(cell)) for cell in cells]
    except SyntaxError as error:
        raise DistributedError(
            f"The 'parameters' cell of {path} is not valid Python (line {error.lineno}: {error.msg}). Correct it."
        ) from None
    except (RecursionError, MemoryError, ValueError) as error:  # it nests too deeply, or holds a null byte
        raise DistributedError(f"Python cannot parse the 'parameters' cell of {path} ({error}). Correct it.") from None
    types: dict[str, type | None] = {}
    for statement in (statement for tree in trees for statement in tree.body):
        for node in ast.walk(statement):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                types[node.id] = _written_type(statement, node)
            elif isinstance(node, ast.alias):
                types[node.asname or node.name] = None
    return {name: kind for name, kind in types.items() if name.isidentifier()}


def _written_type(statement: ast.stmt, target: ast.Name) -> type | None:
    """Return the type of `target`, if `statement` assigns it a literal or declares it a bool."""
    if isinstance(statement, ast.AnnAssign) and ast.unparse(statement.annotation) in ("bool", "bool | None"):
        return bool
    if isinstance(statement, ast.Assign) and target in statement.targets:
        with suppress(ValueError, TypeError, RecursionError):
            return type(ast.literal_eval(statement.value))
    return None


def _value(name: str, text: str, default: type) -> object:
    """Parse `text` for a variable whose default has the type `default`. What cannot be parsed stays a string."""
    if default is str:
        return text
    for kind in (int, float):
        with suppress(ValueError, OverflowError):
            if math.isfinite(number := kind(text)):
                return number
    if text in _CONSTANTS:
        return _CONSTANTS[text]
    if default is not bool:
        return _collection(name, text, default)
    if (word := text.strip().lower()) not in _BOOLS:
        raise DistributedError(f"-p {name} {text!r}: the notebook's value of {name} is a bool. Give true or false.")
    return _BOOLS[word]


def _collection(name: str, text: str, default: type) -> object:
    """Parse a list, tuple, dict or set in Python or JSON, without running code. Other text stays a string."""
    has_brackets = text.lstrip().startswith(("[", "(", "{"))
    if not has_brackets and not (default in _COLLECTIONS and "," in text):
        return text
    for parse in (ast.literal_eval, json.loads):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            value = ast.literal_eval(repr(parse(text.strip())))  # it reaches the kernel as its repr
            if isinstance(value, _COLLECTIONS):
                return value if has_brackets else default(value)
    if default in _COLLECTIONS:
        raise DistributedError(
            f"-p {name} {text!r}: the notebook's value of {name} is a {default.__name__}. "
            "Write it as in Python, with quotes around strings."
        )
    return text


def _decided_in_kernel(name: str, text: str) -> str:
    """Return code that parses `text` as `_value` does, for a default whose type only the kernel will know."""
    otherwise = f"{name} = {_value(name, text, object)!r}"
    branches: list[str] = []
    for default in (str, bool, *_COLLECTIONS):
        try:
            statement = f"{name} = {_value(name, text, default)!r}"
        except DistributedError as refusal:
            statement = f"raise ValueError({str(refusal)!r})"
        if statement != otherwise:
            keyword = "elif" if branches else "if"
            branches.append(f"{keyword} isinstance(globals().get({name!r}), {default.__name__}):\n    {statement}")
    return "\n".join([*branches, f"else:\n    {otherwise}"]) if branches else otherwise
