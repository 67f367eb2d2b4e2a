"""Turning `-p NAME VALUE` into code, by the defaults that a notebook's 'parameters' cell sets."""

import ast
import math
from contextlib import suppress
from pathlib import Path

from ...errors import DistributedError

_CONSTANTS = {"True": True, "False": False, "None": None}
_BOOLS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def assignments(path: Path, cells: list[str], parameters: list[list[str]]) -> str:
    """The code that sets `parameters`. `cells` are the sources of the cells that hold the defaults."""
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
    """The variables that the cells set, each with the type of its value, or None if only running them can tell."""
    from IPython.core.inputtransformer2 import TransformerManager

    try:
        trees = [ast.parse(TransformerManager().transform_cell(cell)) for cell in cells]
    except SyntaxError as error:
        raise DistributedError(
            f"The 'parameters' cell of {path} is not valid Python (line {error.lineno}: {error.msg}). Correct it."
        ) from None
    types: dict[str, type | None] = {}
    for statement in (statement for tree in trees for statement in tree.body):
        for node in ast.walk(statement):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                types[node.id] = _written_type(statement, node)
            elif isinstance(node, ast.alias):
                types[node.asname or node.name] = None
    return {name: kind for name, kind in types.items() if name.isidentifier()}


def _written_type(statement: ast.stmt, target: ast.Name) -> type | None:
    """The type of `target`, if `statement` assigns it a literal or declares it a bool."""
    if isinstance(statement, ast.AnnAssign) and ast.unparse(statement.annotation) in ("bool", "bool | None"):
        return bool
    if isinstance(statement, ast.Assign) and target in statement.targets:
        with suppress(ValueError, TypeError):
            return type(ast.literal_eval(statement.value))
    return None


def _value(name: str, text: str, default: type) -> object:
    """A number, True, False or None if it reads as one and the default is no string; else the text itself."""
    if default is str:
        return text
    for kind in (int, float):
        with suppress(ValueError, OverflowError):
            if math.isfinite(number := kind(text)):
                return number
    if text in _CONSTANTS or default is not bool:
        return _CONSTANTS.get(text, text)
    if (word := text.strip().lower()) not in _BOOLS:
        raise DistributedError(f"-p {name} {text!r}: the notebook's value of {name} is a bool. Give true or false.")
    return _BOOLS[word]


def _decided_in_kernel(name: str, text: str) -> str:
    """Code that reads `text` as `_value` does, by the type that the variable turns out to have."""
    default = f"globals().get({name!r})"
    if not isinstance(value := _value(name, text, object), str):
        return f"{name} = {text!r} if isinstance({default}, str) else {value!r}"
    try:
        return f"{name} = {_value(name, text, bool)!r} if isinstance({default}, bool) else {text!r}"
    except DistributedError as refusal:
        return f"if isinstance({default}, bool):\n    raise ValueError({str(refusal)!r})\n{name} = {text!r}"
