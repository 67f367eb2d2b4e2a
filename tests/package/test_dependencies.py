"""pyproject.toml declares every package that fastai_dist imports."""

import ast
import re
import sys
from importlib import metadata
from pathlib import Path

from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
# The paths that may import an extra's packages. worker_shell.py is imported only if the caller runs in IPython.
EXTRA_PATHS = {"notebook": "launchers/notebook/|launchers/function/worker_shell.py", "xla": "xla"}


def declared(key):
    """The packages in one of pyproject.toml's lists. Python 3.10 has no TOML parser."""
    listed = re.search(rf"^{key} = (\[.*?\])$", (ROOT / "pyproject.toml").read_text(), re.MULTILINE | re.DOTALL)[1]
    return {canonicalize_name(re.match(r"[\w.-]+", requirement)[0]) for requirement in ast.literal_eval(listed)}


def imported(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_every_imported_package_is_declared():
    distributions = metadata.packages_distributions()
    seen, undeclared = set(), []
    for path in (ROOT / "fastai_dist").rglob("*.py"):
        name = path.relative_to(ROOT).as_posix()
        extras = [declared(extra) for extra, pattern in EXTRA_PATHS.items() if re.search(pattern, name)]
        allowed = declared("dependencies").union(*extras)
        for module in set(imported(path)) - sys.stdlib_module_names:
            seen.add(module)
            if not allowed & set(map(canonicalize_name, distributions.get(module, [module]))):
                undeclared.append(f"{name}: {module}")
    assert undeclared == [] and {"torch", "plum", "nbclient"} <= seen
