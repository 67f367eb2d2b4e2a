"""Importing a program's heavy libraries once, in the launcher, so that forked ranks share the time and the memory."""

import ast
import gc
import importlib
import os
import pkgutil
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from ..compat.import_warnings import without_jit_deprecation
from .devices import GPU_FILES
from .program import Program

# Importing these reads no rank, takes no device, and leaves no thread that a fork would lose.
_SAFE = {"torch", "torchvision", "numpy", "pandas", "scipy", "sklearn", "matplotlib", "PIL"}
_SAFE |= {"fastai", "fastcore", "fastprogress", "fasttransform"}


def leading_imports(source: bytes) -> Iterator[str]:
    """The known libraries that are imported before any other code runs: that code might configure them."""
    try:
        body = ast.parse(source).body
    except (SyntaxError, ValueError):
        return
    for node in body:
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names = [node.module]
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            continue
        else:
            return
        for name in names:
            package = name.partition(".")[0]
            if package == "fastai_dist":
                yield "fastai.basics"
            elif name == "fastai.distributed":  # accelerate reads the rank's variables as it is imported
                return
            elif package in _SAFE:
                yield name
            elif package not in sys.stdlib_module_names:
                return


def preload(program: Program) -> bool:
    """Import what can be shared. True if a fork of this process is then as good as a new interpreter."""
    if sys.platform != "linux":
        return False
    gc.disable()
    try:
        for name in leading_imports(program.source()):
            with without_jit_deprecation():
                importlib.import_module(name)
    except Exception:
        return False  # the ranks will meet the error themselves, at the program's own line
    finally:
        gc.freeze()  # or each rank's collector would write to, and so copy, every page
        gc.enable()
    shadowed = {module.name for module in pkgutil.iter_modules([program.home])} & set(sys.modules)
    return not (shadowed - {"fastai_dist", "__main__"} or _holds_device() or threading.active_count() > 1)


def _holds_device() -> bool:
    """Whether this process has opened a device's driver, which a fork could not use. `cuda.is_available` does."""
    open_files = (os.path.realpath(link) for link in Path("/proc/self/fd").glob("*"))
    return "torch_xla" in sys.modules or any(path.startswith(GPU_FILES) for path in open_files)


def reseed() -> None:
    """After a fork, draw new seeds as a new process does. Python's `random` sees to its own."""
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
