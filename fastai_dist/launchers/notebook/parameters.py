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
        lines.append(f"{name} = {_value(name, text, types[name])!r}")
    return "\n".join(lines)


def _default_types(path: Path, cells: list[str]) -> dict[str, type | None]:
    """The variables that the cells set, each with the type of its value if that is written out."""
    from IPython.core.inputtransformer2 import TransformerManager

    try:
        trees = [ast.parse(TransformerManager().transform_cell(cell)) for cell in cells]
    except SyntaxError as error:
        raise DistributedError(
            f"The 'parameters' cell of {path} is not valid Python (line {error.lineno}: {error.msg}). Correct it."
        ) from None
    types: dict[str, type | None] = {}
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.Assign):
            for target in node.targets:
                types.update(_assigned_types(target, node.value))
        elif isinstance(node, ast.AnnAssign):
            types.update(_assigned_types(node.target, node.value))
            if isinstance(node.target, ast.Name) and ast.unparse(node.annotation) in ("bool", "bool | None"):
                types[node.target.id] = bool
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            types.setdefault(node.id, None)
        elif isinstance(node, ast.alias):
            types.setdefault(node.asname or node.name, None)
    return {name: kind for name, kind in types.items() if name.isidentifier()}


def _assigned_types(target: ast.expr, value: ast.expr | None) -> dict[str, type]:
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        return {name: kind for pair in zip(target.elts, value.elts) for name, kind in _assigned_types(*pair).items()}
    kind = _type_of(value)
    return {target.id: kind} if kind and isinstance(target, ast.Name) else {}


def _type_of(value: ast.expr | None) -> type | None:
    if isinstance(value, ast.Constant):
        return type(value.value)
    if isinstance(value, ast.BinOp) and _type_of(value.left) is str:
        return str
    if isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute) and _type_of(value.func.value) is str:
        return str  # as in "run-{}".format(n)
    return {ast.JoinedStr: str, ast.Compare: bool}.get(type(value))  # type: ignore[arg-type]


def _value(name: str, text: str, default: type | None) -> object:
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
