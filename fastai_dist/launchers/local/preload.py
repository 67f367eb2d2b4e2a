"""Importing a program's heavy libraries once, in the launcher, so that forked ranks share the time and the memory."""

import ast
import atexit
import gc
import importlib
import os
import pkgutil
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...compat.import_warnings import without_jit_deprecation
from ...compat.patching import patched_attributes
from ...compat.stdlib_internals import renew
from ..ranks.program import Program
from .devices import GPU_FILES

# Importing these reads no rank, takes no device, and leaves no thread that a fork would lose.
_SAFE = {"torch", "torchvision", "numpy", "pandas", "scipy", "sklearn", "matplotlib", "PIL"}
_SAFE |= {"fastai", "fastcore", "fastprogress", "fasttransform"}


def leading_imports(source: bytes) -> Iterator[str]:
    """Yield the known libraries that `source` imports before any other code, which might configure them."""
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


@dataclass
class Preloaded:
    """The result of `preload`: whether ranks may be forked, and what each must then get its own copy of."""

    forkable: bool = False  # a fork, once `after_fork` has run in it, is as good as a new interpreter
    folders: list[tempfile.TemporaryDirectory[str]] = field(default_factory=list)  # that libraries made on import

    def after_fork(self, scratch: Path) -> None:
        """In a forked rank: reseed the generators, and copy the temporary folders, which it will delete on exit."""
        if "numpy.random" in sys.modules:  # Python's `random` sees to its own
            sys.modules["numpy.random"].seed()
        if "torch" in sys.modules:
            sys.modules["torch"].default_generator.seed()
        for folder in self.folders:
            shared = folder.name  # stays until the job ends, for code that has kept the name
            renew(folder, scratch)
            if os.path.isdir(shared):  # unless a cleaner of /tmp has come before a restart
                shutil.copytree(shared, folder.name, dirs_exist_ok=True)


def _reports_leaks() -> bool:
    """Return whether triton lists leaked objects at exit, as it does from 3.9. Frozen ones would count as such."""
    version = getattr(sys.modules.get("triton"), "__version__", "0.0")
    return [int(part) for part in version.split(".")[:2]] >= [3, 9]


def preload(program: Program) -> Preloaded:
    """Import the program's leading libraries, and check that this process is still safe to fork."""
    if sys.platform != "linux":
        return Preloaded()
    open_before = _open_files()
    gc.disable()
    try:
        with _recording_temporary_folders() as made:
            for name in leading_imports(program.source()):
                with without_jit_deprecation():
                    importlib.import_module(name)
        kept = set(filter(os.path.exists, made))
        objects = gc.get_objects() if kept else []
        folders = [obj for obj in objects if type(obj) is tempfile.TemporaryDirectory and obj.name in kept]
    except Exception:
        return Preloaded()  # the ranks will raise the error themselves, at the program's own line
    finally:
        gc.freeze()  # or each rank's collector would write to, and so copy, every page
        gc.enable()
        if _reports_leaks():
            atexit.register(gc.unfreeze)  # the ranks inherit this
    shadowed = {module.name for module in pkgutil.iter_modules([program.home])} & set(sys.modules)
    temporary = os.path.join(os.path.realpath(tempfile.gettempdir()), "")
    obstacles = (
        shadowed - {"fastai_dist", "__main__"},
        threading.active_count() > 1,
        "torch_xla" in sys.modules,
        any(path.startswith(GPU_FILES) for path in _open_files()),  # `cuda.is_available` opens the driver
        any(path.startswith(temporary) for path in _open_files() - open_before),
        len(folders) < len(kept),  # a folder that is known by its name alone cannot be swapped for a copy
    )
    return Preloaded(not any(obstacles), folders)


@contextmanager
def _recording_temporary_folders() -> Iterator[list[str]]:
    """Collect the temporary folders that are made in this block."""
    made: list[str] = []
    mkdtemp = tempfile.mkdtemp

    def record(*args: Any, **kwargs: Any) -> Any:
        made.append(mkdtemp(*args, **kwargs))
        return made[-1]

    with patched_attributes(tempfile, mkdtemp=record):
        yield made


def _open_files() -> set[str]:
    return {os.path.realpath(link) for link in Path("/proc/self/fd").glob("*")}
