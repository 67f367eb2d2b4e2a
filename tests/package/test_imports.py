"""The package's modules import each other in one direction only."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[2]
FILES = {".".join(f.relative_to(ROOT).with_suffix("").parts): f for f in (ROOT / "fastai_dist").rglob("*.py")}
MODULES = {name.removesuffix(".__init__") for name in FILES}


def imported_by(name):
    """Imports inside functions and under TYPE_CHECKING count too."""
    for node in ast.walk(ast.parse(FILES[name].read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
            yield from (f"{base}.{alias.name}" if f"{base}.{alias.name}" in MODULES else base for alias in node.names)


def test_there_is_no_import_cycle():
    graph = {name.removesuffix(".__init__"): set(imported_by(name)) for name in FILES}
    assert "fastai_dist.process.job" in graph["fastai_dist.process.state"]
    assert set(TopologicalSorter(graph).static_order()) == MODULES
