"""The private names of multiprocessing, tempfile and weakref that the package uses."""

import multiprocessing
import sys
import tempfile
import weakref
from pathlib import Path


def renew(folder: tempfile.TemporaryDirectory[str], parent: Path) -> None:
    """Point `folder` at a new, empty folder in `parent`. This process will not delete the old one."""
    folder._finalizer.detach()  # type: ignore[attr-defined]
    tempfile.TemporaryDirectory.__init__(folder, dir=parent)


def fork_by_default() -> None:
    """On Linux, make fork the default start method, as before Python 3.14. A script can still choose another."""
    if sys.platform == "linux":
        vars(multiprocessing.context)["_default_context"]._default_context = multiprocessing.get_context("fork")


def is_being_spawned() -> bool:
    """Return whether this is a new child of multiprocessing that is still importing its parent's script."""
    return getattr(multiprocessing.current_process(), "_inheriting", False)


def send_to_spawned_children(obj: object) -> None:
    """Have each child that starts by spawn or forkserver unpickle `obj`, before its target and its arguments."""
    multiprocessing.current_process()._config["fastai_dist"] = obj  # type: ignore[attr-defined]


def multiprocessing_folder() -> str | None:
    """Return multiprocessing's temporary folder, if this process has made or inherited one."""
    return multiprocessing.current_process()._config.get("tempdir")  # type: ignore[attr-defined]


def run_finalizers() -> None:
    """Run what `weakref.finalize` would run at exit, such as the removal of each TemporaryDirectory."""
    weakref.finalize._exitfunc()  # type: ignore[attr-defined]
